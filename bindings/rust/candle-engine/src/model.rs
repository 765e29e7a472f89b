//! Llama on a flat batch of tokens, with libattn for RoPE, the cache and attention.

use candle_core::{D, Device, Module, Result, Tensor, bail};
use candle_nn::{Embedding, Linear, RmsNorm, VarBuilder, embedding, linear_no_bias, rms_norm};
use candle_transformers::models::llama::Config;
use libattn::candle::{Backend, Cache, Plan, Rope, Step};
use libattn::{PlanDesc, Rotary};

use crate::Limits;
use crate::scheduler::Batch;

pub struct Model {
    pub backend: Backend,
    pub device: Device,
    pub limits: Limits,
    plan: Plan,
    cos_sin: Tensor,
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
}

struct Layer {
    attention: Attention,
    mlp: Mlp,
}

struct Attention {
    norm: RmsNorm,
    qkv: Linear,
    output: Linear,
    cache: Cache,
    heads: usize,
    kv_heads: usize,
}

struct Mlp {
    norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

fn head_size(config: &Config) -> usize {
    config.hidden_size / config.num_attention_heads
}

fn rotary_table(config: &Config, positions: usize, device: &Device) -> Result<Tensor> {
    let dim = head_size(config);
    let rates = (0..dim).step_by(2).map(|i| config.rope_theta.powf(i as f32 / dim as f32).recip());
    let positions = Tensor::arange(0f32, positions as f32, device)?.unsqueeze(1)?;
    let angles = positions.broadcast_mul(&Tensor::from_iter(rates, device)?)?;
    Tensor::cat(&[angles.cos()?, angles.sin()?], 1)?.contiguous()
}

impl Attention {
    fn load(weights: &VarBuilder, config: &Config, cache: Cache) -> Result<Self> {
        let (width, heads) = (config.hidden_size, config.num_attention_heads);
        let (kv_heads, own) = (config.num_key_value_heads, weights.pp("self_attn"));
        let part = |name, heads| own.pp(name).get((heads * head_size(config), width), "weight");
        let parts = [part("q_proj", heads)?, part("k_proj", kv_heads)?, part("v_proj", kv_heads)?];
        Ok(Self {
            norm: rms_norm(width, config.rms_norm_eps, weights.pp("input_layernorm"))?,
            qkv: Linear::new(Tensor::cat(&parts, 0)?, None),
            output: linear_no_bias(width, width, own.pp("o_proj"))?,
            cache,
            heads,
            kv_heads,
        })
    }

    fn forward(
        &mut self,
        x: &Tensor,
        batch: &Batch<Tensor>,
        step: &mut Step,
        rope: Rope,
    ) -> Result<Tensor> {
        let (heads, kv_heads) = (self.heads, self.kv_heads);
        let qkv = x.apply(&self.norm)?.apply(&self.qkv)?;
        let qkv = qkv.reshape((x.dim(0)?, heads + 2 * kv_heads, ()))?;
        let q = qkv.narrow(1, 0, heads)?;
        let k = qkv.narrow(1, heads, kv_heads)?;
        let v = qkv.narrow(1, heads + kv_heads, kv_heads)?;
        let q = self.cache.rotate_and_write(&batch.slots, &q, &k, &v, rope)?;
        step.run(&q, &self.cache, &batch.page_table)?.flatten_from(1)?.apply(&self.output)
    }
}

impl Mlp {
    fn load(weights: &VarBuilder, config: &Config) -> Result<Self> {
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        Ok(Self {
            norm: rms_norm(width, config.rms_norm_eps, weights.pp("post_attention_layernorm"))?,
            gate: linear_no_bias(width, inner, weights.pp("mlp.gate_proj"))?,
            up: linear_no_bias(width, inner, weights.pp("mlp.up_proj"))?,
            down: linear_no_bias(inner, width, weights.pp("mlp.down_proj"))?,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = x.apply(&self.norm)?;
        (x.apply(&self.gate)?.silu()? * x.apply(&self.up)?)?.apply(&self.down)
    }
}

impl Model {
    pub fn load(weights: &VarBuilder, config: &Config, limits: Limits) -> Result<Self> {
        if config.rope_scaling.is_some() {
            bail!("this example has no RoPE scaling");
        }
        let (device, width, dim) = (weights.device(), config.hidden_size, head_size(config));
        let backend = Backend::new(device)?;
        let plan = backend.plan(&PlanDesc {
            q_heads: config.num_attention_heads,
            kv_heads: config.num_key_value_heads,
            dim_qk: dim,
            q_dtype: weights.dtype().try_into()?,
            causal: true,
            page_size: limits.page_size,
            max_requests: limits.requests,
            max_tokens: limits.tokens,
            max_kv_len: limits.length,
            ..Default::default()
        })?;

        let pages = [limits.pages, limits.page_size, config.num_key_value_heads, dim];
        let layers = (0..config.num_hidden_layers).map(|index| {
            let own = weights.pp("model.layers").pp(index);
            let attention = Attention::load(&own, config, backend.cache(pages, own.dtype())?)?;
            Ok(Layer { attention, mlp: Mlp::load(&own, config)? })
        });
        let embedding = embedding(config.vocab_size, width, weights.pp("model.embed_tokens"))?;
        let head = match config.tie_word_embeddings {
            true => Linear::new(embedding.embeddings().clone(), None),
            false => linear_no_bias(width, config.vocab_size, weights.pp("lm_head"))?,
        };
        Ok(Self {
            layers: layers.collect::<Result<_>>()?,
            norm: rms_norm(width, config.rms_norm_eps, weights.pp("model.norm"))?,
            cos_sin: rotary_table(config, limits.length, device)?,
            device: device.clone(),
            backend,
            limits,
            plan,
            embedding,
            head,
        })
    }

    /// The likeliest next token of each request. Nothing here reads a value on the host.
    pub fn forward(&mut self, batch: &Batch<Tensor>) -> Result<Tensor> {
        let mut step = self.plan.schedule(&batch.q_offsets, &batch.kv_lens)?;
        let (cos_sin, positions) = (&self.cos_sin, &batch.positions);
        let rope = Rope { rotary: Rotary::Halves, cos_sin, positions };
        let mut x = self.embedding.forward(&batch.tokens)?;
        for layer in &mut self.layers {
            x = (layer.attention.forward(&x, batch, &mut step, rope)? + x)?;
            x = (layer.mlp.forward(&x)? + x)?;
        }
        x.index_select(&batch.last_rows, 0)?.apply(&self.norm)?.apply(&self.head)?.argmax(D::Minus1)
    }
}
