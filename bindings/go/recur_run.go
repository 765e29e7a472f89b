package attn

import "libattn.invalid/attn/internal/sys"

// RecurArgs are the arguments of [RecurPlan.Run].
type RecurArgs struct {
	// Holds the schedule.
	Workspace *Workspace
	// Rows of Slots and of the drafts' arrays.
	NumRequests int
	// Rows of Q, K, V, A, B and Out.
	NumTokens int
	// Leaves the rows from the last query offset on untouched.
	KeepPadding bool
	// [NumTokens, KHeads, DimK].
	Q Buffer
	// [NumTokens, KHeads, DimK].
	K Buffer
	// [NumTokens, VHeads, DimV].
	V Buffer
	// [NumTokens, VHeads], or with ChannelGates [NumTokens, VHeads, DimK].
	A Buffer
	// [NumTokens, VHeads].
	B Buffer
	// [NumTokens, VHeads, DimV].
	Out Buffer
	// [VHeads].
	ALog Buffer
	// [VHeads], or with ChannelGates [VHeads, DimK].
	DtBias Buffer
	// [channels, ConvWidth], for plans with ConvWidth.
	ConvWeight Buffer
	// [NumRequests], or with Accepted [NumRequests, MaxDraftLen].
	Slots Buffer
	// Between the rows of Slots. 0: packed.
	SlotsStride int64
	// Optional: drafts store in it, and leave their own slots as they are.
	DraftState *State
	// For drafts in columns, [NumRequests]: the tokens that the previous step accepted.
	Accepted Buffer
	// Optional with a draft state, [NumRequests, MaxDraftLen]: the token that each follows.
	Parents Buffer
	// Optional [NumRequests] of bool, in a call with drafts: which requests are drafts. Default: all.
	IsDraft Buffer
	// Optional: one uint64, zeroed, where bad metadata is reported. See CheckStatus.
	Status Buffer
}

func (a *RecurArgs) lower(c *call, dtype DType, workspace uintptr) sys.Attn_recur_args {
	s := alloc(c, sys.NewAttn_recur_args, sys.DeleteAttn_recur_args)
	s.SetNum_requests(c.int32("num_requests", a.NumRequests))
	s.SetNum_tokens(c.int32("num_tokens", a.NumTokens))
	s.SetKeep_padding(flag(a.KeepPadding))
	c.tensor("q", a.Q, dtype, s.SetQ, s.SetQ_bytes, s.SetQ_token_stride, s.SetQ_head_stride)
	c.tensor("k", a.K, dtype, s.SetK, s.SetK_bytes, s.SetK_token_stride, s.SetK_head_stride)
	c.tensor("v", a.V, dtype, s.SetV, s.SetV_bytes, s.SetV_token_stride, s.SetV_head_stride)
	c.tensor("a", a.A, dtype, s.SetA, s.SetA_bytes, s.SetA_token_stride, s.SetA_head_stride)
	c.tensor("b", a.B, dtype, s.SetB, s.SetB_bytes, s.SetB_token_stride, s.SetB_head_stride)
	c.tensor("out", a.Out, dtype, s.SetOut, s.SetOut_bytes, s.SetOut_token_stride, s.SetOut_head_stride)
	c.array("a_log", a.ALog, anyType, s.SetA_log, s.SetA_log_bytes)
	s.SetA_log_dtype(int(a.ALog.dtype))
	c.array("dt_bias", a.DtBias, anyType, s.SetDt_bias, s.SetDt_bias_bytes)
	s.SetDt_bias_dtype(int(a.DtBias.dtype))
	c.array("conv_weight", a.ConvWeight, anyType, s.SetConv_weight, s.SetConv_weight_bytes)
	s.SetConv_weight_dtype(int(a.ConvWeight.dtype))
	c.array("slots", a.Slots, anyType, s.SetSlots, s.SetSlots_bytes)
	s.SetSlots_dtype(int(a.Slots.dtype))
	s.SetSlots_stride(a.SlotsStride)
	if a.DraftState != nil {
		s.SetDraft_state(c.use("draft_state", a.DraftState.handle))
	}
	c.array("accepted", a.Accepted, I32, s.SetAccepted, s.SetAccepted_bytes)
	c.array("parents", a.Parents, I32, s.SetParents, s.SetParents_bytes)
	c.array("is_draft", a.IsDraft, boolType, s.SetIs_draft, s.SetIs_draft_bytes)
	s.SetStatus(c.status(a.Status))
	s.SetWorkspace(workspace)
	s.SetWorkspace_bytes(a.Workspace.memory.bytes)
	return s
}

// Run computes one layer for the scheduled batch, and updates state.
func (p *RecurPlan) Run(state *State, args RecurArgs, stream Stream) error {
	return p.run(state, args, func(c *call, plan, slots uintptr, lowered sys.Attn_recur_args) error {
		return c.invoke(func() int { return sys.Attn_recur(plan, slots, lowered, uintptr(stream)) })
	})
}

// RunAndCapture is [RecurPlan.Run], and also writes the call, its batch and the state before and
// after it to a file, for attn replay. It waits for the stream.
func (p *RecurPlan) RunAndCapture(state *State, batch Batch, args RecurArgs, desc CaptureDesc, stream Stream) error {
	return p.run(state, args, func(c *call, plan, slots uintptr, lowered sys.Attn_recur_args) error {
		requests, file := batch.lower(c), desc.lower(c)
		return c.invoke(func() int {
			return sys.Attn_recur_and_capture(plan, slots, requests, lowered, file, uintptr(stream))
		})
	})
}

func (p *RecurPlan) run(state *State, args RecurArgs, launch func(*call, uintptr, uintptr, sys.Attn_recur_args) error) error {
	c := call{onGPU: p.plan.onGPU}
	defer c.release()
	memory, err := args.Workspace.follow(&c)
	if err != nil {
		return err
	}
	if state == nil {
		return invalid("state is missing")
	}
	if args.DraftState != nil && args.DraftState.handle == state.handle {
		return invalid("draft_state is the state itself, but needs memory of its own")
	}
	plan, slots := c.use("plan", p.plan.handle), c.use("state", state.handle)
	return launch(&c, plan, slots, args.lower(&c, p.desc.DType, memory))
}
