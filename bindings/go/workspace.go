package attn

import (
	"sync"
	"unsafe"

	"libattn.invalid/attn/internal/sys"
)

// Workspace is memory for a schedule and its runs, of at least [Plan.WorkspaceSize] bytes. It keeps
// the host arrays of its last schedule alive. Calls on one workspace take turns, and a copy of a
// Workspace is the same workspace.
type Workspace struct{ *workspace }

type workspace struct {
	handle    *handle
	memory    Buffer
	turn      sync.Mutex // Guards scheduled, the handle's pins and the memory's contents.
	scheduled bool
}

// HostWorkspace allocates a workspace for a CPU backend.
func HostWorkspace(bytes int) *Workspace {
	const alignment = 16
	bytes = max(bytes, 0)
	memory := unsafe.Pointer(&make([]byte, bytes+alignment)[0])
	aligned := unsafe.Add(memory, -uintptr(memory)%alignment)
	return newWorkspace(Buffer{host: aligned, bytes: uint64(bytes)})
}

// DeviceWorkspace wraps the caller's memory on the backend's device, aligned to 16 bytes.
func DeviceWorkspace(address uintptr, bytes int) *Workspace {
	return newWorkspace(Buffer{device: address, bytes: uint64(max(bytes, 0))})
}

func newWorkspace(memory Buffer) *Workspace {
	handle := newHandle(0, func(uintptr) int { return sys.ATTN_OK })
	return &Workspace{&workspace{handle: handle, memory: memory}}
}

// Close lets go of the last schedule's arrays. It frees no device memory.
func (w *Workspace) Close() error {
	if w.workspace == nil {
		return nil
	}
	return w.handle.close()
}

// take gives the workspace to c until its release, and returns its address.
func (w *Workspace) take(c *call) (uintptr, error) {
	if w == nil || w.workspace == nil {
		return 0, invalid("workspace is missing")
	}
	w.turn.Lock()
	c.cleanups = append(c.cleanups, w.turn.Unlock)
	c.use("workspace", w.handle)
	address := c.address("workspace", w.memory, anyType)
	return address, c.err
}

// follow is take, for a run of the workspace's schedule.
func (w *Workspace) follow(c *call) (uintptr, error) {
	address, err := w.take(c)
	if err == nil && !w.scheduled {
		err = invalid("workspace holds no schedule: call Schedule first")
	}
	return address, err
}
