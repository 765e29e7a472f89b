package attn

import "libattn.invalid/attn/internal/sys"

// RunArgs are the arguments of [Plan.Run].
type RunArgs struct {
	// Holds the schedule.
	Workspace *Workspace
	// Rows of Q, Out and LSE.
	NumTokens int
	// Paged plans: each request's pages.
	PageTable PageTable
	// [NumTokens, QHeads, DimQK], less RopeDim when QRope is given.
	Q Buffer
	// [NumTokens, QHeads, DimV].
	Out Buffer
	// Optional [NumTokens, QHeads], natural log.
	LSE Buffer
	// Ragged plans: [KVTokens, KVHeads, DimQK], less RopeDim when KRope is given.
	K Buffer
	// Ragged plans: [KVTokens, KVHeads, DimV]. Absent where V is part of K.
	V Buffer
	// Ragged plans, optional: one scale, or one for each head.
	KScale Buffer
	// Ragged plans, optional: one scale, or one for each head.
	VScale Buffer
	// Ragged plans: rows of K and V.
	KVTokens int
	// Values in a head of QRope and KRope.
	RopeDim int
	// Optional [NumTokens, QHeads, RopeDim]: the last values of Q.
	QRope Buffer
	// Optional [KVTokens, KVHeads, RopeDim]: the last values of ragged K.
	KRope Buffer
	// Optional: one scale, or one for each head.
	QScale Buffer
	// Optional: one scale, or one for each head.
	OutScale Buffer
	// Optional [QHeads]: adds exp(sink) to each softmax's denominator.
	Sinks Buffer
	// Leaves the rows from the last query offset on untouched.
	KeepPadding bool
	// [QHeads], for plans with Alibi.
	AlibiSlopes Buffer
	// [NumTokens, KVHeads, TopK], for plans with TopK. -1 is padding.
	BlockIndices Buffer
	// Optional [NumTokens, KVHeads], for plans with IndexLens: 0 to TopK.
	IndexLens Buffer
	// For plans with ExtraRatio.
	ExtraCache *Cache
	// Each request's pages of the extra cache, unless lists name its slots.
	ExtraPageTable PageTable
	// Optional: one uint64, zeroed, where bad metadata is reported. See CheckStatus.
	Status Buffer
}

func (a *RunArgs) lower(c *call, plan *Plan, workspace uintptr) sys.Attn_run_args {
	s := alloc(c, sys.NewAttn_run_args, sys.DeleteAttn_run_args)
	s.SetNum_tokens(c.int32("num_tokens", a.NumTokens))
	if a.PageTable != (PageTable{}) {
		s.SetPage_table(a.PageTable.lower(c))
	}
	c.tensor("q", a.Q, plan.desc.QDType, s.SetQ, s.SetQ_bytes, s.SetQ_token_stride, s.SetQ_head_stride)
	c.tensor("out", a.Out, plan.desc.OutDType, s.SetOut, s.SetOut_bytes,
		s.SetOut_token_stride, s.SetOut_head_stride)
	c.tensor("lse", a.LSE, F32, s.SetLse, s.SetLse_bytes,
		s.SetLse_token_stride, s.SetLse_head_stride)
	c.tensor("k", a.K, plan.desc.KVDType, s.SetK, s.SetK_bytes, s.SetK_token_stride, s.SetK_head_stride)
	c.tensor("v", a.V, plan.desc.KVDType, s.SetV, s.SetV_bytes, s.SetV_token_stride, s.SetV_head_stride)
	c.array("k_scale", a.KScale, F32, s.SetK_scale, s.SetK_scale_bytes)
	c.array("v_scale", a.VScale, F32, s.SetV_scale, s.SetV_scale_bytes)
	s.SetKv_tokens(c.int32("kv_tokens", a.KVTokens))
	s.SetRope_dim(c.int32("rope_dim", a.RopeDim))
	c.tensor("q_rope", a.QRope, plan.desc.QDType, s.SetQ_rope, s.SetQ_rope_bytes,
		s.SetQ_rope_token_stride, s.SetQ_rope_head_stride)
	c.tensor("k_rope", a.KRope, plan.desc.KVDType, s.SetK_rope, s.SetK_rope_bytes,
		s.SetK_rope_token_stride, s.SetK_rope_head_stride)
	c.array("q_scale", a.QScale, F32, s.SetQ_scale, s.SetQ_scale_bytes)
	c.array("out_scale", a.OutScale, F32, s.SetOut_scale, s.SetOut_scale_bytes)
	c.array("sinks", a.Sinks, anyType, s.SetSinks, s.SetSinks_bytes)
	s.SetSinks_dtype(int(a.Sinks.dtype))
	s.SetKeep_padding(flag(a.KeepPadding))
	c.array("alibi_slopes", a.AlibiSlopes, F32, s.SetAlibi_slopes, s.SetAlibi_slopes_bytes)
	c.tensor("block_indices", a.BlockIndices, I32, s.SetBlock_indices, s.SetBlock_indices_bytes,
		s.SetBlock_indices_token_stride, s.SetBlock_indices_head_stride)
	c.tensor("index_lens", a.IndexLens, I32, s.SetIndex_lens, s.SetIndex_lens_bytes,
		s.SetIndex_lens_token_stride, s.SetIndex_lens_head_stride)
	if a.ExtraCache != nil {
		s.SetExtra_cache(c.use("extra_cache", a.ExtraCache.handle))
	}
	if a.ExtraPageTable != (PageTable{}) {
		s.SetExtra_page_table(a.ExtraPageTable.lower(c))
	}
	s.SetStatus(c.status(a.Status))
	s.SetWorkspace(workspace)
	s.SetWorkspace_bytes(a.Workspace.memory.bytes)
	return s
}

// Run computes one layer's attention for the scheduled batch. cache is nil for a ragged plan.
func (p *Plan) Run(cache *Cache, args RunArgs, stream Stream) error {
	c := call{onGPU: p.onGPU}
	defer c.release()
	memory, err := args.Workspace.follow(&c)
	if err != nil {
		return err
	}
	plan, lowered := c.use("plan", p.handle), args.lower(&c, p, memory)
	var pages uintptr
	if cache != nil {
		pages = c.use("cache", cache.handle)
	}
	return c.invoke(func() int { return sys.Attn_run(plan, pages, lowered, uintptr(stream)) })
}
