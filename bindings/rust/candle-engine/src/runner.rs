//! Takes a batch to the device and through the model: call by call, or as one CUDA graph.

use anyhow::Result;
use candle_core::Tensor;

use crate::Limits;
use crate::model::Model;
use crate::scheduler::Batch;

pub struct Runner {
    /// It holds the model's addresses, and so is dropped first.
    #[cfg(feature = "cuda")]
    graph: Option<crate::graph::Graph>,
    model: Model,
}

/// All of a batch's arrays end to end, for one copy to the device.
pub(crate) fn pack(batch: Batch<Vec<i64>>) -> Vec<i64> {
    let Batch { tokens, positions, slots, q_offsets, kv_lens, last_rows, page_table } = batch;
    [tokens, positions, slots, q_offsets, kv_lens, last_rows, page_table].concat()
}

pub(crate) fn unpack(packed: &Tensor, tokens: usize, requests: usize) -> Result<Batch<Tensor>> {
    let mut start = 0;
    let mut next = |len| {
        start += len;
        packed.narrow(0, start - len, len)
    };
    let columns = (packed.elem_count() - 3 * tokens - 3 * requests - 1) / requests;
    Ok(Batch {
        tokens: next(tokens)?,
        positions: next(tokens)?,
        slots: next(tokens)?,
        q_offsets: next(requests + 1)?,
        kv_lens: next(requests)?,
        last_rows: next(requests)?,
        page_table: next(requests * columns)?.reshape((requests, columns))?,
    })
}

/// Fills a batch up to the limits, with tokens that are stored nowhere and requests that have none.
pub fn pad(mut batch: Batch<Vec<i64>>, limits: Limits) -> Batch<Vec<i64>> {
    batch.q_offsets.resize(limits.requests + 1, batch.tokens.len() as i64);
    batch.kv_lens.resize(limits.requests, 0);
    batch.last_rows.resize(limits.requests, 0);
    batch.page_table.resize(limits.requests * limits.columns(), -1);
    batch.tokens.resize(limits.tokens, 0);
    batch.positions.resize(limits.tokens, 0);
    batch.slots.resize(limits.tokens, -1);
    batch
}

impl Runner {
    pub fn new(model: Model) -> Self {
        Self {
            #[cfg(feature = "cuda")]
            graph: None,
            model,
        }
    }

    /// From now on, every step replays one graph.
    #[cfg(feature = "cuda")]
    pub fn capture(&mut self) -> Result<()> {
        self.graph = Some(crate::graph::Graph::capture(&mut self.model)?);
        Ok(())
    }

    #[cfg(not(feature = "cuda"))]
    pub fn capture(&mut self) -> Result<()> {
        anyhow::bail!("a graph needs the feature `cuda`")
    }

    pub fn limits(&self) -> Limits {
        self.model.limits
    }

    /// The next token of each request in the batch.
    pub fn step(&mut self, batch: Batch<Vec<i64>>) -> Result<Vec<u32>> {
        let next = self.enqueue(batch)?;
        self.model.backend.check()?;
        Ok(next.to_vec1()?)
    }

    fn enqueue(&mut self, batch: Batch<Vec<i64>>) -> Result<Tensor> {
        let (tokens, requests) = (batch.tokens.len(), batch.kv_lens.len());
        #[cfg(feature = "cuda")]
        if let Some(graph) = &self.graph {
            return Ok(graph.replay(pad(batch, self.model.limits))?.narrow(0, 0, requests)?);
        }
        let packed = Tensor::new(pack(batch), &self.model.device)?;
        Ok(self.model.forward(&unpack(&packed, tokens, requests)?)?)
    }
}
