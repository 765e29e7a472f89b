"""A model's attention layers: the plans and the cache of each, and its write and its run."""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.runtime_context import get_parallel, get_schedule, get_spec

from libattn._errors import UnsupportedError
from libattn._serving import FP8, CacheView, Desc, Plans, status_on
from libattn.sglang import _refusals
from libattn.sglang._batch import Batch


def capacities(runner: Any) -> Desc:
    """Bounds on any batch of an engine, with room for drafts and for padding to its ranks."""
    schedule, spec, pool = get_schedule(), get_spec(), runner.req_to_token_pool
    branches = (spec.speculative_eagle_topk or 1) * (spec.speculative_num_steps or 1)
    drafts = max(branches, spec.speculative_num_draft_tokens or 1)
    requests = len(pool.req_to_token) + 2 * get_parallel().tp_size
    chunk = schedule.chunked_prefill_size or 0
    # Without chunks, a prompt of any length may join a batch.
    prompts = schedule.max_prefill_tokens + (chunk if chunk > 0 else pool.row_width)
    return {
        "max_requests": requests,
        "max_tokens": prompts + requests * drafts,
        "max_kv_len": pool.row_width + max(prompts, drafts),
    }


class Layers:
    """With `tree`, the queries and the keys of a tree, there are plans for trees too."""

    def __init__(
        self,
        runner: Any,
        page_size: int,
        query_lens: Sequence[int],
        tree: tuple[int, int] | None = None,
    ) -> None:
        self.device = runner.req_to_token_pool.req_to_token.device
        self.router, self.page_size = runner.token_to_kv_pool.layer_router, page_size
        self._runner, self._query_lens, self._tree = runner, query_lens, tree
        self._common = capacities(runner)
        self._kinds: dict[tuple[Any, ...], Plans] = {}
        self._layers: dict[RadixAttention, Layer] = {}
        for module in runner.model.modules():  # So that the engine starts only if all are served.
            if isinstance(module, RadixAttention):
                self[module]

    def __getitem__(self, module: RadixAttention) -> "Layer":
        if (layer := self._layers.get(module)) is None:
            layer = self._layers[module] = self._make_layer(module)
        return layer

    def _make_layer(self, module: RadixAttention) -> "Layer":
        runner, stored = self._runner, self.router.layer(module.layer_id)
        _refusals.check_layer(module, stored.view)
        causal = module.attn_type == AttentionType.DECODER
        window = max(module.sliding_window_size + 1, 0)  # SGLang's leaves the query out.
        desc = self._common | {
            "q_heads": module.tp_q_head_num,
            "kv_heads": module.tp_k_head_num,
            "dim_qk": module.qk_head_dim,
            "dim_v": module.v_head_dim,
            "q_dtype": runner.dtype,
            "out_dtype": module.out_dtype or runner.dtype,
            "scale": float(module.scaling),
            "softcap": module.logit_cap or 0.0,
            "causal": causal,
            "window": window,
            "window_right": 0 if causal else window,
            "chunk_size": (runner.attention_chunk_size or 0) if module.use_irope else 0,
        }
        if runner.use_mla_backend and module.qk_head_dim != stored.key().shape[-1]:
            return Layer(module, self._plans(desc, self._query_lens))  # It has expanded keys.

        desc |= {"page_size": self.page_size, "kv_dtype": runner.kv_cache_dtype}
        if runner.use_mla_backend:
            desc["v_in_k"] = True
        tree_plans = None
        if self._tree:
            tree_plans = self._plans(desc | {"max_tree_len": self._tree[1]}, self._tree[:1])
        plans = self._plans(desc, self._query_lens)
        return PagedLayer(module, plans, tree_plans, self, runner.use_mla_backend)

    def _plans(self, desc: Desc, query_lens: Sequence[int]) -> Plans:
        if (kind := tuple(desc.items())) not in self._kinds:
            try:
                self._kinds[kind] = Plans(self.device, desc, query_lens)
            except UnsupportedError as error:
                message = f"libattn cannot serve a layer with {desc}: {error}"
                raise UnsupportedError(message) from None
        return self._kinds[kind]


class Layer:
    """Attends to the keys that it is given, which lie end to end."""

    def __init__(self, module: RadixAttention, plans: Plans) -> None:
        self._plans = plans
        self._heads = module.tp_q_head_num

    def attend(
        self, batch: Batch, q: torch.Tensor, k: Any, v: Any, write: Desc | None, **args: Any
    ) -> torch.Tensor:
        """`write` has the slots for K and V, if they are to be stored, and anything fused."""
        step = batch.steps.step(self._plans, self)
        q = q.view(len(q), self._heads, -1)
        return step.run(q, k=k, v=v, status=status_on(q.device).record, **args)


class PagedLayer(Layer):
    def __init__(
        self,
        module: RadixAttention,
        plans: Plans,
        tree_plans: Plans | None,
        layers: Layers,
        has_latents: bool,
    ) -> None:
        super().__init__(module, plans)
        self._tree_plans, self._has_latents = tree_plans or plans, has_latents
        self._router, self._id = layers.router, module.layer_id
        self._in_window_pool = self._router.plays(self._id, IdSpaceKind.SLIDING_WINDOW)

        def paged(rows: torch.Tensor) -> torch.Tensor:
            size = layers.page_size
            return rows[: len(rows) // size * size].unflatten(0, (-1, size))

        keys, values = self._router.layer(self._id).kv()
        scales = {}
        if keys.dtype == FP8 and not has_latents:  # SGLang stores latents unscaled.
            for name in ("k_scale", "v_scale"):
                if (scale := getattr(module, name)) is not None:
                    scale = torch.as_tensor(scale, dtype=torch.float32, device=keys.device)
                    scales[name] = scale.detach().reshape(-1)
        self._view = CacheView(keys, paged(keys), paged(values), **scales)

    def attend(
        self, batch: Batch, q: torch.Tensor, k: Any, v: Any, write: Desc | None, **args: Any
    ) -> torch.Tensor:
        view, pages, tokens = self._view, batch.pages, len(q)
        step = batch.steps.step(self._tree_plans if batch.is_tree else self._plans, self)
        self._router.read(self._id)  # Waits for any of its pages that come from the host.
        if q.dim() == 2:
            q = q.view(tokens, self._heads, -1)
        if write is not None:
            if self._in_window_pool and batch.window_slots is not None:
                write["slots"] = batch.window_slots[:tokens]
            if "rotary" in write:
                write["q"] = q
            view.cache.write(k=k, v=None if self._has_latents else v, status=view.status, **write)
        if pages.rows is not None:
            args["page_rows"] = pages.rows
        table = pages.window_table if self._in_window_pool else pages.table
        return step.run(q, view.cache, table, status=view.status, **args)
