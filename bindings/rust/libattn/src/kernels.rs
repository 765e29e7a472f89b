//! Which kernels serve a plan, and why.

use crate::error::check;
use crate::ffi::{c_enum, nullable, struct_size, text};
use crate::{Backend, DeviceType, PlanDesc, Result, sys};

c_enum! {
    /// The requests that a kernel serves.
    Phase {
        /// Those with few queries.
        Decode = sys::ATTN_PHASE_DECODE,
        /// Those with many.
        Prefill = sys::ATTN_PHASE_PREFILL,
    }
}

c_enum! {
    /// What a plan makes of a kernel.
    Verdict {
        /// It could serve, but another is preferred or none is needed.
        Usable = sys::ATTN_VERDICT_USABLE,
        /// The plan uses it.
        Chosen = sys::ATTN_VERDICT_CHOSEN,
        /// It cannot serve.
        Rejected = sys::ATTN_VERDICT_REJECTED,
    }
}

/// One kernel, with the reasons that it was chosen or rejected.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct KernelInfo {
    /// The requests that it serves.
    pub phase: Phase,
    /// Where it runs.
    pub device_type: DeviceType,
    /// The highest that fits is chosen.
    pub priority: i32,
    /// What the plan makes of it.
    pub verdict: Verdict,
    /// Whether this build holds its code for the backend's architecture.
    pub built: bool,
    /// Its name, as [`PlanDesc`] takes it.
    pub name: String,
    /// Every reason for the verdict, separated by "; ".
    pub reasons: String,
}

impl Backend {
    /// Says what [`Backend::plan`] would make of every kernel, even for a plan that none can serve.
    /// With no `desc`, says whether each runs on this device at all.
    pub fn explain(&self, desc: Option<&PlanDesc<'_>>) -> Result<Vec<KernelInfo>> {
        let lowered = desc.map(PlanDesc::lower).transpose()?;
        let desc = lowered.as_ref().map(|lowered| &lowered.desc);
        // SAFETY: the functions are of one operation, and `lowered` holds the strings.
        unsafe { self.list_kernels(desc, sys::attn_kernel_count, sys::attn_kernel_explain) }
    }

    /// # Safety
    /// The functions are an operation's pair from the header, and the strings of `desc` are live.
    pub(crate) unsafe fn list_kernels<Desc>(
        &self,
        desc: Option<&Desc>,
        count_kernels: unsafe extern "C" fn(*mut i32) -> i32,
        explain: Explain<Desc>,
    ) -> Result<Vec<KernelInfo>> {
        let mut count = 0;
        // SAFETY: `count` is writable.
        check(unsafe { count_kernels(&mut count) })?;
        let explain = |index| {
            // SAFETY: the handle is live, and both structs outlive the call.
            KernelInfo::read(|info| unsafe { explain(self.raw(), nullable(desc), index, info) })
        };
        (0..count).map(explain).collect()
    }
}

type Explain<Desc> = unsafe extern "C" fn(
    *const sys::attn_backend,
    *const Desc,
    i32,
    *mut sys::attn_kernel_info,
) -> i32;

impl KernelInfo {
    /// What `explain` fills a sized struct with.
    fn read(explain: impl FnOnce(&mut sys::attn_kernel_info) -> i32) -> Result<Self> {
        let mut info = sys::attn_kernel_info {
            struct_size: struct_size::<sys::attn_kernel_info>(),
            ..Default::default()
        };
        check(explain(&mut info))?;
        let sys::attn_kernel_info {
            struct_size: _,
            phase,
            device_type,
            priority,
            verdict,
            built,
            name,
            reasons,
        } = info;
        Ok(Self {
            phase: phase.try_into()?,
            device_type: device_type.try_into()?,
            priority,
            verdict: verdict.try_into()?,
            built: built != 0,
            name: text(&name),
            reasons: text(&reasons),
        })
    }
}
