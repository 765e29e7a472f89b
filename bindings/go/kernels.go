package attn

import "libattn.invalid/attn/internal/sys"

// KernelInfo describes one kernel, with the reasons that it was chosen or rejected.
type KernelInfo struct {
	Phase      Phase
	DeviceType DeviceType
	Priority   int // The highest that fits is chosen.
	Verdict    Verdict
	Built      bool   // This build holds its code for the backend's architecture.
	Name       string // As PlanDesc takes it.
	Reasons    string // Every reason for the verdict, separated by "; ".
}

// Explain says what [Backend.NewPlan] would make of every kernel, even for a plan that none can
// serve. With a nil desc, it says whether each runs on this device at all.
func (b *Backend) Explain(desc *PlanDesc) ([]KernelInfo, error) {
	return listKernels(b, desc, (*PlanDesc).lower, sys.Attn_kernel_count, sys.Attn_kernel_explain)
}

// listKernels explains the kernels of any operation. desc may be nil.
func listKernels[Desc, Lowered any](b *Backend, desc *Desc, lower func(*Desc, *call) Lowered,
	countKernels func(*int32) int,
	explain func(uintptr, Lowered, int, sys.Attn_kernel_info) int) ([]KernelInfo, error) {
	var c call
	defer c.release()
	backend := c.use("backend", b.handle)
	var lowered Lowered
	if desc != nil {
		lowered = lower(desc, &c)
	}
	var count int32
	if err := c.invoke(func() int { return countKernels(&count) }); err != nil {
		return nil, err
	}
	info := alloc(&c, sys.NewAttn_kernel_info, sys.DeleteAttn_kernel_info)
	kernels := make([]KernelInfo, count)
	for i := range kernels {
		err := c.invoke(func() int { return explain(backend, lowered, i, info) })
		if err != nil {
			return nil, err
		}
		kernels[i] = KernelInfo{
			Phase:      Phase(info.GetPhase()),
			DeviceType: DeviceType(info.GetDevice_type()),
			Priority:   info.GetPriority(),
			Verdict:    Verdict(info.GetVerdict()),
			Built:      info.GetBuilt() != 0,
			Name:       info.GetName(),
			Reasons:    info.GetReasons(),
		}
	}
	return kernels, nil
}
