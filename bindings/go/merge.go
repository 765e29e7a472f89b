package attn

import "libattn.invalid/attn/internal/sys"

// MaxPartials is the most partial results that one merge takes.
const MaxPartials = sys.ATTN_MAX_PARTIALS

// Partial is attention over some of the keys.
type Partial struct {
	// [NumTokens, Heads, Dim].
	Out Buffer
	// [NumTokens, Heads]. A row whose LSE is infinite is empty.
	LSE Buffer
}

func (p *Partial) lower(c *call) sys.Attn_partial {
	s := alloc(c, sys.NewAttn_partial, sys.DeleteAttn_partial)
	c.tensor("out", p.Out, anyType, s.SetOut, s.SetOut_bytes,
		s.SetOut_token_stride, s.SetOut_head_stride)
	s.SetDtype(int(p.Out.dtype))
	c.tensor("lse", p.LSE, F32, s.SetLse, s.SetLse_bytes,
		s.SetLse_token_stride, s.SetLse_head_stride)
	return s
}

// MergeArgs are the arguments of [Backend.Merge]. Out and LSE may be those of a partial.
type MergeArgs struct {
	// Results over disjoint keys: 1 to MaxPartials.
	Partials []Partial
	// Rows of every tensor.
	NumTokens int
	// Heads in a row.
	Heads int
	// Values in a head.
	Dim int
	// [NumTokens, Heads, Dim].
	Out Buffer
	// Optional [NumTokens, Heads].
	LSE Buffer
	// Optional: one scale, or one for each head.
	OutScale Buffer
	// Optional [Heads]. The partials must have run without them.
	Sinks Buffer
}

func (a *MergeArgs) lower(c *call) sys.Attn_merge_args {
	s := alloc(c, sys.NewAttn_merge_args, sys.DeleteAttn_merge_args)
	s.SetNum_tokens(c.int32("num_tokens", a.NumTokens))
	s.SetHeads(c.int32("heads", a.Heads))
	s.SetDim(c.int32("dim", a.Dim))
	c.tensor("out", a.Out, anyType, s.SetOut, s.SetOut_bytes,
		s.SetOut_token_stride, s.SetOut_head_stride)
	s.SetOut_dtype(int(a.Out.dtype))
	c.tensor("lse", a.LSE, F32, s.SetLse, s.SetLse_bytes,
		s.SetLse_token_stride, s.SetLse_head_stride)
	c.array("out_scale", a.OutScale, F32, s.SetOut_scale, s.SetOut_scale_bytes)
	c.array("sinks", a.Sinks, anyType, s.SetSinks, s.SetSinks_bytes)
	s.SetSinks_dtype(int(a.Sinks.dtype))
	partials := alloc(c, func() sys.Attn_partial { return sys.New_partials(int64(len(a.Partials))) },
		sys.Delete_partials)
	for i := range a.Partials {
		sys.Partials_setitem(partials, int64(i), a.Partials[i].lower(c))
	}
	s.SetPartials(partials)
	s.SetNum_partials(c.int32("num_partials", len(a.Partials)))
	return s
}

// Merge combines partial results over disjoint keys into the result over all of them.
func (b *Backend) Merge(args MergeArgs, stream Stream) error {
	c := call{onGPU: b.onGPU()}
	defer c.release()
	backend, lowered := c.use("backend", b.handle), args.lower(&c)
	return c.invoke(func() int { return sys.Attn_merge(backend, lowered, uintptr(stream)) })
}
