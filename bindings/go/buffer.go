package attn

import "unsafe"

// The bits of the floating-point types that Go lacks.
type (
	BFloat16       uint16
	Float16        uint16
	Float8E4M3     uint8
	Float8E4M3FNUZ uint8
)

// Element is a type whose slices can be buffers. uint32 is for tree masks, and counts as [I32];
// uint64 is for status records, and counts as [I64]; bool is for [RecurArgs.IsDraft].
type Element interface {
	BFloat16 | Float16 | float32 | Float8E4M3 | Float8E4M3FNUZ | int32 | int64 | uint32 | uint64 |
		bool
}

// boolType is the type of a buffer of bool, which the library has no name for.
const boolType DType = -1

// Strides count elements. All 0 means packed; otherwise a stride of 0 broadcasts. Only a cache's K
// and V have a page stride.
type Strides struct {
	Page, Token, Head int64
}

// Buffer is the caller's memory, with its size, element type and strides. The zero value is an
// absent buffer.
type Buffer struct {
	host    unsafe.Pointer
	device  uintptr
	bytes   uint64
	dtype   DType
	strides Strides
}

// Host wraps a slice for a CPU backend, without a copy. A nil slice is an absent buffer.
func Host[T Element](values []T) Buffer {
	if values == nil {
		return Buffer{}
	}
	buffer := Device[T](0, len(values))
	buffer.host = unsafe.Pointer(unsafe.SliceData(values))
	return buffer
}

// Device wraps length elements at an address on the backend's device. Nothing can check that they
// exist: they must stay allocated until all work that uses them is done.
func Device[T Element](address uintptr, length int) Buffer {
	var element T
	bytes := uint64(max(length, 0)) * uint64(unsafe.Sizeof(element))
	return Buffer{device: address, bytes: bytes, dtype: dtypeOf(element)}
}

// WithStrides returns the same memory in another layout. Calls check that it stays in bounds.
func (b Buffer) WithStrides(strides Strides) Buffer {
	b.strides = strides
	return b
}

func (b Buffer) absent() bool { return b.host == nil && b.device == 0 && b.bytes == 0 }

func dtypeOf[T Element](element T) DType {
	switch any(element).(type) {
	case BFloat16:
		return BF16
	case Float16:
		return F16
	case float32:
		return F32
	case Float8E4M3:
		return E4M3
	case Float8E4M3FNUZ:
		return E4M3FNUZ
	case int32, uint32:
		return I32
	case bool:
		return boolType
	default:
		return I64
	}
}

// Stream is the cudaStream_t or hipStream_t on which a call enqueues its kernels. The CPU ignores
// it, and works at once.
type Stream uintptr

// DefaultStream is the device's default stream.
const DefaultStream Stream = 0
