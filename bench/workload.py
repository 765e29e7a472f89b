"""A row of a workloads file, with its cost. docs/benchmark.md describes the keys."""

import dataclasses
import functools
import json
import math
import sys
from pathlib import Path
from typing import Any

STANDARD = Path(__file__).with_name("workloads.json")
LARGE_HEADS = Path(__file__).with_name("large-heads.json")
DTYPE_BYTES = {"bf16": 2, "f16": 2, "e4m3": 1}


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    requests: tuple[tuple[int, int], ...]  # The query length and the KV length of each.
    q_heads: int
    kv_heads: int
    dim_qk: int
    dim_v: int
    page: int
    q_dtype: str
    kv_dtype: str
    causal: bool = True
    window: int = 0
    softcap: float = 0.0
    sinks: bool = False
    mla: bool = False
    topk_blocks: int = 0
    shared_prefix: int = 0
    batch_invariant: bool = False
    max_query_len: int = 0

    @classmethod
    def parse(cls, row: dict[str, Any]) -> "Workload":
        q_dtype = row.get("q_dtype", "bf16")
        keys = {"kv_heads": row["q_heads"], "dim_v": row["dim_qk"], "kv_dtype": q_dtype, **row}
        keys["q_dtype"] = q_dtype
        keys["requests"] = tuple((q, kv) for count, q, kv in row["requests"] for _ in range(count))
        keys.pop("baseline", None)
        if unknown := keys.keys() - {field.name for field in dataclasses.fields(cls)}:
            raise ValueError(f"this script does not know the key {min(unknown)!r}")
        if not {q_dtype, keys["kv_dtype"]} <= DTYPE_BYTES.keys():
            raise ValueError(f"this script knows only the types {', '.join(DTYPE_BYTES)}")
        return cls(**keys)

    @property
    def q_lens(self) -> list[int]:
        return [q for q, _ in self.requests]

    @property
    def kv_lens(self) -> list[int]:
        return [kv for _, kv in self.requests]

    @property
    def out_dtype(self) -> str:
        return "f16" if self.q_dtype == "f16" else "bf16"

    @property
    def scale(self) -> float:
        """MLA's is that of its head size before absorption."""
        return 1 / math.sqrt(192 if self.mla else self.dim_qk)

    def visible(self, request: int, query: int) -> range:
        """The keys that causality and the window leave to one of a request's queries."""
        q_len, kv_len = self.requests[request]
        after = kv_len - q_len + query + 1
        first = max(after - self.window, 0) if self.window else 0
        return range(first, after if self.causal else kv_len)

    def without_selection(self) -> "Workload":
        """Sparse decode as the peers get it: each token is a request with only its own keys."""
        requests = ((1, self.topk_blocks * self.page),) * sum(self.q_lens)
        return dataclasses.replace(self, requests=requests, topk_blocks=0)

    @functools.cached_property
    def cost(self) -> tuple[int, int]:
        """The least bytes and FLOPs of one call."""
        selected = self.topk_blocks * self.page or sys.maxsize
        pairs = keys = most_shared = 0
        for r, (q_len, kv_len) in enumerate(self.requests):
            own_pairs = sum(min(len(self.visible(r, i)), selected) for i in range(q_len))
            first = self.visible(r, 0).start
            shared = 0 if self.topk_blocks else max(self.shared_prefix - first, 0)
            pairs += own_pairs
            keys += min(kv_len - first, own_pairs) - shared
            most_shared = max(most_shared, shared)
        key = (self.dim_qk + (0 if self.mla else self.dim_v)) * DTYPE_BYTES[self.kv_dtype]
        token = self.dim_qk * DTYPE_BYTES[self.q_dtype] + self.dim_v * DTYPE_BYTES[self.out_dtype]
        moved = (keys + most_shared) * self.kv_heads * key + sum(self.q_lens) * self.q_heads * token
        return moved, 2 * pairs * self.q_heads * (self.dim_qk + self.dim_v)


@functools.cache
def workloads_of(path: Path) -> list[Workload]:
    return [Workload.parse(row) for row in json.loads(path.read_bytes())]
