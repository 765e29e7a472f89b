package attn

import (
	"errors"

	"libattn.invalid/attn/internal/sys"
)

// Batch gives the lengths and masks of a step's requests.
type Batch struct {
	// A captured graph fixes it: pad a smaller batch with requests that have no queries.
	NumRequests int
	// [NumRequests + 1]: request r has rows QOffsets[r] to QOffsets[r + 1].
	QOffsets Buffer
	// [NumRequests], new tokens included. Default: from KVOffsets.
	KVLens Buffer
	// Ragged plans, optional [NumRequests + 1]: the first row of each request's K and V.
	KVOffsets Buffer
	// Groups of requests that share a prefix.
	NumPrefixes int
	// [NumPrefixes + 1]: the first request of each group.
	PrefixOffsets Buffer
	// [NumPrefixes]: the keys that each group shares.
	PrefixLens Buffer
	// [query tokens, ceil(MaxTreeLen / 32)] words: the tree keys that each query sees.
	TreeMask Buffer
	// Optional [NumRequests]: 0 for no tree, or at least the request's queries.
	TreeLens Buffer
	// Optional [NumRequests, MaxTreeLen]: the position of each tree key.
	TreePositions Buffer
	// [NumRequests + 1], counting spans.
	SpanOffsets Buffer
	// [spans, 2]: the first position, and one past the last.
	Spans Buffer
	// Optional: one uint64, zeroed, where bad metadata is reported. See CheckStatus.
	Status Buffer
}

func (b *Batch) lower(c *call) sys.Attn_batch {
	s := alloc(c, sys.NewAttn_batch, sys.DeleteAttn_batch)
	s.SetNum_requests(c.int32("num_requests", b.NumRequests))
	c.array("q_offsets", b.QOffsets, anyType, s.SetQ_offsets, s.SetQ_offsets_bytes)
	s.SetQ_offsets_dtype(int(b.QOffsets.dtype))
	c.array("kv_lens", b.KVLens, anyType, s.SetKv_lens, s.SetKv_lens_bytes)
	s.SetKv_lens_dtype(int(b.KVLens.dtype))
	c.array("kv_offsets", b.KVOffsets, anyType, s.SetKv_offsets, s.SetKv_offsets_bytes)
	s.SetKv_offsets_dtype(int(b.KVOffsets.dtype))
	s.SetNum_prefixes(c.int32("num_prefixes", b.NumPrefixes))
	c.array("prefix_offsets", b.PrefixOffsets, I32, s.SetPrefix_offsets, s.SetPrefix_offsets_bytes)
	c.array("prefix_lens", b.PrefixLens, I32, s.SetPrefix_lens, s.SetPrefix_lens_bytes)
	c.array("tree_mask", b.TreeMask, I32, s.SetTree_mask, s.SetTree_mask_bytes)
	c.array("tree_lens", b.TreeLens, I32, s.SetTree_lens, s.SetTree_lens_bytes)
	c.array("tree_positions", b.TreePositions, I32, s.SetTree_positions, s.SetTree_positions_bytes)
	c.array("span_offsets", b.SpanOffsets, I32, s.SetSpan_offsets, s.SetSpan_offsets_bytes)
	c.array("spans", b.Spans, I32, s.SetSpans, s.SetSpans_bytes)
	s.SetStatus(c.status(b.Status))
	return s
}

// Schedule reads the batch's lengths on the device, and divides its work. The batch's arrays must not
// change until the last run.
func (p *Plan) Schedule(batch Batch, workspace *Workspace, stream Stream) error {
	c := call{onGPU: p.onGPU}
	defer c.release()
	memory, err := workspace.take(&c)
	if err != nil {
		return err
	}
	plan, lowered := c.use("plan", p.handle), batch.lower(&c)
	err = c.invoke(func() int {
		return sys.Attn_schedule(plan, lowered, memory, workspace.memory.bytes, uintptr(stream))
	})
	// Bad metadata spoils only its own requests, and the others may still run.
	workspace.scheduled = err == nil || errors.Is(err, ErrMetadata)
	c.keepPins(workspace.handle)
	return err
}
