"""Times libattn's CPU backend beside PyTorch's scaled_dot_product_attention, with equal threads.

libattn reads shuffled 16-token pages, and its time includes the schedule. PyTorch reads contiguous
[batch, heads, keys, dim] tensors, so it is not charged for gathering pages.
"""

import argparse
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn.functional import scaled_dot_product_attention

import libattn

PAGE_SIZE = 16
WARM_UP_SECONDS = 0.25  # OpenMP's threads spin for up to 0.2 s after their last job.
SAMPLE_SECONDS = 0.05

Call = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Workload:
    batch: int
    q_len: int  # 1, or kv_len for a causal prefill.
    kv_len: int
    q_heads: int
    kv_heads: int
    dim: int
    dtype: str

    @property
    def name(self) -> str:
        phase = "decode" if self.q_len == 1 else "prefill"
        heads = f"{self.q_heads}/{self.kv_heads}x{self.dim}"
        return f"{phase} b{self.batch} {self.kv_len} {heads} {self.dtype}"


WORKLOADS = [
    *(
        Workload(batch, 1, kv_len, *heads, dtype)
        for dtype in ("bfloat16", "float32")
        for batch, kv_len, heads in [
            (1, 1024, (32, 8, 128)),
            (1, 32768, (32, 8, 128)),
            (16, 2048, (32, 8, 128)),
            (16, 2048, (64, 8, 64)),
            (4, 512, (9, 3, 64)),
        ]
    ),
    Workload(4, 128, 128, 32, 8, 128, "float32"),
    Workload(1, 512, 512, 32, 8, 128, "float32"),
    Workload(1, 2048, 2048, 32, 8, 128, "float32"),
    Workload(1, 2048, 2048, 12, 12, 64, "float32"),
    Workload(1, 8192, 8192, 4, 1, 128, "float32"),
    Workload(1, 2048, 2048, 32, 8, 128, "bfloat16"),
]


def libattn_call(
    w: Workload, backend: libattn.Backend, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> Call:
    table = torch.randperm(w.batch * w.kv_len // PAGE_SIZE).view(w.batch, -1)

    def paged(dense: torch.Tensor) -> torch.Tensor:
        pages = dense.transpose(1, 2).reshape(-1, PAGE_SIZE, w.kv_heads, w.dim)
        return pages[table.flatten().argsort()].contiguous()

    cache = libattn.Cache(backend, paged(k), paged(v))
    plan = libattn.Plan(
        backend,
        q_heads=w.q_heads,
        kv_heads=w.kv_heads,
        dim_qk=w.dim,
        q_dtype=w.dtype,
        page_size=PAGE_SIZE,
        max_requests=w.batch,
        max_tokens=w.batch * w.q_len,
        max_query_len=w.q_len,
        max_kv_len=w.kv_len,
        causal=True,
    )
    rows = q.transpose(1, 2).reshape(-1, w.q_heads, w.dim).contiguous()
    q_offsets = torch.arange(w.batch + 1) * w.q_len
    kv_lens = torch.full((w.batch,), w.kv_len)
    workspace = torch.empty(plan.workspace_size, dtype=torch.uint8)
    return lambda: plan.schedule(q_offsets, kv_lens, workspace=workspace).run(rows, cache, table)


def calls_for(w: Workload, backend: libattn.Backend) -> dict[str, Call]:
    dtype = getattr(torch, w.dtype)
    q = torch.randn(w.batch, w.q_heads, w.q_len, w.dim, dtype=dtype)
    k, v = (torch.randn(w.batch, w.kv_heads, w.kv_len, w.dim, dtype=dtype) for _ in "kv")
    calls = {
        "libattn": libattn_call(w, backend, q, k, v),
        "torch": lambda: scaled_dot_product_attention(
            q, k, v, is_causal=w.q_len > 1, enable_gqa=True
        ),
    }
    if w.q_len == 1:
        # With a group's heads passed as the queries of one head, PyTorch reads K and V only once.
        folded = q.view(w.batch, w.kv_heads, -1, w.dim)
        calls["folded"] = lambda: scaled_dot_product_attention(folded, k, v)
    return calls


def repeat_for(seconds: float, call: Call) -> int:
    """Returns the number of calls, which is at least 1."""
    deadline = time.perf_counter() + seconds
    count = 0
    while count == 0 or time.perf_counter() < deadline:
        call()
        count += 1
    return count


def median_ms(calls: dict[str, Call], clock: Callable[[], float], rounds: int) -> dict[str, float]:
    """The calls take turns, so that a change in the machine's load falls on all of them."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            repeat_for(WARM_UP_SECONDS, call)  # Outlasts the other library's threads.
            start = clock()
            count = repeat_for(SAMPLE_SECONDS, call)
            times[name].append(1e3 * (clock() - start) / count)
    return {name: statistics.median(samples) for name, samples in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", metavar="REGEX")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    args = parser.parse_args()
    if args.threads < 1 or args.rounds < 1:
        parser.error("--threads and --rounds must be at least 1")

    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    backend = libattn.Backend("cpu", threads=args.threads)
    clock = time.process_time if args.cpu_time else time.perf_counter
    print(
        f"{backend.name}, {args.threads} threads, PyTorch {torch.__version__}, {clock.__name__}\n"
    )
    print("| Workload | libattn ms | PyTorch ms | Speed-up | Folded ms | Speed-up | Difference |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for w in WORKLOADS:
        if not re.search(args.only, w.name):
            continue
        calls = calls_for(w, backend)
        ours = calls["libattn"]().double()
        theirs = calls["torch"]().double().transpose(1, 2).reshape(ours.shape)
        ms = median_ms(calls, clock, args.rounds)
        cells = [w.name, f"{ms['libattn']:.2f}"]
        for peer in ("torch", "folded"):
            cells += (
                [f"{ms[peer]:.2f}", f"{ms[peer] / ms['libattn']:.2f}"] if peer in ms else ["", ""]
            )
        cells.append(f"{(ours - theirs).norm() / theirs.norm():.0e}")
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
