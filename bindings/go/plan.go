package attn

import "libattn.invalid/attn/internal/sys"

// PlanDesc gives the geometry, types, capacities and masks of a [Plan].
//
// Query i of a request with Q queries is at position p = kv_len - Q + i, and sees key j when every
// mask that is set allows it.
type PlanDesc struct {
	// Query heads.
	QHeads int
	// Divides QHeads. 0: QHeads.
	KVHeads int
	// Values in a head of Q and K.
	DimQK int
	// 0: DimQK.
	DimV int
	// Default: bf16.
	QDType DType
	// Default: QDType.
	KVDType DType
	// Default: QDType, or bf16 for an FP8 Q.
	OutDType DType
	// 0: ragged K and V, and no cache.
	PageSize int
	// Requests in a batch.
	MaxRequests int
	// Query tokens in a batch.
	MaxTokens int
	// Query tokens in a request. 0: MaxTokens.
	MaxQueryLen int
	// Keys in a request.
	MaxKVLen int
	// 0: 1 / sqrt(DimQK). Required when DimV differs from DimQK.
	Scale float32
	// c: a score x becomes c * tanh(x / c).
	Softcap float32
	// Subtracts AlibiSlopes[head] * |p - j|.
	Alibi bool
	// j <= p.
	Causal bool
	// W: j > p - W.
	Window int
	// R: j < p + R.
	WindowRight int
	// C: floor(j / C) == floor(p / C).
	ChunkSize int
	// Above 0, batches may carry a tree mask over this many keys.
	MaxTreeLen int
	// Batches may carry spans.
	Spans bool
	// Above 0, each query sees only the blocks in its BlockIndices.
	TopK int
	// Keys in a block: 1 for a list of positions. 0: PageSize.
	BlockSize int
	// Batches may carry prefix groups.
	SharedPrefixes bool
	// A request's bits do not depend on its batch.
	BatchInvariant bool
	// Ranks that share each request's keys. 0: 1.
	CPSize int
	// This rank holds the positions p with (p / CPInterleave) % CPSize == CPRank.
	CPRank int
	// 0: 1.
	CPInterleave int
	// Default: $ATTN_DECODE_KERNEL, or else the best that fits.
	DecodeKernel string
	// Default: $ATTN_PREFILL_KERNEL, or else the best that fits.
	PrefillKernel string
	// At most this many workers share decode work. 0: the tuning profile's, or else the kernel's.
	DecodeWorkers int
	// Decode splits fall on multiples of this. 0: the tuning profile's, or else the kernel's.
	SplitKeys int
	// V is the first DimV values of K, as in MLA. On a GPU a DimQK over 256 with a smaller DimV
	// implies it.
	VInK bool
	// The cache's. Packed rows imply VInK and a KVDType of e4m3.
	RowFormat RowFormat
	// With TopK: runs may carry the length of each list.
	IndexLens bool
	// With TopK: lists name slots. No mask and no page table applies.
	IndicesAreSlots bool
	// DeepSeek V4. Above 0, a query sees its causal window of the cache, and the entries
	// e < (p + 1) / ExtraRatio of an extra cache: with TopK, those in its list.
	ExtraRatio int
	// Entries in a page of the extra cache. 0: PageSize.
	ExtraPageSize int
}

func (d *PlanDesc) lower(c *call) sys.Attn_plan_desc {
	s := alloc(c, sys.NewAttn_plan_desc, sys.DeleteAttn_plan_desc)
	s.SetQ_heads(c.int32("q_heads", d.QHeads))
	s.SetKv_heads(c.int32("kv_heads", d.KVHeads))
	s.SetDim_qk(c.int32("dim_qk", d.DimQK))
	s.SetDim_v(c.int32("dim_v", d.DimV))
	s.SetQ_dtype(c.int32("q_dtype", int(d.QDType)))
	s.SetKv_dtype(c.int32("kv_dtype", int(d.KVDType)))
	s.SetOut_dtype(c.int32("out_dtype", int(d.OutDType)))
	s.SetPage_size(c.int32("page_size", d.PageSize))
	s.SetMax_requests(c.int32("max_requests", d.MaxRequests))
	s.SetMax_tokens(c.int32("max_tokens", d.MaxTokens))
	s.SetMax_query_len(c.int32("max_query_len", d.MaxQueryLen))
	s.SetMax_kv_len(c.int32("max_kv_len", d.MaxKVLen))
	s.SetScale(d.Scale)
	s.SetSoftcap(d.Softcap)
	s.SetAlibi(flag(d.Alibi))
	s.SetCausal(flag(d.Causal))
	s.SetWindow(c.int32("window", d.Window))
	s.SetWindow_right(c.int32("window_right", d.WindowRight))
	s.SetChunk_size(c.int32("chunk_size", d.ChunkSize))
	s.SetMax_tree_len(c.int32("max_tree_len", d.MaxTreeLen))
	s.SetSpans(flag(d.Spans))
	s.SetTop_k(c.int32("top_k", d.TopK))
	s.SetBlock_size(c.int32("block_size", d.BlockSize))
	s.SetShared_prefixes(flag(d.SharedPrefixes))
	s.SetBatch_invariant(flag(d.BatchInvariant))
	s.SetCp_size(c.int32("cp_size", d.CPSize))
	s.SetCp_rank(c.int32("cp_rank", d.CPRank))
	s.SetCp_interleave(c.int32("cp_interleave", d.CPInterleave))
	s.SetDecode_kernel(c.text("decode_kernel", d.DecodeKernel))
	s.SetPrefill_kernel(c.text("prefill_kernel", d.PrefillKernel))
	s.SetDecode_workers(c.int32("decode_workers", d.DecodeWorkers))
	s.SetSplit_keys(c.int32("split_keys", d.SplitKeys))
	s.SetV_in_k(flag(d.VInK))
	s.SetRow_format(c.int32("row_format", int(d.RowFormat)))
	s.SetIndex_lens(flag(d.IndexLens))
	s.SetIndices_are_slots(flag(d.IndicesAreSlots))
	s.SetExtra_ratio(c.int32("extra_ratio", d.ExtraRatio))
	s.SetExtra_page_size(c.int32("extra_page_size", d.ExtraPageSize))
	return s
}

func readPlanDesc(s sys.Attn_plan_desc) PlanDesc {
	return PlanDesc{
		QHeads:          s.GetQ_heads(),
		KVHeads:         s.GetKv_heads(),
		DimQK:           s.GetDim_qk(),
		DimV:            s.GetDim_v(),
		QDType:          DType(s.GetQ_dtype()),
		KVDType:         DType(s.GetKv_dtype()),
		OutDType:        DType(s.GetOut_dtype()),
		PageSize:        s.GetPage_size(),
		MaxRequests:     s.GetMax_requests(),
		MaxTokens:       s.GetMax_tokens(),
		MaxQueryLen:     s.GetMax_query_len(),
		MaxKVLen:        s.GetMax_kv_len(),
		Scale:           s.GetScale(),
		Softcap:         s.GetSoftcap(),
		Alibi:           s.GetAlibi() != 0,
		Causal:          s.GetCausal() != 0,
		Window:          s.GetWindow(),
		WindowRight:     s.GetWindow_right(),
		ChunkSize:       s.GetChunk_size(),
		MaxTreeLen:      s.GetMax_tree_len(),
		Spans:           s.GetSpans() != 0,
		TopK:            s.GetTop_k(),
		BlockSize:       s.GetBlock_size(),
		SharedPrefixes:  s.GetShared_prefixes() != 0,
		BatchInvariant:  s.GetBatch_invariant() != 0,
		CPSize:          s.GetCp_size(),
		CPRank:          s.GetCp_rank(),
		CPInterleave:    s.GetCp_interleave(),
		DecodeKernel:    sys.String_at(s.GetDecode_kernel()),
		PrefillKernel:   sys.String_at(s.GetPrefill_kernel()),
		DecodeWorkers:   s.GetDecode_workers(),
		SplitKeys:       s.GetSplit_keys(),
		VInK:            s.GetV_in_k() != 0,
		RowFormat:       RowFormat(s.GetRow_format()),
		IndexLens:       s.GetIndex_lens() != 0,
		IndicesAreSlots: s.GetIndices_are_slots() != 0,
		ExtraRatio:      s.GetExtra_ratio(),
		ExtraPageSize:   s.GetExtra_page_size(),
	}
}

// Plan holds the kernels chosen for one kind of layer.
type Plan struct {
	handle        *handle
	onGPU         bool
	desc          PlanDesc
	workspaceSize uint64
}

// NewPlan chooses and loads kernels. Call it outside graph capture.
func (b *Backend) NewPlan(desc PlanDesc) (*Plan, error) {
	var c call
	defer c.release()
	lowered := desc.lower(&c)
	plan, err := newPlan(&c, b, lowered, sys.Attn_plan_create, sys.Attn_plan_describe)
	if err != nil {
		return nil, err
	}
	plan.desc = readPlanDesc(lowered)
	return plan, nil
}

// newPlan makes the plan of any operation, and resolves the defaults in desc.
func newPlan[Desc any](c *call, b *Backend, desc Desc, create func(uintptr, Desc, *uintptr) int,
	describe func(uintptr, Desc) int) (*Plan, error) {
	backend := c.use("backend", b.handle)
	var address uintptr
	if err := c.invoke(func() int { return create(backend, desc, &address) }); err != nil {
		return nil, err
	}
	plan := &Plan{handle: newHandle(address, sys.Attn_plan_destroy), onGPU: b.onGPU()}
	var size uint64
	err := c.invoke(func() int { return describe(address, desc) })
	if err == nil {
		err = c.invoke(func() int { return sys.Attn_plan_workspace_size(address, &size) })
	}
	if err != nil {
		_ = plan.Close()
		return nil, err
	}
	plan.workspaceSize = size
	return plan, nil
}

// Describe returns the plan's descriptor with every default resolved: types, scale, kernels and
// split settings.
func (p *Plan) Describe() PlanDesc { return p.desc }

// WorkspaceSize returns the bytes that the plan's [Workspace] needs.
func (p *Plan) WorkspaceSize() int { return int(p.workspaceSize) }

// Close releases the plan.
func (p *Plan) Close() error { return p.handle.close() }
