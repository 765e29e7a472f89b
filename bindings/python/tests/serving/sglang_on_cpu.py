"""SGLang's own arguments, model runner, models and pools on the CPU, with these tests as scheduler.

Import this before SGLang, which settles on a platform as it is imported.
"""

import functools
import gc
import importlib.machinery
import importlib.util
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

if not importlib.util.find_spec("sglang"):
    pytest.skip("needs SGLang, which `./dev test` installs", allow_module_level=True)

# These must know that there is no Triton and no torchvision.
import torch
import torch._dynamo
import torch._inductor.runtime.triton_compat
import torch.utils._triton
import torch.utils.flop_counter
import transformers.utils
from reference import TOLERANCE, attend, error

torch.utils._triton.has_triton_package()
transformers.utils.is_torchvision_available()


class Unused:
    """Stands in for packages that SGLang imports and these tests never call, if they are absent."""

    NAMES = "aiohttp sentencepiece sgl_kernel torchvision triton uvicorn zmq".split()

    def find_spec(self, name, *_):
        if name.split(".")[0] in self.NAMES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return mock.MagicMock(__spec__=spec, __version__="3.6.0")

    def exec_module(self, module):
        pass


sys.meta_path.append(Unused())
sys.modules["sglang.srt.configs.utils"] = mock.Mock()  # It registers image processors.
sys.modules["sglang.kernels.ops.attention.fla.utils"] = mock.MagicMock()  # It asks Triton's driver.
_folder = tempfile.TemporaryDirectory()
os.environ |= {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{_folder.name}/ranks",
    "SGLANG_EXTERNAL_MODEL_PACKAGE": "sglang.srt.models.deepseek_common",  # Not every model.
    "GLOO_SOCKET_IFNAME": "lo",
}

from sglang.srt import runtime_context  # noqa: E402
from sglang.srt.configs.model_config import ModelConfig  # noqa: E402
from sglang.srt.distributed import bootstrap  # noqa: E402
from sglang.srt.layers.radix_attention import RadixAttention  # noqa: E402
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode  # noqa: E402
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context  # noqa: E402
from sglang.srt.model_executor.model_runner import ModelRunner  # noqa: E402
from sglang.srt.models import deepseek_v2, gpt_oss, llama, qwen2  # noqa: E402
from sglang.srt.models.registry import ModelRegistry  # noqa: E402
from sglang.srt.platforms import current_platform  # noqa: E402
from sglang.srt.server_args import ServerArgs  # noqa: E402

import libattn.sglang  # noqa: E402

libattn.sglang.register()
for _model in (
    llama.LlamaForCausalLM,
    qwen2.Qwen2ForCausalLM,
    gpt_oss.GptOssForCausalLM,
    deepseek_v2.DeepseekV3ForCausalLM,
):
    ModelRegistry.models[_model.__name__] = _model
gc.freeze()  # A runner collects garbage several times as it starts.

SLOTS, MAX_LEN, WINDOW = 2048, 512, 24
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 64,
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": MAX_LEN,
}
QWEN_2 = LLAMA | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}
GPT_OSS = LLAMA | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": WINDOW,
    "num_local_experts": 2,
    "num_experts_per_tok": 1,
    "swiglu_limit": 7.0,
}
DEEPSEEK = LLAMA | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "first_k_dense_replace": 2,
    "moe_layer_freq": 1,
    "q_lora_rank": None,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 2.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": MAX_LEN // 2,
    },
}


def arguments(model=LLAMA, **flags):
    """What SGLang makes of these flags."""
    folder = Path(tempfile.mkdtemp(dir=_folder.name))
    (folder / "config.json").write_text(json.dumps(model))
    defaults = {
        "model_path": str(folder),
        "device": "cpu",
        "load_format": "dummy",
        "attention_backend": "libattn",
        "skip_tokenizer_init": True,
        "max_total_tokens": SLOTS,
        "swa_full_tokens_ratio": 1.0,
        "max_running_requests": 6,
        "mem_fraction_static": 0.99,
    }
    if flags.get("speculative_algorithm") == "STANDALONE":
        defaults["speculative_draft_model_path"] = str(folder)
    args = ServerArgs(**defaults | flags)
    ranks = runtime_context.SpawnRanks(world_rank=0, gpu_id=0)
    runtime_context.publish(args, role="scheduler", ranks=ranks)
    return args


@functools.cache
def _join_ranks():
    args = runtime_context.get_server_args()
    with mock.patch.object(bootstrap, "_bind_threads_if_cpu"):
        bootstrap.init_parallel_runtime(server_args=args, device="cpu", dist_port=0)


class Engine:
    """A model runner, whose pages are handed out in random order and start as NaN.

    `change` may alter each attention layer before the backend sees it.
    """

    def __init__(self, model=LLAMA, change=lambda layer: None, **flags):
        torch.manual_seed(0)
        args = arguments(model, **flags)
        _join_ranks()
        config = ModelConfig.from_server_args(args)
        bootstrap.init_layer_runtime(model_config=config)
        runtime_context.get_resources().expert_location_metadata = None
        self.runner = runner = ModelRunner(config, 0.99, 0, 0, args)
        self.layers = [m for m in runner.model.modules() if isinstance(m, RadixAttention)]
        for layer in self.layers:
            change(layer)
        # On the CPU, SGLang makes FP8 pools only for its own kernels.
        with mock.patch.object(current_platform, "is_cpu", lambda: False):
            runner.alloc_memory_pool()
        runner.init_attention_backends()
        self.backend, self.pool = runner.attn_backend, runner.token_to_kv_pool
        self.table = runner.req_to_token_pool.req_to_token

        def shuffled():
            pages = 1 + torch.randperm(SLOTS // runner.page_size)  # Page 0 is for padding.
            return (pages[:, None] * runner.page_size + torch.arange(runner.page_size)).flatten()

        for row, slots in enumerate(shuffled().split(MAX_LEN), 1):
            self.table[row, :MAX_LEN] = slots
        if runner.is_hybrid_swa:
            self.pool.full_to_swa_index_mapping[runner.page_size :][:SLOTS] = shuffled()
        for layer in self.layers:
            for rows in self.pool.layer_router.layer(layer.layer_id).kv():
                rows[runner.page_size :] = torch.nan
        self.lengths = {}  # By row.
        self._stored = {}  # K and V, by layer and slot.

    def slots(self, row, start, end):
        return self.table[row, start:end].tolist()

    def batch(self, mode, rows, seq_lens, slots, **fields):
        return ForwardBatch(
            forward_mode=mode,
            batch_size=len(rows),
            input_ids=torch.zeros(len(slots), dtype=torch.int64),
            req_pool_indices=torch.tensor(rows),
            seq_lens=torch.tensor(seq_lens),
            out_cache_loc=torch.tensor(slots),
            seq_lens_sum=sum(seq_lens),
            **fields,
        )

    def grow(self, queries, mode=ForwardMode.EXTEND, padding=0):
        """A batch that adds `queries[row]` tokens to each request, and the slots that each sees."""
        rows, new = list(queries), list(queries.values())
        old = [self.lengths.get(row, 0) for row in rows]
        lengths = np.add(old, new).tolist()
        self.lengths |= zip(rows, lengths, strict=True)
        seen = [
            self.slots(row, 0, position + 1)
            for row, start, end in zip(rows, old, lengths, strict=True)
            for position in range(start, end)
        ]
        # A drafter's padding has as many queries as the other requests, and yet one key.
        width = new[0] if mode.is_draft_extend_v2() else 1
        no_tokens = [0] * padding * width
        fields = {"positions": torch.tensor([len(each) - 1 for each in seen] + no_tokens)}
        if not mode.is_decode():
            idle_queries = width if mode.is_draft_extend_v2() else 0
            fields |= {
                "extend_seq_lens": torch.tensor(new + [idle_queries] * padding, dtype=torch.int32),
                "extend_seq_lens_cpu": new,
                "extend_prefix_lens_cpu": old,
                "seq_lens_cpu": torch.tensor(lengths),
            }
        slots = [each[-1] for each in seen] + no_tokens
        lengths += [int(mode.is_decode() or mode.is_draft_extend_v2())] * padding
        return self.batch(mode, rows + [0] * padding, lengths, slots, **fields), seen

    def prepare(self, batch, in_graph=False, backend=None):
        """As SGLang's eager runner does, or as those of its graphs do."""
        backend = backend or self.backend
        if in_graph:
            backend.init_forward_metadata_out_graph(batch)
            backend.init_forward_metadata_in_graph(batch)
        else:
            backend.init_forward_metadata(batch)

    def running(self, backend=None):
        return forward_context(ForwardContext(attn_backend=backend or self.backend))

    def step(self, queries, mode=ForwardMode.EXTEND, in_graph=False, padding=0, **options):
        batch, seen = self.grow(queries, mode, padding)
        self.prepare(batch, in_graph)
        self.check(batch, seen, **options)

    def check(self, batch, seen, backend=None, narrow=lambda layer, slots: slots, sinks=None):
        """Runs each layer on random values. Query i should see `narrow(layer, seen[i])`."""
        tokens = len(batch.out_cache_loc)
        for layer in self.layers:
            if self.runner.use_mla_backend and layer.tp_k_head_num > 1:
                continue  # It reads no cache.
            q, k, v, out = self._run(layer, batch, tokens, backend, sinks)
            if self.runner.kv_cache_dtype == torch.float8_e4m3fn:
                k, v = _as_fp8(k, layer.k_scale), _as_fp8(v, layer.v_scale)
            stored = self._stored.setdefault(layer, {})
            stored |= zip(batch.out_cache_loc.tolist(), zip(k, v, strict=True), strict=True)
            expected = []
            for query, slots in zip(q, seen, strict=False):
                keys = (stored[slot] for slot in narrow(layer, slots))
                k, v = map(torch.stack, zip(*keys, strict=True))
                options = {"scale": layer.scaling, "softcap": layer.logit_cap, "sinks": sinks}
                expected.append(attend(query[None], k, v, True, **options)[0][0])
            assert error(out[: len(seen)], np.array(expected)) < TOLERANCE["bfloat16"]

    def _run(self, layer, batch, tokens, backend, sinks):
        q = torch.randn(tokens, layer.tp_q_head_num, layer.qk_head_dim).bfloat16()
        k, v = torch.randn(2, tokens, layer.tp_k_head_num, layer.qk_head_dim).bfloat16()
        args = {} if sinks is None else {"sinks": sinks}
        with self.running(backend):
            if not self.runner.use_mla_backend:
                return q, k, v, layer(q.flatten(1), k.flatten(1), v.flatten(1), batch, **args)
            (q_nope, q_rope), (v, k_rope) = (x.split(layer.v_head_dim, -1) for x in (q, k))
            return q, k, v, layer(q_nope, v, v, batch, q_rope=q_rope, k_rope=k_rope)


def _as_fp8(values, scale):
    scale = 1.0 if scale is None else float(scale)
    return (values.float() / scale).to(torch.float8_e4m3fn).float() * scale
