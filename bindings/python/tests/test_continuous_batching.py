"""generate_batch on the paged cache, against eager attention on one request at a time."""

import copy

import pytest
from models import small, torch, transformers

import libattn
from libattn import _paged_layers

pytestmark = pytest.mark.usefixtures("memory_for_batching")
NEW_TOKENS = 12


def prompts():
    """They share prefixes, and some need several passes."""
    torch.manual_seed(0)
    common = torch.randint(2, 97, (35,)).tolist()
    tails = [torch.randint(2, 97, (length,)).tolist() for length in (70, 1, 9, 33, 16, 3)]
    return [common + tail if index % 2 else tail for index, tail in enumerate(tails)]


def serve(model, inputs, **options):
    sizes = {"block_size": 16, "num_blocks": 64, "max_batch_tokens": 48}
    results = model.generate_batch(
        inputs,
        transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(**sizes, return_logprobs=True, **options),
    )
    assert [result.error for result in results.values()] == [None] * len(inputs)
    return list(results.values())


@torch.no_grad()
def eager_logprobs(model, result):
    """Of the whole vocabulary, at each generated token."""
    tokens = torch.tensor([result.prompt_ids + result.generated_tokens], device=model.device)
    return model(tokens).logits[0, -NEW_TOKENS - 1 : -1].float().log_softmax(-1).cpu()


def check(name, device, **options):
    eager, ours = small(name)
    dtype = torch.float32 if device == "cpu" else torch.float16
    ours.to(device, dtype).set_attn_implementation("paged|libattn")
    rounded = copy.deepcopy(eager).to(device, dtype)
    for result in serve(ours, prompts(), **options):
        exact = eager_logprobs(eager, result)
        # Rounding in the rest of a 16-bit model sets the error, so eager attention gives the scale.
        tolerance = max(1e-4, 2 * (eager_logprobs(rounded, result) - exact).abs().max().item())
        chosen = exact[range(NEW_TOKENS), result.generated_tokens]
        assert (torch.tensor(result.logprobs) - chosen).abs().max() < tolerance
        assert (exact.amax(-1) - chosen).max() < 2 * tolerance


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_tokens_are_those_of_eager_attention(device, name):
    check(name, device)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("overlapped", [False, True])
def test_with_graphs(device, name, overlapped, monkeypatch):
    # transformers clears these buffers on one stream, and fills them on another without waiting.
    buffers = transformers.generation.continuous_batching.input_outputs.ContinuousBatchingAsyncIOs
    make = buffers.__init__
    monkeypatch.setattr(
        buffers, "__init__", lambda *args, **kw: make(*args, **kw) or torch.cuda.synchronize()
    )
    check(name, device, use_cuda_graph=True, use_async_batching=overlapped)


def test_compiled_whole_with_padding(device):
    torch.compiler.reset()
    config = transformers.CompileConfig(
        backend="aot_eager", mode=None, fullgraph=True, dynamic=True
    )
    check("gemma2", device, use_cuda_graph=False, varlen_compile_config=config)


def test_pages_are_read_in_place_and_layers_share_a_schedule(monkeypatch):
    model, scheduled, schedule = small("llama")[1], [], _paged_layers._schedule
    monkeypatch.setattr(
        _paged_layers, "_schedule", lambda *a: scheduled.append(a[2].page_size) or schedule(*a)
    )
    serve(model, [[5, 6, 7]])
    assert scheduled == [0] + [16] * (NEW_TOKENS - 1)
    assert model.config._attn_implementation == "libattn"


def test_the_paged_name_serves_no_ordinary_pass():
    model = small("llama")[1]
    model.set_attn_implementation("paged|libattn")
    with pytest.raises(libattn.UnsupportedError, match="continuous batching alone"):
        model(torch.tensor([[5, 6, 7]]))
