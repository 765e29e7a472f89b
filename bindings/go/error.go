package attn

import (
	"fmt"
	"runtime"

	"libattn.invalid/attn/internal/sys"
)

// Status says why a call failed. Test an error for one with [errors.Is].
type Status int

// The statuses.
const (
	ErrInvalid     Status = iota + 1 // The call breaks the contract.
	ErrUnsupported                   // The call is valid, but this build or device cannot serve it.
	ErrDevice                        // The driver or the device failed.
	ErrMetadata                      // Bad metadata in device memory.
	ErrOutOfMemory                   // Host memory ran out.
	ErrInternal                      // A bug in libattn.
	ErrFile                          // A file cannot be read or written, or is damaged.
)

func (s Status) Error() string { return sys.Attn_status_name(int(s)) }

// Error is the type of every error that this package returns.
type Error struct {
	Status  Status
	Message string // Names the field, its value and what would work.
	Fault   *Fault // What the status record held, for an error from CheckStatus.
}

func (e *Error) Error() string { return "attn: " + e.Status.Error() + ": " + e.Message }

// Unwrap returns the status.
func (e *Error) Unwrap() error { return e.Status }

// Fault is the contents of a status record.
type Fault struct {
	Kind  FaultKind
	Index int // The lowest request at fault, or for a cache write a token, or for a copy a pair.
}

// CheckStatus reads a status record that has been copied to the host. Any but 0 is an [*Error] with
// a [Fault].
func CheckStatus(record uint64) error {
	var c call
	defer c.release()
	fault := alloc(&c, sys.NewAttn_fault, sys.DeleteAttn_fault)
	err := c.invoke(func() int { return sys.Attn_fault_decode(record, fault) })
	if failure, ok := err.(*Error); ok && failure.Status == ErrMetadata {
		failure.Fault = &Fault{Kind: FaultKind(fault.GetKind()), Index: int(fault.GetIndex())}
	}
	return err
}

// check makes a C call. The library keeps a message for each thread, so the goroutine stays on the
// call's thread until it has read it.
func check(function func() int) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if status := function(); status != sys.ATTN_OK {
		return &Error{Status: Status(status), Message: sys.Attn_last_error()}
	}
	return nil
}

func invalid(format string, args ...any) error {
	return &Error{Status: ErrInvalid, Message: fmt.Sprintf(format, args...)}
}
