"""Times other libraries on a workload, by the method of `attn bench`."""

import itertools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

PASS_BYTES, GRAPH_US, REPLAYS = 400e6, 3000, 7
SPIN_CYCLES = 4_000_000  # At least 2 ms.
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "fp16": torch.float16}

Call: TypeAlias = Callable[[], torch.Tensor]
"""Runs one layer. Its result holds [tokens, q_heads, dim_v], perhaps with two token axes."""

Peer: TypeAlias = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Call]
"""Takes one layer's ragged Q, K and V into the layout that a library wants."""


class Workload:
    """A row of a workloads file, as far as the peers here can follow it."""

    FOLLOWED = frozenset(
        ("name", "baseline", "q_heads", "kv_heads", "dim_qk", "dim_v", "page", "requests")
        + ("causal", "window", "q_dtype", "kv_dtype")
    )

    def __init__(self, row: dict[str, Any]) -> None:
        self.q_heads: int = row["q_heads"]
        self.kv_heads: int = row.get("kv_heads", self.q_heads)
        self.dim_qk: int = row["dim_qk"]
        self.dim_v: int = row.get("dim_v", self.dim_qk)
        self.page: int = row.get("page", 0)
        self.causal: bool = row.get("causal", True)
        self.window: int = row.get("window", 0)
        self.q_lens: list[int] = [q for count, q, _ in row["requests"] for _ in range(count)]
        self.kv_lens: list[int] = [kv for count, _, kv in row["requests"] for _ in range(count)]
        q_dtype = row.get("q_dtype", "bf16")
        kv_dtype = row.get("kv_dtype", q_dtype)
        self.q_dtype = DTYPES.get(q_dtype, torch.float8_e4m3fn)
        self.kv_dtype = DTYPES.get(kv_dtype, torch.float8_e4m3fn)
        others = [key for key, value in row.items() if value and key not in self.FOLLOWED]
        self.is_plain = not others and q_dtype in DTYPES

    def layer_bytes(self) -> int:
        queries = sum(self.q_lens) * self.q_heads * self.q_dtype.itemsize
        keys = sum(self.kv_lens) * self.kv_heads * self.kv_dtype.itemsize
        return int(queries + keys) * (self.dim_qk + self.dim_v)

    def random_layer(self, device: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, dtype=self.q_dtype, device=device)

        k, v = (normal(sum(self.kv_lens), self.kv_heads, dim) for dim in (self.dim_qk, self.dim_v))
        q = normal(sum(self.q_lens), self.q_heads, self.dim_qk)
        return q, k.to(self.kv_dtype), v.to(self.kv_dtype)

    def error(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor) -> float:
        """The largest error against float64, over the ends of the first and the last request."""
        out, errors = out.reshape(len(q), -1), []
        for r in (0, len(self.q_lens) - 1):
            first_row, first_key = sum(self.q_lens[:r]), sum(self.kv_lens[:r])
            for i in {0, self.q_lens[r] - 1}:
                after = self.kv_lens[r] - self.q_lens[r] + i + 1
                start = max(after - self.window, 0) if self.window else 0
                keys = slice(
                    first_key + start, first_key + (after if self.causal else self.kv_lens[r])
                )
                query = q[first_row + i].double().unflatten(0, (self.kv_heads, -1))
                scores = query @ k[keys].double().permute(1, 2, 0) * self.dim_qk**-0.5
                expected = (scores.softmax(-1) @ v[keys].double().transpose(0, 1)).flatten()
                errors.append((out[first_row + i] - expected).norm() / expected.norm())
        return float(torch.stack(errors).max())


def cudnn(work: Workload) -> Peer | None:
    """cuDNN through PyTorch, on contiguous K and V, for batches of equal requests."""
    batch, q_len, kv_len = len(work.q_lens), work.q_lens[0], work.kv_lens[0]
    uniform = set(zip(work.q_lens, work.kv_lens, strict=True)) == {(q_len, kv_len)}
    causal = work.causal and q_len > 1  # PyTorch aligns a causal mask at the first key.
    if not uniform or work.window or work.kv_dtype != work.q_dtype or (causal and q_len != kv_len):
        return None

    def prepare(*ragged: torch.Tensor) -> Call:
        q, k, v = (x.unflatten(0, (batch, -1)).transpose(1, 2).contiguous() for x in ragged)
        attend = torch.nn.functional.scaled_dot_product_attention
        return lambda: attend(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2)

    return prepare


def flashinfer(work: Workload) -> Peer | None:
    """FlashInfer's batch wrappers, with the kernels that they choose by default."""
    import flashinfer as library

    if work.page and work.dim_qk != work.dim_v:
        return None

    def offsets(lengths: list[int]) -> torch.Tensor:
        return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cuda")

    workspace = torch.zeros(512 << 20, dtype=torch.uint8, device="cuda")
    geometry = (work.q_heads, work.kv_heads, work.dim_qk)
    options = {
        "window_left": work.window - 1,
        "q_data_type": work.q_dtype,
        "kv_data_type": work.kv_dtype,
    }
    if not work.page:
        wrapper = library.BatchPrefillWithRaggedKVCacheWrapper(workspace, "NHD")
        rows = offsets(work.q_lens), offsets(work.kv_lens)
        wrapper.plan(*rows, *geometry, head_dim_vo=work.dim_v, causal=work.causal, **options)
        return lambda q, k, v: lambda: wrapper.run(q, k, v)

    counts = [math.ceil(length / work.page) for length in work.kv_lens]
    pages = torch.randperm(sum(counts), device="cuda")
    tails = [(length - 1) % work.page + 1 for length in work.kv_lens]
    table = offsets(counts), pages.int(), torch.tensor(tails, dtype=torch.int32, device="cuda")
    if set(work.q_lens) == {1}:
        wrapper = library.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "NHD", use_tensor_cores=True
        )
        wrapper.plan(*table, *geometry, work.page, **options)
    else:
        wrapper = library.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD")
        wrapper.plan(
            offsets(work.q_lens), *table, *geometry, work.page, causal=work.causal, **options
        )
    page_slots = pages[:, None] * work.page + torch.arange(work.page, device="cuda")
    requests = zip(page_slots.split(counts), work.kv_lens, strict=True)
    slots = torch.cat([own.flatten()[:length] for own, length in requests])

    def paged(ragged: torch.Tensor) -> torch.Tensor:
        raw = ragged.view(torch.uint8)
        pool = raw.new_zeros((page_slots.numel(), *raw.shape[1:]))
        pool[slots] = raw
        return pool.view(ragged.dtype).unflatten(0, page_slots.shape)

    def prepare(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Call:
        cache = paged(k), paged(v)
        return lambda: wrapper.run(q, cache)

    return prepare


def _capture(layers: list[Call], passes: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(passes):
            outputs = [layer() for layer in layers]  # Held, so that each layer has its own.
            del outputs
    graph.replay()
    return graph


def _replay_us(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(SPIN_CYCLES)  # Hides the latency of the launch.
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def measure(work: Workload, peer: Peer) -> tuple[float, float]:
    """The microseconds of one call, and its error."""
    count = min(max(math.ceil(PASS_BYTES / work.layer_bytes()), 2), 256)
    first = work.random_layer("cuda")
    layers = [peer(*first)] + [peer(*work.random_layer("cuda")) for _ in range(count - 1)]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):  # An error, never another of PyTorch's kernels.
        error = work.error(*first, layers[0]())
        graph = _capture(layers, 1)
        passes = math.ceil(GRAPH_US * 1.1 / _replay_us(graph))
        if passes > 1:
            graph = _capture(layers, passes)
    times = []
    for _ in range(REPLAYS):
        time.sleep(0.02)
        times.append(_replay_us(graph))
    return statistics.median(times) / (passes * count), error
