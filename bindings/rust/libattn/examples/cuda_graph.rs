//! Prefills two prompts on an NVIDIA GPU, captures one decode step in a CUDA graph, and replays it
//! as the requests grow. Only device memory changes between replays.

mod common;

use std::ffi::c_void;
use std::sync::Arc;

use common::*;
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr};
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use libattn::DType::{Bf16, I32};
use libattn::{
    Backend, BackendDesc, Batch, Buffer, BufferMut, Cache, CacheDesc, DType, DeviceType, PageTable,
    Plan, RunArgs, StatusRecord, Stream, Workspace, WriteArgs,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn address<T>(slice: &CudaSlice<T>) -> *mut c_void {
    slice.device_ptr(slice.stream()).0 as *mut c_void
}

// The wrappers borrow their slice. Every slice here is used and freed on one stream, which orders
// the accesses, and outlives the graph.
fn input<T>(slice: &CudaSlice<T>, dtype: DType) -> Buffer<'_> {
    // SAFETY: see above.
    unsafe { Buffer::from_raw(address(slice), slice.num_bytes() / dtype.size(), dtype) }
}

fn output(slice: &mut CudaSlice<u16>) -> BufferMut<'_> {
    // SAFETY: see above.
    unsafe { BufferMut::from_raw(address(slice), slice.len(), Bf16) }
}

/// A plan, and device memory at fixed addresses for its steps.
struct Runner<'a> {
    plan: Plan<'a>,
    stream: Arc<CudaStream>,
    workspace: CudaSlice<u8>,
    status: CudaSlice<u64>,
    page_table: CudaSlice<i32>,
    q_offsets: CudaSlice<i32>,
    kv_lens: CudaSlice<i32>,
    slots: CudaSlice<i32>,
    q: CudaSlice<u16>,
    k: CudaSlice<u16>,
    v: CudaSlice<u16>,
    out: CudaSlice<u16>,
}

impl<'a> Runner<'a> {
    fn new(backend: &'a Backend, stream: &Arc<CudaStream>, query_len: usize) -> Result<Self> {
        let plan = backend.plan(&plan_desc(query_len))?;
        let tokens = REQUESTS * query_len;
        Ok(Self {
            stream: stream.clone(),
            workspace: stream.alloc_zeros(plan.workspace_size())?,
            status: stream.alloc_zeros(1)?,
            page_table: stream.clone_htod(&PAGE_TABLE)?,
            q_offsets: stream.alloc_zeros(REQUESTS + 1)?,
            kv_lens: stream.alloc_zeros(REQUESTS)?,
            slots: stream.alloc_zeros(tokens)?,
            q: stream.alloc_zeros(tokens * Q_HEADS * DIM)?,
            k: stream.alloc_zeros(tokens * KV_HEADS * DIM)?,
            v: stream.alloc_zeros(tokens * KV_HEADS * DIM)?,
            out: stream.alloc_zeros(tokens * Q_HEADS * DIM)?,
            plan,
        })
    }

    fn upload(&mut self, inputs: &Inputs) -> Result<()> {
        self.stream.memcpy_htod(&inputs.q_offsets, &mut self.q_offsets)?;
        self.stream.memcpy_htod(&inputs.kv_lens, &mut self.kv_lens)?;
        self.stream.memcpy_htod(&inputs.slots, &mut self.slots)?;
        self.stream.memcpy_htod(inputs.q.reinterpret_cast(), &mut self.q)?;
        self.stream.memcpy_htod(inputs.k.reinterpret_cast(), &mut self.k)?;
        self.stream.memcpy_htod(inputs.v.reinterpret_cast(), &mut self.v)?;
        Ok(())
    }

    fn enqueue(&mut self, cache: &mut Cache<'_>) -> libattn::Result<()> {
        // SAFETY: as for `input`, and `self` keeps the stream alive.
        let (stream, status, mut workspace) = unsafe {
            (
                Stream::from_raw(self.stream.cu_stream().cast()),
                StatusRecord::from_raw(address(&self.status).cast()),
                Workspace::from_raw(address(&self.workspace), self.workspace.len()),
            )
        };
        let batch = Batch {
            num_requests: REQUESTS,
            q_offsets: input(&self.q_offsets, I32),
            kv_lens: input(&self.kv_lens, I32),
            status,
            ..Default::default()
        };
        let write = WriteArgs {
            num_tokens: self.slots.len(),
            slots: input(&self.slots, I32),
            k: input(&self.k, Bf16),
            v: input(&self.v, Bf16),
            status,
            ..Default::default()
        };
        let run = RunArgs {
            num_tokens: self.slots.len(),
            page_table: Some(PageTable {
                pages: input(&self.page_table, I32),
                columns: MAX_LEN / PAGE_SIZE,
                ..Default::default()
            }),
            q: input(&self.q, Bf16),
            out: output(&mut self.out),
            status,
            ..Default::default()
        };
        let mut step = self.plan.schedule(&batch, &mut workspace, stream)?;
        cache.write(write, stream)?;
        step.run(Some(cache), run, stream)
    }

    fn check(&self, inputs: &Inputs) -> Result<f64> {
        let status = self.stream.clone_dtoh(&self.status)?;
        let out = self.stream.clone_dtoh(&self.out)?;
        self.stream.synchronize()?;
        libattn::check_status(status[0])?;
        Ok(inputs.check(out.reinterpret_cast()))
    }
}

fn main() -> Result<()> {
    // cudarc panics where there is no driver, so ask libattn first.
    if DeviceType::Cuda.count()? == 0 {
        println!("Skipped: there is no NVIDIA GPU, or libattn was built without CUDA");
        return Ok(());
    }
    let backend =
        Backend::new(&BackendDesc { device_type: DeviceType::Cuda, ..Default::default() })?;
    let context = CudaContext::new(0)?;
    // cudarc would wait on events from before the capture, which a capture does not allow.
    // SAFETY: there is only one stream.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream()?;

    let mut k_pages = stream.alloc_zeros(PAGES * PAGE_SIZE * KV_HEADS * DIM)?;
    let mut v_pages = stream.alloc_zeros(k_pages.len())?;
    let mut cache = backend.cache(CacheDesc {
        num_pages: PAGES,
        page_size: PAGE_SIZE,
        kv_heads: KV_HEADS,
        dim_qk: DIM,
        k: output(&mut k_pages),
        v: output(&mut v_pages),
        ..Default::default()
    })?;

    let mut prefill = Runner::new(&backend, &stream, PROMPT_LEN)?;
    let prompts = Inputs::new(0..PROMPT_LEN);
    prefill.upload(&prompts)?;
    prefill.enqueue(&mut cache)?;
    let mut worst = prefill.check(&prompts)?;

    let mut decode = Runner::new(&backend, &stream, 1)?;
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    let enqueued = decode.enqueue(&mut cache);
    let graph = stream.end_capture(CUgraphInstantiate_flags(0));
    enqueued?;
    let graph = graph?.ok_or("the capture gave no graph")?;

    for position in PROMPT_LEN..MAX_LEN {
        let inputs = Inputs::new(position..position + 1);
        decode.upload(&inputs)?;
        graph.launch()?;
        worst = worst.max(decode.check(&inputs)?);
    }
    let (name, steps) = (&backend.info().name, MAX_LEN - PROMPT_LEN);
    println!("{name}: a prefill and {steps} replays of one graph, largest error {worst:.1e}");
    Ok(())
}
