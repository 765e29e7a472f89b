package attn

import "libattn.invalid/attn/internal/sys"

// RecurDesc gives the geometry, types and capacities of a [RecurPlan].
type RecurDesc struct {
	// Value heads.
	VHeads int
	// Heads of q and k. Divides VHeads. 0: VHeads.
	KHeads int
	// Values in a head of q and k.
	DimK int
	// 0: DimK.
	DimV int
	// Of q, k, v, a, b, out and a state's conv. Default: bf16.
	DType DType
	// Default: fp32.
	StateDType DType
	// Requests in a batch.
	MaxRequests int
	// Tokens in a batch.
	MaxTokens int
	// Tokens in a request. 0: MaxTokens.
	MaxQueryLen int
	// Above 0, requests may be drafts of up to this many tokens in all.
	MaxDraftLen int
	// 4, or 0 for no convolution.
	ConvWidth int
	// The gate has a value for each key channel of a head, as in KDA.
	ChannelGates bool
	// Above 0, the gate is a sigmoid that reaches minus this.
	GateBound float32
	// 0: 1 / sqrt(DimK).
	Scale float32
	// 0: 1e-6.
	NormEps float32
	// A request's bits do not depend on its batch.
	BatchInvariant bool
	// Default: $ATTN_RECUR_DECODE_KERNEL, or else the best that fits.
	DecodeKernel string
	// Default: $ATTN_RECUR_PREFILL_KERNEL, or else the best that fits, if any does.
	PrefillKernel string
}

func (d *RecurDesc) lower(c *call) sys.Attn_recur_desc {
	s := alloc(c, sys.NewAttn_recur_desc, sys.DeleteAttn_recur_desc)
	s.SetV_heads(c.int32("v_heads", d.VHeads))
	s.SetK_heads(c.int32("k_heads", d.KHeads))
	s.SetDim_k(c.int32("dim_k", d.DimK))
	s.SetDim_v(c.int32("dim_v", d.DimV))
	s.SetDtype(c.int32("dtype", int(d.DType)))
	s.SetState_dtype(c.int32("state_dtype", int(d.StateDType)))
	s.SetMax_requests(c.int32("max_requests", d.MaxRequests))
	s.SetMax_tokens(c.int32("max_tokens", d.MaxTokens))
	s.SetMax_query_len(c.int32("max_query_len", d.MaxQueryLen))
	s.SetMax_draft_len(c.int32("max_draft_len", d.MaxDraftLen))
	s.SetConv_width(c.int32("conv_width", d.ConvWidth))
	s.SetChannel_gates(flag(d.ChannelGates))
	s.SetGate_bound(d.GateBound)
	s.SetScale(d.Scale)
	s.SetNorm_eps(d.NormEps)
	s.SetBatch_invariant(flag(d.BatchInvariant))
	s.SetDecode_kernel(c.text("decode_kernel", d.DecodeKernel))
	s.SetPrefill_kernel(c.text("prefill_kernel", d.PrefillKernel))
	return s
}

func readRecurDesc(s sys.Attn_recur_desc) RecurDesc {
	return RecurDesc{
		VHeads:         s.GetV_heads(),
		KHeads:         s.GetK_heads(),
		DimK:           s.GetDim_k(),
		DimV:           s.GetDim_v(),
		DType:          DType(s.GetDtype()),
		StateDType:     DType(s.GetState_dtype()),
		MaxRequests:    s.GetMax_requests(),
		MaxTokens:      s.GetMax_tokens(),
		MaxQueryLen:    s.GetMax_query_len(),
		MaxDraftLen:    s.GetMax_draft_len(),
		ConvWidth:      s.GetConv_width(),
		ChannelGates:   s.GetChannel_gates() != 0,
		GateBound:      s.GetGate_bound(),
		Scale:          s.GetScale(),
		NormEps:        s.GetNorm_eps(),
		BatchInvariant: s.GetBatch_invariant() != 0,
		DecodeKernel:   sys.String_at(s.GetDecode_kernel()),
		PrefillKernel:  sys.String_at(s.GetPrefill_kernel()),
	}
}

// RecurPlan holds the kernels chosen for one kind of Gated DeltaNet or KDA layer.
type RecurPlan struct {
	plan Plan // Its handle and its workspace, with no descriptor.
	desc RecurDesc
}

// NewRecurPlan chooses and loads kernels. Call it outside graph capture.
func (b *Backend) NewRecurPlan(desc RecurDesc) (*RecurPlan, error) {
	var c call
	defer c.release()
	lowered := desc.lower(&c)
	plan, err := newPlan(&c, b, lowered, sys.Attn_recur_plan_create, sys.Attn_recur_plan_describe)
	if err != nil {
		return nil, err
	}
	return &RecurPlan{plan: *plan, desc: readRecurDesc(lowered)}, nil
}

// Describe returns the plan's descriptor with every default resolved, kernels included.
func (p *RecurPlan) Describe() RecurDesc { return p.desc }

// WorkspaceSize returns the bytes that the plan's [Workspace] needs.
func (p *RecurPlan) WorkspaceSize() int { return p.plan.WorkspaceSize() }

// Schedule reads the batch's QOffsets and optional KVLens on the device. A request with no more keys
// than queries is new, and starts from zeros.
func (p *RecurPlan) Schedule(batch Batch, workspace *Workspace, stream Stream) error {
	return p.plan.Schedule(batch, workspace, stream)
}

// Close releases the plan.
func (p *RecurPlan) Close() error { return p.plan.Close() }

// ExplainRecur is [Backend.Explain] for [Backend.NewRecurPlan].
func (b *Backend) ExplainRecur(desc *RecurDesc) ([]KernelInfo, error) {
	return listKernels(b, desc, (*RecurDesc).lower, sys.Attn_recur_kernel_count,
		sys.Attn_recur_kernel_explain)
}
