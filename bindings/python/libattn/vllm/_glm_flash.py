"""GLM-5.3-Flash: its indexer over pools of tokens, and its KDA layers."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig
from vllm.models.glm5next.common import attention
from vllm.models.glm5next.common.kda import Glm5NextLinearAttention
from vllm.models.glm5next.nvidia.sparse_indexer import SparseAttnIndexerKpool
from vllm.v1.attention.backends.mla.indexer import Glm5NextIndexerBackend

from libattn._serving import Desc
from libattn.vllm import _kda, _linear
from libattn.vllm._device import current_device
from libattn.vllm._indexer import Indexer, adopt_indexer
from libattn.vllm._paged import PagedBackend, batch_of

# vLLM would refuse to build an indexer without it.
PATCHES = {"vllm.models.glm5next.nvidia.sparse_indexer.has_deep_gemm": lambda: True}

_LEAST_HEADS = 32  # vLLM pads the queries to this many.


@dataclass
class Pools:
    """Where the pool that ends with each token has its members, which are [tokens, ratio].

    A member that came in an earlier step waits in its request's page of the tail cache, a ring.
    """

    is_new: torch.Tensor
    rows: torch.Tensor  # Of this batch.
    pages: torch.Tensor
    places: torch.Tensor
    slots: torch.Tensor  # Where each token is to wait, unless a later one takes its place.

    @classmethod
    def find(cls, tail_slots: torch.Tensor, ratio: int, ring: int) -> "Pools":
        tokens = torch.arange(tail_slots.shape[0], device=tail_slots.device)
        offsets = torch.arange(1 - ratio, 1, device=tail_slots.device)
        rows, pages = tokens[:, None] + offsets, tail_slots // ring
        in_batch = rows.clamp(min=0)
        is_new = (rows >= 0) & (pages[in_batch] == pages[:, None])
        later_pages = torch.nn.functional.pad(pages, (0, ring), value=-1)[ring:]
        return cls(
            is_new[..., None, None],
            in_batch,
            pages.clamp(min=0)[:, None],
            (tail_slots[:, None] + offsets) % ring,
            tail_slots.masked_fill(later_pages == pages, -1),
        )


class PoolIndexer(Indexer):
    def __init__(self, op: Any, config: VllmConfig, **desc: Any) -> None:
        super().__init__(op, config, **desc)
        self._tail, self._ratio = op.tail_cache, desc["ratio"]
        self._places = (desc["top_k"] + 1) * self._ratio - 1
        # vLLM turns the queries by Hadamard's matrix.
        rotation = torch.ones(1, 1, dtype=torch.float32, device=current_device())
        while rotation.shape[0] < op.head_dim:
            rotation = torch.kron(rotation.new_tensor([[1, 1], [1, -1]]), rotation)
        self._rotation = rotation * op.head_dim**-0.5

    @eager_break_during_capture
    def run(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        gates: torch.Tensor,
        biases: torch.Tensor,
        weights: torch.Tensor,
        lists: torch.Tensor,
    ) -> None:
        if (batch := batch_of(self.name)) is None:
            return
        step, tail = self.step(batch), self._tail.kv_cache  # [pages, K and gates, ring, dim]
        tail_slots = batch_of(self._tail.prefix).slot_mapping[: k.shape[0]]
        k, gates = k[: tail_slots.shape[0]], gates[: tail_slots.shape[0]]
        # What the layers share is found by the one that has made the step.
        if batch.shared.get("step") is not step:
            batch.shared = {
                "step": step,
                "pools": Pools.find(tail_slots, self._ratio, tail.shape[2]),
            }
            lists[: q.shape[0], self._places :] = -1
        pools: Pools = batch.shared["pools"]

        new = torch.stack([k, gates], dim=1)[pools.rows]
        members = torch.where(pools.is_new, new, tail[pools.pages, :, pools.places])
        shares = (members[:, :, 1] + biases).softmax(dim=1)
        self.write(batch, (shares * members[:, :, 0]).sum(dim=1) @ self._rotation)
        waiting = batch.cache(self._tail.prefix, tail, lambda pages: pages.unsqueeze(3).unbind(1))
        waiting.write(pools.slots, k[:, None], gates[:, None], status=batch.status)
        self.select(batch, step, q, weights, lists[:, : self._places])


class PoolBackend(PagedBackend, Glm5NextIndexerBackend):
    pass


class PoolOp(SparseAttnIndexerKpool):
    def forward(
        self,
        hidden_states: torch.Tensor,
        q: torch.Tensor,
        k: torch.Tensor,
        weights: torch.Tensor,
        *,
        gate_score: torch.Tensor,
        compress_ape: torch.Tensor,
        **unused: object,
    ) -> torch.Tensor:
        self.indexer.run(q, k, gate_score, compress_ape, weights, self.topk_indices_buffer)
        return self.topk_indices_buffer


class GlmKdaLayer(_linear.LinearLayer, Glm5NextLinearAttention):
    _norm_in_forward = False

    @staticmethod
    def describe(layer: Glm5NextLinearAttention) -> Desc:
        return _kda.describe(layer, layer.kda_lower_bound)

    @eager_break_during_capture
    def _forward(
        self,
        qkv_proj_states: torch.Tensor,
        g1: torch.Tensor,
        beta: torch.Tensor,
        core_attn_out: torch.Tensor,
        g2: torch.Tensor,
    ) -> None:
        self.recur(qkv_proj_states, g1[0], beta[0], core_attn_out[0])


def adopt(layers: list[Any], config: VllmConfig) -> None:
    _linear.adopt(layers, config, Glm5NextLinearAttention, GlmKdaLayer)
    for layer in layers:
        if type(layer) is attention.Indexer and type(layer.indexer_op) is SparseAttnIndexerKpool:
            adopt_indexer(
                layer.indexer_op,
                (PoolOp, PoolBackend, PoolIndexer),
                config,
                q_heads=max(layer.n_head, _LEAST_HEADS),
                top_k=layer.topk_tokens // layer.index_kpool,
                ratio=layer.index_kpool,
                expand_entries=True,
            )
