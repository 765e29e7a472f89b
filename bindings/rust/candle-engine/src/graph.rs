//! The model's step as a CUDA graph.

use anyhow::{Context, Result};
use candle_core::cuda::cudarc::driver::{CudaGraph, sys};
use candle_core::{DType, Tensor};

use crate::model::Model;
use crate::runner::{pack, pad, unpack};
use crate::scheduler::Batch;

/// A step at the limits, which serves any smaller one, whether it prefills or decodes.
pub struct Graph {
    graph: CudaGraph,
    input: Tensor,
    output: Tensor,
}

impl Graph {
    pub fn capture(model: &mut Model) -> Result<Self> {
        let (limits, device) = (model.limits, model.device.clone());
        let input = Tensor::new(pack(pad(Batch::default(), limits)), &device)?;
        let output = Tensor::zeros(limits.requests, DType::U32, &device)?;
        let batch = unpack(&input, limits.tokens, limits.requests)?;
        let mut step = || output.slice_set(&model.forward(&batch)?, 0, 0);

        // candle uploads shapes for some kernels. A first pass leaves them on the device.
        let cuda = device.as_cuda_device()?;
        let _keep_uploads = cuda.enable_cuda_graph_htod_cache();
        step()?;
        let stream = cuda.cuda_stream();
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let enqueued = step();
        let graph = stream.end_capture(sys::CUgraphInstantiate_flags(0));
        enqueued?;
        Ok(Self { graph: graph?.context("the capture gave no graph")?, input, output })
    }

    pub fn replay(&self, padded: Batch<Vec<i64>>) -> Result<&Tensor> {
        self.input.slice_set(&Tensor::new(pack(padded), self.input.device())?, 0, 0)?;
        self.graph.launch()?;
        Ok(&self.output)
    }
}
