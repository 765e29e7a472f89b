"""Turns SGLang's description of a forward pass into lengths, page tables and tree masks.

All of it is work on the device, of fixed shapes, so it can lie inside a graph.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from sglang.kernels.ops.attention.trtllm_mha_page_table import build_trtllm_mha_page_table
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind

from libattn._serving import Steps

_TOKENS_IN_A_BLOCK = 4096  # Of the kernel that builds tables. A page's size must divide it.


@dataclass
class Pages:
    table: torch.Tensor
    rows: torch.Tensor | None = None  # Each request's, where `table` is SGLang's own.
    window_table: torch.Tensor | None = None  # For layers whose keys lie in the window's pool.


@dataclass
class Batch:
    steps: Steps
    pages: Pages
    window_slots: torch.Tensor | None
    is_tree: bool = False


class Requests:
    """Where an engine's requests have their tokens."""

    def __init__(self, runner: Any, page_size: int) -> None:
        self.page_size = math.gcd(page_size, _TOKENS_IN_A_BLOCK)
        self._slots = runner.req_to_token_pool.req_to_token
        self._pool = runner.token_to_kv_pool
        self._has_window_pool = self._pool.layer_router.routes_to(IdSpaceKind.SLIDING_WINDOW)

    def in_window_pool(self, slots: torch.Tensor) -> torch.Tensor | None:
        return self._pool.full_to_swa_index_mapping[slots] if self._has_window_pool else None

    def pages(self, rows: torch.Tensor, kv_lens: torch.Tensor, in_graph: bool) -> Pages:
        """A graph copies its rows first, which frees the scheduler to prepare the next step."""
        if in_graph or self.page_size > 1 or self._has_window_pool:
            return self.copy_pages(rows, kv_lens)
        return Pages(self._slots, rows)

    def copy_pages(self, rows: torch.Tensor, kv_lens: torch.Tensor, room: int = 0) -> Pages:
        """In one launch, whose work follows the lengths. Each row has `room` more entries."""
        size, slots = self.page_size, self._slots
        table = slots.new_empty(len(rows), -(-slots.shape[1] // size) + room)
        window_table = torch.empty_like(table) if self._has_window_pool else None
        if slots.is_cuda:
            mapping = self._pool.full_to_swa_index_mapping if self._has_window_pool else None
            build_trtllm_mha_page_table(slots, rows, kv_lens, table, size, window_table, mapping)
        else:
            firsts = slots[rows, : int(kv_lens.max()) : size]
            for pages, each in (table, firsts), (window_table, self.in_window_pool(firsts)):
                if pages is not None and each is not None:
                    pages[:, : firsts.shape[1]] = each // size
        return Pages(table, None, window_table)


def offsets_of(lengths: torch.Tensor) -> torch.Tensor:
    offsets = lengths.new_zeros(len(lengths) + 1, dtype=torch.int32)
    torch.cumsum(lengths, 0, dtype=torch.int32, out=offsets[1:])
    return offsets


def pack_bits(mask: torch.Tensor) -> torch.Tensor:
    """Booleans, [queries, keys], as the words of a `tree_mask`."""
    padded = torch.nn.functional.pad(mask, (0, -mask.shape[1] % 32)).unflatten(1, (-1, 32))
    shifts = torch.arange(32, dtype=torch.int32, device=mask.device)
    return (padded << shifts).sum(-1, dtype=torch.int32)


class Trees:
    """The masks of the draft trees that a target model verifies, each of `size` tokens."""

    def __init__(self, requests: int, size: int, device: torch.device) -> None:
        self.size = size
        self.masks = torch.ones(requests * size * size, dtype=torch.bool, device=device)
        self._words = pack_bits(self.masks.view(-1, size))
        self._bits = 1 << torch.arange(size, dtype=torch.int32, device=device) % 32

    def load(self, mask: torch.Tensor, seq_lens: torch.Tensor, live_requests: int) -> None:
        """EAGLE writes `masks` itself. Other masks may have a column for each earlier key too."""
        size = self.size
        if mask.data_ptr() == self.masks.data_ptr():
            return
        if mask.numel() != live_requests * size * size:
            prefixes = seq_lens[:live_requests, None, None]
            widths, nodes = prefixes + size, torch.arange(size, device=mask.device)
            starts = (widths.cumsum(0) - widths) * size + prefixes
            # The batches that warm an engine up have masks of any size.
            mask = mask[(starts + nodes[:, None] * widths + nodes).clamp_(max=mask.numel() - 1)]
        self.masks[: mask.numel()] = mask.flatten()

    def pack(self, requests: int) -> torch.Tensor:
        words = self._words[: requests * self.size]
        bits = self.masks.view(-1, self.size)[: len(words)] * self._bits
        for word, part in enumerate(bits.split(32, dim=1)):
            torch.sum(part, 1, dtype=torch.int32, out=words[:, word])
        return words
