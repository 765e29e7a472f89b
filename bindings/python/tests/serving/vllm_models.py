"""The models of the engine tests, as the `config.json` of each."""

# Each model keeps its attention, and has few layers, a narrow MLP and a small vocabulary.
SMALL = {"num_hidden_layers": 6, "intermediate_size": 2048, "vocab_size": 8192}
GEMMA_LAYERS = ["sliding_attention", "sliding_attention", "full_attention"] * 2
GEMMA = {"hidden_size": 2560, "head_dim": 256, "sliding_window": 512, "layer_types": GEMMA_LAYERS}
GEMMA_3 = GEMMA | {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
}
GEMMA_4 = GEMMA | {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "global_head_dim": 512,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 0,
}
QWEN_3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 2560,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "hidden_size": 2048,
    "first_k_dense_replace": 6,
    "routed_scaling_factor": 1.0,  # An engine in fp16 divides its residuals by this.
    "num_attention_heads": 16,  # One rank's of eight.
    "num_key_value_heads": 16,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 32.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 4096,
    },
}
# As vLLM reads Mistral's own format.
MISTRAL_SMALL_4 = DEEPSEEK_V3 | {
    "architectures": ["MistralLarge3ForCausalLM"],
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "q_lora_rank": 1024,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 64,
    # The model scales Q from position 8,192 on, which no prompt here reaches.
    "llama_4_scaling": {"original_max_position_embeddings": 1024, "beta": 0.1},
}
DEEPSEEK_V3_2 = DEEPSEEK_V3 | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}
QWEN_3_5 = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "hidden_size": 2048,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
KIMI_LINEAR = DEEPSEEK_V3 | {
    "architectures": ["KimiLinearForCausalLM"],
    "model_type": "kimi_linear",
    "q_lora_rank": None,
    "mla_use_nope": True,
    "rope_parameters": None,
    "linear_attn_config": {
        "kda_layers": [1, 2, 4, 5],
        "full_attn_layers": [3, 6],
        "num_heads": 32,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
    },
}
MINIMAX_M3 = {
    "architectures": ["MiniMaxM3SparseForCausalLM"],
    "model_type": "minimax_m3_vl_text",
    "hidden_size": 2048,
    "dense_intermediate_size": 2048,
    "layer_types": ["full_attention"] + ["minimax_m3_sparse"] * 5,
    "mlp_layer_types": ["dense"] * 6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5},
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FEWER_EXPERTS = {
    "num_local_experts": 4,
    "intermediate_size": 1024,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
}
GLM_5 = DEEPSEEK_V3_2 | {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "index_n_heads": 32,
    "indexer_rope_interleave": True,
    "indexer_types": ["full", "shared", "shared"] * 2,
}
GEMMA_2 = GEMMA_3 | {
    "architectures": ["Gemma2ForCausalLM"],
    "model_type": "gemma2",
    "hidden_size": 1024,
    "attn_logit_softcapping": 2.0,  # Random scores reach about 5.
    "tie_word_embeddings": True,
}
GEMMA_3_VISION = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "model_type": "gemma3",
    "text_config": GEMMA_3 | SMALL | {"hidden_size": 1024},
    "vision_config": {
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "image_size": 224,
        "patch_size": 14,
        "vision_use_head": False,
    },
    "mm_tokens_per_image": 256,
    "boi_token_index": 10,
    "eoi_token_index": 11,
    "image_token_index": 12,
}
LLAMA_4 = {
    "architectures": ["Llama4ForCausalLM"],
    "model_type": "llama4_text",
    "hidden_size": 1024,
    "intermediate_size_mlp": 2048,
    "interleave_moe_layer_step": 7,  # So no layer has experts.
    "num_attention_heads": 20,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "no_rope_layers": [1, 1, 0] * 2,  # Those with RoPE have chunks.
    "attention_chunk_size": 256,
}
BLOOM = {
    "architectures": ["BloomForCausalLM"],
    "model_type": "bloom",
    "hidden_size": 1536,
    "n_head": 12,  # Not a power of two, so the slopes are two series.
}
STATIC_FP8 = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}
BERT = {
    "architectures": ["BertModel"],
    "model_type": "bert",
    "hidden_size": 768,
    "num_attention_heads": 12,
    "max_position_embeddings": 4096,
}
MODERN_BERT = BERT | {
    "architectures": ["ModernBertModel"],
    "model_type": "modernbert",
    "local_attention": 128,
    "global_attn_every_n_layers": 3,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
    **dict.fromkeys(("cls_token_id", "sep_token_id"), 0),
}
WHISPER = {
    "architectures": ["WhisperForConditionalGeneration"],
    "model_type": "whisper",
    "vocab_size": 8192,
    "d_model": 768,
    "encoder_layers": 1,
    "encoder_attention_heads": 12,
    "encoder_ffn_dim": 768,
    "decoder_layers": 6,
    "decoder_attention_heads": 12,
    "decoder_ffn_dim": 2048,
    "max_position_embeddings": 448,
    "begin_suppress_tokens": None,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0),
}
# With these, an EAGLE drafter that has a model's layers computes nearly what that model does.
TWIN = {"hidden_size": 1024, "head_dim": 128, "has_unit_norms": True}


def config_of(name):
    from engine_models import GPT_OSS_20B, LLAMA_8B

    return {
        "llama": LLAMA_8B | SMALL,
        "llama-twin": LLAMA_8B | SMALL | TWIN,
        "llama-4": LLAMA_4 | SMALL,
        "gpt-oss": GPT_OSS_20B | SMALL | FEWER_EXPERTS,
        "gemma-2": GEMMA_2 | SMALL,
        "gemma-3": GEMMA_3 | SMALL,
        "gemma-3-vision": GEMMA_3_VISION,
        "gemma-4": GEMMA_4 | SMALL,
        "qwen3": QWEN_3 | SMALL,
        "qwen3-fp8": QWEN_3 | SMALL | STATIC_FP8,
        "deepseek-v3": DEEPSEEK_V3 | SMALL,
        "mistral-small-4": MISTRAL_SMALL_4 | SMALL,
        "deepseek-v3.2": DEEPSEEK_V3_2 | SMALL,
        "glm-5": GLM_5 | SMALL,
        "minimax-m3": MINIMAX_M3 | SMALL,
        "qwen3.5": QWEN_3_5 | SMALL,
        "kimi-linear": KIMI_LINEAR | SMALL,
        "bloom": BLOOM | SMALL,
        "bert": BERT | SMALL,
        "modern-bert": MODERN_BERT | SMALL,
        "whisper": WHISPER,
    }[name]
