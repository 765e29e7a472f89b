package attn

import (
	"runtime"
	"sync"
)

// handle owns a C object, and the pins on the Go memory that the object points at.
type handle struct {
	mu      sync.RWMutex // Calls share it, and close excludes them.
	address uintptr
	destroy func(uintptr) int // nil once closed.
	pins    runtime.Pinner
}

func newHandle(address uintptr, destroy func(uintptr) int) *handle {
	h := &handle{address: address, destroy: destroy}
	// The runtime panics when it collects a Pinner that still has pins.
	runtime.SetFinalizer(h, (*handle).close)
	return h
}

func (h *handle) close() error {
	if h == nil {
		return nil
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	destroy := h.destroy
	if destroy == nil {
		return nil
	}
	h.destroy = nil
	defer h.pins.Unpin()
	return check(func() int { return destroy(h.address) })
}
