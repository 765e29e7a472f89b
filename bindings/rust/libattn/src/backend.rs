//! Devices and streams.

use std::ffi::c_void;
use std::path::Path;
use std::ptr;
use std::sync::Arc;

use crate::error::check;
use crate::ffi::{Name, c_enum, int, struct_size, text};
use crate::{Result, sys};

c_enum! {
    /// A kind of device.
    #[derive(Default)]
    DeviceType {
        /// A GPU that this build has kernels for, or else the CPU.
        #[default]
        Auto = sys::ATTN_DEVICE_AUTO,
        /// The host.
        Cpu = sys::ATTN_DEVICE_CPU,
        /// An NVIDIA GPU.
        Cuda = sys::ATTN_DEVICE_CUDA,
        /// An AMD GPU.
        Hip = sys::ATTN_DEVICE_HIP,
    }
}

impl DeviceType {
    /// Counts the devices of this type. A missing driver, or a build without the type, counts 0.
    pub fn count(self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: `count` is writable.
        check(unsafe { sys::attn_device_count(self as i32, &mut count) })?;
        Ok(count as usize)
    }
}

/// Which device a [`Backend`] opens, and how much of it is used.
#[derive(Clone, Copy, Debug, Default)]
pub struct BackendDesc<'a> {
    /// The kind of device.
    pub device_type: DeviceType,
    /// Which one of that kind.
    pub device_index: usize,
    /// CPU threads. 0: one for each core that the process may use.
    pub threads: usize,
    /// Divide work among this many. 0: all SMs, or all CPU threads.
    pub multiprocessors: usize,
    /// Use at most this much for each block. 0: the device's limit.
    pub shared_memory_bytes: usize,
    /// Such as "sm_90" or "gfx942": a backend with no device, which can only list kernels.
    pub architecture: Option<&'a str>,
    /// A tuning profile from `attn tune`. Default: $ATTN_PROFILE. Empty: none.
    pub profile: Option<&'a Path>,
}

/// The device behind a [`Backend`].
#[derive(Clone, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Never `Auto`.
    pub device_type: DeviceType,
    /// Which one of that kind. Negative for a backend with no device.
    pub device_index: i32,
    /// Work is divided among this many.
    pub multiprocessors: usize,
    /// The most that a block uses.
    pub shared_memory_bytes: usize,
    /// CPU threads.
    pub threads: usize,
    /// The product's name.
    pub name: String,
    /// Such as "sm_90".
    pub architecture: String,
    /// The entries of the tuning profile that are for this device and version.
    pub profile_entries: usize,
    /// Whether the profile is applied, and if not why. Empty without one.
    pub profile_note: String,
}

/// One device and its kernels, which its clones, plans and caches share. It is `Send` and `Sync`.
#[derive(Clone, Debug)]
pub struct Backend(Arc<Handle>);

#[derive(Debug)]
struct Handle {
    raw: *mut sys::attn_backend,
    info: DeviceInfo,
}

// SAFETY: handles do not change after creation, and threads may share them.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Backend {
    /// Opens a device.
    pub fn new(desc: &BackendDesc<'_>) -> Result<Self> {
        let architecture = Name::new("architecture", desc.architecture)?;
        let profile = Name::path("profile", desc.profile)?;
        let desc = sys::attn_backend_desc {
            struct_size: struct_size::<sys::attn_backend_desc>(),
            device_type: desc.device_type as i32,
            device_index: int("device_index", desc.device_index)?,
            threads: int("threads", desc.threads)?,
            multiprocessors: int("multiprocessors", desc.multiprocessors)?,
            shared_memory_bytes: int("shared_memory_bytes", desc.shared_memory_bytes)?,
            architecture: architecture.as_ptr(),
            profile: profile.as_ptr(),
        };
        let mut handle = Handle { raw: ptr::null_mut(), info: DeviceInfo::default() };
        // SAFETY: `desc` and its strings outlive the call.
        check(unsafe { sys::attn_backend_create(&desc, &mut handle.raw) })?;
        handle.info = handle.read_info()?;
        Ok(Self(Arc::new(handle)))
    }

    /// Opens the CPU, with a thread for each core.
    pub fn cpu() -> Result<Self> {
        Self::new(&BackendDesc { device_type: DeviceType::Cpu, ..Default::default() })
    }

    /// Describes the device.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    pub(crate) fn raw(&self) -> *mut sys::attn_backend {
        self.0.raw
    }
}

impl Handle {
    fn read_info(&self) -> Result<DeviceInfo> {
        let mut info = sys::attn_device_info {
            struct_size: struct_size::<sys::attn_device_info>(),
            ..Default::default()
        };
        // SAFETY: the handle is live, and `info` is a sized struct.
        check(unsafe { sys::attn_backend_info(self.raw, &mut info) })?;
        let sys::attn_device_info {
            struct_size: _,
            device_type,
            device_index,
            multiprocessors,
            shared_memory_bytes,
            threads,
            name,
            architecture,
            profile_entries,
            profile_note,
        } = info;
        Ok(DeviceInfo {
            device_type: device_type.try_into()?,
            device_index,
            multiprocessors: multiprocessors as usize,
            shared_memory_bytes: shared_memory_bytes as usize,
            threads: threads as usize,
            name: text(&name),
            architecture: text(&architecture),
            profile_entries: profile_entries as usize,
            profile_note: text(&profile_note),
        })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the handle is live or null, and is not used again.
        unsafe { sys::attn_backend_destroy(self.raw) };
    }
}

/// The stream on which a call enqueues its kernels. The CPU ignores it, and works at once.
#[derive(Clone, Copy, Debug)]
pub struct Stream(pub(crate) *mut c_void);

// SAFETY: CUDA and HIP let threads share a stream.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    /// The device's default stream.
    pub const DEFAULT: Self = Self(ptr::null_mut());

    /// Wraps a `cudaStream_t`, `CUstream` or `hipStream_t`.
    ///
    /// # Safety
    ///
    /// Whenever a call is given it, the stream must be alive and belong to the backend's device.
    pub unsafe fn from_raw(stream: *mut c_void) -> Self {
        Self(stream)
    }
}
