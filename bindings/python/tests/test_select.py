"""SelectPlan, on small integers, whose scores are exact and often tie."""

import numpy as np
import pytest
from reference import Batch

import libattn

HEADS, DIM, TOP_K = 3, 16, 4


class Indexer:
    def __init__(self, backend, **desc):
        self.batch = batch = Batch([(1, 70), (0, 9), (30, 30), (3, 50)], page_size=8)
        sizes = {"q_heads": HEADS, "dim": DIM, "top_k": TOP_K, "q_dtype": np.float32}
        self.plan = libattn.SelectPlan(backend, **batch.capacities(), **sizes, **desc)
        self.step = self.plan.schedule(batch.q_offsets, batch.kv_lens)
        rng = np.random.default_rng(0)
        self.q, self.weights, self.keys = (
            rng.integers(-2, 3, shape).astype(np.float32)
            for shape in [
                (batch.tokens, HEADS, DIM),
                (batch.tokens, HEADS),
                (batch.pages, 8, 1, DIM),
            ]
        )
        self.cache = libattn.Cache(backend, self.keys, dim_v=DIM)

    def run(self, **args):
        given = {"q": self.q, "cache": self.cache, "page_table": self.batch.page_table}
        return self.step.run(**given | args)

    def products(self):
        """For each token its position, and [heads, keys] of its request."""
        tokens = iter(self.q)
        for (queries, length), keys in zip(
            self.batch.requests, self.batch.ragged(self.keys), strict=True
        ):
            for position in range(length - queries, length):
                yield position, next(tokens) @ keys[:, 0].T


def best(scores):
    return sorted(np.argsort(-np.array(scores), kind="stable")[:TOP_K].tolist())


def padded(indices, places=TOP_K):
    return indices + [-1] * (places - len(indices))


@pytest.mark.parametrize(("ratio", "expand_entries"), [(1, False), (4, False), (4, True)])
def test_the_lightning_indexer(cpu, ratio, expand_entries):
    indexer, expected = Indexer(cpu, ratio=ratio, expand_entries=expand_entries), []
    for (p, products), weights in zip(indexer.products(), indexer.weights, strict=True):
        entries = (p + 1) // ratio
        kept = best(weights @ products[:, :entries].clip(0))
        if expand_entries:
            groups = [ratio * entry + i for entry in kept for i in range(ratio)]
            kept = [*groups, *range(ratio * entries, p + 1)]
        expected.append([padded(kept, (TOP_K + 1) * ratio - 1 if expand_entries else TOP_K)])
    indices = indexer.run(weights=indexer.weights)
    assert (type(indices), indices.dtype) == (np.ndarray, np.int32)
    assert indices.tolist() == expected


def test_slots_and_lengths_give_attention_the_same_keys(cpu):
    indexer, by_slots = Indexer(cpu), Indexer(cpu, indices_are_slots=True)
    batch, positions = indexer.batch, indexer.run(weights=indexer.weights)
    lens = np.full((batch.tokens, 1), -7, np.int32)
    slots = by_slots.run(weights=indexer.weights, index_lens=lens)
    assert lens.tolist() == (positions >= 0).sum(-1).tolist()
    rows = np.repeat(batch.page_table, np.diff(batch.q_offsets), 0)
    pages = np.take_along_axis(rows, positions[:, 0].clip(0) // 8, 1)[:, None]
    assert slots.tolist() == np.where(positions < 0, -1, pages * 8 + positions % 8).tolist()

    def attend(causal, desc, **args):
        sizes = {"q_heads": HEADS, "kv_heads": 1, "dim_qk": DIM, "q_dtype": np.float32}
        sizes |= {"top_k": TOP_K, "block_size": 1, **batch.capacities(), **desc}
        step = libattn.Plan(cpu, causal=causal, **sizes).schedule(batch.q_offsets, batch.kv_lens)
        return step.run(indexer.q, indexer.cache, **args).tolist()

    expected = attend(True, {}, page_table=batch.page_table, block_indices=positions)
    slots[slots < 0] = 10**9
    desc = {"indices_are_slots": True, "index_lens": True}
    assert attend(False, desc, block_indices=slots, index_lens=lens) == expected


def test_a_slot_on_a_bad_page_is_reported(cpu):
    indexer = Indexer(cpu, indices_are_slots=True)
    table = indexer.batch.page_table.copy()
    table[2, 0] = indexer.batch.pages
    indices = np.zeros((indexer.batch.tokens, 1, TOP_K), np.int32)
    with pytest.raises(libattn.MetadataError, match="page"):
        indexer.run(weights=indexer.weights, page_table=table, indices=indices)
    assert indices[1].tolist() == [[-1] * TOP_K]
    with pytest.raises(libattn.InvalidArgumentError, match="expand_entries"):
        Indexer(cpu, indices_are_slots=True, ratio=4, expand_entries=True)


def test_blocks_go_into_a_slice_of_the_callers_buffer(cpu):
    indexer, expected = Indexer(cpu, score_kind="block_max", first_blocks=1, last_blocks=1), []
    for p, products in indexer.products():
        blocks = np.maximum.reduceat(products[:, : p + 1], range(0, p + 1, 8), axis=1)
        blocks[:, [0, -1]] = np.inf
        expected.append([padded(best(scores)) for scores in blocks])
    buffer = np.full((indexer.batch.tokens, HEADS, 2 * TOP_K), 99, np.int32)
    indices = buffer[..., :TOP_K]
    assert indexer.run(indices=indices) is indices
    assert indices.tolist() == expected
    assert (buffer[..., TOP_K:] == 99).all()


def test_page_tables_of_every_kind(cpu):
    indexer = Indexer(cpu, score_kind="block_max")
    table, expected = indexer.batch.page_table, indexer.run().tolist()
    rows = np.array([3, 2, 1, 0], np.int32)
    assert indexer.run(page_table=table[rows], page_rows=rows).tolist() == expected
    offsets = np.arange(5, dtype=np.int32) * table.shape[1]
    assert indexer.run(page_table=table.ravel(), page_offsets=offsets).tolist() == expected


def test_a_plan_describes_and_explains_itself(cpu):
    desc = {"q_heads": 64, "dim": 128, "row_format": 132, "page_size": 64, "top_k": 2048}
    desc |= {"max_requests": 1, "max_tokens": 1, "max_kv_len": 4096}
    resolved = libattn.SelectPlan(cpu, **desc).describe()
    defaults = {"score_kind": "relu_sum", "q_dtype": "e4m3", "ratio": 1, "kernel": "cpu_select"}
    assert resolved.items() >= (desc | defaults).items()
    assert libattn.SelectPlan(cpu, **resolved).describe() == resolved

    hopper = libattn.Backend(architecture="sm_90")
    for heads, chosen in [(64, "sm90_select"), (48, "portable_select")]:
        kernels = {k.name: k for k in hopper.explain_select(**desc | {"q_heads": heads})}
        assert [name for name, k in kernels.items() if k.verdict == "chosen"] == [chosen]
    assert kernels["sm90_select"].reasons == ("q_heads is 48, not 32 or 64",)
    assert [kernel.name for kernel in cpu.explain_select()] == list(kernels)


def test_bad_arguments_are_named(cpu):
    indexer, invalid = Indexer(cpu), libattn.InvalidArgumentError
    too_long = np.empty((indexer.batch.tokens, 1, TOP_K + 1), np.int32)
    halves = libattn.Cache(cpu, indexer.keys.astype(np.float16), dim_v=DIM)
    for change, error, message in [
        ({"weights": None}, invalid, "weights is"),
        ({"weights": indexer.weights.astype(np.float16)}, invalid, "weights has dtype float16"),
        ({"q": indexer.q[:, :2]}, invalid, "q has shape"),
        ({"indices": too_long}, invalid, "indices has shape"),
        ({"cache": halves}, invalid, "the cache's dtype is fp16"),
        ({"page_table": indexer.batch.page_table + 99}, libattn.MetadataError, "page"),
        ({"cache": indexer.keys}, TypeError, "must be a libattn.Cache"),
        ({"out": too_long}, TypeError, "unexpected keyword argument 'out'"),
    ]:
        with pytest.raises(error, match=message):
            indexer.run(**{"weights": indexer.weights} | change)
    for desc, error, message in [
        ({"score_kind": "sum"}, invalid, "score_kind is 'sum'"),
        ({"last_blocks": 1}, invalid, "last_blocks is 1"),
        ({"kernel": "sm90_select"}, libattn.UnsupportedError, "sm90_select"),
        ({"heads": 2}, TypeError, "no field 'heads'"),
    ]:
        with pytest.raises(error, match=message):
            Indexer(cpu, **desc)


@pytest.mark.parametrize("tensors", [True, False])
def test_a_capture_holds_the_lists(tmp_path, tensors):
    indexer, path = Indexer(libattn.Backend("cpu")), tmp_path / "call"
    lists = indexer.run(weights=indexer.weights, capture=path, capture_tensors=tensors)
    assert (lists.tobytes() in path.read_bytes()) == tensors
