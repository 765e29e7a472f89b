"""transformers' mask functions as requests, against the dense masks that they stand for."""

import random
import tracemalloc

import pytest
from models import torch, transformers

import libattn
from libattn import _mask_requests, _masks

masking = transformers.masking_utils
causal = masking.causal_mask_function
attend = transformers.AttentionInterface()["libattn"]


def run_ids(batch, length, run):
    return (torch.rand(batch, length) < 1 / run).cumsum(1)


def image_ids(batch, length, run):
    ids = run_ids(batch, length, run)
    return ids.where(ids % 2 == 1, -1)


# Each takes a batch size, a length and the size of the mask's pattern.
FUNCTIONS = {
    "causal": lambda *_: causal,
    "bidirectional": lambda *_: masking.bidirectional_mask_function,
    "sliding": lambda b, n, size: masking.sliding_window_causal_mask_function(size),
    "two-sided": lambda b, n, size: masking.sliding_window_bidirectional_mask_function(size),
    "chunked": lambda b, n, size: masking.chunked_causal_mask_function(size, torch.arange(b)),
    "packed": lambda *sizes: masking.and_masks(
        causal, masking.packed_sequence_mask_function(run_ids(*sizes))
    ),
    "images": lambda *sizes: masking.or_masks(causal, masking.blockwise_overlay(image_ids(*sizes))),
    "sliding images": lambda *sizes: masking.and_masks(
        FUNCTIONS["images"](*sizes), masking.sliding_window_overlay(sizes[2])
    ),
}


def random_padding(batch, length):
    index, cuts = torch.arange(length), torch.randint(length + 1, (2, batch, 1))
    gap = (index < cuts.amin(0)) | (index >= cuts.amax(0))
    holes = torch.rand(batch, length) < 0.7
    return random.choice([None, index >= cuts[0], index < cuts[0], gap, holes])


def check_against_dense(function, padding, device, **grid):
    """Equal scores and one-hot values make each output row the keys that its query saw."""
    batch, q_length, kv_length = grid["batch_size"], grid["q_length"], grid["kv_length"]
    arguments = {"mask_function": function, "attention_mask": padding, **grid}
    dense = masking.sdpa_mask(**arguments, allow_is_causal_skip=False)[:, 0]
    like = {"dtype": torch.float16, "device": device}
    value = torch.eye(kv_length, 64, **like).repeat(batch, 2, 1, 1)
    value *= torch.arange(1, batch + 1, **like)[:, None, None, None]  # Tells the rows apart.
    query = torch.zeros(batch, 2, q_length, 64, **like)
    out, _ = attend(None, query, value, value, _masks.make_mask(**arguments))

    expected = dense / dense.sum(-1, keepdim=True).clamp(min=1)
    expected = expected * torch.arange(1, batch + 1)[:, None, None]
    real = torch.ones(batch, q_length, dtype=bool) if padding is None else padding[:, -q_length:]
    got = out[:, :, 1, :kv_length].cpu().float()
    torch.testing.assert_close(got[real], expected[real], rtol=2e-3, atol=0)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("opaque", [False, True])
def test_each_query_sees_exactly_its_keys(device, name, opaque):
    random.seed(0)
    for _ in range(60):
        batch, past = random.randint(1, 3), random.choice([0, random.randint(1, 20)])
        q_length, kv_offset = random.choice([1, random.randint(2, 30)]), random.randint(0, past)
        length, unused = past + q_length, random.choice([0, 5])  # As in a static cache.
        function = FUNCTIONS[name](batch, length + unused, random.randint(1, 12))
        check_against_dense(
            (lambda *indices, function=function: function(*indices)) if opaque else function,
            random_padding(batch, length),
            device,
            batch_size=batch,
            q_length=q_length,
            q_offset=past,
            kv_length=length + unused - kv_offset,
            kv_offset=kv_offset,
        )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_long_mask_is_never_evaluated_in_full(monkeypatch, name):
    torch.manual_seed(0)
    tokens = 1 << 17
    function = FUNCTIONS[name](1, tokens, 1024)
    padding = torch.arange(tokens)[None] >= 100
    monkeypatch.delattr(masking, "sdpa_mask")
    tracemalloc.start()
    mask = _masks.make_mask(1, tokens, tokens, mask_function=function, attention_mask=padding)
    requests = _mask_requests.group_queries(mask.first, mask.end, mask.own)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 500 * tokens
    assert len(requests) <= (200 if name in ("chunked", "packed") else 2)


def test_a_mask_with_holes_is_refused():
    ids = torch.tensor([[0, 0, 1, 1, 0, 0]])
    for function in (lambda b, h, q, k: (q - k) % 2 == 0, masking.blockwise_overlay(ids)):
        with pytest.raises(libattn.UnsupportedError, match="one unbroken range"):
            _masks.make_mask(1, 6, 6, mask_function=function)
