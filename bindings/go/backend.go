package attn

import "libattn.invalid/attn/internal/sys"

// DeviceCount counts the devices of one type. A missing driver, or a build without the type,
// counts 0.
func DeviceCount(deviceType DeviceType) (int, error) {
	var c call
	var count int32
	lowered := c.int32("device_type", int(deviceType))
	err := c.invoke(func() int { return sys.Attn_device_count(lowered, &count) })
	return int(count), err
}

// BackendDesc says which device a [Backend] opens, and how much of it is used.
type BackendDesc struct {
	// The kind of device.
	DeviceType DeviceType
	// Which one of that kind.
	DeviceIndex int
	// CPU threads. 0: one for each core that the process may use.
	Threads int
	// Divide work among this many. 0: all SMs, or all CPU threads.
	Multiprocessors int
	// Use at most this much for each block. 0: the device's limit.
	SharedMemoryBytes int
	// Such as "sm_90" or "gfx942": a backend with no device, which can only list kernels.
	Architecture string
	// The path of a tuning profile from attn tune. Default: $ATTN_PROFILE.
	Profile string
}

func (d *BackendDesc) lower(c *call) sys.Attn_backend_desc {
	s := alloc(c, sys.NewAttn_backend_desc, sys.DeleteAttn_backend_desc)
	s.SetDevice_type(c.int32("device_type", int(d.DeviceType)))
	s.SetDevice_index(c.int32("device_index", d.DeviceIndex))
	s.SetThreads(c.int32("threads", d.Threads))
	s.SetMultiprocessors(c.int32("multiprocessors", d.Multiprocessors))
	s.SetShared_memory_bytes(c.int32("shared_memory_bytes", d.SharedMemoryBytes))
	s.SetArchitecture(c.text("architecture", d.Architecture))
	s.SetProfile(c.text("profile", d.Profile))
	return s
}

// DeviceInfo describes the device behind a [Backend].
type DeviceInfo struct {
	DeviceType        DeviceType
	DeviceIndex       int
	Multiprocessors   int
	SharedMemoryBytes int
	Threads           int
	Name              string
	Architecture      string
	// The entries of the tuning profile that are for this device and version.
	ProfileEntries int
	// Whether the profile is applied, and if not why. Empty without one.
	ProfileNote string
}

// Backend is one device and its kernels.
type Backend struct {
	handle *handle
	info   DeviceInfo
}

// NewBackend opens a device.
func NewBackend(desc BackendDesc) (*Backend, error) {
	var c call
	defer c.release()
	lowered := desc.lower(&c)
	var address uintptr
	if err := c.invoke(func() int { return sys.Attn_backend_create(lowered, &address) }); err != nil {
		return nil, err
	}
	backend := &Backend{handle: newHandle(address, sys.Attn_backend_destroy)}
	info := alloc(&c, sys.NewAttn_device_info, sys.DeleteAttn_device_info)
	if err := c.invoke(func() int { return sys.Attn_backend_info(address, info) }); err != nil {
		_ = backend.Close()
		return nil, err
	}
	backend.info = DeviceInfo{
		DeviceType:        DeviceType(info.GetDevice_type()),
		DeviceIndex:       info.GetDevice_index(),
		Multiprocessors:   info.GetMultiprocessors(),
		SharedMemoryBytes: info.GetShared_memory_bytes(),
		Threads:           info.GetThreads(),
		Name:              info.GetName(),
		Architecture:      info.GetArchitecture(),
		ProfileEntries:    info.GetProfile_entries(),
		ProfileNote:       info.GetProfile_note(),
	}
	return backend, nil
}

// Info describes the device.
func (b *Backend) Info() DeviceInfo { return b.info }

// Close releases the backend. Its caches and plans go on working.
func (b *Backend) Close() error { return b.handle.close() }

func (b *Backend) onGPU() bool { return b.info.DeviceType != CPU }
