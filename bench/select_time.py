"""Times the indexers of DeepSeek V3.2, GLM-5 and MiniMax M3, and their peers in vLLM."""

from dataclasses import dataclass

import beside_peers
import select_peers
import timing
import torch
from peer_inputs import Layers

import libattn

DIM, MAX_KEYS = 128, 131072
LIGHTNING: libattn.SelectDesc = {"row_format": 132, "page_size": 64, "top_k": 2048}
BLOCKS: libattn.SelectDesc = {
    "score_kind": "block_max",
    "page_size": 128,
    "top_k": 16,
    "last_blocks": 1,
}


@dataclass(frozen=True)
class Row:
    name: str
    requests: int
    tokens: int  # Of each request, as are the keys.
    keys: int
    heads: int


ROWS = [
    Row("index-decode-b1-32k", 1, 1, 32768, 64),
    Row("index-decode-b1-128k", 1, 1, 131072, 64),
    Row("index-decode-b16-32k", 16, 1, 32768, 64),
    Row("index-decode-b64-q2-16k", 64, 2, 16384, 32),
    Row("index-prefill-4k-of-32k", 1, 4096, 32768, 64),
    Row("index-prefill-4k-of-64k", 1, 4096, 65536, 32),
    Row("m3-index-b16-64k", 16, 1, 65536, 1),
    Row("m3-index-b64-q4-64k", 64, 4, 65536, 1),
    Row("m3-index-prefill-2k-of-32k", 1, 2048, 32768, 1),
]


def select_us(backend: libattn.Backend, row: Row) -> float:
    device, packed = backend.device_type, row.name.startswith("index")
    kind, tokens, keys = LIGHTNING if packed else BLOCKS, row.requests * row.tokens, row.keys
    plan = libattn.SelectPlan(
        backend,
        **kind
        | {"q_heads": row.heads, "dim": DIM, "max_kv_len": MAX_KEYS}
        | {"max_requests": row.requests, "max_tokens": tokens, "max_query_len": row.tokens},
    )
    pages, slots = row.requests * keys // kind["page_size"], row.requests * keys

    def make_cache() -> libattn.Cache:
        k = torch.randn(pages, kind["page_size"], 1, DIM, dtype=torch.bfloat16, device=device)
        if not packed:
            return libattn.Cache(backend, k, dim_v=DIM)
        cache = libattn.Cache(
            backend, k.new_empty(*k.shape[:3], 132, dtype=torch.uint8), row_format=132
        )
        cache.write(torch.arange(slots, device=device), k.flatten(0, 1))
        return cache

    layers = min(max(int(4e8 / (slots * DIM * (1 if packed else 2))), 2), 32)
    caches = [make_cache() for _ in range(layers)]
    q = torch.randn(layers, tokens, row.heads, DIM, device=device)
    q = q.to(torch.float8_e4m3fn if packed else torch.bfloat16)
    weights = torch.randn(tokens, row.heads, device=device) if packed else None
    table = torch.randperm(pages, dtype=torch.int32, device=device).view(row.requests, -1)
    offsets = torch.arange(0, tokens + 1, row.tokens, dtype=torch.int32, device=device)
    step = plan.schedule(offsets, offsets.new_full([row.requests], keys))
    us, lists = timing.in_model_us(
        lambda layer: step.run(q[layer], caches[layer], table, weights=weights), layers
    )
    if lists.min() < 0 or lists.diff().min() <= 0:
        raise RuntimeError(f"{row.name} gave lists that are not full and rising")
    return us


def peer(backend: libattn.Backend, row: Row) -> Layers:
    shape = row.requests, row.tokens, row.keys, row.heads
    if row.name.startswith("index"):
        return select_peers.lightning(*shape, backend.multiprocessors)
    return select_peers.minimax_m3(*shape)


def main() -> None:
    beside_peers.main(__doc__, {row.name: row for row in ROWS}, select_us, peer)


if __name__ == "__main__":
    main()
