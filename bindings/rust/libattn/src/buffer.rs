//! The caller's memory: buffers, status records and workspaces.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::AtomicU64;

use crate::{DType, Element};

/// Strides in elements. All 0 means packed; otherwise a stride of 0 broadcasts.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Strides {
    /// Between pages. Only a cache's K and V have one.
    pub page: i64,
    /// Between tokens.
    pub token: i64,
    /// Between heads.
    pub head: i64,
}

/// A pointer and what is known about it. The types that wrap one say who may read and write it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Region {
    pub(crate) ptr: *mut c_void,
    pub(crate) bytes: u64,
    /// `None` for an absent buffer, or for memory with no elements.
    pub(crate) dtype: Option<DType>,
    pub(crate) strides: Strides,
    /// Set for memory that came through safe code, which a GPU must never see.
    pub(crate) on_host: bool,
}

// SAFETY: each wrapper shares or owns its memory as `&[T]`, `&mut [T]` or `&AtomicU64` does.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    pub(crate) fn raw(ptr: *const c_void, bytes: usize, dtype: Option<DType>) -> Self {
        Self {
            ptr: ptr.cast_mut(),
            bytes: bytes as u64,
            dtype: dtype.filter(|_| !ptr.is_null()),
            strides: Strides::default(),
            on_host: false,
        }
    }

    pub(crate) fn host<T>(ptr: *const T, len: usize, dtype: Option<DType>) -> Self {
        Self { on_host: true, ..Self::raw(ptr.cast(), len * size_of::<T>(), dtype) }
    }
}

impl Default for Region {
    fn default() -> Self {
        Self::raw(ptr::null(), 0, None)
    }
}

/// Memory that libattn reads. The default is an absent buffer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Buffer<'a>(pub(crate) Region, PhantomData<&'a [u8]>);

impl Buffer<'_> {
    /// Wraps `len` elements on the backend's device.
    ///
    /// # Safety
    ///
    /// They must be aligned, and readable by the device of every backend that is given the buffer.
    /// They must stay allocated, with no unordered write, until all work that uses them is done:
    /// that includes work still on a stream, and every replay of a graph that captured it.
    pub unsafe fn from_raw(ptr: *const c_void, len: usize, dtype: DType) -> Self {
        Self(Region::raw(ptr, len * dtype.size(), Some(dtype)), PhantomData)
    }

    /// The same memory in another layout. Calls check that it stays in bounds.
    #[must_use]
    pub fn with_strides(mut self, strides: Strides) -> Self {
        self.0.strides = strides;
        self
    }
}

/// Memory that libattn may write. The default is an absent buffer.
#[derive(Debug, Default)]
pub struct BufferMut<'a>(pub(crate) Region, PhantomData<&'a mut [u8]>);

impl BufferMut<'_> {
    /// Wraps `len` elements on the backend's device.
    ///
    /// # Safety
    ///
    /// As for [`Buffer::from_raw`], and they must be writable, with no unordered read. Buffers may
    /// overlap wherever the C API lets them.
    pub unsafe fn from_raw(ptr: *mut c_void, len: usize, dtype: DType) -> Self {
        Self(Region::raw(ptr, len * dtype.size(), Some(dtype)), PhantomData)
    }

    /// The same memory in another layout. Calls check that it stays in bounds.
    #[must_use]
    pub fn with_strides(mut self, strides: Strides) -> Self {
        self.0.strides = strides;
        self
    }

    /// Lends the buffer to one call.
    pub fn reborrow(&mut self) -> BufferMut<'_> {
        BufferMut(self.0, PhantomData)
    }

    /// Lends the buffer for reading.
    pub fn as_buffer(&self) -> Buffer<'_> {
        Buffer(self.0, PhantomData)
    }
}

macro_rules! from_slices {
    ($($slice:ty $(where $n:ident)?),+) => {$(
        impl<'a, T: Element $(, const $n: usize)?> From<&'a $slice> for Buffer<'a> {
            fn from(values: &'a $slice) -> Self {
                Self(Region::host(values.as_ptr(), values.len(), Some(T::DTYPE)), PhantomData)
            }
        }

        impl<'a, T: Element $(, const $n: usize)?> From<&'a mut $slice> for BufferMut<'a> {
            fn from(values: &'a mut $slice) -> Self {
                Self(Region::host(values.as_mut_ptr(), values.len(), Some(T::DTYPE)), PhantomData)
            }
        }
    )+};
}

from_slices!([T], Vec<T>, [T; N] where N);

/// Where kernels report bad metadata: one `u64` that the caller zeroes, and later gives to
/// [`check_status`](crate::check_status). The default is no record.
#[derive(Clone, Copy, Debug, Default)]
pub struct StatusRecord<'a>(pub(crate) Region, PhantomData<&'a AtomicU64>);

impl StatusRecord<'_> {
    /// Wraps a record on the backend's device.
    ///
    /// # Safety
    ///
    /// As for [`BufferMut::from_raw`], but calls may share it.
    pub unsafe fn from_raw(ptr: *mut u64) -> Self {
        Self(Region::raw(ptr.cast(), size_of::<u64>(), None), PhantomData)
    }
}

impl<'a> From<&'a AtomicU64> for StatusRecord<'a> {
    fn from(record: &'a AtomicU64) -> Self {
        Self(Region::host(record.as_ptr(), 1, None), PhantomData)
    }
}

#[derive(Clone, Copy)]
#[repr(C, align(16))]
struct Aligned([u8; 16]);

/// Memory for a schedule and its runs, of at least [`Plan::workspace_size`](crate::Plan) bytes.
pub struct Workspace {
    pub(crate) region: Region,
    _owned: Vec<Aligned>,
}

impl Workspace {
    /// Allocates a workspace for a CPU backend.
    pub fn host(bytes: usize) -> Self {
        let mut owned = vec![Aligned([0; 16]); bytes.div_ceil(size_of::<Aligned>())];
        Self { region: Region::host(owned.as_mut_ptr(), owned.len(), None), _owned: owned }
    }

    /// Wraps memory on the backend's device, aligned to 16 bytes.
    ///
    /// # Safety
    ///
    /// As for [`BufferMut::from_raw`]. Nothing else may write it from a schedule to its last run.
    pub unsafe fn from_raw(ptr: *mut c_void, bytes: usize) -> Self {
        Self { region: Region::raw(ptr, bytes, None), _owned: Vec::new() }
    }
}

impl std::fmt::Debug for Workspace {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Workspace").field(&self.region).finish()
    }
}
