//! A model's configuration and weights: from a folder, or made up.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Config, LlamaConfig};

pub fn load(folder: &Path, dtype: DType, device: &Device) -> Result<(Config, VarBuilder<'static>)> {
    let read = |name| {
        let path = folder.join(name);
        fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
    };
    let config: LlamaConfig = serde_json::from_slice(&read("config.json")?)?;
    let weights = VarBuilder::from_buffered_safetensors(read("model.safetensors")?, dtype, device)?;
    Ok((config.into_config(false), weights))
}

/// The shape of SmolLM2-135M.
pub fn smollm2_shape() -> Config {
    Config {
        hidden_size: 576,
        intermediate_size: 1536,
        vocab_size: 49152,
        num_hidden_layers: 30,
        num_attention_heads: 9,
        num_key_value_heads: 3,
        rope_theta: 100_000.0,
        max_position_embeddings: 8192,
        tie_word_embeddings: true,
        ..Config::config_7b_v2(false)
    }
}

/// The same numbers in every run.
pub fn noise() -> impl Iterator<Item = u32> {
    let next = |state: &u64| Some(state.wrapping_mul(6364136223846793005).wrapping_add(1));
    std::iter::successors(Some(0x9e37_79b9_7f4a_7c15), next).map(|state| (state >> 32) as u32)
}

/// Weights for tied embeddings, with which each projection keeps the size of its input.
pub fn random(config: &Config, dtype: DType, device: &Device) -> Result<VarBuilder<'static>> {
    let (width, inner) = (config.hidden_size, config.intermediate_size);
    let kv_width = width / config.num_attention_heads * config.num_key_value_heads;
    let mut matrices = vec![("model.embed_tokens".to_owned(), config.vocab_size, width)];
    let mut norms = vec!["model.norm".to_owned()];
    for layer in 0..config.num_hidden_layers {
        let name = |part| format!("model.layers.{layer}.{part}");
        norms.extend(["input_layernorm", "post_attention_layernorm"].map(name));
        matrices.extend([
            (name("self_attn.q_proj"), width, width),
            (name("self_attn.k_proj"), kv_width, width),
            (name("self_attn.v_proj"), kv_width, width),
            (name("self_attn.o_proj"), width, width),
            (name("mlp.gate_proj"), inner, width),
            (name("mlp.up_proj"), inner, width),
            (name("mlp.down_proj"), width, inner),
        ]);
    }

    let mut uniform = noise().map(|bits| bits as i32 as f32 / i32::MAX as f32);
    let mut tensors = HashMap::new();
    for (name, rows, columns) in matrices {
        let scale = (3.0 / columns as f32).sqrt();
        let values = uniform.by_ref().take(rows * columns).map(|value| value * scale).collect();
        let matrix = Tensor::from_vec(values, (rows, columns), device)?.to_dtype(dtype)?;
        tensors.insert(name + ".weight", matrix);
    }
    for name in norms {
        tensors.insert(name + ".weight", Tensor::ones(width, dtype, device)?);
    }
    Ok(VarBuilder::from_tensors(tensors, dtype, device))
}
