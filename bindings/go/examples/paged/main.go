// Paged prefills two prompts into a paged cache, decodes, and checks every result. It uses an NVIDIA
// GPU if there is one, and otherwise the CPU.
package main

import (
	"flag"
	"fmt"
	"log"

	"libattn.invalid/attn"
)

func main() {
	name := flag.String("device", "auto", "auto, cpu or cuda")
	flag.Parse()
	gpus, err := attn.DeviceCount(attn.CUDA)
	switch {
	case err != nil:
	case *name == "cuda", *name == "auto" && gpus > 0:
		err = run(attn.CUDA)
	case *name == "cpu", *name == "auto":
		err = run(attn.CPU)
	default:
		err = fmt.Errorf("-device is %q, but must be auto, cpu or cuda", *name)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func run(device attn.DeviceType) error {
	backend, err := attn.NewBackend(attn.BackendDesc{DeviceType: device})
	if err != nil {
		return err
	}
	defer backend.Close()
	mem := openMemory(device)
	defer mem.close()

	plan, err := backend.NewPlan(attn.PlanDesc{
		QHeads: qHeads, KVHeads: kvHeads, DimQK: dim, PageSize: pageSize, Causal: true,
		MaxRequests: requests, MaxTokens: requests * promptLen, MaxKVLen: maxLen,
	})
	if err != nil {
		return err
	}
	defer plan.Close()
	workspace := mem.workspace(plan.WorkspaceSize())
	defer workspace.Close()

	cache, err := backend.NewCache(attn.CacheDesc{
		NumPages: len(pageTable), PageSize: pageSize, KVHeads: kvHeads, DimQK: dim,
		K: place(mem, make([]attn.BFloat16, requests*maxLen*kvHeads*dim)),
		V: place(mem, make([]attn.BFloat16, requests*maxLen*kvHeads*dim)),
	})
	if err != nil {
		return err
	}
	defer cache.Close()

	worst := 0.0
	for first, end := 0, promptLen; end <= maxLen; first, end = end, end+1 {
		in := newInputs(first, end)
		out, err := step(mem, plan, workspace, cache, in)
		if err != nil {
			return err
		}
		worst = max(worst, in.largestError(out))
		if !(worst < 5e-3) {
			return fmt.Errorf("positions %d to %d: relative error %.1e", first, end-1, worst)
		}
	}
	fmt.Printf("%s: a prefill and %d decode steps, largest error %.1e\n",
		backend.Info().Name, maxLen-promptLen, worst)
	return nil
}

func step(mem *memory, plan *attn.Plan, workspace *attn.Workspace, cache *attn.Cache,
	in *inputs) ([]attn.BFloat16, error) {
	out, record := make([]attn.BFloat16, len(in.q)), []uint64{0}
	status := place(mem, record)

	err := plan.Schedule(attn.Batch{
		NumRequests: requests,
		QOffsets:    place(mem, in.qOffsets),
		KVLens:      place(mem, in.kvLens),
		Status:      status,
	}, workspace, attn.DefaultStream)
	if err != nil {
		return nil, err
	}

	// A model repeats the write and the run for each layer.
	err = cache.Write(attn.WriteArgs{
		NumTokens: len(in.slots),
		Slots:     place(mem, in.slots),
		K:         place(mem, in.k),
		V:         place(mem, in.v),
		Status:    status,
	}, attn.DefaultStream)
	if err != nil {
		return nil, err
	}
	err = plan.Run(cache, attn.RunArgs{
		Workspace: workspace,
		NumTokens: len(in.slots),
		PageTable: attn.PageTable{Pages: place(mem, pageTable), Columns: maxLen / pageSize},
		Q:         place(mem, in.q),
		Out:       place(mem, out),
		Status:    status,
	}, attn.DefaultStream)
	if err != nil {
		return nil, err
	}

	fetch(mem, out)
	fetch(mem, record)
	return out, attn.CheckStatus(record[0])
}
