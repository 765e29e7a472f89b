//! Plans, and the steps that they schedule.

use candle_core::{DType, Tensor};

use super::backend::ANY;
use super::{Backend, Cache, raw};
use crate::{Batch, Error, PageTable, PlanDesc, Result, RunArgs, Workspace};

/// One kind of layer at given capacities, with a workspace for one step at a time.
#[derive(Debug)]
pub struct Plan {
    handle: crate::Plan<'static>,
    backend: Backend,
    desc: PlanDesc<'static>,
    workspace: Workspace,
    _device_memory: Option<Tensor>,
}

/// A scheduled batch, for any number of layers.
#[derive(Debug)]
pub struct Step<'a> {
    handle: crate::Step<'a>,
    backend: &'a Backend,
    desc: &'a PlanDesc<'static>,
    out_dtype: DType,
    num_requests: usize,
    /// Copies of the batch's arrays, which runs read.
    _arrays: [Tensor; 2],
}

impl Backend {
    /// Chooses and loads kernels, and allocates a workspace. Call it outside graph capture.
    pub fn plan(&self, desc: &PlanDesc<'_>) -> Result<Plan> {
        let handle = self.handle.plan(desc)?;
        let bytes = handle.workspace_size();
        let (workspace, _device_memory) = if self.device.is_cpu() {
            (Workspace::host(bytes), None)
        } else {
            let memory = self.zeros(bytes, DType::U8)?;
            // SAFETY: the plan keeps the tensor, and gives nobody access to it.
            (unsafe { Workspace::from_raw(raw::writable_address(&memory)?, bytes) }, Some(memory))
        };
        let desc = handle.describe()?;
        Ok(Plan { handle, backend: self.clone(), desc, workspace, _device_memory })
    }
}

impl Plan {
    /// Divides a batch's work, on the device. Request r has the rows `q_offsets[r]` to
    /// `q_offsets[r + 1]` of Q, and `kv_lens[r]` keys, its new ones included.
    pub fn schedule(&mut self, q_offsets: &Tensor, kv_lens: &Tensor) -> Result<Step<'_>> {
        let (backend, num_requests) = (&self.backend, kv_lens.elem_count());
        let arrays = [
            backend.copy("q_offsets", q_offsets, &[num_requests + 1])?,
            backend.copy("kv_lens", kv_lens, &[num_requests])?,
        ];
        // SAFETY: the step keeps the copies, and gives nobody access to them.
        let (q_offsets, kv_lens) = unsafe { (raw::buffer(&arrays[0])?, raw::buffer(&arrays[1])?) };
        let status = backend.status()?;
        let batch = Batch { num_requests, q_offsets, kv_lens, status, ..Default::default() };
        Ok(Step {
            out_dtype: self.handle.out_dtype.try_into()?,
            handle: self.handle.schedule(&batch, &mut self.workspace, backend.stream)?,
            backend,
            desc: &self.desc,
            num_requests,
            _arrays: arrays,
        })
    }
}

impl Step<'_> {
    /// One layer's attention over a paged cache. `q` and the result are `[tokens, heads, dim]`,
    /// and `page_table` is `[requests, pages]`. Rows that no request has give 0.
    pub fn run(&mut self, q: &Tensor, cache: &Cache, page_table: &Tensor) -> Result<Tensor> {
        if !cache.backend.device.same_device(&self.backend.device) {
            return Err(Error::invalid("the cache and the plan are on different devices".into()));
        }
        let pages = self.backend.input("page_table", page_table, &[self.num_requests, ANY])?;
        let columns = page_table.dims()[1];
        let page_table = Some(PageTable { pages: pages.buffer(), columns, ..Default::default() });
        self.run_with(q, Some(&cache.handle), RunArgs { page_table, ..Default::default() })
    }

    /// The same for a plan with no `page_size`. `k` and `v` are `[keys, kv_heads, dim]`, with the
    /// requests end to end.
    pub fn run_ragged(&mut self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let &PlanDesc { kv_heads, dim_qk, dim_v, .. } = self.desc;
        let keys = self.backend.input("k", k, &[ANY, kv_heads, dim_qk])?;
        let kv_tokens = k.dims()[0];
        let values = self.backend.input("v", v, &[kv_tokens, kv_heads, dim_v])?;
        let (k, v) = (keys.buffer(), values.buffer());
        self.run_with(q, None, RunArgs { kv_tokens, k, v, ..Default::default() })
    }

    fn run_with(
        &mut self,
        q: &Tensor,
        cache: Option<&crate::Cache<'_>>,
        keys: RunArgs<'_>,
    ) -> Result<Tensor> {
        let &PlanDesc { q_heads, dim_qk, dim_v, .. } = self.desc;
        let queries = self.backend.input("q", q, &[ANY, q_heads, dim_qk])?;
        let num_tokens = q.dims()[0];
        let out = self.backend.zeros((num_tokens, q_heads, dim_v), self.out_dtype)?;
        let args = RunArgs {
            num_tokens,
            q: queries.buffer(),
            // SAFETY: nobody else has the result yet.
            out: unsafe { raw::buffer_mut(&out) }?,
            status: self.backend.status()?,
            ..keys
        };
        self.handle.run(cache, args, self.backend.stream)?;
        Ok(out)
    }
}
