package attn

import (
	"cmp"
	"unsafe"

	"libattn.invalid/attn/internal/sys"
)

// WriteArgs are the arguments of [Cache.Write].
type WriteArgs struct {
	// Tokens to write.
	NumTokens int
	// [NumTokens]. A negative slot skips its token's K and V.
	Slots Buffer
	// [NumTokens, KVHeads, DimQK - RopeDim]. V, KRope and Q have its type.
	K Buffer
	// [NumTokens, KVHeads, DimV]. Absent where V is part of K.
	V Buffer
	// Optional [NumTokens, KVHeads, RopeDim]: the last values of K.
	KRope Buffer
	// Values in a head of KRope.
	RopeDim int
	// Rotates K on its way into the cache, and Q in place.
	Rotary Rotary
	// Values of a head to rotate. 0: DimQK - RotaryOffset.
	RotaryDim int
	// The first value to rotate.
	RotaryOffset int
	// [positions, RotaryDim]: a row's cosines, then its sines.
	CosSin Buffer
	// [NumTokens], or with MRopeSections [3, NumTokens]: each token's row of CosSin.
	Positions Buffer
	// M-RoPE: how many pairs turn by a token's time, height and width. All 0: plain RoPE.
	MRopeSections [3]int
	// The axes take turns, as in Qwen3-VL.
	MRopeInterleaved bool
	// From one axis of Positions to the next. 0: NumTokens.
	PositionsAxisStride int64
	// Optional [NumTokens, QHeads, DimQK], to norm and rotate. A layer that stores nothing gives it
	// without Slots, K and V.
	Q Buffer
	// Heads of Q.
	QHeads int
	// Applied before RoPE. Q is normed in place.
	QNorm, KNorm, VNorm Norm
	// [DimQK], [KNormDim] and [DimV], of one type.
	QNormWeight, KNormWeight, VNormWeight Buffer
	// Only so many first values of K are normed: MLA's latent. 0: DimQK.
	KNormDim int
	// 0: 1e-6.
	NormEps float32
	// Optional: one uint64, zeroed, where bad metadata is reported. See CheckStatus.
	Status Buffer
}

func (a *WriteArgs) lower(c *call) sys.Attn_write_args {
	s := alloc(c, sys.NewAttn_write_args, sys.DeleteAttn_write_args)
	s.SetNum_tokens(c.int32("num_tokens", a.NumTokens))
	c.array("slots", a.Slots, anyType, s.SetSlots, s.SetSlots_bytes)
	s.SetSlots_dtype(int(a.Slots.dtype))
	c.tensor("k", a.K, anyType, s.SetK, s.SetK_bytes, s.SetK_token_stride, s.SetK_head_stride)
	s.SetDtype(int(cmp.Or(a.K.dtype, a.Q.dtype)))
	c.tensor("v", a.V, a.K.dtype, s.SetV, s.SetV_bytes, s.SetV_token_stride, s.SetV_head_stride)
	c.tensor("k_rope", a.KRope, a.K.dtype, s.SetK_rope, s.SetK_rope_bytes,
		s.SetK_rope_token_stride, s.SetK_rope_head_stride)
	s.SetRope_dim(c.int32("rope_dim", a.RopeDim))
	a.lowerRotary(c, s)
	a.lowerNorms(c, s)
	c.tensor("q", a.Q, a.K.dtype, s.SetQ, s.SetQ_bytes, s.SetQ_token_stride, s.SetQ_head_stride)
	s.SetQ_heads(c.int32("q_heads", a.QHeads))
	s.SetStatus(c.status(a.Status))
	return s
}

func (a *WriteArgs) lowerRotary(c *call, s sys.Attn_write_args) {
	s.SetRotary(c.int32("rotary", int(a.Rotary)))
	s.SetRotary_dim(c.int32("rotary_dim", a.RotaryDim))
	s.SetRotary_offset(c.int32("rotary_offset", a.RotaryOffset))
	c.array("cos_sin", a.CosSin, anyType, s.SetCos_sin, s.SetCos_sin_bytes)
	s.SetCos_sin_dtype(int(a.CosSin.dtype))
	c.array("positions", a.Positions, anyType, s.SetPositions, s.SetPositions_bytes)
	s.SetPositions_dtype(int(a.Positions.dtype))
	var sections [3]int32
	for axis, pairs := range a.MRopeSections {
		sections[axis] = int32(c.int32("mrope_sections", pairs))
	}
	s.SetMrope_sections(c.pin(unsafe.Pointer(&sections)))
	s.SetMrope_interleaved(flag(a.MRopeInterleaved))
	s.SetPositions_axis_stride(a.PositionsAxisStride)
}

func (a *WriteArgs) lowerNorms(c *call, s sys.Attn_write_args) {
	s.SetQ_norm(c.int32("q_norm", int(a.QNorm)))
	s.SetK_norm(c.int32("k_norm", int(a.KNorm)))
	s.SetV_norm(c.int32("v_norm", int(a.VNorm)))
	dtype := cmp.Or(a.QNormWeight.dtype, a.KNormWeight.dtype, a.VNormWeight.dtype)
	s.SetNorm_weight_dtype(int(dtype))
	c.array("q_norm_weight", a.QNormWeight, dtype, s.SetQ_norm_weight, s.SetQ_norm_weight_bytes)
	c.array("k_norm_weight", a.KNormWeight, dtype, s.SetK_norm_weight, s.SetK_norm_weight_bytes)
	c.array("v_norm_weight", a.VNormWeight, dtype, s.SetV_norm_weight, s.SetV_norm_weight_bytes)
	s.SetK_norm_dim(c.int32("k_norm_dim", a.KNormDim))
	s.SetNorm_eps(a.NormEps)
}

// GatherArgs are the arguments of [Cache.Gather].
type GatherArgs struct {
	// Requests to gather.
	NumRequests int
	// Rows of K and V.
	NumTokens int
	// Each request's pages.
	PageTable PageTable
	// [NumRequests + 1]: request r fills rows Offsets[r] to Offsets[r + 1].
	Offsets Buffer
	// Optional [NumRequests]: the first key to take.
	Starts Buffer
	// Optional [NumTokens, KVHeads, DimQK].
	K Buffer
	// Optional [NumTokens, KVHeads, DimV], of the type of K.
	V Buffer
	// Optional: one uint64, zeroed, where bad metadata is reported. See CheckStatus.
	Status Buffer
}

func (a *GatherArgs) lower(c *call) sys.Attn_gather_args {
	s := alloc(c, sys.NewAttn_gather_args, sys.DeleteAttn_gather_args)
	s.SetNum_requests(c.int32("num_requests", a.NumRequests))
	s.SetNum_tokens(c.int32("num_tokens", a.NumTokens))
	s.SetPage_table(a.PageTable.lower(c))
	c.array("offsets", a.Offsets, anyType, s.SetOffsets, s.SetOffsets_bytes)
	s.SetOffsets_dtype(int(a.Offsets.dtype))
	c.array("starts", a.Starts, anyType, s.SetStarts, s.SetStarts_bytes)
	s.SetStarts_dtype(int(a.Starts.dtype))
	c.tensor("k", a.K, anyType, s.SetK, s.SetK_bytes, s.SetK_token_stride, s.SetK_head_stride)
	s.SetDtype(int(cmp.Or(a.K.dtype, a.V.dtype)))
	c.tensor("v", a.V, a.K.dtype, s.SetV, s.SetV_bytes, s.SetV_token_stride, s.SetV_head_stride)
	s.SetStatus(c.status(a.Status))
	return s
}

// CopyArgs are the arguments of [Cache.Copy].
type CopyArgs struct {
	// Copies to make.
	NumPairs int
	// The indices are page ids, not slots.
	WholePages bool
	// [NumPairs]. A negative index on either side skips the pair.
	Sources Buffer
	// [NumPairs], of the type of Sources.
	Destinations Buffer
	// Optional: one uint64, zeroed, where bad metadata is reported. See CheckStatus.
	Status Buffer
}

func (a *CopyArgs) lower(c *call) sys.Attn_copy_args {
	s := alloc(c, sys.NewAttn_copy_args, sys.DeleteAttn_copy_args)
	s.SetNum_pairs(c.int32("num_pairs", a.NumPairs))
	s.SetWhole_pages(flag(a.WholePages))
	c.array("sources", a.Sources, anyType, s.SetSources, s.SetSources_bytes)
	s.SetIndex_dtype(int(a.Sources.dtype))
	c.array("destinations", a.Destinations, a.Sources.dtype,
		s.SetDestinations, s.SetDestinations_bytes)
	s.SetStatus(c.status(a.Status))
	return s
}
