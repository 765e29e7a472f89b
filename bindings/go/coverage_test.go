package attn

// These tests fail when the header has a function, struct, field or constant that the package lacks.

import (
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"libattn.invalid/attn/internal/sys"
)

func read(t *testing.T, pattern string, tests bool) string {
	t.Helper()
	paths, _ := filepath.Glob(pattern)
	var all strings.Builder
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		if strings.HasSuffix(path, "_test.go") == tests {
			all.Write(text)
		}
	}
	return all.String()
}

// requireAll checks that user holds prefix and then each name that pattern finds in the
// generated code.
func requireAll(t *testing.T, pattern, user, prefix string) {
	t.Helper()
	generated := read(t, "internal/sys/sys.go", false)
	matches := regexp.MustCompile(pattern).FindAllStringSubmatch(generated, -1)
	if len(matches) == 0 {
		t.Fatalf("nothing matches %s", pattern)
	}
	for _, match := range matches {
		if !regexp.MustCompile(regexp.QuoteMeta(prefix+match[1]) + `\b`).MatchString(user) {
			t.Errorf("%s is not covered", match[1])
		}
	}
}

func TestGeneratedCodeMatchesTheHeader(t *testing.T) {
	if _, err := os.Stat("../generate"); err != nil {
		t.Skip("this copy of the module has no header beside it")
	}
	if output, err := exec.Command("../generate", "--check", "go").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
}

func TestEveryFunctionAndStructIsUsed(t *testing.T) {
	requireAll(t, `(?m)^func ((?:New)?Attn_\w+)`, read(t, "*.go", false), "sys.")
	requireAll(t, `(?m)^type (Attn_\w+) interface`, read(t, "coverage_test.go", true), "sys.")
}

func TestEveryConstantHasItsValue(t *testing.T) {
	requireAll(t, `(?m)^(?:var|const) (ATTN_\w+)`, read(t, "coverage_test.go", true), "sys.")
	major, minor, patch := Version()
	for i, pair := range [][2]any{
		{major, sys.ATTN_VERSION_MAJOR}, {minor, sys.ATTN_VERSION_MINOR},
		{patch, sys.ATTN_VERSION_PATCH}, {sys.Attn_version(), sys.ATTN_VERSION},
		{MaxPartials, sys.ATTN_MAX_PARTIALS},
		{Status(0), sys.ATTN_OK}, {ErrInvalid, sys.ATTN_ERROR_INVALID},
		{ErrUnsupported, sys.ATTN_ERROR_UNSUPPORTED}, {ErrDevice, sys.ATTN_ERROR_DEVICE},
		{ErrMetadata, sys.ATTN_ERROR_METADATA}, {ErrOutOfMemory, sys.ATTN_ERROR_OUT_OF_MEMORY},
		{ErrInternal, sys.ATTN_ERROR_INTERNAL}, {ErrFile, sys.ATTN_ERROR_FILE},
		{FaultKind(0), sys.ATTN_FAULT_NONE}, {FaultOffsets, sys.ATTN_FAULT_OFFSETS},
		{FaultQueryLen, sys.ATTN_FAULT_QUERY_LEN}, {FaultKVLen, sys.ATTN_FAULT_KV_LEN},
		{FaultPage, sys.ATTN_FAULT_PAGE}, {FaultSlot, sys.ATTN_FAULT_SLOT},
		{FaultPosition, sys.ATTN_FAULT_POSITION}, {FaultMask, sys.ATTN_FAULT_MASK},
		{FaultBlock, sys.ATTN_FAULT_BLOCK}, {FaultPrefix, sys.ATTN_FAULT_PREFIX},
		{FaultWorkspace, sys.ATTN_FAULT_WORKSPACE}, {FaultDraft, sys.ATTN_FAULT_DRAFT},
		{DType(0), sys.ATTN_DTYPE_DEFAULT}, {BF16, sys.ATTN_DTYPE_BF16}, {F16, sys.ATTN_DTYPE_F16},
		{F32, sys.ATTN_DTYPE_F32}, {E4M3, sys.ATTN_DTYPE_E4M3}, {E4M3FNUZ, sys.ATTN_DTYPE_E4M3FNUZ},
		{I32, sys.ATTN_DTYPE_I32}, {I64, sys.ATTN_DTYPE_I64},
		{Auto, sys.ATTN_DEVICE_AUTO}, {CPU, sys.ATTN_DEVICE_CPU}, {CUDA, sys.ATTN_DEVICE_CUDA},
		{HIP, sys.ATTN_DEVICE_HIP},
		{RowPlain, sys.ATTN_ROW_PLAIN}, {RowPacked656, sys.ATTN_ROW_PACKED_656},
		{RowPacked584, sys.ATTN_ROW_PACKED_584}, {RowPacked132, sys.ATTN_ROW_PACKED_132},
		{ScoreReluSum, sys.ATTN_SCORE_RELU_SUM}, {ScoreBlockMax, sys.ATTN_SCORE_BLOCK_MAX},
		{RotaryNone, sys.ATTN_ROTARY_NONE}, {RotaryHalves, sys.ATTN_ROTARY_HALVES},
		{RotaryInterleaved, sys.ATTN_ROTARY_INTERLEAVED},
		{NormNone, sys.ATTN_NORM_NONE}, {NormPlain, sys.ATTN_NORM_PLAIN},
		{NormWeight, sys.ATTN_NORM_WEIGHT}, {NormOnePlusWeight, sys.ATTN_NORM_ONE_PLUS_WEIGHT},
		{Decode, sys.ATTN_PHASE_DECODE}, {Prefill, sys.ATTN_PHASE_PREFILL},
		{Usable, sys.ATTN_VERDICT_USABLE}, {Chosen, sys.ATTN_VERDICT_CHOSEN},
		{Rejected, sys.ATTN_VERDICT_REJECTED},
	} {
		if got, want := reflect.ValueOf(pair[0]).Int(), pair[1].(int); int(got) != want {
			t.Errorf("pair %d: %T is %d, but the header says %d", i, pair[0], got, want)
		}
	}
}

// fields returns the names of a generated struct's getters, less "Get".
func fields(generated reflect.Type) (names []string) {
	for i := range generated.NumMethod() {
		name, ok := strings.CutPrefix(generated.Method(i).Name, "Get")
		if ok && !strings.HasPrefix(name, "Reserved") {
			names = append(names, name)
		}
	}
	return names
}

// goField finds the field that has a C field's name.
func goField(value reflect.Value, name string) reflect.Value {
	return value.FieldByNameFunc(func(field string) bool {
		return strings.EqualFold(field, strings.ReplaceAll(name, "_", ""))
	})
}

func TestEveryResultFieldIsRead(t *testing.T) {
	source := read(t, "*.go", false)
	for generated, result := range map[reflect.Type]any{
		reflect.TypeFor[sys.Attn_fault]():       Fault{},
		reflect.TypeFor[sys.Attn_device_info](): DeviceInfo{},
		reflect.TypeFor[sys.Attn_kernel_info](): KernelInfo{},
	} {
		for _, name := range fields(generated) {
			held := goField(reflect.ValueOf(result), name).IsValid()
			if name != "Struct_size" && !(held && strings.Contains(source, ".Get"+name+"()")) {
				t.Errorf("%T lacks %s", result, name)
			}
		}
	}
}

// fill gives every field a value that is not zero, and that no other number or buffer has.
func fill(value reflect.Value, next *int) {
	*next += 4
	n := int64(*next)
	switch field := value.Addr().Interface().(type) {
	case *Buffer:
		*field = Device[float32](uintptr(n), *next).WithStrides(Strides{n + 1, n + 2, n + 3})
	case **Workspace:
		*field = DeviceWorkspace(uintptr(n), *next)
	case **Cache:
		*field = &Cache{handle: newHandle(uintptr(n), func(uintptr) int { return sys.ATTN_OK })}
	case **State:
		*field = &State{handle: newHandle(uintptr(n), func(uintptr) int { return sys.ATTN_OK })}
	case *[]Partial:
		*field = make([]Partial, 1)
	case *[3]int:
		*field = [3]int{*next, *next + 1, *next + 2}
	case *bool:
		*field = true
	case *float32:
		*field = float32(n)
	case *string:
		*field = "name"
	default:
		if value.CanInt() {
			value.SetInt(n)
			return
		}
		for i := range value.NumField() {
			fill(value.Field(i), next)
		}
	}
}

// expected returns the value of a C field that stands for a number or for part of a buffer.
func expected(args reflect.Value, name string) (any, bool) {
	if field := goField(args, name); field.CanInt() {
		return field.Int(), true
	} else if field.CanFloat() {
		return field.Float(), true
	}
	parts := regexp.MustCompile(`^(.*?)(_bytes|_(?:page|token|head)_stride)?$`).FindStringSubmatch(name)
	if field := goField(args, parts[1]); field.IsValid() && field.Type() == reflect.TypeFor[Buffer]() {
		b := field.Interface().(Buffer)
		return map[string]any{"": b.device, "_bytes": b.bytes, "_page_stride": b.strides.Page,
			"_token_stride": b.strides.Token, "_head_stride": b.strides.Head}[parts[2]], true
	}
	return nil, false
}

func checkLowering[Args, Generated any](t *testing.T, lower func(*Args, *call) Generated) {
	t.Helper()
	var args Args
	var c call // Its complaints about types and strides do not stop the lowering.
	defer c.release()
	fill(reflect.ValueOf(&args).Elem(), new(int))
	lowered := reflect.ValueOf(lower(&args, &c))
	for _, name := range fields(reflect.TypeFor[Generated]()) {
		got := lowered.MethodByName("Get" + name).Call(nil)[0]
		if got.Kind() == reflect.Interface {
			got = got.Elem()
		}
		want, known := expected(reflect.ValueOf(args), name)
		if got.IsZero() || known && !got.Equal(reflect.ValueOf(want).Convert(got.Type())) {
			t.Errorf("%T gives %s the value %v", args, name, got)
		}
	}
}

func TestEveryArgumentFieldReachesC(t *testing.T) {
	checkLowering[BackendDesc, sys.Attn_backend_desc](t, (*BackendDesc).lower)
	checkLowering[CacheDesc, sys.Attn_cache_desc](t, (*CacheDesc).lower)
	checkLowering[PageTable, sys.Attn_page_table](t, (*PageTable).lower)
	checkLowering[WriteArgs, sys.Attn_write_args](t, (*WriteArgs).lower)
	checkLowering[GatherArgs, sys.Attn_gather_args](t, (*GatherArgs).lower)
	checkLowering[CopyArgs, sys.Attn_copy_args](t, (*CopyArgs).lower)
	checkLowering[PlanDesc, sys.Attn_plan_desc](t, (*PlanDesc).lower)
	checkLowering[Batch, sys.Attn_batch](t, (*Batch).lower)
	checkLowering[CaptureDesc, sys.Attn_capture_desc](t, (*CaptureDesc).lower)
	checkLowering[Partial, sys.Attn_partial](t, (*Partial).lower)
	checkLowering[MergeArgs, sys.Attn_merge_args](t, (*MergeArgs).lower)
	checkLowering(t, func(a *RunArgs, c *call) sys.Attn_run_args {
		return a.lower(c, &Plan{}, a.Workspace.memory.device)
	})
	checkLowering[SelectDesc, sys.Attn_select_desc](t, (*SelectDesc).lower)
	checkLowering(t, func(a *SelectArgs, c *call) sys.Attn_select_args {
		return a.lower(c, F32, a.Workspace.memory.device)
	})
	checkLowering[StateDesc, sys.Attn_state_desc](t, (*StateDesc).lower)
	checkLowering[RecurDesc, sys.Attn_recur_desc](t, (*RecurDesc).lower)
	checkLowering(t, func(a *RecurArgs, c *call) sys.Attn_recur_args {
		return a.lower(c, F32, a.Workspace.memory.device)
	})
}

func TestEveryPlanFieldIsReadBack(t *testing.T) {
	var desc PlanDesc
	var c call
	defer c.release()
	fill(reflect.ValueOf(&desc).Elem(), new(int))
	if got := readPlanDesc(desc.lower(&c)); got != desc {
		t.Errorf("got %+v, want %+v", got, desc)
	}
	var indexer SelectDesc
	fill(reflect.ValueOf(&indexer).Elem(), new(int))
	if got := readSelectDesc(indexer.lower(&c)); got != indexer {
		t.Errorf("got %+v, want %+v", got, indexer)
	}
	var recur RecurDesc
	fill(reflect.ValueOf(&recur).Elem(), new(int))
	if got := readRecurDesc(recur.lower(&c)); got != recur {
		t.Errorf("got %+v, want %+v", got, recur)
	}
}
