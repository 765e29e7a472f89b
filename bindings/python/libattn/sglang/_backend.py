"""The backends that SGLang drives: one for any forward pass, and one for a drafter's steps."""

from typing import Any

import torch
from sglang.kernels.ops.speculative.spec_tree import TreeMaskMode
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.verify_mask import VerifyMask
from sglang.srt.runtime_context import get_spec

from libattn._serving import Steps, status_on
from libattn.sglang import _fusion, _refusals
from libattn.sglang._batch import Batch, Requests, Trees, offsets_of, pack_bits
from libattn.sglang._layers import Layers, capacities


class _Attention(AttentionBackend):
    """Runs layers on the batch in `forward_metadata`."""

    needs_cpu_seq_lens = False
    forward_metadata: Batch | None

    def __init__(self, runner: Any, layers: Layers) -> None:
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.runner_ids = runner.runner_ids
        self._layers = layers

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """A graph's metadata lies in the graph's own memory."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def forward_extend(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        q_rope: torch.Tensor | None = None,
        k_rope: torch.Tensor | None = None,
        sinks: torch.Tensor | None = None,
        rope_positions: torch.Tensor | None = None,
        **others: Any,
    ) -> torch.Tensor:
        if others:
            _refusals.check_call(others)
        assert self.forward_metadata is not None, "SGLang has not described the batch"
        tokens, heads = len(q), layer.tp_q_head_num
        write = None
        if save_kv_cache and k is not None:
            write = {"slots": forward_batch.out_cache_loc}
            if k_rope is not None and k_rope.numel():
                write["k_rope"] = k_rope.view(tokens, 1, -1)
            if rope_positions is not None:
                write |= _fusion.rotation(layer, rope_positions[:tokens])
        args = {}
        if q_rope is not None and q_rope.numel():
            args["q_rope"] = q_rope.view(tokens, heads, -1)
        if sinks is not None:
            args["sinks"] = sinks.float() if sinks.dtype == torch.float16 else sinks
        if forward_batch._attn_output is not None:  # The next piece of a graph reads it.
            args["out"] = forward_batch._attn_output.view(tokens, heads, -1)
        out = self._layers[layer].attend(self.forward_metadata, q, k, v, write, **args)
        return out.view(tokens, -1)

    forward_decode = forward_extend


class Backend(_Attention):
    requires_eager_metadata = True  # What it does outside a graph is the host's work.

    def __init__(self, runner: Any) -> None:
        _refusals.check_engine(runner)
        spec, bounds = get_spec(), capacities(runner)
        self._requests = Requests(runner, runner.page_size)
        self._drafts = size = spec.speculative_num_draft_tokens or 1
        branches = runner.spec_algorithm.is_ngram() or (spec.speculative_eagle_topk or 1) > 1
        tree = (size, size) if branches and not runner.is_draft_worker else None
        query_lens = 1, size, bounds["max_tokens"]
        super().__init__(runner, Layers(runner, self._requests.page_size, query_lens, tree))

        device, self._max_requests = self._layers.device, bounds["max_requests"]
        self._status = status_on(device)
        counting = torch.arange(self._max_requests + 1, dtype=torch.int32, device=device)
        self._even_offsets = {1: counting, size: counting * size}
        self._is_tree = tree is not None
        self._trees = Trees(self._max_requests, size, device)
        _fusion.enable(runner)

    @property
    def verify_mask(self) -> VerifyMask:
        return VerifyMask(
            self._trees.masks, TreeMaskMode.QLEN_ONLY, self._max_requests, is_read=self._is_tree
        )

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self.init_forward_metadata_out_graph(forward_batch)
        self.forward_metadata = self._describe(forward_batch, in_graph=False)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        self._status.poll()
        if self._is_tree and forward_batch.forward_mode.is_target_verify():
            live = forward_batch.batch_size - getattr(forward_batch, "num_padding", 0)
            mask = getattr(forward_batch.spec_info, "custom_mask", None)
            if mask is not None and mask.numel():  # An idle rank has none.
                self._trees.load(mask, forward_batch.seq_lens, live)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self.forward_metadata = None  # Its tables can be used again.
        self.forward_metadata = self._describe(forward_batch, in_graph=True)

    def update_verify_buffers_to_fill_after_draft(
        self, spec_info: Any, cuda_graph_bs: int | None
    ) -> None:
        """SGLang described the batch before the drafts were made. A graph packs its own masks."""
        if self._is_tree and cuda_graph_bs is None:
            self._trees.pack(self._max_requests)

    def _describe(self, batch: Any, in_graph: bool) -> Batch | None:
        mode, count = batch.forward_mode, batch.batch_size
        if mode.is_idle() or count == 0:
            return None
        kv_lens, arrays = batch.seq_lens[:count], {}
        if mode.is_decode():
            longest, q_offsets = 1, self._even_offsets[1][: count + 1]
        elif mode.is_target_verify() or mode.is_draft_extend_v2():
            longest, q_offsets = self._drafts, self._even_offsets[self._drafts][: count + 1]
            if mode.is_target_verify():  # Its lengths leave the drafts out.
                kv_lens = kv_lens + longest
                if self._is_tree:
                    arrays["tree_mask"] = self._trees.pack(count)
        else:
            q_offsets = offsets_of(batch.extend_seq_lens[:count])
            longest = len(batch.out_cache_loc) if in_graph else max(batch.extend_seq_lens_cpu)
        return Batch(
            Steps(longest, q_offsets=q_offsets, kv_lens=kv_lens, **arrays),
            self._requests.pages(batch.req_pool_indices[:count], kv_lens, in_graph),
            self._requests.in_window_pool(batch.out_cache_loc),
            is_tree=bool(arrays),
        )


class DraftSteps:
    """A drafter's decode steps, in each of which `topk` branches grow by a token.

    The steps share a page table. In a tree, it lists a request's drafts step by step after its
    prefix, so that a step's queries are its last keys and the branches read the prefix together.
    """

    needs_cpu_seq_lens = False
    forward_metadata = None

    def __init__(self, runner: Any, topk: int, steps: int) -> None:
        self._topk, self._steps = topk, steps
        passes = steps - 1  # The last step only samples.
        self._requests = Requests(runner, runner.page_size if topk == 1 else 1)
        tree = (topk, topk * passes) if topk > 1 else None
        layers = Layers(runner, self._requests.page_size, [topk], tree)
        self.runner_ids = runner.runner_ids
        self.attn_backends = self.attn_backend_list = [
            _Attention(runner, layers) for _ in range(passes)
        ]

        requests = capacities(runner)["max_requests"]
        self._q_offsets = torch.arange(requests + 1, dtype=torch.int32, device=layers.device) * topk
        self._nodes = nodes = torch.arange(topk * passes, device=layers.device)
        self._growth = nodes[topk - 1 :: topk, None] + 1
        self._tree_lens = self._growth.int().repeat(1, requests)
        in_branch = nodes % topk == nodes[:topk, None]
        self._masks = [
            pack_bits(in_branch & (nodes < keys)).repeat(requests, 1) for keys in self._growth
        ]

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """A graph's metadata lies in the graph's own memory."""

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """All of it is made in the graph."""

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        count, topk, requests = forward_batch.batch_size, self._topk, self._requests
        rows, seq_lens = forward_batch.req_pool_indices[:count], forward_batch.seq_lens[:count]
        kv_lens = seq_lens + self._growth
        slots = forward_batch.out_cache_loc.view(count, topk, self._steps).transpose(1, 2)[:, :-1]
        window_slots = requests.in_window_pool(slots)
        if topk == 1:
            pages = requests.copy_pages(rows, kv_lens[-1])
        else:
            pages = requests.copy_pages(rows, seq_lens, room=len(self._nodes))
            columns = seq_lens[:, None] + self._nodes
            for table, drafts in (pages.table, slots), (pages.window_table, window_slots):
                if table is not None and drafts is not None:
                    table.scatter_(1, columns, drafts.int().flatten(1))
        for step, backend in enumerate(self.attn_backends):
            arrays = {"q_offsets": self._q_offsets[: count + 1], "kv_lens": kv_lens[step]}
            if topk > 1:
                arrays["tree_mask"] = self._masks[step][: count * topk]
                arrays["tree_lens"] = self._tree_lens[step, :count]
            new = None if window_slots is None else window_slots[:, step].flatten().contiguous()
            backend.forward_metadata = Batch(Steps(topk, **arrays), pages, new, is_tree=topk > 1)

    init_forward_metadata = init_forward_metadata_in_graph
