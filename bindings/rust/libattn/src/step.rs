//! A step: schedule once, then run each layer.

use std::path::Path;
use std::ptr;

use crate::DType::I32;
use crate::error::check;
use crate::ffi::{Name, int, struct_size};
use crate::{Backend, Buffer, Cache, Plan, Result, RunArgs, StatusRecord, Stream, Workspace, sys};

/// The lengths and masks of a step's requests.
#[derive(Clone, Copy, Debug, Default)]
pub struct Batch<'a> {
    /// A captured graph fixes it: pad a smaller batch with requests that have no queries.
    pub num_requests: usize,
    /// `[num_requests + 1]`: request r has rows `q_offsets[r]` to `q_offsets[r + 1]`.
    pub q_offsets: Buffer<'a>,
    /// `[num_requests]`, new tokens included. Default: from `kv_offsets`.
    pub kv_lens: Buffer<'a>,
    /// Ragged plans, optional `[num_requests + 1]`: the first row of each request's K and V.
    pub kv_offsets: Buffer<'a>,
    /// Groups of requests that share a prefix.
    pub num_prefixes: usize,
    /// `[num_prefixes + 1]`: the first request of each group.
    pub prefix_offsets: Buffer<'a>,
    /// `[num_prefixes]`: the keys that each group shares.
    pub prefix_lens: Buffer<'a>,
    /// `[query tokens, ceil(max_tree_len / 32)]` words: the tree keys that each query sees.
    pub tree_mask: Buffer<'a>,
    /// Optional `[num_requests]`: 0 for no tree, or at least the request's queries.
    pub tree_lens: Buffer<'a>,
    /// Optional `[num_requests, max_tree_len]`: the position of each tree key.
    pub tree_positions: Buffer<'a>,
    /// `[num_requests + 1]`, counting spans.
    pub span_offsets: Buffer<'a>,
    /// `[spans, 2]`: the first position, and one past the last.
    pub spans: Buffer<'a>,
    /// Optional: where bad metadata is reported.
    pub status: StatusRecord<'a>,
}

impl Batch<'_> {
    pub(crate) fn lower(&self, backend: &Backend) -> Result<sys::attn_batch> {
        let q_offsets = backend.array("q_offsets", self.q_offsets.0, None)?;
        let kv_lens = backend.array("kv_lens", self.kv_lens.0, None)?;
        let kv_offsets = backend.array("kv_offsets", self.kv_offsets.0, None)?;
        let prefix_offsets = backend.array("prefix_offsets", self.prefix_offsets.0, Some(I32))?;
        let prefix_lens = backend.array("prefix_lens", self.prefix_lens.0, Some(I32))?;
        let tree_mask = backend.array("tree_mask", self.tree_mask.0, Some(I32))?;
        let tree_lens = backend.array("tree_lens", self.tree_lens.0, Some(I32))?;
        let tree_positions = backend.array("tree_positions", self.tree_positions.0, Some(I32))?;
        let span_offsets = backend.array("span_offsets", self.span_offsets.0, Some(I32))?;
        let spans = backend.array("spans", self.spans.0, Some(I32))?;
        Ok(sys::attn_batch {
            struct_size: struct_size::<sys::attn_batch>(),
            num_requests: int("num_requests", self.num_requests)?,
            q_offsets: q_offsets.ptr,
            q_offsets_bytes: q_offsets.bytes,
            q_offsets_dtype: q_offsets.raw_dtype(),
            kv_lens: kv_lens.ptr,
            kv_lens_bytes: kv_lens.bytes,
            kv_lens_dtype: kv_lens.raw_dtype(),
            kv_offsets: kv_offsets.ptr,
            kv_offsets_bytes: kv_offsets.bytes,
            kv_offsets_dtype: kv_offsets.raw_dtype(),
            num_prefixes: int("num_prefixes", self.num_prefixes)?,
            prefix_offsets: prefix_offsets.ptr.cast(),
            prefix_offsets_bytes: prefix_offsets.bytes,
            prefix_lens: prefix_lens.ptr.cast(),
            prefix_lens_bytes: prefix_lens.bytes,
            tree_mask: tree_mask.ptr.cast(),
            tree_mask_bytes: tree_mask.bytes,
            tree_lens: tree_lens.ptr.cast(),
            tree_lens_bytes: tree_lens.bytes,
            tree_positions: tree_positions.ptr.cast(),
            tree_positions_bytes: tree_positions.bytes,
            span_offsets: span_offsets.ptr.cast(),
            span_offsets_bytes: span_offsets.bytes,
            spans: spans.ptr.cast(),
            spans_bytes: spans.bytes,
            status: backend.status(self.status)?,
        })
    }
}

/// Where [`Step::capture`] writes, and how much.
#[derive(Clone, Copy, Debug)]
pub struct CaptureDesc<'a> {
    /// The file is replaced whole, or not at all.
    pub path: &'a Path,
    /// Also records the call's tensors: what it read, and its results.
    pub tensors: bool,
}

impl<'a> CaptureDesc<'a> {
    /// With tensors.
    pub fn new(path: &'a (impl AsRef<Path> + ?Sized)) -> Self {
        Self { path: path.as_ref(), tensors: true }
    }

    /// Makes a call that takes it.
    pub(crate) fn with(
        &self,
        call: impl FnOnce(&sys::attn_capture_desc) -> sys::attn_status,
    ) -> Result<()> {
        let path = Name::path("path", Some(self.path))?;
        check(call(&sys::attn_capture_desc {
            struct_size: struct_size::<sys::attn_capture_desc>(),
            tensors: self.tensors.into(),
            path: path.as_ptr(),
        }))
    }
}

/// A scheduled batch. It borrows the plan, the workspace and the batch's arrays, which its runs
/// read. It is `Send` and `Sync`.
#[derive(Debug)]
pub struct Step<'a> {
    plan: &'a Plan<'a>,
    batch: Batch<'a>,
    workspace: &'a mut Workspace,
}

impl Plan<'_> {
    /// Reads the batch's lengths on the device, and divides its work. They cannot change until the
    /// step's last run:
    ///
    /// ```compile_fail,E0506
    /// # use libattn::*;
    /// # fn f(plan: &Plan, workspace: &mut Workspace) -> Result<()> {
    /// let mut kv_lens = [7];
    /// let batch = Batch { kv_lens: (&kv_lens).into(), ..Default::default() };
    /// let mut step = plan.schedule(&batch, workspace, Stream::DEFAULT)?;
    /// kv_lens = [8];
    /// step.run(None, RunArgs::default(), Stream::DEFAULT)
    /// # }
    /// ```
    pub fn schedule<'a>(
        &'a self,
        batch: &Batch<'a>,
        workspace: &'a mut Workspace,
        stream: Stream,
    ) -> Result<Step<'a>> {
        let raw = batch.lower(&self.backend)?;
        let memory = self.backend.array("workspace", workspace.region, None)?;
        // SAFETY: the buffers are checked, and borrowed for as long as the step lives.
        check(unsafe { sys::attn_schedule(self.raw, &raw, memory.ptr, memory.bytes, stream.0) })?;
        Ok(Step { plan: self, batch: *batch, workspace })
    }
}

impl Step<'_> {
    /// Computes one layer's attention. `cache` is `None` for a ragged plan.
    pub fn run(
        &mut self,
        cache: Option<&Cache<'_>>,
        args: RunArgs<'_>,
        stream: Stream,
    ) -> Result<()> {
        let plan = self.plan;
        let cache = cache.map_or(ptr::null_mut(), |cache| cache.raw);
        let tables = args.tables(plan)?;
        let args = args.lower(plan, self.workspace.region, &tables)?;
        // SAFETY: the buffers are checked and borrowed, and the workspace holds this step.
        check(unsafe { sys::attn_run(plan.raw, cache, &args, stream.0) })
    }

    /// Writes a run and this step's batch to a file, for `attn replay`. Call it after
    /// [`run`](Self::run), with the same arguments. It waits for the stream.
    pub fn capture(
        &self,
        cache: Option<&Cache<'_>>,
        args: RunArgs<'_>,
        desc: &CaptureDesc<'_>,
        stream: Stream,
    ) -> Result<()> {
        let plan = self.plan;
        let cache = cache.map_or(ptr::null_mut(), |cache| cache.raw);
        let batch = self.batch.lower(&plan.backend)?;
        let tables = args.tables(plan)?;
        let args = args.lower(plan, self.workspace.region, &tables)?;
        // SAFETY: the buffers are checked and borrowed, and are only read.
        desc.with(|file| unsafe {
            sys::attn_capture(plan.raw, cache, &batch, &args, file, stream.0)
        })
    }
}
