package attn

import "fmt"

// DType is the type of a buffer's elements. Zero is the default of the field that holds it.
type DType int

// The element types.
const (
	BF16 DType = iota + 1
	F16
	F32
	E4M3     // OCP FP8, whose largest value is 448.
	E4M3FNUZ // AMD gfx942 FP8, whose largest value is 240.
	I32
	I64
)

func (d DType) String() string {
	if d == boolType {
		return "bool"
	}
	return name(d, "default", "bf16", "f16", "f32", "e4m3", "e4m3fnuz", "i32", "i64")
}

// DeviceType is a kind of device.
type DeviceType int

// The kinds of device.
const (
	Auto DeviceType = iota // A GPU that this build has kernels for, or else the CPU.
	CPU
	CUDA
	HIP
)

func (d DeviceType) String() string { return name(d, "auto", "cpu", "cuda", "hip") }

// RowFormat says how a cache stores a token. Packed rows are e4m3 with scales of their own, and the
// value of such a format is its bytes for a token.
type RowFormat int

// The formats.
const (
	RowPlain     RowFormat = 0
	RowPacked656 RowFormat = 656 // DeepSeek V3.2, GLM-5: DimQK is 576, or 512 without a RoPE part.
	RowPacked584 RowFormat = 584 // DeepSeek V4: DimQK is 512.
	RowPacked132 RowFormat = 132 // An indexer's keys of 128 values.
)

// ScoreKind says how the query at position p scores its candidates.
type ScoreKind int

// The kinds of score.
const (
	// The lightning indexer. Entry e < floor((p + 1) / Ratio) scores the sum over the heads of their
	// weight times max(q . k, 0). A token gets one list.
	ScoreReluSum ScoreKind = iota
	// MiniMax M3. A block scores the largest q . k over its keys j <= p. A token gets a list for each
	// head.
	ScoreBlockMax
)

func (s ScoreKind) String() string { return name(s, "relu_sum", "block_max") }

// Rotary says which values RoPE pairs.
type Rotary int

// The pairings.
const (
	RotaryNone        Rotary = iota
	RotaryHalves             // Value i with value i + RotaryDim/2 (NeoX, Llama).
	RotaryInterleaved        // Value 2i with value 2i + 1 (GPT-J).
)

func (r Rotary) String() string { return name(r, "none", "halves", "interleaved") }

// Norm is an RMS norm of each head: rms(x) = x / sqrt(mean(x^2) + NormEps), in fp32.
type Norm int

// The norms.
const (
	NormNone          Norm = iota
	NormPlain              // rms(x)
	NormWeight             // rms(x) * w (Qwen3, Gemma 4, MLA)
	NormOnePlusWeight      // rms(x) * (1 + w) (Gemma 3, Qwen3.5)
)

func (n Norm) String() string { return name(n, "none", "plain", "weight", "one_plus_weight") }

// Phase says which requests a kernel serves.
type Phase int

// The phases.
const (
	Decode Phase = iota + 1
	Prefill
)

func (p Phase) String() string { return name(p, "none", "decode", "prefill") }

// Verdict is what a plan makes of a kernel.
type Verdict int

// The verdicts.
const (
	Usable Verdict = iota // It could serve, but another is preferred or none is needed.
	Chosen
	Rejected
)

func (v Verdict) String() string { return name(v, "usable", "chosen", "rejected") }

// FaultKind says what was wrong with metadata in device memory.
type FaultKind int

// The faults.
const (
	FaultOffsets   FaultKind = iota + 1 // Offsets are negative, decrease, or pass their tensor's end.
	FaultQueryLen                       // A request has more queries than MaxQueryLen.
	FaultKVLen                          // A KV length is negative, or more than MaxKVLen or its keys.
	FaultPage                           // A page id is out of range, or a key has no page.
	FaultSlot                           // A slot is past the end of the cache or the state.
	FaultPosition                       // A position is outside the rotary table.
	FaultMask                           // A tree length, tree position or span list is out of range.
	FaultBlock                          // A block index is below -1.
	FaultPrefix                         // Prefix groups are out of range or out of order.
	FaultWorkspace                      // The workspace was last scheduled by another plan, or never.
	FaultDraft                          // A draft's length, accepted count or parent is out of range.
)

func (f FaultKind) String() string {
	return name(f, "none", "offsets", "query_len", "kv_len", "page", "slot", "position", "mask",
		"block", "prefix", "workspace", "draft")
}

func name[T ~int](value T, names ...string) string {
	if value < 0 || int(value) >= len(names) {
		return fmt.Sprintf("%T(%d)", value, int(value))
	}
	return names[value]
}
