package attn_test

// The gated delta rule, with results that can be worked out by hand.

import (
	"bytes"
	"math"
	"os"
	"slices"
	"testing"

	"libattn.invalid/attn"
)

var recurDesc = attn.RecurDesc{
	VHeads: 1, DimK: 1, DType: attn.F32, MaxRequests: 2, MaxTokens: 3, MaxDraftLen: 2,
	ConvWidth: 4, NormEps: 1e-12,
}

// recurArgs has a draft of two tokens and a request of one. The convolution passes each input of 32
// on, and the decay and beta are 1/2, so a state s becomes s / 4 + 16.
func recurArgs(t *testing.T, plan *attn.RecurPlan, out []float32) attn.RecurArgs {
	t.Helper()
	workspace := attn.HostWorkspace(plan.WorkspaceSize())
	batch := attn.Batch{NumRequests: 2, QOffsets: attn.Host([]int32{0, 2, 3})}
	if err := plan.Schedule(batch, workspace, attn.DefaultStream); err != nil {
		t.Fatal(err)
	}
	inputs, zeros := attn.Host([]float32{32, 32, 32}), attn.Host(make([]float32, 3))
	return attn.RecurArgs{
		Workspace: workspace, NumRequests: 2, NumTokens: 3, Out: attn.Host(out),
		Q: inputs, K: inputs, V: inputs, A: zeros, B: zeros, ALog: zeros, DtBias: zeros,
		ConvWeight: attn.Host([]float32{0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 1}),
		Slots:      attn.Host([]int32{1, 0}), IsDraft: attn.Host([]bool{true, false}),
	}
}

func newState(recurrent, conv []float32) *attn.State {
	return must(cpu().NewState(attn.StateDesc{
		NumSlots: len(recurrent), VHeads: 1, DimK: 1, ConvChannels: 3,
		Recurrent: attn.Host(recurrent), Conv: attn.Host(conv),
	}))
}

func TestRecurStoresADraftApart(t *testing.T) {
	plan := must(cpu().NewRecurPlan(recurDesc))
	recurrent, conv, drafts := []float32{8, 4}, make([]float32, 18), make([]float32, 4)
	out := make([]float32, 3)
	args := recurArgs(t, plan, out)
	args.DraftState = newState(drafts, make([]float32, 36))
	err := plan.Run(newState(recurrent, conv), args, attn.DefaultStream)
	wantClose(t, err, out, []float32{17, 20.25, 18})
	wantClose(t, err, recurrent, []float32{18, 4})
	wantClose(t, err, drafts, []float32{17, 20.25, 0, 0})
	wantClose(t, err, conv[3:12], []float32{0, 0, 0, 32, 32, 32, 0, 0, 0})
}

func TestRecurIsCapturedAndRunsOnce(t *testing.T) {
	plan, recurrent := must(cpu().NewRecurPlan(recurDesc)), []float32{8, 4}
	args, file := recurArgs(t, plan, make([]float32, 3)), attn.CaptureDesc{Path: t.TempDir() + "/call", Tensors: true}
	args.IsDraft = attn.Buffer{}
	batch := attn.Batch{NumRequests: 2, QOffsets: attn.Host([]int32{0, 2, 3})}
	err := plan.RunAndCapture(newState(recurrent, make([]float32, 18)), batch, args, file, 0)
	wantClose(t, err, recurrent, []float32{18, 20.25})
	if !bytes.Contains(must(os.ReadFile(file.Path)), []byte{0, 0, 0x80, 0x40, 0, 0, 0, 0x41}) {
		t.Error("the capture lacks the states 4 and 8")
	}
}

func TestRecurRefusesBadArguments(t *testing.T) {
	plan := must(cpu().NewRecurPlan(recurDesc))
	state := newState(make([]float32, 2), make([]float32, 18))
	args := recurArgs(t, plan, make([]float32, 3))
	wantError(t, plan.Run(nil, args, 0), attn.ErrInvalid, "state is missing")
	args.DraftState = state
	wantError(t, plan.Run(state, args, 0), attn.ErrInvalid, "the state itself")
	args.DraftState, args.IsDraft = nil, attn.Host([]int32{1, 0})
	wantError(t, plan.Run(state, args, 0), attn.ErrInvalid, "must hold bool")
	args.IsDraft, args.Slots = attn.Buffer{}, attn.Host([]int64{0, math.MaxInt64})
	wantError(t, plan.Run(state, args, 0), attn.ErrMetadata, "slot is past the end")
}

func TestRecurPlanDescribesAndExplainsItself(t *testing.T) {
	desc := must(cpu().NewRecurPlan(recurDesc)).Describe()
	if desc.StateDType != attn.F32 || desc.KHeads != 1 || desc.DecodeKernel != "cpu_recur" {
		t.Errorf("got %+v", desc)
	}
	kernels := must(cpu().ExplainRecur(&recurDesc))
	chosen := slices.IndexFunc(kernels, func(k attn.KernelInfo) bool { return k.Verdict == attn.Chosen })
	if chosen < 0 || kernels[chosen].Name != "cpu_recur" {
		t.Errorf("got %+v", kernels)
	}
}
