"""attn_implementation="libattn" against eager attention."""

import pytest
from models import (
    MODELS,
    SMALL,
    assert_as_close_as_eager,
    error,
    padded,
    pair,
    small,
    torch,
    transformers,
)

import libattn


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
    models, (tokens, mask) = small(name), padded("left")
    assert_as_close_as_eager(lambda m: prefill_then_decode(m, tokens, mask), *models, device)


@pytest.mark.parametrize("name", ["llama", "gemma2", "llama4_text", "gemma4_text"])
def test_a_second_turn_on_a_left_padded_cache(device, name):
    models, (tokens, mask) = small(name), padded("left")
    mask[0, 20:23] = mask[1, 20:31] = 0

    @torch.no_grad()
    def logits(model):
        cache, ids = transformers.DynamicCache(config=model.config), tokens.to(model.device)
        turns = [
            model(ids[:, a:b], attention_mask=mask[:, :b].to(model.device), past_key_values=cache)
            for a, b in ((0, 20), (20, 38), (38, 39), (39, 40))
        ]
        return torch.cat([turn.logits for turn in turns], 1).cpu()[mask.bool()]

    assert_as_close_as_eager(logits, *models, device)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("listed", [False, True])
def test_packed_sequences_do_not_see_each_other(device, name, listed):
    eager, ours = small(name)
    lengths = [17, 1, 30, 4]
    tokens = torch.randint(2, 97, (1, sum(lengths)))

    @torch.no_grad()
    def logits(model):
        ids = tokens.to(model.device)
        if model.config._attn_implementation == "eager":
            return torch.cat([model(part).logits for part in ids.split(lengths, 1)], 1)
        positions = torch.cat([torch.arange(n, device=model.device) for n in lengths])[None]
        offsets = torch.tensor([0, *lengths], device=model.device).cumsum(0)
        packing = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets} if listed else {}
        return model(ids, position_ids=positions, use_cache=listed, **packing).logits

    assert_as_close_as_eager(logits, eager, ours, device)


def test_a_draft_model_on_the_keys_of_gemma4(device):
    text = {**SMALL, **MODELS["gemma4_text"], "num_kv_shared_layers": 4}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=32)
    models, (_, mask) = pair(config, transformers.AutoModelForCausalLM), padded("left")
    embeds = torch.randn(3, 1, 64)
    states = {
        "full_attention": torch.randn(2, 3, 2, 40, 512),
        "sliding_attention": torch.randn(2, 3, 2, 40, 64),
    }

    @torch.no_grad()
    def logits(model):
        like = {"device": model.device, "dtype": model.dtype}
        return model(
            inputs_embeds=embeds.to(**like),
            attention_mask=mask.to(model.device),
            shared_kv_states={kind: kv.to(**like).unbind() for kind, kv in states.items()},
        ).logits

    assert_as_close_as_eager(logits, *models, device)


def with_images(name):
    """A model, and inputs for `padded("left")` with images that are longer than its window."""
    tokens, mask = padded("left")
    images = torch.zeros_like(tokens)
    images[0, 1:10] = images[0, 28:37] = images[1, 20:29] = 1
    inputs = {
        "input_ids": tokens.clamp(max=95).masked_fill(images == 1, 96),
        "attention_mask": mask,
    }
    text = {**SMALL, **MODELS[f"{name}_text"]}
    vision = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "patch_size": 4}
    if name == "gemma3":
        parts = {"mm_tokens_per_image": 9, "image_token_index": 96}
        vision |= {"image_size": 12}
        inputs |= {"token_type_ids": images, "pixel_values": torch.rand(3, 3, 12, 12)}
    else:
        parts = {"image_token_id": 96, "audio_config": None}
        text |= {"use_bidirectional_attention": "vision"}
        vision |= {"num_key_value_heads": 2, "head_dim": 64, "pooling_kernel_size": 2}
        grid = torch.cartesian_prod(torch.arange(6), torch.arange(6))
        patches = torch.cat([grid, torch.full((4, 2), -1)]).expand(3, -1, -1)
        inputs |= {"mm_token_type_ids": images, "image_position_ids": patches}
        inputs |= {"pixel_values": torch.rand(3, 40, 48)}
    config = transformers.AutoConfig.for_model(
        name, text_config=text, vision_config=vision, **parts
    )
    return pair(config, transformers.AutoModelForImageTextToText), inputs


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_images(device, name):
    models, inputs = with_images(name)

    @torch.no_grad()
    def logits(model):
        moved = transformers.BatchFeature(inputs).to(model.device, model.dtype)
        return model(**moved).logits.cpu()[inputs["attention_mask"].bool()]

    assert_as_close_as_eager(logits, *models, device)


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_generation_after_images(name):
    models, inputs = with_images(name)
    expected, got = (m.generate(**inputs, do_sample=False, max_new_tokens=10) for m in models)
    assert got.equal(expected)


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
@pytest.mark.parametrize("name", ["llama", "gpt_oss", "gemma4_text"])
def test_generation_matches_eager(name, cache):
    tokens, mask = padded("left")
    options = {"attention_mask": mask, "max_new_tokens": 10, "cache_implementation": cache}
    expected, got = (model.generate(tokens, do_sample=False, **options) for model in small(name))
    assert got.equal(expected)


def test_what_it_cannot_honour_it_refuses():
    model = small("llama", attention_dropout=0.1)[1]
    tokens = torch.randint(2, 97, (1, 6))
    for options, message in [
        ({"cu_seq_lens_q": torch.tensor([0, 2, 5])}, "divides all the tokens"),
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
