"""Speculation: a target that verifies chains and trees, and a drafter's steps, against float64."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sglang_on_cpu import DEEPSEEK, GPT_OSS, LLAMA, WINDOW, Engine, ForwardMode

# isort: split
from sglang.srt.speculative.draft_utils import DraftBackendFactory

from libattn.sglang import _tables

STEPS = 4
PREFIXES = {2: 30, 1: 5}
MODELS = {"llama": LLAMA, "gpt-oss": GPT_OSS, "deepseek": DEEPSEEK}


def narrow(layer, slots):
    return slots[-WINDOW:] if layer.sliding_window_size > 0 else slots


def start(model, branches, drafts, **flags):
    engine = Engine(
        MODELS[model],
        speculative_algorithm="STANDALONE",
        speculative_num_steps=STEPS,
        speculative_eagle_topk=branches,
        speculative_num_draft_tokens=drafts,
        **flags,
    )
    engine.step(PREFIXES, narrow=narrow)
    return engine


def random_tree(size, random):
    mask = np.eye(size, dtype=bool)
    for node in range(1, size):
        mask[node] |= mask[random.integers(node)]
    return mask


def with_prefixes(trees):
    widths = zip(trees, PREFIXES.values(), strict=True)
    return [np.pad(tree, ((0, 0), (n, 0)), constant_values=1) for tree, n in widths]


def verify(engine, trees, mask, in_graph):
    size, padding = len(trees[0]), int(in_graph)
    slots, seen = [], []
    for (row, length), tree in zip(PREFIXES.items(), trees, strict=True):
        drafts = np.array(engine.slots(row, length, length + size))
        slots += drafts.tolist()
        seen += [engine.slots(row, 0, length) + drafts[node].tolist() for node in tree]
    batch = engine.batch(
        ForwardMode.TARGET_VERIFY,
        [*PREFIXES] + [0] * padding,
        [*PREFIXES.values()] + [1] * padding,
        slots + [0] * size * padding,
        spec_info=SimpleNamespace(custom_mask=mask),
    )
    batch.num_padding = padding
    engine.prepare(batch, in_graph)
    engine.check(batch, seen, narrow=narrow)


def test_a_chain_is_verified():
    engine = start("llama", 1, STEPS + 1)
    assert not engine.backend.verify_mask.is_read
    for in_graph in False, True:
        verify(engine, [np.tri(STEPS + 1, dtype=bool)] * 2, None, in_graph)


@pytest.mark.parametrize(
    ("model", "page_size", "size"), [("llama", 1, 40), ("gpt-oss", 16, 9), ("deepseek", 16, 9)]
)
def test_a_tree_is_verified_in_each_form_of_its_mask(model, page_size, size):
    engine, random = start(model, 4, size, page_size=page_size), np.random.default_rng(0)
    for in_graph in False, True:
        for form in "the backend's buffer", "drafts alone", "all keys":
            trees = parts = [random_tree(size, random) for _ in PREFIXES]
            if form == "all keys":
                parts = with_prefixes(trees)
            mask = torch.from_numpy(np.concatenate(parts, axis=None))
            if form == "the backend's buffer":
                engine.backend.verify_mask.buffer[: len(mask)] = mask
                mask = engine.backend.verify_mask.buffer
            verify(engine, trees, mask, in_graph)


@pytest.mark.parametrize("breadth", [1, 10])
def test_n_grams_are_verified_as_a_tree_at_any_breadth(breadth):
    """Matches of several lengths each start a branch."""
    engine = Engine(speculative_algorithm="NGRAM", speculative_ngram_max_bfs_breadth=breadth)
    engine.step(PREFIXES)
    random = np.random.default_rng(0)
    for in_graph in False, True:
        trees = [random_tree(12, random) for _ in PREFIXES]  # SGLang's default size.
        mask = torch.from_numpy(np.concatenate(with_prefixes(trees), axis=None))
        verify(engine, trees, mask, in_graph)


@pytest.mark.parametrize(
    ("model", "page_size", "branches"),
    [("llama", 1, 3), ("llama", 16, 1), ("gpt-oss", 16, 3), ("gpt-oss", 1, 1), ("deepseek", 16, 3)],
)
def test_a_drafters_branches_see_the_prefix_and_themselves(model, page_size, branches):
    engine = start(model, branches, STEPS + 1, page_size=page_size)
    _tables._join_drafters()
    factory = DraftBackendFactory(engine.runner, branches, STEPS)
    drafter = factory.create_decode_backend()
    slots = np.array([engine.slots(row, n, n + branches * STEPS) for row, n in PREFIXES.items()])
    slots = slots.reshape(2, branches, STEPS)
    batch = engine.batch(ForwardMode.DECODE, [*PREFIXES], [*PREFIXES.values()], slots.ravel())
    engine.prepare(batch, True, drafter)
    for step, backend in enumerate(drafter.attn_backends):
        batch.out_cache_loc = torch.tensor(slots[..., step].ravel())
        seen = [
            engine.slots(row, 0, length) + branch[: step + 1].tolist()
            for (row, length), tree in zip(PREFIXES.items(), slots, strict=True)
            for branch in tree
        ]
        engine.check(batch, seen, backend, narrow)

    # Then it reads the tokens that the target has accepted.
    engine.backend = factory.create_draft_extend_backend()
    queries = dict.fromkeys(PREFIXES, STEPS + 1)
    for in_graph in False, True:
        engine.step(queries, ForwardMode.DRAFT_EXTEND_V2, in_graph, int(in_graph), narrow=narrow)
