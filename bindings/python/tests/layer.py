"""One layer's PyTorch tensors, for tests. Importing it skips the test file without PyTorch."""

import numpy as np
import pytest
from reference import Batch, error

import libattn

torch = pytest.importorskip("torch")
MIXED = [(1, 300), (70, 130), (0, 9), (3, 41)]


class Layer:
    """Random bf16 tensors for a batch."""

    def __init__(self, device, requests=MIXED, heads=(8, 2), dim=128, page_size=16):
        self.device, self.backend = device, libattn.Backend(device)
        self.batch = Batch(requests, page_size)
        self.q = self.normal(self.batch.tokens, heads[0], dim)
        self.k, self.v = self.normal(2, self.batch.pages, page_size, heads[1], dim)
        self.table = self.tensor(self.batch.page_table)
        self.lengths = self.tensor(self.batch.q_offsets), self.tensor(self.batch.kv_lens)
        self.desc = {"q_heads": heads[0], "kv_heads": heads[1], "dim_qk": dim, "causal": True}

    def normal(self, *shape):
        return torch.randn(shape).to(self.device, torch.bfloat16)

    def tensor(self, values, dtype=torch.int32):
        return torch.tensor(np.asarray(values), dtype=dtype, device=self.device)

    def plan(self, **desc):
        return libattn.Plan(self.backend, **{**self.desc, **self.batch.capacities(), **desc})

    def cache(self):
        return libattn.Cache(self.backend, self.k, self.v)

    def one_shot(self, **options):
        offsets, lens = self.lengths
        return libattn.attention(
            self.q,
            self.k,
            self.v,
            q_offsets=offsets,
            kv_lens=lens,
            page_table=self.table,
            **options,
        )

    def check(self, out, tolerance=5e-3, **options):
        assert error(out, self.batch.expected(self.q, self.k, self.v, **options)[0]) < tolerance
