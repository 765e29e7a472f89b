"""Attention in float64 with NumPy, and a random paged batch to try it on."""

import numpy as np

# The contract's accuracy, by the name of the type.
TOLERANCE = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 5e-3, "float8_e4m3fn": 5e-2}


def f64(tensor):
    if hasattr(tensor, "cpu"):
        return tensor.detach().cpu().double().numpy()
    return np.asarray(tensor.get() if hasattr(tensor, "get") else tensor).astype(np.float64)


def error(out, expected):
    """The largest relative error of a query token."""
    out, expected = (f64(x).reshape(len(x), -1) for x in (out, expected))
    norms = np.linalg.norm(expected, axis=1)
    return (np.linalg.norm(out - expected, axis=1) / np.where(norms > 0, norms, 1)).max()


def attend(q, k, v, visible, scale=None, softcap=0, sinks=None, bias=0):
    """One request. `visible` and `bias` broadcast to [heads, queries, keys]."""
    q, k, v = f64(q), f64(k), f64(v)
    k, v = (x.repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * (scale or q.shape[2] ** -0.5)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    weights = np.where(visible, np.exp(scores + bias), 0)
    total = weights.sum(-1) + (0 if sinks is None else np.exp(f64(sinks))[:, None])
    out = weights / np.where(total > 0, total, 1)[..., None] @ v.transpose(1, 0, 2)
    with np.errstate(divide="ignore"):
        return out.transpose(1, 0, 2), np.log(total).T


class Batch:
    """Requests of (queries, keys) whose pages lie in random order."""

    def __init__(self, requests, page_size=16, seed=0):
        self.requests, self.page_size = requests, page_size
        self.q_offsets = np.cumsum([0] + [queries for queries, _ in requests], dtype=np.int32)
        self.kv_lens = np.array([keys for _, keys in requests], np.int32)
        self.tokens = int(self.q_offsets[-1])
        self.pages = len(requests) * -(-int(self.kv_lens.max()) // page_size)
        order = np.random.default_rng(seed).permutation(self.pages).astype(np.int32)
        self.page_table = order.reshape(len(requests), -1)

    def capacities(self):
        return {
            "page_size": self.page_size,
            "max_requests": len(self.requests),
            "max_tokens": self.tokens,
            "max_kv_len": int(self.kv_lens.max()),
        }

    def ragged(self, paged):
        """Each request's keys, from [pages, page_size, heads, dim]."""
        paged = f64(paged)
        rows = (paged[row].reshape(-1, *paged.shape[2:]) for row in self.page_table)
        return [keys[:length] for keys, length in zip(rows, self.kv_lens, strict=True)]

    def expected(self, q, k, v, visible=lambda r, p, j: j <= p, bias=lambda p, j: 0, **options):
        """(out, lse), where request r's query at position p sees the keys j that are `visible`."""
        results = []
        for r, (keys, values) in enumerate(zip(self.ragged(k), self.ragged(v), strict=True)):
            queries = f64(q)[self.q_offsets[r] : self.q_offsets[r + 1]]
            j = np.arange(len(keys))
            p = np.arange(len(keys) - len(queries), len(keys))[:, None]
            results.append(
                attend(queries, keys, values, visible(r, p, j), bias=bias(p, j), **options)
            )
        return tuple(np.concatenate(parts) for parts in zip(*results, strict=True))
