//! candle's own Llama, as a judge of the engine's tokens and a measure of its speed.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use candle_core::{D, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Config, Llama};

use crate::scheduler::Request;

#[derive(Debug, Default)]
pub struct Verdict {
    /// How many of the engine's tokens candle's Llama chooses too.
    pub same: usize,
    /// The most by which it prefers another token, in standard deviations of its logits.
    pub shortfall: f32,
    /// What it took to generate.
    pub time: Duration,
}

/// Follows the engine's answers token by token, so that one near tie does not change all the rest.
pub fn judge(
    weights: &VarBuilder,
    config: &Config,
    requests: &[Request],
    answers: &[Vec<u32>],
) -> Result<Verdict> {
    // It has no padding mask, so only requests of one size can share a batch.
    let mut batches = BTreeMap::<_, Vec<_>>::new();
    for (Request { prompt, .. }, answer) in requests.iter().zip(answers) {
        let tokens = [&prompt[..], answer].concat();
        batches.entry((prompt.len(), tokens.len())).or_default().push(tokens);
    }

    let (llama, mut verdict) = (Llama::load(weights.clone(), config)?, Verdict::default());
    for ((prompt_len, len), rows) in batches {
        let tokens = Tensor::new(rows, weights.device())?;
        let mut cache = Cache::new(true, weights.dtype(), config, weights.device())?;
        let mut cached = 0;
        for end in prompt_len..len {
            let start = Instant::now();
            let new = tokens.narrow(1, cached, end - cached)?.contiguous()?;
            let logits = llama.forward(&new, cached, &mut cache)?;
            let its_choice: Vec<u32> = logits.argmax(D::Minus1)?.to_vec1()?;
            verdict.time += start.elapsed();
            verdict.add(&logits, &its_choice, &tokens.narrow(1, end, 1)?.contiguous()?)?;
            cached = end;
        }
    }
    Ok(verdict)
}

impl Verdict {
    fn add(&mut self, logits: &Tensor, its_choice: &[u32], ours: &Tensor) -> Result<()> {
        let chosen: Vec<u32> = ours.flatten_all()?.to_vec1()?;
        self.same += chosen.iter().zip(its_choice).filter(|(a, b)| a == b).count();
        let gaps = (logits.max_keepdim(1)? - logits.gather(ours, 1)?)?;
        for gap in (gaps / logits.var_keepdim(1)?.sqrt()?)?.flatten_all()?.to_vec1::<f32>()? {
            self.shortfall = self.shortfall.max(if gap.is_nan() { f32::INFINITY } else { gap });
        }
        Ok(())
    }
}
