package attn

import "libattn.invalid/attn/internal/sys"

// SelectArgs are the arguments of [SelectPlan.Run].
type SelectArgs struct {
	// Holds the schedule.
	Workspace *Workspace
	// Rows of Q, Weights and Indices. Those that belong to no request get empty lists.
	NumTokens int
	// Each request's pages.
	PageTable PageTable
	// [NumTokens, QHeads, Dim].
	Q Buffer
	// [NumTokens, QHeads] in fp32, for ScoreReluSum.
	Weights Buffer
	// [NumTokens, lists, places], as a run takes its BlockIndices: the best candidates in rising
	// order, and then -1. Ties go to the lower index, and NaN beats every number.
	Indices Buffer
	// Optional [NumTokens, lists]: the places of a list before its padding.
	IndexLens Buffer
	// Optional: one uint64, zeroed, where bad metadata is reported. See CheckStatus.
	Status Buffer
}

func (a *SelectArgs) lower(c *call, qDType DType, workspace uintptr) sys.Attn_select_args {
	s := alloc(c, sys.NewAttn_select_args, sys.DeleteAttn_select_args)
	s.SetNum_tokens(c.int32("num_tokens", a.NumTokens))
	s.SetPage_table(a.PageTable.lower(c))
	c.tensor("q", a.Q, qDType, s.SetQ, s.SetQ_bytes, s.SetQ_token_stride, s.SetQ_head_stride)
	c.tensor("weights", a.Weights, F32, s.SetWeights, s.SetWeights_bytes,
		s.SetWeights_token_stride, s.SetWeights_head_stride)
	c.tensor("indices", a.Indices, I32, s.SetIndices, s.SetIndices_bytes,
		s.SetIndices_token_stride, s.SetIndices_head_stride)
	c.tensor("index_lens", a.IndexLens, I32, s.SetIndex_lens, s.SetIndex_lens_bytes,
		s.SetIndex_lens_token_stride, s.SetIndex_lens_head_stride)
	s.SetStatus(c.status(a.Status))
	s.SetWorkspace(workspace)
	s.SetWorkspace_bytes(a.Workspace.memory.bytes)
	return s
}

// Run scores the keys in cache for each query of the scheduled batch, and lists the best.
func (p *SelectPlan) Run(cache *Cache, args SelectArgs, stream Stream) error {
	c := call{onGPU: p.plan.onGPU}
	defer c.release()
	memory, err := args.Workspace.follow(&c)
	if err != nil {
		return err
	}
	if cache == nil {
		return invalid("cache is missing")
	}
	plan, pages := c.use("plan", p.plan.handle), c.use("cache", cache.handle)
	lowered := args.lower(&c, p.desc.QDType, memory)
	return c.invoke(func() int { return sys.Attn_select(plan, pages, lowered, uintptr(stream)) })
}

// Capture writes a call and its batch to a file, for attn replay. Call it after [SelectPlan.Run],
// with the same arguments. It waits for the stream.
func (p *SelectPlan) Capture(cache *Cache, batch Batch, args SelectArgs, desc CaptureDesc, stream Stream) error {
	c := call{onGPU: p.plan.onGPU}
	defer c.release()
	memory, err := args.Workspace.take(&c)
	if err != nil {
		return err
	}
	if cache == nil {
		return invalid("cache is missing")
	}
	plan, pages := c.use("plan", p.plan.handle), c.use("cache", cache.handle)
	requests, lowered, file := batch.lower(&c), args.lower(&c, p.desc.QDType, memory), desc.lower(&c)
	return c.invoke(func() int {
		return sys.Attn_select_capture(plan, pages, requests, lowered, file, uintptr(stream))
	})
}
