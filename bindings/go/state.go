package attn

import "libattn.invalid/attn/internal/sys"

// StateDesc gives the memory and shape of a [State]. Strides count elements, and a part whose
// strides are all 0 is packed.
type StateDesc struct {
	// Slots in the state.
	NumSlots int
	// Slots below it are skipped, as negative ones always are.
	FirstSlot int
	// Value heads.
	VHeads int
	// Values in a head of q and k.
	DimK int
	// Values in a head of v. 0: DimK.
	DimV int
	// [NumSlots, VHeads, DimV, DimK]. A head is packed.
	Recurrent Buffer
	// Its strides.
	RecurrentSlotStride, RecurrentHeadStride int64
	// Optional [NumSlots, ConvRows, ConvChannels]: the last inputs, oldest first.
	Conv Buffer
	// 0: 3. Drafts in columns need 2 + MaxDraftLen.
	ConvRows int
	// All of q, k and v.
	ConvChannels int
	// The strides of Conv.
	ConvSlotStride, ConvRowStride, ConvChannelStride int64
}

func (d *StateDesc) lower(c *call) sys.Attn_state_desc {
	s := alloc(c, sys.NewAttn_state_desc, sys.DeleteAttn_state_desc)
	s.SetNum_slots(c.int32("num_slots", d.NumSlots))
	s.SetFirst_slot(c.int32("first_slot", d.FirstSlot))
	s.SetV_heads(c.int32("v_heads", d.VHeads))
	s.SetDim_k(c.int32("dim_k", d.DimK))
	s.SetDim_v(c.int32("dim_v", d.DimV))
	c.array("recurrent", d.Recurrent, anyType, s.SetRecurrent, s.SetRecurrent_bytes)
	s.SetRecurrent_dtype(int(d.Recurrent.dtype))
	s.SetRecurrent_slot_stride(d.RecurrentSlotStride)
	s.SetRecurrent_head_stride(d.RecurrentHeadStride)
	c.array("conv", d.Conv, anyType, s.SetConv, s.SetConv_bytes)
	s.SetConv_dtype(int(d.Conv.dtype))
	s.SetConv_rows(c.int32("conv_rows", d.ConvRows))
	s.SetConv_channels(c.int32("conv_channels", d.ConvChannels))
	s.SetConv_slot_stride(d.ConvSlotStride)
	s.SetConv_row_stride(d.ConvRowStride)
	s.SetConv_channel_stride(d.ConvChannelStride)
	return s
}

// State is a view of what a linear-attention layer remembers of its requests. It keeps that host
// memory alive.
type State struct{ handle *handle }

// NewState makes a view of the caller's slots.
func (b *Backend) NewState(desc StateDesc) (*State, error) {
	c := call{onGPU: b.onGPU()}
	defer c.release()
	backend, lowered := c.use("backend", b.handle), desc.lower(&c)
	var address uintptr
	err := c.invoke(func() int { return sys.Attn_state_create(backend, lowered, &address) })
	if err != nil {
		return nil, err
	}
	state := &State{handle: newHandle(address, sys.Attn_state_destroy)}
	c.keepPins(state.handle)
	return state, nil
}

// Close releases the view. It frees no device memory.
func (s *State) Close() error { return s.handle.close() }
