//! A step of an indexer: schedule once, then choose each layer's keys.

use crate::DType::{F32, I32};
use crate::buffer::Region;
use crate::error::check;
use crate::ffi::{int, struct_size};
use crate::{
    Batch, Buffer, BufferMut, Cache, CaptureDesc, PageTable, Result, SelectPlan, StatusRecord,
    Stream, Workspace, sys,
};

/// The arguments of [`SelectStep::run`].
#[derive(Debug, Default)]
pub struct SelectArgs<'a> {
    /// Rows of `q`, `weights` and `indices`. Those that belong to no request get empty lists.
    pub num_tokens: usize,
    /// Each request's pages.
    pub page_table: PageTable<'a>,
    /// `[num_tokens, q_heads, dim]`.
    pub q: Buffer<'a>,
    /// `[num_tokens, q_heads]` in fp32, for [`ScoreKind::ReluSum`](crate::ScoreKind::ReluSum).
    pub weights: Buffer<'a>,
    /// `[num_tokens, lists, places]`, as a run takes its `block_indices`: the best candidates in
    /// rising order, and then -1. Ties go to the lower index, and NaN beats every number.
    pub indices: BufferMut<'a>,
    /// Optional `[num_tokens, lists]`: the places of a list before its padding.
    pub index_lens: BufferMut<'a>,
    /// Optional: where bad metadata is reported.
    pub status: StatusRecord<'a>,
}

impl SelectArgs<'_> {
    fn lower(
        &self,
        plan: &SelectPlan,
        workspace: Region,
        page_table: &sys::attn_page_table,
    ) -> Result<sys::attn_select_args> {
        let backend = &plan.backend;
        let q = backend.tensor("q", self.q.0, plan.q_dtype)?;
        let weights = backend.tensor("weights", self.weights.0, Some(F32))?;
        let indices = backend.tensor("indices", self.indices.0, Some(I32))?;
        let index_lens = backend.tensor("index_lens", self.index_lens.0, Some(I32))?;
        Ok(sys::attn_select_args {
            struct_size: struct_size::<sys::attn_select_args>(),
            num_tokens: int("num_tokens", self.num_tokens)?,
            workspace: workspace.ptr,
            workspace_bytes: workspace.bytes,
            page_table,
            q: q.ptr,
            q_bytes: q.bytes,
            q_token_stride: q.strides.token,
            q_head_stride: q.strides.head,
            weights: weights.ptr.cast(),
            weights_bytes: weights.bytes,
            weights_token_stride: weights.strides.token,
            weights_head_stride: weights.strides.head,
            indices: indices.ptr.cast(),
            indices_bytes: indices.bytes,
            indices_token_stride: indices.strides.token,
            indices_head_stride: indices.strides.head,
            index_lens: index_lens.ptr.cast(),
            index_lens_bytes: index_lens.bytes,
            index_lens_token_stride: index_lens.strides.token,
            index_lens_head_stride: index_lens.strides.head,
            status: backend.status(self.status)?,
        })
    }
}

/// A scheduled batch. It borrows the plan, the workspace and the batch's arrays, and is `Send` and
/// `Sync`.
#[derive(Debug)]
pub struct SelectStep<'a> {
    plan: &'a SelectPlan,
    batch: Batch<'a>,
    workspace: &'a mut Workspace,
}

impl SelectPlan {
    /// Reads the batch's `q_offsets` and `kv_lens` on the device, and divides its work.
    pub fn schedule<'a>(
        &'a self,
        batch: &Batch<'a>,
        workspace: &'a mut Workspace,
        stream: Stream,
    ) -> Result<SelectStep<'a>> {
        let raw = batch.lower(&self.backend)?;
        let memory = self.backend.array("workspace", workspace.region, None)?;
        // SAFETY: the buffers are checked, and borrowed for as long as the step lives.
        check(unsafe { sys::attn_schedule(self.raw, &raw, memory.ptr, memory.bytes, stream.0) })?;
        Ok(SelectStep { plan: self, batch: *batch, workspace })
    }
}

impl SelectStep<'_> {
    /// Scores the keys in `cache` for each query, and lists the best.
    pub fn run(&mut self, cache: &Cache<'_>, args: SelectArgs<'_>, stream: Stream) -> Result<()> {
        let page_table = args.page_table.lower(&self.plan.backend)?;
        let args = args.lower(self.plan, self.workspace.region, &page_table)?;
        // SAFETY: the buffers are checked and borrowed, and the workspace holds this step.
        check(unsafe { sys::attn_select(self.plan.raw, cache.raw, &args, stream.0) })
    }

    /// Writes a call and this step's batch to a file, for `attn replay`. Call it after
    /// [`run`](Self::run), with the same arguments. It waits for the stream.
    pub fn capture(
        &self,
        cache: &Cache<'_>,
        args: SelectArgs<'_>,
        desc: &CaptureDesc<'_>,
        stream: Stream,
    ) -> Result<()> {
        let plan = self.plan;
        let batch = self.batch.lower(&plan.backend)?;
        let page_table = args.page_table.lower(&plan.backend)?;
        let args = args.lower(plan, self.workspace.region, &page_table)?;
        // SAFETY: the buffers are checked and borrowed, and are only read.
        desc.with(|file| unsafe {
            sys::attn_select_capture(plan.raw, cache.raw, &batch, &args, file, stream.0)
        })
    }
}
