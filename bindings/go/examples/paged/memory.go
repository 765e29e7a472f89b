package main

// The CUDA driver is loaded at run time, so that the example builds and runs without one.

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdint.h>

static void* driver;
#define CALL(name, types, ...) ((int (*) types)dlsym(driver, name))(__VA_ARGS__)

static int gpu_open(void) {
  int device = 0;
  void* context = NULL;
  driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (driver == NULL) return -1;
  int status = CALL("cuInit", (unsigned), 0);
  if (status == 0) status = CALL("cuDeviceGet", (int*, int), &device, 0);
  if (status == 0) status = CALL("cuDevicePrimaryCtxRetain", (void**, int), &context, device);
  return status != 0 ? status : CALL("cuCtxSetCurrent", (void*), context);
}
static int gpu_alloc(uintptr_t* address, size_t bytes) {
  return CALL("cuMemAlloc_v2", (uintptr_t*, size_t), address, bytes);
}
static int gpu_free(uintptr_t address) { return CALL("cuMemFree_v2", (uintptr_t), address); }
static int gpu_upload(uintptr_t to, void* from, size_t bytes) {
  return CALL("cuMemcpyHtoD_v2", (uintptr_t, void*, size_t), to, from, bytes);
}
static int gpu_download(void* to, uintptr_t from, size_t bytes) {
  return CALL("cuMemcpyDtoH_v2", (void*, uintptr_t, size_t), to, from, bytes);
}
*/
import "C"

import (
	"log"
	"runtime"
	"unsafe"

	"libattn.invalid/attn"
)

// memory puts slices where the backend can reach them. Its copies are ordered with the default
// stream.
type memory struct {
	onGPU       bool
	copies      map[unsafe.Pointer]C.uintptr_t // From a slice to its latest copy on the GPU.
	allocations []C.uintptr_t
}

func must(status C.int) {
	if status != 0 {
		log.Fatalf("CUDA driver error %d", status)
	}
}

func openMemory(device attn.DeviceType) *memory {
	if device == attn.CUDA {
		runtime.LockOSThread() // The driver's current context belongs to a thread.
		must(C.gpu_open())
	}
	return &memory{onGPU: device == attn.CUDA, copies: map[unsafe.Pointer]C.uintptr_t{}}
}

func (m *memory) close() {
	for _, address := range m.allocations {
		must(C.gpu_free(address))
	}
}

func (m *memory) alloc(bytes C.size_t) (address C.uintptr_t) {
	must(C.gpu_alloc(&address, bytes))
	m.allocations = append(m.allocations, address)
	return address
}

func (m *memory) workspace(bytes int) *attn.Workspace {
	if !m.onGPU {
		return attn.HostWorkspace(bytes)
	}
	return attn.DeviceWorkspace(uintptr(m.alloc(C.size_t(bytes))), bytes)
}

func extent[T any](values []T) (unsafe.Pointer, C.size_t) {
	return unsafe.Pointer(&values[0]), C.size_t(len(values)) * C.size_t(unsafe.Sizeof(values[0]))
}

// place returns the slice itself on the CPU, and a new copy of it on the GPU.
func place[T attn.Element](m *memory, values []T) attn.Buffer {
	if !m.onGPU {
		return attn.Host(values)
	}
	host, bytes := extent(values)
	m.copies[host] = m.alloc(bytes)
	must(C.gpu_upload(m.copies[host], host, bytes))
	return attn.Device[T](uintptr(m.copies[host]), len(values))
}

// fetch brings a placed slice up to date.
func fetch[T attn.Element](m *memory, values []T) {
	if m.onGPU {
		host, bytes := extent(values)
		must(C.gpu_download(host, m.copies[host], bytes))
	}
}
