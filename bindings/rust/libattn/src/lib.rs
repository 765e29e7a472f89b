//! Attention for LLM serving: prefill and decode over a paged cache, on a GPU or the CPU.
//!
//! Structs have the fields of `attn/attn.h`, which gives their full meaning, and `Default` gives
//! the defaults. A [`Buffer`] or [`BufferMut`] stands for a pointer with its size, type and strides.
//! Those made from slices are safe, and serve the CPU; device memory is `unsafe` to wrap.
//!
//! ```
//! use libattn::{Backend, Batch, DType, PlanDesc, RunArgs, Stream, Workspace};
//!
//! let backend = Backend::cpu()?;
//! let plan = backend.plan(&PlanDesc {
//!     q_heads: 1,
//!     dim_qk: 8,
//!     q_dtype: DType::F32,
//!     max_requests: 1,
//!     max_tokens: 1,
//!     max_kv_len: 2,
//!     ..Default::default()
//! })?;
//! let mut workspace = Workspace::host(plan.workspace_size());
//!
//! // One query scores two keys alike, and so averages their values.
//! let (q, k, v) = ([1f32; 8], [1f32; 16], [[2f32; 8], [4f32; 8]]);
//! let mut out = [0f32; 8];
//! let batch = Batch {
//!     num_requests: 1,
//!     q_offsets: (&[0, 1]).into(),
//!     kv_lens: (&[2]).into(),
//!     ..Default::default()
//! };
//! let mut step = plan.schedule(&batch, &mut workspace, Stream::DEFAULT)?;
//! let args = RunArgs {
//!     num_tokens: 1,
//!     kv_tokens: 2,
//!     q: (&q).into(),
//!     k: (&k).into(),
//!     v: v.as_flattened().into(),
//!     out: (&mut out).into(),
//!     ..Default::default()
//! };
//! step.run(None, args, Stream::DEFAULT)?;
//! assert_eq!(out, [3.0; 8]);
//! # Ok::<(), libattn::Error>(())
//! ```

mod backend;
mod buffer;
mod cache;
mod cache_args;
#[cfg(feature = "candle")]
pub mod candle;
mod checks;
mod dtype;
mod error;
mod ffi;
mod kernels;
mod merge;
mod page_table;
mod plan;
mod recur_plan;
mod recur_step;
mod run_args;
mod select_plan;
mod select_step;
mod state;
mod step;

pub use backend::{Backend, BackendDesc, DeviceInfo, DeviceType, Stream};
pub use buffer::{Buffer, BufferMut, StatusRecord, Strides, Workspace};
pub use cache::{Cache, CacheDesc, RowFormat};
pub use cache_args::{CopyArgs, GatherArgs, Norm, Rotary, WriteArgs};
pub use dtype::{DType, E4m3, E4m3Fnuz, Element};
pub use error::{Error, ErrorKind, Fault, FaultKind, Result, check_status};
pub use kernels::{KernelInfo, Phase, Verdict};
pub use merge::{MAX_PARTIALS, MergeArgs, Partial};
pub use page_table::PageTable;
pub use plan::{Plan, PlanDesc};
pub use recur_plan::{RecurDesc, RecurPlan};
pub use recur_step::{RecurArgs, RecurStep, Switches};
pub use run_args::RunArgs;
pub use select_plan::{ScoreKind, SelectDesc, SelectPlan};
pub use select_step::{SelectArgs, SelectStep};
pub use state::{State, StateDesc};
pub use step::{Batch, CaptureDesc, Step};

use libattn_sys as sys;

/// The loaded library's major, minor and patch version.
pub fn version() -> (u32, u32, u32) {
    // SAFETY: no preconditions.
    let packed = unsafe { sys::attn_version() } as u32;
    (packed / 10000, packed / 100 % 100, packed % 100)
}
