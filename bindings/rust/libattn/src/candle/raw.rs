//! Tensors as buffers, and devices as streams, for the calls of the crate's root.
//!
//! A tensor of three dimensions is `[tokens, heads, dim]` and one of four is `[pages, page_size,
//! heads, dim]`. These may have any strides but the last. Any other must be contiguous.

use std::cell::Cell;
use std::ffi::c_void;

use candle_core::{CpuStorage, Device, InplaceOp1, Layout, Storage, Tensor};

use super::convert::device_error;
use crate::{Buffer, BufferMut, DType, Error, ErrorKind, Result, Stream, Strides};

/// Evaluates `$body` for the elements of a storage enum, whichever of libattn's types they have.
macro_rules! with_elements {
    ($storage:expr, $kind:ident, |$elements:ident| $body:expr) => {
        match $storage {
            $kind::BF16($elements) => $body,
            $kind::F16($elements) => $body,
            $kind::F32($elements) => $body,
            $kind::F8E4M3($elements) => $body,
            $kind::U8($elements) => $body,
            $kind::U32($elements) => $body,
            $kind::I32($elements) => $body,
            $kind::I64($elements) => $body,
            _ => unreachable!("the type is checked before the address is taken"),
        }
    };
}

pub(super) fn unsupported_device() -> Error {
    let message = "libattn serves candle's CPU, and its CUDA with the feature `candle-cuda`";
    Error::new(ErrorKind::Unsupported, message.into())
}

/// The stream on which candle works on `device`.
///
/// # Safety
///
/// Use it only while the device lives, and with a backend on the same GPU.
pub unsafe fn stream(device: &Device) -> Result<Stream> {
    match device {
        Device::Cpu => Ok(Stream::DEFAULT),
        #[cfg(feature = "candle-cuda")]
        Device::Cuda(cuda) => Ok(Stream(cuda.cuda_stream().cu_stream().cast())),
        _ => Err(unsupported_device()),
    }
}

/// A tensor for libattn to read.
///
/// # Safety
///
/// Give it only to calls on the tensor's device and its [`stream`]. The tensor must outlive the
/// buffer and any cache or step that is made from it, and nothing else may write it meanwhile.
pub unsafe fn buffer<'a>(tensor: &Tensor) -> Result<Buffer<'a>> {
    // SAFETY: the caller's.
    unsafe { buffer_in(&tensor.storage_and_layout().0, tensor) }
}

/// A tensor for libattn to write, in place: all that share its storage see the change.
///
/// # Safety
///
/// As for [`buffer`], and nothing else may read those elements.
pub unsafe fn buffer_mut<'a>(tensor: &Tensor) -> Result<BufferMut<'a>> {
    let view = View::of(tensor)?;
    let start = view.start(writable_address(tensor)?);
    // SAFETY: the view lies within the storage, and the rest is the caller's.
    Ok(unsafe { BufferMut::from_raw(start, view.len, view.dtype) }.with_strides(view.strides))
}

/// [`buffer`], for a caller that holds the lock on the tensor's storage.
pub(super) unsafe fn buffer_in<'a>(storage: &Storage, tensor: &Tensor) -> Result<Buffer<'a>> {
    let view = View::of(tensor)?;
    let start = view.start(address(storage)?);
    // SAFETY: the view lies within the storage, and the rest is the caller's.
    Ok(unsafe { Buffer::from_raw(start, view.len, view.dtype) }.with_strides(view.strides))
}

/// Where a tensor lies in its storage, in elements.
struct View {
    dtype: DType,
    offset: usize,
    len: usize,
    strides: Strides,
}

impl View {
    fn of(tensor: &Tensor) -> Result<Self> {
        let (layout, dtype) = (tensor.layout(), tensor.dtype().try_into()?);
        let offset = layout.start_offset();
        if layout.is_contiguous() || tensor.elem_count() == 0 {
            return Ok(Self {
                dtype,
                offset,
                len: tensor.elem_count(),
                strides: Strides::default(),
            });
        }
        let (page, token, head) = match *layout.stride() {
            // libattn would take strides that are all 0 for those of a packed tensor.
            [token, head, 1] if token + head != 0 => (0, token, head),
            [page, token, head, 1] if page + token + head != 0 => (page, token, head),
            _ => {
                return Err(Error::invalid(format!(
                    "a tensor of shape {:?} has strides {:?}: pass its contiguous()",
                    layout.dims(),
                    layout.stride()
                )));
            }
        };
        let last: usize = layout.dims().iter().zip(layout.stride()).map(|(n, s)| (n - 1) * s).sum();
        let strides = Strides { page: page as i64, token: token as i64, head: head as i64 };
        Ok(Self { dtype, offset, len: last + 1, strides })
    }

    fn start(&self, storage: *mut c_void) -> *mut c_void {
        storage.wrapping_byte_add(self.offset * self.dtype.size())
    }
}

fn address(storage: &Storage) -> Result<*mut c_void> {
    match storage {
        Storage::Cpu(cpu) => Ok(with_elements!(cpu, CpuStorage, |vec| vec.as_ptr() as *mut c_void)),
        #[cfg(feature = "candle-cuda")]
        Storage::Cuda(cuda) => {
            use candle_core::cuda::CudaStorageSlice;
            use candle_core::cuda::cudarc::driver::DevicePtr;
            let address = with_elements!(&cuda.slice, CudaStorageSlice, |slice| {
                slice.device_ptr(slice.stream()).0
            });
            Ok(address as *mut c_void)
        }
        _ => Err(unsupported_device()),
    }
}

/// Host memory may be written only through an address that came from a mutable borrow.
pub(super) fn writable_address(tensor: &Tensor) -> Result<*mut c_void> {
    struct Borrow(Cell<*mut c_void>);

    impl InplaceOp1 for Borrow {
        fn name(&self) -> &'static str {
            "libattn"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
            self.0.set(with_elements!(storage, CpuStorage, |vec| vec.as_mut_ptr().cast()));
            Ok(())
        }
    }

    if !tensor.device().is_cpu() {
        return address(&tensor.storage_and_layout().0);
    }
    let borrow = Borrow(Cell::new(std::ptr::null_mut()));
    tensor.inplace_op1(&borrow).map_err(device_error)?;
    Ok(borrow.0.get())
}
