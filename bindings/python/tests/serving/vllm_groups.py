"""Layers with several caches each, as vLLM builds, groups and pages them."""

import sys
from contextlib import contextmanager
from unittest import mock

from vllm_on_cpu import MAX_LEN, MAX_REQUESTS

# isort: split
import numpy as np
import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import base_loader
from vllm.v1.attention.backends.mla import compressor_utils
from vllm.v1.kv_cache_interface import (
    KVCacheTensor,
    compute_layout_strides,
    create_kv_cache_views,
)
from vllm.v1.worker.utils import AttentionGroup
from vllm.v1.worker.worker_base import WorkerBase

from libattn.vllm import check_status

FP8 = torch.float8_e4m3fn

# Two models import their image processors, and with those torchvision.
for name in (
    "transformers.models.glm4v.image_processing_glm4v",
    "transformers.models.glm4v.video_processing_glm4v",
    "transformers.models.qwen2_vl.image_processing_qwen2_vl",
    "transformers.models.qwen2_vl.video_processing_qwen2_vl",
    "vllm.transformers_utils.processors.glm5next",
    "vllm.transformers_utils.processors.minimax_m3",
):
    sys.modules[name] = mock.MagicMock()


def compressed_slots(tokens, slots, offsets, lengths, table, page_size, ratio, out):
    """Stands in for a Triton kernel of vLLM's."""
    out.fill_(-1)
    for request, length in enumerate(lengths.tolist()):
        for token in range(offsets[request], offsets[request + 1]):
            entry, rest = divmod(length - int(offsets[request + 1]) + token + 1, ratio)
            if rest == 0 and slots[token] >= 0:
                page, place = divmod(entry - 1, page_size)
                out[token] = table[request, page] * page_size + place
    return out[:tokens]


compressor_utils.get_compressed_slot_mapping = compressed_slots


def build(vllm, make_layers):
    """Has a worker's loader build a model of these layers."""

    class Model(torch.nn.ModuleList):
        def __init__(self, vllm_config, prefix):
            super().__init__(make_layers())

    WorkerBase(vllm.config, 0, 0, "")
    return list(base_loader.initialize_model(vllm_config=vllm.config, model_class=Model))


class Groups:
    """Gives each group of caches memory full of NaN, a page table of its own, and a builder."""

    def __init__(self, vllm):
        self.vllm, self.groups, self.tables, kinds = vllm, {}, {}, {}
        for name, layer in vllm.layers.items():
            if kind := layer.get_kv_cache_config(vllm.config):
                kinds.setdefault((layer.get_attn_backend(), kind.spec), []).append(name)
        for number, ((backend, spec), names) in enumerate(kinds.items()):
            pages = 1 + MAX_REQUESTS * MAX_LEN // spec.block_size
            size = len(names) * pages * spec.page_size_bytes
            strides = compute_layout_strides(spec, pages, len(names), vllm.layout)
            memory = torch.full((size,), -1, dtype=torch.int8)
            tensor = KVCacheTensor(size, names, *strides[:2])
            views = create_kv_cache_views(memory, spec, pages, vllm.layout, tensor)
            group = AttentionGroup(backend, names, spec, number)
            order = np.random.default_rng(number).permutation(np.arange(1, pages, dtype=np.int32))
            for name, view in zip(names, views, strict=True):
                vllm.layers[name].bind_kv_cache(view)
                self.tables[name] = torch.tensor(order).view(MAX_REQUESTS, -1)
                self.groups[name] = group
            group.create_metadata_builders(vllm.config, torch.device("cpu"))

    @contextmanager
    def step(self, requests, padding=2):
        """Inside this the layers may be called. It gives each layer's metadata."""
        owners = torch.tensor([r for r, (n, _) in enumerate(requests) for _ in range(n)])
        positions = torch.cat([torch.arange(keys - n, keys) for n, keys in requests])
        metadata, self.slots = {}, {}
        for name, group in self.groups.items():
            table, size, first = (
                self.tables[name],
                group.kv_cache_spec.block_size,
                group.layer_names[0],
            )
            slots = table[owners, positions // size] * size + positions % size
            self.slots[name] = torch.nn.functional.pad(slots, (0, padding), value=-1)
            common = self.vllm.describe(
                requests,
                block_table_tensor=table[: len(requests)],
                slot_mapping=self.slots[name],
                positions=positions,
            )
            metadata[name] = group.build_metadata(common) if name == first else metadata[first]
        with set_forward_context(metadata, self.vllm.config, slot_mapping=self.slots):
            yield metadata
        check_status()


def integers(*shape):
    """Their products are exact, so that the best keys are beyond doubt."""
    return torch.randint(-4, 5, shape).to(torch.get_default_dtype())


def best(scores, top_k):
    return sorted(scores.argsort(descending=True, stable=True)[:top_k].tolist())


def lightning(q, weights, keys, top_k):
    """The list of one token, in float64."""
    return best(weights.double() @ (q.double() @ keys.double().T).relu(), top_k)


def padded(indices, places):
    return indices + [-1] * (places - len(indices))


def tokens_of(requests):
    """Each token's request and position."""
    return [(r, p) for r, (n, keys) in enumerate(requests) for p in range(keys - n, keys)]
