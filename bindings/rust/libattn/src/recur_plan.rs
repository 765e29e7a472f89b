//! One kind of linear-attention layer, at given capacities.

use std::ffi::c_char;
use std::ptr;

use crate::dtype::or_default;
use crate::error::check;
use crate::ffi::{Name, int, static_name, struct_size};
use crate::{Backend, DType, KernelInfo, Result, sys};

/// The geometry, types and capacities of a [`RecurPlan`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RecurDesc<'a> {
    /// Value heads.
    pub v_heads: usize,
    /// Heads of q and k. Divides `v_heads`. 0: `v_heads`.
    pub k_heads: usize,
    /// Values in a head of q and k.
    pub dim_k: usize,
    /// 0: `dim_k`.
    pub dim_v: usize,
    /// Of q, k, v, a, b, out and a state's conv. Default: bf16.
    pub dtype: DType,
    /// Default: fp32.
    pub state_dtype: Option<DType>,
    /// Requests in a batch.
    pub max_requests: usize,
    /// Tokens in a batch.
    pub max_tokens: usize,
    /// Tokens in a request. 0: `max_tokens`.
    pub max_query_len: usize,
    /// Above 0, requests may be drafts of up to this many tokens in all.
    pub max_draft_len: usize,
    /// 4, or 0 for no convolution.
    pub conv_width: usize,
    /// The gate has a value for each key channel of a head, as in KDA.
    pub channel_gates: bool,
    /// Above 0, the gate is a sigmoid that reaches minus this.
    pub gate_bound: f32,
    /// 0: 1 / sqrt(`dim_k`).
    pub scale: f32,
    /// 0: 1e-6.
    pub norm_eps: f32,
    /// A request's bits do not depend on its batch.
    pub batch_invariant: bool,
    /// Default: $ATTN_RECUR_DECODE_KERNEL, or else the best that fits.
    pub decode_kernel: Option<&'a str>,
    /// Default: $ATTN_RECUR_PREFILL_KERNEL, or else the best that fits, if any does.
    pub prefill_kernel: Option<&'a str>,
}

impl RecurDesc<'_> {
    /// The C struct, and the strings that it points at.
    fn lower(&self) -> Result<(sys::attn_recur_desc, [Name; 2])> {
        let decode_kernel = Name::new("decode_kernel", self.decode_kernel)?;
        let prefill_kernel = Name::new("prefill_kernel", self.prefill_kernel)?;
        let desc = sys::attn_recur_desc {
            struct_size: struct_size::<sys::attn_recur_desc>(),
            v_heads: int("v_heads", self.v_heads)?,
            k_heads: int("k_heads", self.k_heads)?,
            dim_k: int("dim_k", self.dim_k)?,
            dim_v: int("dim_v", self.dim_v)?,
            dtype: self.dtype as i32,
            state_dtype: or_default(self.state_dtype),
            max_requests: int("max_requests", self.max_requests)?,
            max_tokens: int("max_tokens", self.max_tokens)?,
            max_query_len: int("max_query_len", self.max_query_len)?,
            max_draft_len: int("max_draft_len", self.max_draft_len)?,
            conv_width: int("conv_width", self.conv_width)?,
            channel_gates: self.channel_gates.into(),
            gate_bound: self.gate_bound,
            scale: self.scale,
            norm_eps: self.norm_eps,
            batch_invariant: self.batch_invariant.into(),
            decode_kernel: decode_kernel.as_ptr(),
            prefill_kernel: prefill_kernel.as_ptr(),
            reserved: 0,
        };
        Ok((desc, [decode_kernel, prefill_kernel]))
    }
}

/// Kernels chosen for one kind of Gated DeltaNet or KDA layer. It is `Send` and `Sync`.
#[derive(Debug)]
pub struct RecurPlan {
    pub(crate) raw: *mut sys::attn_plan,
    pub(crate) backend: Backend,
    pub(crate) dtype: DType,
    workspace_size: u64,
}

// SAFETY: handles do not change after creation, and threads may share them.
unsafe impl Send for RecurPlan {}
// SAFETY: as above.
unsafe impl Sync for RecurPlan {}

impl Backend {
    /// Chooses and loads kernels. Call it outside graph capture.
    pub fn recur_plan(&self, desc: &RecurDesc<'_>) -> Result<RecurPlan> {
        let (lowered, _names) = desc.lower()?;
        let (backend, dtype) = (self.clone(), desc.dtype);
        let mut plan = RecurPlan { raw: ptr::null_mut(), backend, dtype, workspace_size: 0 };
        // SAFETY: the struct and its strings outlive the call.
        check(unsafe { sys::attn_recur_plan_create(self.raw(), &lowered, &mut plan.raw) })?;
        // SAFETY: the handle is live.
        check(unsafe { sys::attn_plan_workspace_size(plan.raw, &mut plan.workspace_size) })?;
        Ok(plan)
    }

    /// As [`Backend::explain`], for [`Backend::recur_plan`].
    pub fn explain_recur(&self, desc: Option<&RecurDesc<'_>>) -> Result<Vec<KernelInfo>> {
        let lowered = desc.map(RecurDesc::lower).transpose()?;
        let desc = lowered.as_ref().map(|(desc, _names)| desc);
        // SAFETY: the functions are of one operation, and `lowered` holds the strings.
        unsafe {
            self.list_kernels(desc, sys::attn_recur_kernel_count, sys::attn_recur_kernel_explain)
        }
    }
}

impl RecurPlan {
    /// The bytes that its [`Workspace`](crate::Workspace) needs.
    pub fn workspace_size(&self) -> usize {
        self.workspace_size as usize
    }

    /// Its descriptor with every default resolved, kernels included.
    pub fn describe(&self) -> Result<RecurDesc<'static>> {
        let mut raw = sys::attn_recur_desc {
            struct_size: struct_size::<sys::attn_recur_desc>(),
            ..Default::default()
        };
        // SAFETY: the handle is live, and `raw` is a sized struct.
        check(unsafe { sys::attn_recur_plan_describe(self.raw, &mut raw) })?;
        // SAFETY: the library's kernel names are static strings.
        let kernel_name = |text: *const c_char| unsafe { static_name(text) };
        Ok(RecurDesc {
            v_heads: raw.v_heads as usize,
            k_heads: raw.k_heads as usize,
            dim_k: raw.dim_k as usize,
            dim_v: raw.dim_v as usize,
            dtype: raw.dtype.try_into()?,
            state_dtype: Some(raw.state_dtype.try_into()?),
            max_requests: raw.max_requests as usize,
            max_tokens: raw.max_tokens as usize,
            max_query_len: raw.max_query_len as usize,
            max_draft_len: raw.max_draft_len as usize,
            conv_width: raw.conv_width as usize,
            channel_gates: raw.channel_gates != 0,
            gate_bound: raw.gate_bound,
            scale: raw.scale,
            norm_eps: raw.norm_eps,
            batch_invariant: raw.batch_invariant != 0,
            decode_kernel: kernel_name(raw.decode_kernel),
            prefill_kernel: kernel_name(raw.prefill_kernel),
        })
    }
}

impl Drop for RecurPlan {
    fn drop(&mut self) {
        // SAFETY: the handle is live or null, and is not used again.
        unsafe { sys::attn_plan_destroy(self.raw) };
    }
}
