//! A step of the gated delta rule: schedule once, then run each layer.

use std::marker::PhantomData;
use std::ptr;

use crate::DType::I32;
use crate::buffer::Region;
use crate::error::check;
use crate::ffi::{int, struct_size};
use crate::{
    Batch, Buffer, BufferMut, CaptureDesc, RecurPlan, Result, State, StatusRecord, Stream,
    Workspace, sys,
};

/// One byte for each request, which is 0 for no. The default is an absent buffer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Switches<'a>(Region, PhantomData<&'a [bool]>);

impl Switches<'_> {
    /// Wraps `len` bytes on the backend's device.
    ///
    /// # Safety
    ///
    /// As for [`Buffer::from_raw`].
    pub unsafe fn from_raw(ptr: *const u8, len: usize) -> Self {
        Self(Region::raw(ptr.cast(), len, None), PhantomData)
    }
}

impl<'a> From<&'a [bool]> for Switches<'a> {
    fn from(values: &'a [bool]) -> Self {
        Self(Region::host(values.as_ptr(), values.len(), None), PhantomData)
    }
}

/// The arguments of [`RecurStep::run`].
#[derive(Debug, Default)]
pub struct RecurArgs<'a> {
    /// Rows of `slots` and of the drafts' arrays.
    pub num_requests: usize,
    /// Rows of `q`, `k`, `v`, `a`, `b` and `out`.
    pub num_tokens: usize,
    /// Leaves the rows from the last query offset on untouched.
    pub keep_padding: bool,
    /// `[num_tokens, k_heads, dim_k]`.
    pub q: Buffer<'a>,
    /// `[num_tokens, k_heads, dim_k]`.
    pub k: Buffer<'a>,
    /// `[num_tokens, v_heads, dim_v]`.
    pub v: Buffer<'a>,
    /// `[num_tokens, v_heads]`, or with `channel_gates` `[num_tokens, v_heads, dim_k]`.
    pub a: Buffer<'a>,
    /// `[num_tokens, v_heads]`.
    pub b: Buffer<'a>,
    /// `[num_tokens, v_heads, dim_v]`.
    pub out: BufferMut<'a>,
    /// `[v_heads]`.
    pub a_log: Buffer<'a>,
    /// `[v_heads]`, or with `channel_gates` `[v_heads, dim_k]`.
    pub dt_bias: Buffer<'a>,
    /// `[channels, conv_width]`, for plans with `conv_width`.
    pub conv_weight: Buffer<'a>,
    /// `[num_requests]`, or with `accepted` `[num_requests, max_draft_len]`.
    pub slots: Buffer<'a>,
    /// Between the rows of `slots`. 0: packed.
    pub slots_stride: i64,
    /// For drafts in columns, `[num_requests]`: the tokens that the previous step accepted.
    pub accepted: Buffer<'a>,
    /// Optional with a draft state, `[num_requests, max_draft_len]`: the token that each follows.
    pub parents: Buffer<'a>,
    /// Optional `[num_requests]`, in a call with drafts: which requests are drafts. Default: all.
    pub is_draft: Switches<'a>,
    /// Optional: where bad metadata is reported.
    pub status: StatusRecord<'a>,
}

impl RecurArgs<'_> {
    fn lower(
        &self,
        plan: &RecurPlan,
        workspace: Region,
        draft_state: *const sys::attn_state,
    ) -> Result<sys::attn_recur_args> {
        let (backend, dtype) = (&plan.backend, Some(plan.dtype));
        let q = backend.tensor("q", self.q.0, dtype)?;
        let k = backend.tensor("k", self.k.0, dtype)?;
        let v = backend.tensor("v", self.v.0, dtype)?;
        let a = backend.tensor("a", self.a.0, dtype)?;
        let b = backend.tensor("b", self.b.0, dtype)?;
        let out = backend.tensor("out", self.out.0, dtype)?;
        let a_log = backend.array("a_log", self.a_log.0, None)?;
        let dt_bias = backend.array("dt_bias", self.dt_bias.0, None)?;
        let conv_weight = backend.array("conv_weight", self.conv_weight.0, None)?;
        let slots = backend.array("slots", self.slots.0, None)?;
        let accepted = backend.array("accepted", self.accepted.0, Some(I32))?;
        let parents = backend.array("parents", self.parents.0, Some(I32))?;
        let is_draft = backend.array("is_draft", self.is_draft.0, None)?;
        Ok(sys::attn_recur_args {
            struct_size: struct_size::<sys::attn_recur_args>(),
            num_requests: int("num_requests", self.num_requests)?,
            num_tokens: int("num_tokens", self.num_tokens)?,
            keep_padding: self.keep_padding.into(),
            workspace: workspace.ptr,
            workspace_bytes: workspace.bytes,
            q: q.ptr,
            q_bytes: q.bytes,
            q_token_stride: q.strides.token,
            q_head_stride: q.strides.head,
            k: k.ptr,
            k_bytes: k.bytes,
            k_token_stride: k.strides.token,
            k_head_stride: k.strides.head,
            v: v.ptr,
            v_bytes: v.bytes,
            v_token_stride: v.strides.token,
            v_head_stride: v.strides.head,
            a: a.ptr,
            a_bytes: a.bytes,
            a_token_stride: a.strides.token,
            a_head_stride: a.strides.head,
            b: b.ptr,
            b_bytes: b.bytes,
            b_token_stride: b.strides.token,
            b_head_stride: b.strides.head,
            out: out.ptr,
            out_bytes: out.bytes,
            out_token_stride: out.strides.token,
            out_head_stride: out.strides.head,
            a_log: a_log.ptr,
            a_log_bytes: a_log.bytes,
            a_log_dtype: a_log.raw_dtype(),
            dt_bias: dt_bias.ptr,
            dt_bias_bytes: dt_bias.bytes,
            dt_bias_dtype: dt_bias.raw_dtype(),
            conv_weight: conv_weight.ptr,
            conv_weight_bytes: conv_weight.bytes,
            conv_weight_dtype: conv_weight.raw_dtype(),
            slots: slots.ptr,
            slots_bytes: slots.bytes,
            slots_dtype: slots.raw_dtype(),
            slots_stride: self.slots_stride,
            accepted: accepted.ptr.cast(),
            accepted_bytes: accepted.bytes,
            parents: parents.ptr.cast(),
            parents_bytes: parents.bytes,
            is_draft: is_draft.ptr.cast(),
            is_draft_bytes: is_draft.bytes,
            draft_state,
            status: backend.status(self.status)?,
        })
    }
}

/// A scheduled batch. It borrows the plan, the workspace and the batch's arrays, and is `Send` and
/// `Sync`.
#[derive(Debug)]
pub struct RecurStep<'a> {
    plan: &'a RecurPlan,
    batch: Batch<'a>,
    workspace: &'a mut Workspace,
}

impl RecurPlan {
    /// Reads the batch's `q_offsets` and optional `kv_lens` on the device. A request with no more
    /// keys than queries is new, and starts from zeros.
    pub fn schedule<'a>(
        &'a self,
        batch: &Batch<'a>,
        workspace: &'a mut Workspace,
        stream: Stream,
    ) -> Result<RecurStep<'a>> {
        let raw = batch.lower(&self.backend)?;
        let memory = self.backend.array("workspace", workspace.region, None)?;
        // SAFETY: the buffers are checked, and borrowed for as long as the step lives.
        check(unsafe { sys::attn_schedule(self.raw, &raw, memory.ptr, memory.bytes, stream.0) })?;
        Ok(RecurStep { plan: self, batch: *batch, workspace })
    }
}

impl RecurStep<'_> {
    /// Computes one layer, and updates `state`. With a `draft_state`, drafts store in that instead.
    pub fn run(
        &mut self,
        state: &mut State<'_>,
        draft_state: Option<&mut State<'_>>,
        args: RecurArgs<'_>,
        stream: Stream,
    ) -> Result<()> {
        let draft_state = draft_state.map_or(ptr::null_mut(), |drafts| drafts.raw);
        let args = args.lower(self.plan, self.workspace.region, draft_state)?;
        // SAFETY: the buffers are checked and borrowed, and the workspace holds this step.
        check(unsafe { sys::attn_recur(self.plan.raw, state.raw, &args, stream.0) })
    }

    /// As [`run`](Self::run), and also writes the call, this step's batch and the state before and
    /// after it to a file, for `attn replay`. It waits for the stream.
    pub fn run_and_capture(
        &mut self,
        state: &mut State<'_>,
        draft_state: Option<&mut State<'_>>,
        args: RecurArgs<'_>,
        desc: &CaptureDesc<'_>,
        stream: Stream,
    ) -> Result<()> {
        let plan = self.plan;
        let batch = self.batch.lower(&plan.backend)?;
        let draft_state = draft_state.map_or(ptr::null_mut(), |drafts| drafts.raw);
        let args = args.lower(plan, self.workspace.region, draft_state)?;
        // SAFETY: the buffers are checked and borrowed, and the workspace holds this step.
        desc.with(|file| unsafe {
            sys::attn_recur_and_capture(plan.raw, state.raw, &batch, &args, file, stream.0)
        })
    }
}
