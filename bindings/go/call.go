package attn

import (
	"math"
	"runtime"
	"slices"
	"strings"
	"unsafe"
)

// call builds the arguments of one C call, and holds what they need until release. It checks what
// the library cannot: where a buffer lives, its element type, and that an int fits its field.
type call struct {
	onGPU    bool
	pins     runtime.Pinner
	cleanups []func()
	used     []*handle
	err      error // The first bad argument.
}

// anyType is the wanted type of a buffer that tells the library its own.
const anyType DType = 0

func (c *call) release() {
	for _, cleanup := range c.cleanups {
		cleanup()
	}
	c.pins.Unpin()
}

// invoke makes the C call, unless an argument was bad.
func (c *call) invoke(function func() int) error {
	if c.err != nil {
		return c.err
	}
	return check(function)
}

func (c *call) fail(format string, args ...any) {
	if c.err == nil {
		c.err = invalid(format, args...)
	}
}

// alloc makes a C struct that lasts until release.
func alloc[T any](c *call, create func() T, destroy func(T)) T {
	value := create()
	c.cleanups = append(c.cleanups, func() { destroy(value) })
	return value
}

// use keeps a handle open until release.
func (c *call) use(name string, h *handle) uintptr {
	if h == nil {
		c.fail("%s is missing", name)
		return 0
	}
	// A second lock would wait for a Close that waits for the first.
	if slices.Contains(c.used, h) {
		return h.address
	}
	c.used = append(c.used, h)
	h.mu.RLock()
	c.cleanups = append(c.cleanups, h.mu.RUnlock)
	if h.destroy == nil {
		c.fail("%s is closed", name)
	}
	return h.address
}

// keepPins gives the call's pins to h, whose earlier ones go at release.
func (c *call) keepPins(h *handle) { h.pins, c.pins = c.pins, h.pins }

func (c *call) pin(pointer unsafe.Pointer) uintptr {
	c.pins.Pin(pointer)
	return uintptr(pointer)
}

func (c *call) int32(name string, value int) int {
	if value < math.MinInt32 || value > math.MaxInt32 {
		c.fail("%s is %d, which does not fit in 32 bits", name, value)
	}
	return value
}

// text returns a C string, or NULL for an empty one.
func (c *call) text(name, value string) uintptr {
	if value == "" {
		return 0
	}
	if strings.Contains(value, "\x00") {
		c.fail("%s holds a NUL byte", name)
	}
	return c.pin(unsafe.Pointer(&append([]byte(value), 0)[0]))
}

// address checks a buffer that is present.
func (c *call) address(name string, b Buffer, dtype DType) uintptr {
	if dtype != anyType && b.dtype != dtype {
		c.fail("%s holds %v, but must hold %v", name, b.dtype, dtype)
	}
	if b.host == nil {
		if b.device == 0 && b.bytes != 0 {
			c.fail("%s has %d bytes at address 0", name, b.bytes)
		}
		return b.device
	}
	if c.onGPU {
		c.fail("%s is host memory, but the backend is a GPU: wrap device memory with Device", name)
	}
	return c.pin(b.host)
}

// pages sets a cache's K or V.
func (c *call) pages(name string, b Buffer, dtype DType, address func(uintptr), bytes func(uint64),
	pageStride, tokenStride, headStride func(int64)) {
	if b.absent() {
		return
	}
	pageStride(b.strides.Page)
	b.strides.Page = 0
	c.tensor(name, b, dtype, address, bytes, tokenStride, headStride)
}

// tensor sets a buffer with token and head strides.
func (c *call) tensor(name string, b Buffer, dtype DType, address func(uintptr), bytes func(uint64),
	tokenStride, headStride func(int64)) {
	if b.absent() {
		return
	}
	if b.strides.Page != 0 {
		c.fail("%s takes no page stride", name)
	}
	tokenStride(b.strides.Token)
	headStride(b.strides.Head)
	c.array(name, b.WithStrides(Strides{}), dtype, address, bytes)
}

// array sets a packed buffer.
func (c *call) array(name string, b Buffer, dtype DType, address func(uintptr), bytes func(uint64)) {
	if b.absent() {
		return
	}
	if b.strides != (Strides{}) {
		c.fail("%s takes no strides", name)
	}
	address(c.address(name, b, dtype))
	bytes(b.bytes)
}

// status returns the address of a status record, or NULL.
func (c *call) status(b Buffer) uintptr {
	if b.absent() {
		return 0
	}
	if b.bytes == 0 {
		c.fail("status is empty, but must hold one uint64")
	}
	return c.address("status", b, I64)
}

func flag(set bool) int {
	if set {
		return 1
	}
	return 0
}
