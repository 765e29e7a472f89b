package attn

import "libattn.invalid/attn/internal/sys"

// SelectDesc gives the geometry, types and capacities of a [SelectPlan].
type SelectDesc struct {
	// What the candidates are, and how they score.
	ScoreKind ScoreKind
	// Query heads. They share one head of keys.
	QHeads int
	// Values in a head.
	Dim int
	// Default: bf16, or e4m3 over packed rows.
	QDType DType
	// Default: QDType, or e4m3 for packed rows.
	KVDType DType
	// The cache's: RowPlain or RowPacked132.
	RowFormat RowFormat
	// Keys in a page.
	PageSize int
	// Requests in a batch.
	MaxRequests int
	// Query tokens in a batch.
	MaxTokens int
	// Query tokens in a request. 0: MaxTokens.
	MaxQueryLen int
	// Positions in a request.
	MaxKVLen int
	// The candidates to keep.
	TopK int
	// ScoreReluSum only: the positions that an entry stands for. 0: 1.
	Ratio int
	// ScoreReluSum only: a list names all positions of its entries, and then those up to p that have
	// no entry yet. It has (TopK + 1) * Ratio - 1 places, and not TopK.
	ExpandEntries bool
	// ScoreBlockMax only: keys in a block. 0: PageSize.
	BlockSize int
	// ScoreBlockMax only: these are always kept, and count among TopK.
	FirstBlocks int
	// ScoreBlockMax only: so are these, of which the query's own is the last.
	LastBlocks int
	// Default: $ATTN_SELECT_KERNEL, or else the best that fits.
	Kernel string
	// ScoreReluSum only: lists name the slots of their entries.
	IndicesAreSlots bool
}

func (d *SelectDesc) lower(c *call) sys.Attn_select_desc {
	s := alloc(c, sys.NewAttn_select_desc, sys.DeleteAttn_select_desc)
	s.SetScore_kind(c.int32("score_kind", int(d.ScoreKind)))
	s.SetQ_heads(c.int32("q_heads", d.QHeads))
	s.SetDim(c.int32("dim", d.Dim))
	s.SetQ_dtype(c.int32("q_dtype", int(d.QDType)))
	s.SetKv_dtype(c.int32("kv_dtype", int(d.KVDType)))
	s.SetRow_format(c.int32("row_format", int(d.RowFormat)))
	s.SetPage_size(c.int32("page_size", d.PageSize))
	s.SetMax_requests(c.int32("max_requests", d.MaxRequests))
	s.SetMax_tokens(c.int32("max_tokens", d.MaxTokens))
	s.SetMax_query_len(c.int32("max_query_len", d.MaxQueryLen))
	s.SetMax_kv_len(c.int32("max_kv_len", d.MaxKVLen))
	s.SetTop_k(c.int32("top_k", d.TopK))
	s.SetRatio(c.int32("ratio", d.Ratio))
	s.SetExpand_entries(flag(d.ExpandEntries))
	s.SetBlock_size(c.int32("block_size", d.BlockSize))
	s.SetFirst_blocks(c.int32("first_blocks", d.FirstBlocks))
	s.SetLast_blocks(c.int32("last_blocks", d.LastBlocks))
	s.SetKernel(c.text("kernel", d.Kernel))
	s.SetIndices_are_slots(flag(d.IndicesAreSlots))
	return s
}

func readSelectDesc(s sys.Attn_select_desc) SelectDesc {
	return SelectDesc{
		ScoreKind:       ScoreKind(s.GetScore_kind()),
		QHeads:          s.GetQ_heads(),
		Dim:             s.GetDim(),
		QDType:          DType(s.GetQ_dtype()),
		KVDType:         DType(s.GetKv_dtype()),
		RowFormat:       RowFormat(s.GetRow_format()),
		PageSize:        s.GetPage_size(),
		MaxRequests:     s.GetMax_requests(),
		MaxTokens:       s.GetMax_tokens(),
		MaxQueryLen:     s.GetMax_query_len(),
		MaxKVLen:        s.GetMax_kv_len(),
		TopK:            s.GetTop_k(),
		Ratio:           s.GetRatio(),
		ExpandEntries:   s.GetExpand_entries() != 0,
		BlockSize:       s.GetBlock_size(),
		FirstBlocks:     s.GetFirst_blocks(),
		LastBlocks:      s.GetLast_blocks(),
		Kernel:          sys.String_at(s.GetKernel()),
		IndicesAreSlots: s.GetIndices_are_slots() != 0,
	}
}

// SelectPlan holds the kernel chosen for one kind of indexer.
type SelectPlan struct {
	plan Plan // Its handle and its workspace, with no descriptor.
	desc SelectDesc
}

// NewSelectPlan chooses and loads kernels. Call it outside graph capture.
func (b *Backend) NewSelectPlan(desc SelectDesc) (*SelectPlan, error) {
	var c call
	defer c.release()
	lowered := desc.lower(&c)
	plan, err := newPlan(&c, b, lowered, sys.Attn_select_plan_create, sys.Attn_select_plan_describe)
	if err != nil {
		return nil, err
	}
	return &SelectPlan{plan: *plan, desc: readSelectDesc(lowered)}, nil
}

// Describe returns the plan's descriptor with every default resolved, its kernel included.
func (p *SelectPlan) Describe() SelectDesc { return p.desc }

// WorkspaceSize returns the bytes that the plan's [Workspace] needs.
func (p *SelectPlan) WorkspaceSize() int { return p.plan.WorkspaceSize() }

// Schedule reads the batch's QOffsets and KVLens on the device, and divides its work.
func (p *SelectPlan) Schedule(batch Batch, workspace *Workspace, stream Stream) error {
	return p.plan.Schedule(batch, workspace, stream)
}

// Close releases the plan.
func (p *SelectPlan) Close() error { return p.plan.Close() }

// ExplainSelect is [Backend.Explain] for [Backend.NewSelectPlan].
func (b *Backend) ExplainSelect(desc *SelectDesc) ([]KernelInfo, error) {
	return listKernels(b, desc, (*SelectDesc).lower, sys.Attn_select_kernel_count,
		sys.Attn_select_kernel_explain)
}
