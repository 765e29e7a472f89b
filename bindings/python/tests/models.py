"""Small transformers models. Importing it skips the test file without transformers."""

import copy

import pytest

import libattn

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5")
libattn.transformers.register()

SMALL = {
    "vocab_size": 97,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.08,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
# Every expert is used, so that rounding cannot change the routing.
MODELS = {
    "llama": {"head_dim": 128},
    "gpt_oss": {
        "head_dim": 64,
        "sliding_window": 8,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "experts_implementation": "eager",
    },
    "gemma2": {
        "head_dim": 256,
        "sliding_window": 8,
        "attn_logit_softcapping": 1.0,
        "tie_word_embeddings": False,
    },
    "deepseek_v3": {"num_key_value_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 64},
    "llama4_text": {
        "head_dim": 64,
        "attention_chunk_size": 8,
        "intermediate_size_mlp": 64,
        "moe_layers": [],
    },
    "gemma3_text": {
        "head_dim": 64,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
        "tie_word_embeddings": False,
    },
    "gemma4_text": {
        "head_dim": 64,
        "global_head_dim": 512,
        "sliding_window": 8,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 97,
        "hidden_size_per_layer_input": 16,
        "tie_word_embeddings": False,
    },
}


def small(name, auto=transformers.AutoModelForCausalLM, **overrides):
    fields = {**SMALL, **MODELS.get(name, {}), **overrides}
    return pair(transformers.AutoConfig.for_model(name, **fields), auto)


def pair(config, auto):
    """A model with random weights that fp16 holds exactly, as (eager, libattn)."""
    torch.manual_seed(0)
    eager = auto.from_config(config, attn_implementation="eager").eval().half().float()
    for parameter_name, parameter in eager.named_parameters():
        if parameter_name.endswith("sinks"):
            parameter.data = torch.tensor([-1.0, 0.0, 2.0, 4.0])
        if parameter_name.endswith("mm_input_projection_weight"):  # It starts as zeros.
            parameter.data = (0.1 * torch.randn_like(parameter)).half().float()
        if config.model_type.startswith("gemma4") and parameter_name.endswith("q_norm.weight"):
            parameter.data /= 8  # Gemma 4 has no other scale for its scores.
    ours = copy.deepcopy(eager)
    ours.set_attn_implementation("libattn")
    assert ours.config._attn_implementation == "libattn"
    return eager, ours


def padded(side, length=40):
    tokens = torch.randint(2, 97, (3, length))
    mask = torch.arange(length) >= torch.tensor([[0], [13], [length - 5]])
    return tokens, (mask if side == "left" else mask.flip(1)).long()


def error(ours, eager):
    return ((ours.cpu().float() - eager).norm(dim=-1) / eager.norm(dim=-1)).max().item()


def assert_as_close_as_eager(outputs, eager, ours, device):
    """`outputs(model)` matches eager attention's in fp32, and as well as it does in 16 bits."""
    expected = outputs(eager).cpu()
    if device == "cpu":
        assert error(outputs(ours), expected) < 1e-4
    # Rounding in the rest of a 16-bit model sets the error, so eager attention gives the scale.
    for dtype in (torch.float16, torch.bfloat16):
        ours_error, eager_error = (
            error(outputs(copy.deepcopy(model).to(device, dtype)), expected)
            for model in (ours, eager)
        )
        assert ours_error < min(2 * eager_error, 0.1), (dtype, ours_error, eager_error)
