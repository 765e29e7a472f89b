//! A small engine that serves a Llama model with continuous batching over a paged cache.
//!
//! The [`scheduler`] fills each step with the tokens of many requests, the [`model`] computes it,
//! and the [`runner`] replays one CUDA graph for all steps. The [`baseline`] is candle's own Llama.

pub mod baseline;
#[cfg(feature = "cuda")]
mod graph;
pub mod model;
pub mod runner;
pub mod scheduler;
pub mod weights;

use anyhow::Result;
use candle_core::Device;

use crate::runner::Runner;
use crate::scheduler::{Request, Scheduler};

/// The sizes that every step keeps within.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub requests: usize,
    pub tokens: usize,
    /// Of one request, with its prompt.
    pub length: usize,
    pub page_size: usize,
    pub pages: usize,
}

impl Limits {
    /// The width of the page table.
    pub fn columns(&self) -> usize {
        self.length.div_ceil(self.page_size)
    }
}

/// The first GPU in a build with the feature `cuda`, and otherwise the CPU.
pub fn device() -> Result<Device> {
    #[cfg(feature = "cuda")]
    {
        let device = Device::new_cuda_with_stream(0)?;
        // A capture may not wait for the events that candle would record before it.
        // SAFETY: all work is on this device's one stream.
        unsafe { device.as_cuda_device()?.disable_event_tracking() };
        Ok(device)
    }
    #[cfg(not(feature = "cuda"))]
    Ok(Device::Cpu)
}

/// Generates greedily, and returns each request's new tokens.
pub fn serve(runner: &mut Runner, requests: &[Request]) -> Result<Vec<Vec<u32>>> {
    let mut scheduler = Scheduler::new(runner.limits(), requests)?;
    while let Some(batch) = scheduler.next_batch() {
        scheduler.accept(&runner.step(batch)?);
    }
    Ok(scheduler.into_answers())
}
