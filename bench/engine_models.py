"""Models for vLLM that need no download: their shapes, a toy tokenizer, and random weights.

`python engine_models.py NAME FOLDER` writes one for `vllm serve FOLDER --load-format dummy`.
"""

import argparse
import json
import zlib
from pathlib import Path
from typing import Any

import engine_media

Config = dict[str, Any]

_FP8_SCALE = 0.06  # Of FP8 weights, and of their inputs.

LLAMA_8B: Config = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
GPT_OSS_20B: Config = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "num_hidden_layers": 24,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 150000.0,
        "factor": 32.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}
MODELS = {
    "llama-8b": LLAMA_8B,
    "gpt-oss-20b": GPT_OSS_20B | {"quantization_config": {"quant_method": "mxfp4"}},
}


def write(config: Config, folder: Path) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder.mkdir(parents=True, exist_ok=True)
    defaults = {"dtype": "bfloat16", "max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
    (folder / "config.json").write_text(json.dumps(defaults | config))
    special, fields = engine_media.tokenizer_parts(config)
    size = config.get("text_config", config)["vocab_size"]
    vocabulary = {special.get(token, f"w{token}"): token for token in range(size)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_tokens(list(special.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    fields |= {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(fields))
    if preprocessor := engine_media.preprocessor(config):
        (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))


def draw_weights(model: Any, config: Any) -> None:
    """Gives weights the size of trained ones. With vLLM's dummy weights, attention is uniform."""
    import torch

    for name, weight in model.named_parameters():
        if name == "model.fc.weight":  # An EAGLE drafter then reads the token alone.
            torch.nn.init.eye_(weight.data)
        elif name.endswith((".weight_scale", ".input_scale")):
            weight.data.fill_(_FP8_SCALE)
        elif weight.dim() == 0:  # The scales of a cache.
            weight.data.fill_(1)
        elif weight.dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn):
            seeded = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
            mean, deviation = _distribution(name, weight.shape, config)
            # In bf16, so that an engine in a wider type has the same model.
            drawn = torch.empty_like(weight.data, dtype=torch.bfloat16)
            drawn.normal_(mean, deviation, generator=seeded)
            weight.data.copy_(drawn / _FP8_SCALE if weight.element_size() == 1 else drawn)


def _distribution(name: str, shape: tuple[int, ...], config: Any) -> tuple[float, float]:
    if "sinks" in name:
        return 2, 2
    if "k_norm" in name and config.model_type.startswith("gemma4"):
        return 0.1, 0.01  # Its scores have no other scale.
    if "norm" in name.lower() or "ln_f" in name:
        adds_1 = config.model_type.startswith(("gemma2", "gemma3", "qwen3_5", "minimax_m3"))
        is_plain = "linear_attn" in name or "vision_tower" in name
        is_offset = "bias" in name or (adds_1 and not is_plain)
        return (0 if is_offset else 1), (0 if getattr(config, "has_unit_norms", False) else 0.1)
    if "dt_bias" in name:
        return -4, 1.5  # Memories of a few tokens to a thousand.
    if "embed_tokens" in name:
        return 0, (0.02 if config.tie_word_embeddings else 1)
    if "bias" in name or len(shape) == 1:
        return 0, 0.02
    if "encoder_attn.q_proj" in name:  # Else each query would get about the mean of 1,500 values.
        return 0, 5 / shape[1] ** 0.5
    if "encoder.conv" in name:
        return 0, 1.25 / (shape[1] * shape[2]) ** 0.5
    return 0, 1.25 / shape[-1] ** 0.5


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    write(MODELS[options.name], options.folder)
