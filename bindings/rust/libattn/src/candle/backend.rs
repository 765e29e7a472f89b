//! A candle device, and the checks that make its tensors safe to pass on.

use candle_core::{DType, Device, DeviceLocation, Shape, StorageRef, Tensor};

use super::convert::device_error;
use super::raw;
use crate::{BackendDesc, Buffer, DeviceType, Error, Result, StatusRecord, Stream, check_status};

/// Stands for any size in an expected shape.
pub(super) const ANY: usize = usize::MAX;

/// libattn on one of candle's devices. All calls go to that device's stream.
#[derive(Clone, Debug)]
pub struct Backend {
    pub(super) handle: crate::Backend,
    pub(super) stream: Stream,
    pub(super) device: Device,
    /// On the CPU there is none, since calls there return their faults.
    status: Option<Tensor>,
}

/// A tensor that nothing can write while a call reads it.
pub(super) struct Input<'a> {
    buffer: Buffer<'a>,
    _lock: StorageRef<'a>,
}

impl Input<'_> {
    pub(super) fn buffer(&self) -> Buffer<'_> {
        self.buffer
    }
}

impl Backend {
    /// Opens the device. On the CPU it uses as many threads as candle does.
    pub fn new(device: &Device) -> Result<Self> {
        // SAFETY: the stream is kept beside its device.
        let stream = unsafe { raw::stream(device) }?;
        let (device_type, device_index, threads) = match device.location() {
            DeviceLocation::Cpu => (DeviceType::Cpu, 0, candle_core::utils::get_num_threads()),
            DeviceLocation::Cuda { gpu_id } => (DeviceType::Cuda, gpu_id, 0),
            DeviceLocation::Metal { .. } => return Err(raw::unsupported_device()),
        };
        let desc = BackendDesc { device_type, device_index, threads, ..Default::default() };
        let handle = crate::Backend::new(&desc)?;
        let mut backend = Self { handle, stream, device: device.clone(), status: None };
        if !device.is_cpu() {
            backend.status = Some(backend.zeros(1, DType::I64)?);
        }
        Ok(backend)
    }

    /// The same backend, for calls with the buffers of [`raw`].
    pub fn handle(&self) -> &crate::Backend {
        &self.handle
    }

    /// Waits for a GPU, and reports any bad offset, length, page or slot that a call has met since
    /// the last check. On the CPU each call has returned its own.
    pub fn check(&self) -> Result<()> {
        let Some(status) = &self.status else { return Ok(()) };
        let record = status.to_vec1::<i64>().map_err(device_error)?[0];
        if record != 0 {
            status.slice_set(&self.zeros(1, DType::I64)?, 0, 0).map_err(device_error)?;
        }
        check_status(record as u64)
    }

    pub(super) fn status(&self) -> Result<StatusRecord<'_>> {
        let Some(status) = &self.status else { return Ok(StatusRecord::default()) };
        // SAFETY: it is one word on the GPU, which only this device's stream touches.
        Ok(unsafe { StatusRecord::from_raw(raw::writable_address(status)?.cast()) })
    }

    pub(super) fn zeros(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        Tensor::zeros(shape, dtype, &self.device).map_err(device_error)
    }

    /// Refuses a tensor of another shape or device, or one that a gradient would have to pass.
    pub(super) fn admit(&self, name: &str, tensor: &Tensor, shape: &[usize]) -> Result<()> {
        let fits = |(&size, &wanted): (&usize, &usize)| wanted == ANY || size == wanted;
        let problem = if tensor.rank() != shape.len() || !tensor.dims().iter().zip(shape).all(fits)
        {
            let wanted = format!("{shape:?}").replace(&ANY.to_string(), "_");
            format!("has shape {:?}, but must be {wanted}", tensor.dims())
        } else if !tensor.device().same_device(&self.device) {
            format!("is on {:?}, but the backend is on {:?}", tensor.device(), self.device)
        } else if tensor.track_op() {
            "tracks gradients, but libattn has no backward pass: pass its detach()".into()
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!("{name} {problem}")))
    }

    pub(super) fn input<'a>(
        &self,
        name: &str,
        tensor: &'a Tensor,
        shape: &[usize],
    ) -> Result<Input<'a>> {
        self.admit(name, tensor, shape)?;
        let (lock, _) = tensor.storage_and_layout();
        // SAFETY: the lock keeps writers out. candle frees device memory in the order of its
        // stream, which is ours.
        let buffer = unsafe { raw::buffer_in(&lock, tensor) }?;
        Ok(Input { buffer, _lock: lock })
    }

    /// A contiguous copy, which nobody else can reach.
    pub(super) fn copy(&self, name: &str, tensor: &Tensor, shape: &[usize]) -> Result<Tensor> {
        self.admit(name, tensor, shape)?;
        tensor.force_contiguous().map_err(device_error)
    }
}
