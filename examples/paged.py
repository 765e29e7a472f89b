"""Prefills two prompts and decodes, over a paged cache. It needs NumPy, and PyTorch for a GPU."""

import importlib.util
from typing import Any

import numpy as np

import libattn

Q_HEADS, KV_HEADS, DIM, PAGE_SIZE = 8, 2, 128, 16
PROMPTS, DECODE_STEPS = [70, 23], 8
PAGE_TABLE = np.array([[9, 2, 7, 0, 4], [5, 1, 8, 3, 6]], np.int32)

on_gpu = False
if libattn.device_count("cuda") and importlib.util.find_spec("torch"):
    import torch

    on_gpu = torch.cuda.is_available()


def place(array: Any) -> Any:
    return torch.asarray(array, device="cuda") if on_gpu else array


backend = libattn.Backend("cuda" if on_gpu else "cpu")
k_pages, v_pages = place(np.empty((2, PAGE_TABLE.size, PAGE_SIZE, KV_HEADS, DIM), np.float16))
cache = libattn.Cache(backend, k_pages, v_pages)
page_table = place(PAGE_TABLE)
plan = libattn.Plan(
    backend,
    q_heads=Q_HEADS,
    kv_heads=KV_HEADS,
    dim_qk=DIM,
    q_dtype="f16",
    page_size=PAGE_SIZE,
    causal=True,
    max_requests=2,
    max_tokens=128,
    max_kv_len=80,
)

# Stand-ins for a model's projections, by request and position.
normal = np.random.default_rng(0).standard_normal
q, k, v = (
    normal((2, 80, heads, DIM)).astype(np.float16) for heads in (Q_HEADS, KV_HEADS, KV_HEADS)
)


def reference(request: int, position: int) -> Any:
    queries = q[request, position].astype(float).reshape(KV_HEADS, -1, DIM)
    weights = np.exp(np.einsum("hgd,thd->hgt", queries, k[request, : position + 1]) / DIM**0.5)
    weights /= weights.sum(-1, keepdims=True)
    return np.einsum("hgt,thd->hgd", weights, v[request, : position + 1]).reshape(Q_HEADS, DIM)


kv_lens, worst = np.zeros(2, int), 0.0
for new_tokens in [PROMPTS] + [[1, 1]] * DECODE_STEPS:
    requests = np.repeat([0, 1], new_tokens)
    positions = np.concatenate([kv_lens[r] + np.arange(new_tokens[r]) for r in (0, 1)])
    slots = PAGE_TABLE[requests, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    kv_lens += new_tokens
    new_q, new_k, new_v = (place(x[requests, positions]) for x in (q, k, v))

    # An engine schedules once for each step, and then writes and runs once for each layer.
    step = plan.schedule(place(np.cumsum([0, *new_tokens])), place(kv_lens))
    cache.write(place(slots), new_k, new_v)
    out = step.run(new_q, cache, page_table)

    expected = np.stack([reference(r, p) for r, p in zip(requests, positions, strict=True)])
    difference = (out.cpu().numpy() if on_gpu else out) - expected
    worst = np.maximum(worst, np.linalg.norm(difference) / np.linalg.norm(expected))

print(f"{backend.name}: prefilled {sum(PROMPTS)} tokens and decoded {DECODE_STEPS} steps")
if not worst < 1e-3:
    raise SystemExit(f"The output is wrong, with an error of {worst:.1e}")
print(f"The output matches the reference, with an error of {worst:.1e}")
