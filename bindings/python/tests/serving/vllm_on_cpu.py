"""vLLM's own layers, cache layouts and metadata on the CPU, with these tests as the scheduler.

Import this before vLLM, which settles on a platform as it is imported.
"""

import importlib.util
import json
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

if not importlib.util.find_spec("vllm"):
    pytest.skip("needs vLLM, which `./dev test` installs", allow_module_level=True)
with mock.patch.dict(os.environ, VLLM_TARGET_DEVICE="cpu"):
    from vllm.platforms import current_platform

import torch
from vllm import config as configs
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.models import ModelRegistry
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheTensor,
    compute_layout_strides,
    create_kv_cache_views,
)
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.utils import AttentionGroup

import libattn.vllm

PAGES, PAGE_SIZE, MAX_LEN, MAX_TOKENS, MAX_REQUESTS = 200, 16, 512, 512, 6
MODEL = {
    "architectures": ["NoModel"],
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 512,
    "num_attention_heads": 1,
    "max_position_embeddings": MAX_LEN,
}


class NoModel(torch.nn.Module):
    """What vLLM takes for a language model. It would inspect its own in another process, which
    imports its server's dependencies."""

    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions): ...
    def compute_logits(self, hidden_states): ...


def select_backend(selected, attn_selector_config, num_heads=None):
    """As vLLM does on a GPU. On the CPU it would take no notice of --attention-backend."""
    backend = selected.get_class()
    layer = attn_selector_config._asdict()
    if reasons := backend.validate_configuration(device_capability=DeviceCapability(9, 0), **layer):
        raise ValueError(reasons)
    return ".".join(backend.full_cls_name())


current_platform.get_attn_backend_cls = select_backend
current_platform.get_mla_prefill_backend_cls = lambda _: MLAPrefillBackendEnum.CUSTOM.get_class()
current_platform.check_and_update_config = lambda config: None
ModelRegistry.register_model("NoModel", NoModel)
libattn.vllm.register()
_folder = tempfile.TemporaryDirectory()
Path(_folder.name, "config.json").write_text(json.dumps(MODEL))


def join_ranks(store, ranks=1, rank=0):
    parallel_state.init_distributed_environment(ranks, rank, f"file://{store}", rank, "gloo")
    parallel_state.initialize_model_parallel(ranks, decode_context_model_parallel_size=ranks)


@contextmanager
def engine(
    dtype=torch.bfloat16,
    cache_dtype="auto",
    layout="LBNHC",
    model=None,
    drafter=None,
    page_size=PAGE_SIZE,
    **compilation,
):
    """Layers that are made inside this belong to the Engine."""
    model_config = configs.ModelConfig(_folder.name, skip_tokenizer_init=True, dtype=dtype)
    model_config.hf_text_config.update(model or {})
    config = configs.VllmConfig(
        model_config=model_config,
        cache_config=configs.CacheConfig(block_size=page_size, cache_dtype=cache_dtype),
        scheduler_config=configs.SchedulerConfig(
            max_model_len=MAX_LEN,
            is_encoder_decoder=False,
            max_num_seqs=MAX_REQUESTS,
            max_num_batched_tokens=MAX_TOKENS,
        ),
        speculative_config=drafter
        and configs.SpeculativeConfig(
            target_model_config=model_config,
            target_parallel_config=configs.ParallelConfig(),
            **drafter,
        ),
        attention_config=configs.AttentionConfig(backend="CUSTOM"),
        compilation_config=configs.CompilationConfig(
            **{"mode": 0, "custom_ops": ["none"]} | compilation
        ),
    )
    torch.manual_seed(0)
    with configs.set_current_vllm_config(config), set_default_torch_dtype(dtype), torch.no_grad():
        yield Engine(config, KVCacheLayout[layout])


class Engine:
    def __init__(self, config, layout):
        self.config, self.layout = config, layout
        self.layers = config.compilation_config.static_forward_context
        pages = np.random.default_rng(0).permutation(np.arange(1, PAGES))
        columns = MAX_LEN // PAGE_SIZE
        self.page_table = torch.tensor(pages[: MAX_REQUESTS * columns], dtype=torch.int32)
        self.page_table = self.page_table.view(MAX_REQUESTS, columns)

    def start(self):
        """Gives the layers one cache, full of NaN, and makes a builder for each backend."""
        owners = {
            name: kind.spec
            for name, layer in self.layers.items()
            if not layer.kv_sharing_target_layer_name
            and (kind := layer.get_kv_cache_config(self.config))
        }
        first = next(iter(self.layers.values()))
        spec = next(iter(owners.values()), None) or AttentionSpec(
            block_size=PAGE_SIZE,
            num_kv_heads=first.num_kv_heads,
            head_size=first.head_size,
            dtype=first.dtype,
        )
        if owners:
            size = len(owners) * PAGES * spec.page_size_bytes
            strides = compute_layout_strides(spec, PAGES, len(owners), self.layout)
            tensor = KVCacheTensor(size, list(owners), *strides[:2])
            memory = torch.full((size,), -1, dtype=torch.int8)
            views = create_kv_cache_views(memory, spec, PAGES, self.layout, tensor)
            caches = dict(zip(owners, views, strict=True))
            for name, layer in self.layers.items():
                layer.bind_kv_cache(caches[layer.kv_sharing_target_layer_name or name])
        self.group = AttentionGroup(first.get_attn_backend(), list(self.layers), spec, 0)
        self.group.create_metadata_builders(self.config, torch.device("cpu"))

    def describe(self, requests, padding=0, **fields):
        """The metadata of (queries, keys) for each request, padded as for a graph."""
        lengths = torch.tensor([keys for _, keys in requests], dtype=torch.int32)
        offsets = torch.tensor(np.cumsum([0] + [n for n, _ in requests]), dtype=torch.int32)
        slots = [
            self.slot(request, position)
            for request, (queries, keys) in enumerate(requests)
            for position in range(keys - queries, keys)
        ]
        common = {
            "query_start_loc": offsets,
            "query_start_loc_cpu": offsets,
            "seq_lens": lengths,
            "seq_lens_cpu_upper_bound": lengths,
            "num_reqs": len(requests),
            "num_actual_tokens": len(slots),
            "max_query_len": max(queries for queries, _ in requests),
            "max_seq_len": int(lengths.max()),
            "block_table_tensor": self.page_table[: len(requests)],
            "slot_mapping": torch.tensor(slots + [-1] * padding),
        }
        return CommonAttentionMetadata(**common | fields)

    def slot(self, request, position):
        page = int(self.page_table[request, position // PAGE_SIZE])
        return page * PAGE_SIZE + position % PAGE_SIZE

    @contextmanager
    def step(self, common, metadata=None):
        """Inside this the layers may be called."""
        metadata = metadata or self.group.build_metadata(common)
        slots = dict.fromkeys(self.layers, common.slot_mapping)
        with set_forward_context(
            dict.fromkeys(self.layers, metadata), self.config, slot_mapping=slots
        ):
            yield metadata


def rows(sequences, requests, padding=0):
    """The new tokens of each request, end to end, and then NaN."""
    new = [each[keys - n : keys] for each, (n, keys) in zip(sequences, requests, strict=False)]
    nothing = torch.full((padding, *new[0].shape[1:]), torch.nan).to(new[0].dtype)
    return torch.cat([*new, nothing])
