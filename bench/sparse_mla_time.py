"""Times the rows of sparse-mla.json, and FlashMLA on those that have a target."""

import json
from pathlib import Path
from typing import Any

import beside_peers
import sparse_mla_peers
import timing
import torch
from peer_inputs import Layers

import libattn

MAX_KEYS = 131072
ROWS: list[dict[str, Any]] = json.loads(Path(__file__).with_name("sparse-mla.json").read_bytes())


def sparse_us(backend: libattn.Backend, row: dict[str, Any]) -> float:
    device, page, dim, top_k = backend.device_type, row["page"], row["dim_qk"], row["topk_blocks"]
    row_format, ratio = row.get("row_format", 0), row.get("extra_ratio", 0)
    [(requests, queries, keys)] = row["requests"]
    tokens, listed = requests * queries, keys // (ratio or 1)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    def table(rows: int) -> torch.Tensor:
        pages = torch.randperm(requests * rows // page, dtype=torch.int32, device=device)
        return pages.view(requests, -1)

    def cache(rows: int) -> libattn.Cache:
        k = normal(requests * rows // page, page, 1, dim)
        if not row_format:
            return libattn.Cache(backend, k, dim_v=512)
        packed = k.new_empty(*k.shape[:3], row_format, dtype=torch.uint8)
        result = libattn.Cache(backend, packed, row_format=row_format)
        result.write(torch.arange(requests * rows, device=device), k.flatten(0, 1))
        return result

    plan = libattn.Plan(
        backend,
        q_heads=row["q_heads"],
        kv_heads=1,
        dim_qk=dim,
        dim_v=512,
        scale=192**-0.5,
        causal=True,
        page_size=page,
        row_format=row_format,
        top_k=top_k,
        block_size=1,
        window=row.get("window", 0),
        extra_ratio=ratio,
        max_requests=requests,
        max_tokens=tokens,
        max_query_len=queries,
        max_kv_len=MAX_KEYS,
    )
    offsets = torch.arange(0, tokens + 1, queries, dtype=torch.int32, device=device)
    step = plan.schedule(offsets, offsets.new_full([requests], keys))
    seen_by_all = (keys - queries + 1) // (ratio or 1)
    lists = torch.rand(tokens, 1, seen_by_all, device=device).topk(top_k).indices.int()
    sinks = normal(row["q_heads"]) if row.get("sinks") else None
    pages, extra_pages = table(keys), table(listed) if ratio else None

    layer_bytes = requests * min(queries * top_k, listed) * (row_format or 2 * dim)
    layers = min(max(int(4e8 / layer_bytes), 2), 32) if queries < page else 2
    caches = [(cache(keys), cache(listed) if ratio else None) for _ in range(layers)]
    q = normal(layers, tokens, row["q_heads"], dim)
    us, out = timing.in_model_us(
        lambda layer: step.run(
            q[layer],
            caches[layer][0],
            pages,
            block_indices=lists,
            sinks=sinks,
            extra_cache=caches[layer][1],
            extra_page_table=extra_pages,
        ),
        layers,
    )
    if not out.isfinite().all():
        raise RuntimeError(f"{row['name']} gave an output that is not finite")
    return us


def peer(_: libattn.Backend, row: dict[str, Any]) -> Layers:
    [(requests, queries, keys)], heads, top_k = row["requests"], row["q_heads"], row["topk_blocks"]
    if ratio := row.get("extra_ratio"):
        return sparse_mla_peers.over_two_caches(
            requests, queries, keys // ratio, heads, top_k, row["window"]
        )
    kernel = sparse_mla_peers.over_fp8 if "row_format" in row else sparse_mla_peers.over_bf16
    return kernel(requests, queries, keys, heads, top_k)


def main() -> None:
    beside_peers.main(__doc__, {row["name"]: row for row in ROWS}, sparse_us, peer)


if __name__ == "__main__":
    main()
