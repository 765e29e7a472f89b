// Package attn is attention for LLM serving: prefill and decode over a paged cache, on a GPU or the
// CPU.
//
// Structs have the fields of attn/attn.h, which gives their full meaning, and the zero value of a
// field is its default. A [Buffer] stands for a pointer with its size, type and strides.
//
// Goroutines may share a [Backend], [Cache], [Plan] or [Workspace]. Close waits for calls in
// progress, but not for work on a stream; later calls return [ErrInvalid]. Handles may be closed in
// any order, and more than once.
package attn

import "libattn.invalid/attn/internal/sys"

// Version returns the version of the loaded library.
func Version() (major, minor, patch int) {
	packed := sys.Attn_version()
	return packed / 10000, packed / 100 % 100, packed % 100
}
