"""Times the cache write of a Qwen3-8B layer, as a model calls it, with each of its steps added."""

import statistics
from typing import Any

import timing
import torch

import libattn

Q_HEADS, KV_HEADS, DIM, PAGES, PAGE_SIZE, LAYERS = 32, 8, 128, 1024, 16, 4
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


def main() -> None:
    backend = libattn.Backend("cuda")
    print(f"Time of one write in us, on {backend.name}")
    print(f"{'tokens':>8}", *(f"{name:>8}" for name in forms(1)))
    for tokens in (1, 64, 8192):
        times = (write_us(backend, tokens, keywords) for keywords in forms(tokens).values())
        print(f"{tokens:8}", *(f"{us:8.2f}" for us in times), flush=True)


if __name__ == "__main__":
    main()
