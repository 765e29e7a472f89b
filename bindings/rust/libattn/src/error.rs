//! Errors, and the faults that kernels report.

use std::ffi::CStr;
use std::fmt;

use crate::ffi::{c_enum, struct_size};
use crate::sys;

/// The result of a libattn call.
pub type Result<T> = std::result::Result<T, Error>;

c_enum! {
    /// Why a call failed.
    ErrorKind {
        /// The call breaks the contract.
        Invalid = sys::ATTN_ERROR_INVALID,
        /// The call is valid, but this build or device cannot serve it.
        Unsupported = sys::ATTN_ERROR_UNSUPPORTED,
        /// The driver or the device failed.
        Device = sys::ATTN_ERROR_DEVICE,
        /// Bad metadata in device memory.
        Metadata = sys::ATTN_ERROR_METADATA,
        /// Host memory ran out.
        OutOfMemory = sys::ATTN_ERROR_OUT_OF_MEMORY,
        /// A bug in libattn.
        Internal = sys::ATTN_ERROR_INTERNAL,
        /// A file cannot be read or written, or is damaged.
        File = sys::ATTN_ERROR_FILE,
    }
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: every status has a static name.
        let name = unsafe { CStr::from_ptr(sys::attn_status_name(*self as i32)) };
        f.write_str(&name.to_string_lossy())
    }
}

/// A failed call, with the library's message.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    fault: Option<Fault>,
}

impl Error {
    /// The status of the call.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Names the field, its value and what would work.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// What the status record held, for an error from [`check_status`].
    pub fn fault(&self) -> Option<Fault> {
        self.fault
    }

    pub(crate) fn new(kind: ErrorKind, message: String) -> Self {
        Self { kind, message, fault: None }
    }

    pub(crate) fn invalid(message: String) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.kind, self.message)
    }
}

impl std::error::Error for Error {}

/// Takes the status of this thread's latest call.
pub(crate) fn check(status: sys::attn_status) -> Result<()> {
    if status == sys::ATTN_OK {
        return Ok(());
    }
    // SAFETY: the text is valid until this thread's next failing call.
    let message = unsafe { CStr::from_ptr(sys::attn_last_error()) };
    Err(Error {
        kind: status.try_into().unwrap_or(ErrorKind::Internal),
        message: message.to_string_lossy().into_owned(),
        fault: None,
    })
}

c_enum! {
    /// What was wrong with metadata in device memory.
    FaultKind {
        /// Offsets are negative, decrease, or pass the end of their tensor.
        Offsets = sys::ATTN_FAULT_OFFSETS,
        /// A request has more queries than `max_query_len`.
        QueryLen = sys::ATTN_FAULT_QUERY_LEN,
        /// A KV length is negative, or more than `max_kv_len` or its keys.
        KvLen = sys::ATTN_FAULT_KV_LEN,
        /// A page id is out of range, or the table has no entry for a key.
        Page = sys::ATTN_FAULT_PAGE,
        /// A slot is past the end of the cache or the state.
        Slot = sys::ATTN_FAULT_SLOT,
        /// A position is outside the rotary table.
        Position = sys::ATTN_FAULT_POSITION,
        /// A tree length, tree position or span list is out of range.
        Mask = sys::ATTN_FAULT_MASK,
        /// A block index is below -1.
        Block = sys::ATTN_FAULT_BLOCK,
        /// Prefix groups are out of range or out of order.
        Prefix = sys::ATTN_FAULT_PREFIX,
        /// The workspace was last scheduled by another plan, or never.
        Workspace = sys::ATTN_FAULT_WORKSPACE,
        /// A draft's length, accepted count or parent is out of range.
        Draft = sys::ATTN_FAULT_DRAFT,
    }
}

/// The contents of a status record.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Fault {
    /// What was wrong.
    pub kind: FaultKind,
    /// The lowest request at fault, or for a cache write a token, or for a cache copy a pair.
    pub index: usize,
}

/// Reads a status record that has been copied to the host. Any but 0 is an error with a [`Fault`].
pub fn check_status(record: u64) -> Result<()> {
    let mut fault = sys::attn_fault {
        struct_size: struct_size::<sys::attn_fault>(),
        kind: sys::ATTN_FAULT_NONE,
        index: 0,
    };
    // SAFETY: `fault` is a sized struct.
    check(unsafe { sys::attn_fault_decode(record, &mut fault) }).map_err(|error| Error {
        fault: fault.kind.try_into().ok().map(|kind| Fault { kind, index: fault.index as usize }),
        ..error
    })
}
