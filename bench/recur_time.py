"""Times Gated DeltaNet and KDA layers of 32 value heads, and their peers in vLLM."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import beside_peers
import recur_peers
import timing
import torch
from peer_inputs import Layers

import libattn

V_HEADS, DIM, CONV_WIDTH, KDA_GATE_BOUND = 32, 128, 4, 5.0


@dataclass(frozen=True)
class Row:
    name: str
    requests: int
    tokens: int  # Of each request.
    conv: bool = False
    drafts: bool = False


ROWS = [
    Row("gdn-decode-b1", 1, 1, conv=True),
    Row("gdn-decode-b64", 64, 1, conv=True),
    Row("gdn-decode-b32-q4", 32, 4, conv=True, drafts=True),
    Row("gdn-prefill-8k", 1, 8192),
    Row("gdn-prefill-8x1k", 8, 1024),
    Row("kda-prefill-8k", 1, 8192),
    Row("kda-prefill-8x1k", 8, 1024),
]


def recur_us(backend: libattn.Backend, row: Row) -> float:
    def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn(*shape, dtype=dtype, device=backend.device_type)

    def indices(values: torch.Tensor) -> torch.Tensor:
        return values.to(backend.device_type, torch.int32)

    is_kda = row.name.startswith("kda")
    k_heads, gate = (V_HEADS, [V_HEADS, DIM]) if is_kda else (V_HEADS // 2, [V_HEADS])
    heads, tokens = [k_heads, k_heads, V_HEADS], row.requests * row.tokens
    channels, columns = sum(heads) * DIM, row.tokens if row.drafts else 1
    plan = libattn.RecurPlan(
        backend,
        v_heads=V_HEADS,
        k_heads=k_heads,
        dim_k=DIM,
        max_requests=row.requests,
        max_tokens=tokens,
        max_query_len=row.tokens,
        max_draft_len=columns if row.drafts else 0,
        conv_width=CONV_WIDTH if row.conv else 0,
        channel_gates=is_kda,
        gate_bound=KDA_GATE_BOUND if is_kda else 0.0,
    )
    step = plan.schedule(indices(torch.arange(row.requests + 1) * row.tokens))
    num_slots = row.requests * columns
    slots = indices(torch.randperm(num_slots)).view(row.requests, columns)
    accepted = indices(torch.ones(row.requests)) if row.drafts else None

    def make_layer() -> Callable[[], torch.Tensor]:
        conv = normal(num_slots, CONV_WIDTH - 2 + columns, channels) if row.conv else None
        recurrent = normal(num_slots, V_HEADS, DIM, DIM, dtype=torch.float32)
        q, k, v = normal(tokens, sum(heads), DIM).split(heads, dim=1)
        return functools.partial(
            step.run,
            q,
            k,
            v,
            libattn.State(backend, recurrent, conv),
            slots,
            a=normal(tokens, *gate),
            b=normal(tokens, V_HEADS),
            a_log=normal(V_HEADS, dtype=torch.float32),
            dt_bias=normal(*gate, dtype=torch.float32),
            conv_weight=normal(channels, CONV_WIDTH) if row.conv else None,
            accepted=accepted,
            out=normal(tokens, V_HEADS, DIM),
        )

    layer_bytes = num_slots * V_HEADS * DIM * DIM * 4 + tokens * channels * 2
    layers = [make_layer() for _ in range(min(max(math.ceil(400e6 / layer_bytes), 2), 32))]
    us, out = timing.in_model_us(lambda layer: layers[layer](), len(layers))
    if not out.isfinite().all():
        raise RuntimeError(f"{row.name} gave an output that is not finite")
    return us


def peer(_: libattn.Backend, row: Row) -> Layers:
    if row.name.startswith("kda"):
        return recur_peers.kda_prefill(row.requests, row.tokens, V_HEADS, KDA_GATE_BOUND)
    heads = V_HEADS // 2, V_HEADS
    if row.tokens == 1:
        return recur_peers.gdn_decode(row.requests, *heads)
    kernel = recur_peers.gdn_drafts if row.drafts else recur_peers.gdn_prefill
    return kernel(row.requests, row.tokens, *heads)


def main() -> None:
    beside_peers.main(__doc__, {row.name: row for row in ROWS}, recur_us, peer)


if __name__ == "__main__":
    main()
