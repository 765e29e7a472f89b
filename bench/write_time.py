"""Times the cache writes of Qwen3-8B and DeepSeek V3, as a model calls them, step by step."""

import statistics
from typing import Any

import timing
import torch

import libattn

Q_HEADS, KV_HEADS, DIM, PAGES, PAGE_SIZE, LAYERS = 32, 8, 128, 1024, 16, 4
LATENT, ROPE_DIM, MLA_HEADS = 512, 64, 16
CAPTURES = 3  # Two captures of one graph differ by up to 2 us.


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, dtype=torch.bfloat16, device="cuda")


def forms(tokens: int) -> dict[str, dict[str, Any]]:
    """The keywords of each form of the write, but for its Q."""
    positions = torch.arange(tokens, device="cuda")
    rope = {"rotary": "halves", "cos_sin": normal(tokens, DIM), "positions": positions}
    norms = {"q_norm": "weight", "q_norm_weight": normal(DIM)}
    norms |= {"k_norm": "weight", "k_norm_weight": normal(DIM)}
    axes = {"positions": positions.repeat(3, 1), "mrope_sections": (24, 20, 20)}
    return {"store": {}, "RoPE": rope, "norms": rope | norms, "M-RoPE": rope | norms | axes}


def write_us(backend: libattn.Backend, tokens: int, keywords: dict[str, Any]) -> float:
    slots = torch.randperm(PAGES * PAGE_SIZE, device="cuda")[:tokens]
    caches = [
        libattn.Cache(backend, *normal(2, PAGES, PAGE_SIZE, KV_HEADS, DIM)) for _ in range(LAYERS)
    ]
    projections = normal(LAYERS, tokens, Q_HEADS + 2 * KV_HEADS, DIM)

    def write(layer: int) -> torch.Tensor:
        q, k, v = projections[layer].split([Q_HEADS, KV_HEADS, KV_HEADS], dim=1)
        caches[layer].write(slots, k, v, q=q if keywords else None, **keywords)
        return q

    return statistics.median(timing.in_model_us(write, LAYERS)[0] for _ in range(CAPTURES))


def latent_us(backend: libattn.Backend, tokens: int, form: str) -> float:
    slots = torch.randperm(PAGES * PAGE_SIZE, device="cuda")[:tokens]
    width = LATENT + ROPE_DIM
    pages = normal(LAYERS, PAGES, PAGE_SIZE, 1, width)
    caches = [libattn.Cache(backend, rows, rows[..., :LATENT]) for rows in pages]
    keys, queries = normal(LAYERS, tokens, 1, width), normal(LAYERS, tokens, MLA_HEADS, width)
    rope = {"rotary": "interleaved", "rotary_offset": LATENT, "cos_sin": normal(tokens, ROPE_DIM)}
    rope |= {"positions": torch.arange(tokens, device="cuda")}
    norm = {"k_norm": "weight", "k_norm_weight": normal(LATENT), "k_norm_dim": LATENT}
    keywords = {"store": {}, "RoPE": rope, "norms": rope | norm}[form]

    def write(layer: int) -> torch.Tensor:
        caches[layer].write(slots, keys[layer], q=queries[layer] if keywords else None, **keywords)
        return queries[layer]

    return statistics.median(timing.in_model_us(write, LAYERS)[0] for _ in range(CAPTURES))


def main() -> None:
    backend = libattn.Backend("cuda")
    print(f"Time of one write in us, on {backend.name}")
    print(f"{'tokens':>12}", *(f"{name:>8}" for name in forms(1)))
    for tokens in (1, 64, 8192):
        times = (write_us(backend, tokens, keywords) for keywords in forms(tokens).values())
        print(f"Qwen3 {tokens:6}", *(f"{us:8.2f}" for us in times), flush=True)
    for tokens in (1, 8192):
        times = (latent_us(backend, tokens, form) for form in ("store", "RoPE", "norms"))
        print(f"MLA   {tokens:6}", *(f"{us:8.2f}" for us in times), flush=True)


if __name__ == "__main__":
    main()
