"""libattn and vLLM's own kernels write the same bytes into packed caches."""

import importlib

import pytest

import libattn

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not libattn.device_count("cuda"), reason="needs a CUDA GPU")

PAGES, PAGE_SIZE, TOKENS = 8, 64, 400


def cache_ops():
    pytest.importorskip("vllm._C_stable_libtorch")
    return torch.ops._C_cache_ops


def write_656(k, pages, slots):
    latent, rope = (part.contiguous() for part in k.split([512, 64], -1))
    one = torch.ones(1, device="cuda")
    cache_ops().concat_and_cache_mla(latent, rope, pages, slots, "fp8_ds_mla", one, False)


def write_584(k, pages, slots):
    pytest.importorskip("vllm")
    kernels = importlib.import_module("vllm.models.deepseek_v4.common.ops.cache_utils")
    kernels.quantize_and_insert_k_cache(k, pages.flatten(1), slots, PAGE_SIZE)


def write_132(k, pages, slots):
    cache_ops().indexer_k_quant_and_cache(k, pages, slots, 128, "ue8m0")


@pytest.mark.parametrize(
    ("row_format", "dim", "write"),
    [(656, 576, write_656), (584, 512, write_584), (132, 128, write_132)],
)
def test_the_same_bytes(row_format, dim, write):
    torch.manual_seed(0)
    sizes = torch.empty(TOKENS, dim // 64, 1).uniform_(-20, 12).exp2()
    sizes[::17] = 0
    k = (torch.randn(TOKENS, dim // 64, 64) * sizes).flatten(1).to("cuda", torch.bfloat16)
    slots = torch.randperm(PAGES * PAGE_SIZE, device="cuda")[:TOKENS]
    slots[::9] = -1
    ours = torch.full((PAGES, PAGE_SIZE, row_format), 0x55, dtype=torch.uint8, device="cuda")
    theirs = ours.clone()
    cache = libattn.Cache(libattn.Backend("cuda"), ours[:, :, None], row_format=row_format)
    cache.write(slots, k[:, None])
    write(k, theirs, slots)
    assert (ours != theirs).nonzero()[:5].tolist() == []
