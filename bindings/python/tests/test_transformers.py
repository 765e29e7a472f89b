"""attn_implementation="libattn" against eager attention."""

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
}


def small(name, auto=transformers.AutoModelForCausalLM, **overrides):
    """A model with random weights that fp16 holds exactly, as (eager, libattn)."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        name, **{**SMALL, **MODELS.get(name, {}), **overrides}
    )
    eager = auto.from_config(config, attn_implementation="eager").eval().half().float()
    for parameter_name, parameter in eager.named_parameters():
        if parameter_name.endswith("sinks"):
            parameter.data = torch.tensor([-1.0, 0.0, 2.0, 4.0])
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


@torch.no_grad()
def prefill_then_decode(model, tokens, mask):
    """The logits of the real tokens: 37 in one pass, then 2, then 1."""
    cache, logits = transformers.DynamicCache(config=model.config), []
    tokens, mask = tokens.to(model.device), mask.to(model.device)
    for start, end in ((0, 37), (37, 39), (39, 40)):
        output = model(tokens[:, start:end], attention_mask=mask[:, :end], past_key_values=cache)
        logits.append(output.logits)
    return torch.cat(logits, 1)[mask.bool()].cpu().float()


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_eager_with_left_padding(device, name):
    eager, ours = small(name)
    tokens, mask = padded("left")
    expected = prefill_then_decode(eager, tokens, mask)
    if device == "cpu":
        assert error(prefill_then_decode(ours, tokens, mask), expected) < 1e-4
    # Rounding in the rest of a 16-bit model sets the error, so eager attention gives the scale.
    for dtype in (torch.float16, torch.bfloat16):
        errors = [
            error(
                prefill_then_decode(copy.deepcopy(model).to(device, dtype), tokens, mask), expected
            )
            for model in (ours, eager)
        ]
        assert errors[0] < min(2 * errors[1], 0.1)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("gemma2", {}),
        ("bert", {}),
        ("modernbert", {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 1}),
    ],
)
def test_right_padding_and_encoders(name, overrides):
    eager, ours = small(name, transformers.AutoModel, **overrides)
    tokens, mask = padded("right")
    with torch.no_grad():
        states = [model(tokens, attention_mask=mask)[0][mask.bool()] for model in (ours, eager)]
    assert error(*states) < 1e-4


def test_cross_attention():
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "init_std": 0.08, "eos_token_id": 1}
    eager, ours = small("bart", transformers.AutoModel, decoder_attention_heads=4, **sizes)
    tokens, mask = padded("right")
    inputs = {"attention_mask": mask, "decoder_input_ids": tokens[:, :7]}
    with torch.no_grad():
        assert error(*(model(tokens, **inputs)[0] for model in (ours, eager))) < 1e-4


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_generation_matches_eager(name, cache):
    tokens, mask = padded("left")
    options = {"attention_mask": mask, "max_new_tokens": 10, "cache_implementation": cache}
    expected, got = (model.generate(tokens, do_sample=False, **options) for model in small(name))
    assert got.equal(expected)


def test_what_it_cannot_honour_it_refuses():
    model = small("llama", attention_dropout=0.1)[1]
    tokens = torch.randint(2, 97, (1, 6))
    for options, message in [
        ({"attention_mask": torch.tensor([[1, 1, 0, 0, 1, 1]])}, "gaps"),
        ({"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]]), "use_cache": False}, "packed"),
        ({"attention_mask": torch.zeros(1, 1, 6, 6)}, "custom attention mask"),
        ({"output_attentions": True}, "output_attentions"),
    ]:
        with pytest.raises(libattn.UnsupportedError, match=message):
            model(tokens, **options)
    with pytest.raises(libattn.UnsupportedError, match="backward"):
        model(tokens).logits.sum().backward()
    with pytest.raises(libattn.UnsupportedError, match="dropout"):
        model.train()(tokens)


def test_a_model_with_attention_of_its_own_is_refused():
    config = transformers.AutoConfig.for_model("bloom", **SMALL)
    model = transformers.AutoModel.from_config(config, attn_implementation="libattn")
    with pytest.raises(libattn.UnsupportedError, match="its own attention mask"):
        model(torch.tensor([[5, 6, 7]]))


def test_smollm2_generates_the_same_64_tokens(smollm2):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2, padding_side="left")
    prompts = ["The history of the printing press begins", "def fibonacci(n):"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    assert not inputs.attention_mask.all()
    results = []
    for implementation in ("eager", "libattn"):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            smollm2, dtype=torch.float32, attn_implementation=implementation
        )
        results.append(
            model.generate(**inputs, do_sample=False, min_new_tokens=64, max_new_tokens=64)
        )
    assert results[0].shape[1] == inputs.input_ids.shape[1] + 64
    assert results[1].equal(results[0])
