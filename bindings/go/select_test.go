package attn_test

// An indexer and token-sparse attention over packed rows.

import (
	"bytes"
	"os"
	"slices"
	"testing"

	"libattn.invalid/attn"
)

var (
	selectDesc = attn.SelectDesc{
		QHeads: 1, Dim: 128, RowFormat: attn.RowPacked132, PageSize: 4,
		MaxRequests: 1, MaxTokens: 1, MaxKVLen: 4, TopK: 2,
	}
	fourKeys = attn.Batch{NumRequests: 1, QOffsets: attn.Host([]int32{0, 1}), KVLens: attn.Host([]int32{4})}
	onePage  = attn.PageTable{Pages: attn.Host([]int32{0}), Columns: 1}
)

func succeed(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// packed returns one page of four rows, each of which repeats one value.
func packed(t *testing.T, format attn.RowFormat, dim int, values [4]float32) *attn.Cache {
	t.Helper()
	cache := must(cpu().NewCache(attn.CacheDesc{
		NumPages: 1, PageSize: 4, KVHeads: 1, DimQK: dim, DimV: min(dim, 512), RowFormat: format,
		K: attn.Host(make([]attn.Float8E4M3, 4*format)),
	}))
	k := make([]float32, 4*dim)
	for i := range k {
		k[i] = values[i/dim]
	}
	args := attn.WriteArgs{NumTokens: 4, Slots: attn.Host([]int32{0, 1, 2, 3}), K: attn.Host(k)}
	succeed(t, cache.Write(args, attn.DefaultStream))
	return cache
}

func repeated[T any](value T, count int) []T {
	values := make([]T, count)
	for i := range values {
		values[i] = value
	}
	return values
}

func selectArgs(t *testing.T, plan *attn.SelectPlan, list []int32) attn.SelectArgs {
	t.Helper()
	const one attn.Float8E4M3 = 0x38
	workspace := attn.HostWorkspace(plan.WorkspaceSize())
	succeed(t, plan.Schedule(fourKeys, workspace, attn.DefaultStream))
	return attn.SelectArgs{
		Workspace: workspace, NumTokens: 1, PageTable: onePage,
		Q: attn.Host(repeated(one, 128)), Weights: attn.Host([]float32{1}), Indices: attn.Host(list),
	}
}

func TestAttentionSeesTheKeysThatTheIndexerLists(t *testing.T) {
	indexer, list := must(cpu().NewSelectPlan(selectDesc)), make([]int32, 2)
	keys := packed(t, attn.RowPacked132, 128, [4]float32{1, 4, -8, 3})
	succeed(t, indexer.Run(keys, selectArgs(t, indexer, list), attn.DefaultStream))
	if !slices.Equal(list, []int32{1, 3}) {
		t.Fatalf("got the list %v", list)
	}

	plan := must(cpu().NewPlan(attn.PlanDesc{
		QHeads: 1, DimQK: 576, DimV: 512, QDType: attn.F32, RowFormat: attn.RowPacked656, PageSize: 4,
		MaxRequests: 1, MaxTokens: 1, MaxKVLen: 4, Scale: 1, TopK: 2, BlockSize: 1,
	}))
	workspace, out := attn.HostWorkspace(plan.WorkspaceSize()), make([]float32, 512)
	succeed(t, plan.Schedule(fourKeys, workspace, attn.DefaultStream))
	err := plan.Run(packed(t, attn.RowPacked656, 576, [4]float32{64, 2, 32, 6}), attn.RunArgs{
		Workspace: workspace, NumTokens: 1, PageTable: onePage,
		Q: attn.Host(make([]float32, 576)), BlockIndices: attn.Host(list), Out: attn.Host(out),
	}, attn.DefaultStream)
	wantClose(t, err, out, repeated[float32](4, 512))
}

func TestOneSoftmaxCoversAWindowAndListedEntries(t *testing.T) {
	plan := must(cpu().NewPlan(attn.PlanDesc{
		QHeads: 1, DimQK: 512, QDType: attn.F32, RowFormat: attn.RowPacked584, PageSize: 4,
		MaxRequests: 1, MaxTokens: 1, MaxKVLen: 4, Causal: true, Window: 1,
		TopK: 2, IndexLens: true, ExtraRatio: 2,
	}))
	workspace, out := attn.HostWorkspace(plan.WorkspaceSize()), make([]float32, 512)
	succeed(t, plan.Schedule(fourKeys, workspace, attn.DefaultStream))
	err := plan.Run(packed(t, attn.RowPacked584, 512, [4]float32{64, 64, 64, 6}), attn.RunArgs{
		Workspace: workspace, NumTokens: 1, PageTable: onePage, ExtraPageTable: onePage,
		ExtraCache: packed(t, attn.RowPacked584, 512, [4]float32{32, 2, 32, 32}),
		Q:          attn.Host(make([]float32, 512)), Out: attn.Host(out),
		BlockIndices: attn.Host([]int32{1, 0}), IndexLens: attn.Host([]int32{1}),
	}, attn.DefaultStream)
	wantClose(t, err, out, repeated[float32](4, 512))
}

func TestSelectIsCaptured(t *testing.T) {
	plan, keys := must(cpu().NewSelectPlan(selectDesc)), packed(t, attn.RowPacked132, 128, [4]float32{1, 4, -8, 3})
	args, file := selectArgs(t, plan, make([]int32, 2)), attn.CaptureDesc{Path: t.TempDir() + "/call", Tensors: true}
	succeed(t, plan.Run(keys, args, 0))
	succeed(t, plan.Capture(keys, fourKeys, args, file, 0))
	if !bytes.Contains(must(os.ReadFile(file.Path)), []byte{1, 0, 0, 0, 3, 0, 0, 0}) {
		t.Error("the capture lacks the list")
	}
}

func TestSelectRefusesBadArguments(t *testing.T) {
	plan, keys := must(cpu().NewSelectPlan(selectDesc)), packed(t, attn.RowPacked132, 128, [4]float32{})
	wantError(t, plan.Run(keys, selectArgs(t, plan, make([]int32, 1)), 0), attn.ErrInvalid, "indices_bytes is 4")
	args := selectArgs(t, plan, make([]int32, 2))
	wantError(t, plan.Run(nil, args, 0), attn.ErrInvalid, "cache is missing")
	args.PageTable.Pages = attn.Host([]int32{7})
	wantError(t, plan.Run(keys, args, 0), attn.ErrMetadata, "page")
	args.Q = attn.Host(make([]float32, 128))
	wantError(t, plan.Run(keys, args, 0), attn.ErrInvalid, "q holds f32, but must hold e4m3")
}

func TestSelectPlanDescribesAndExplainsItself(t *testing.T) {
	desc := selectDesc
	desc.ScoreKind, desc.RowFormat, desc.LastBlocks = attn.ScoreBlockMax, attn.RowPlain, 1
	kernels := must(cpu().ExplainSelect(&desc))
	chosen := slices.IndexFunc(kernels, func(k attn.KernelInfo) bool { return k.Verdict == attn.Chosen })
	if chosen < 0 || kernels[chosen].Name != "cpu_select" {
		t.Errorf("got %+v", kernels)
	}
	got := must(cpu().NewSelectPlan(desc)).Describe()
	desc.QDType, desc.KVDType = attn.BF16, attn.BF16
	desc.MaxQueryLen, desc.BlockSize, desc.Kernel = 1, 4, "cpu_select"
	if got != desc {
		t.Errorf("got %+v, want %+v", got, desc)
	}
}
