"""vLLM's dense attention layers over libattn's CPU backend, against float64."""

import multiprocessing

import numpy as np
import pytest
from vllm_on_cpu import MAX_LEN, MAX_REQUESTS, PAGES, engine, join_ranks, rows

# isort: split
import torch
from reference import TOLERANCE, attend, error, f64
from vllm.model_executor.layers import attention as layers
from vllm.v1.kv_cache_layout import KVCacheLayout

import libattn
from libattn._serving import status_on
from libattn.distributed import local_positions

HEADS, KV_HEADS, DIM, SCALE = 4, 2, 64, 0.2
FP8 = torch.float8_e4m3fn
BF16_TOLERANCE = TOLERANCE["bfloat16"]

# (queries, keys) of each request: prompts, a mixed batch, decode, and then drafts.
STEPS = [
    [(70, 70), (1, 1), (33, 33)],
    [(40, 110), (1, 2), (1, 34), (17, 17)],
    [(1, 111), (1, 3), (1, 35), (1, 18), (0, 0)],
    [(4, 115), (4, 7), (4, 39), (4, 22)],
]


def make_layer(vllm, kind=layers.Attention, name=0, heads=(HEADS, KV_HEADS), dim=DIM, **options):
    options |= {"cache_config": vllm.config.cache_config, "prefix": f"layers.{name}.attn"}
    return kind(heads[0], dim, options.pop("scale", SCALE), num_kv_heads=heads[1], **options)


def random_qkv(heads=(HEADS, KV_HEADS), dim=DIM):
    return [torch.randn(MAX_REQUESTS, MAX_LEN, n, dim) for n in (*heads, heads[1])]


def causal(request, p, j):
    return j <= p


def expected(qkv, requests, visible=causal, bias=lambda p, j: 0, scale=SCALE, **options):
    outs = []
    for r, (queries, keys) in enumerate(requests):
        q, k, v = (x[r, :keys] for x in qkv)
        p, j = np.arange(keys - queries, keys)[:, None], np.arange(keys)
        mask = visible(r, p, j)
        outs.append(attend(q[keys - queries :], k, v, mask, scale, bias=bias(p, j), **options)[0])
    return np.concatenate(outs)


def call(layer, qkv, requests, padding=0):
    out = layer(*(rows(x, requests, padding).flatten(1) for x in qkv))
    return out[: len(out) - padding]


def check_steps(vllm, layer, qkv=None, stored=None, tolerance=BF16_TOLERANCE, fields=(), **rule):
    qkv = qkv or random_qkv()
    for requests in STEPS:
        with vllm.step(vllm.describe(requests, padding=3, **dict(fields))):
            out = call(layer, qkv, requests, padding=3)
        assert error(out, expected(stored or qkv, requests, **rule)) < tolerance


@pytest.mark.parametrize("layout", [layout.name for layout in KVCacheLayout])
def test_each_cache_layout(layout):
    with engine(layout=layout) as vllm:
        first, second = make_layer(vllm, name=0), make_layer(vllm, name=1)
        vllm.start()
        inputs = {first: random_qkv(), second: random_qkv()}
        for requests in STEPS:
            with vllm.step(vllm.describe(requests)):
                for layer, qkv in inputs.items():
                    out = call(layer, qkv, requests)
                    assert error(out, expected(qkv, requests)) < BF16_TOLERANCE


SLOPES = [0.5, 0.25, 0.125, 0.0625]
FEATURES = {
    "window": (
        {"per_layer_sliding_window": 20},
        {"visible": lambda r, p, j: abs(p - j - 9.5) < 10},
    ),
    "soft cap": ({"logits_soft_cap": 2.0}, {"softcap": 2.0}),
    "alibi": (
        {"alibi_slopes": SLOPES},
        {"bias": lambda p, j: -np.array(SLOPES)[:, None, None] * abs(p - j)},
    ),
    "chunks": (
        {"kind": layers.ChunkedLocalAttention, "attention_chunk_size": 16},
        {"visible": lambda r, p, j: (j <= p) & (j // 16 == p // 16)},
    ),
    "prefix LM": ({"kind": layers.PrefillPrefixLMAttention}, {"visible": lambda r, p, j: True}),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_features(feature):
    options, rule = FEATURES[feature]
    with engine() as vllm:
        layer = make_layer(vllm, **options)
        vllm.start()
        check_steps(vllm, layer, **rule)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sinks(dtype):
    with engine(getattr(torch, dtype)) as vllm:
        sinks = torch.nn.Parameter(torch.tensor([3, 0, -torch.inf, 1]), requires_grad=False)
        layer = make_layer(vllm, sinks=sinks)
        vllm.start()
        check_steps(vllm, layer, sinks=sinks, tolerance=TOLERANCE[dtype])


def test_a_drafter_that_is_not_causal_has_a_window_both_ways():
    with engine() as vllm:
        layer = make_layer(vllm, per_layer_sliding_window=9)
        vllm.start()
        check_steps(vllm, layer, fields={"causal": False}, visible=lambda r, p, j: abs(p - j) < 9)


@pytest.mark.parametrize("sees_images", [True, False])
def test_images(sees_images):
    images = {0: [(75, 100), (5, 50)], 1: [], 3: [(2, 9)]}  # First and last positions.

    def visible(request, p, j):
        both_ways = j <= p
        for first, last in images.get(request, ()) if sees_images else ():
            both_ways = both_ways | ((first <= p) & (p <= last) & (first <= j) & (j <= last))
        return both_ways & (j > p - 30)

    with engine() as vllm:
        vllm.config.model_config.model_arch_config.is_mm_prefix_lm = True
        layer = make_layer(vllm, per_layer_sliding_window=30, use_mm_prefix=sees_images)
        vllm.start()
        check_steps(vllm, layer, fields={"mm_req_doc_ranges": images}, visible=visible)


def test_layers_of_several_kinds_and_one_that_shares_a_cache():
    with engine() as vllm:
        owner = make_layer(vllm, name=0)
        reader = make_layer(vllm, name=1, scale=0.1, kv_sharing_target_layer_name=owner.layer_name)
        vllm.start()
        qkv, other_q = random_qkv(), random_qkv()[0]
        for requests in STEPS:
            with vllm.step(vllm.describe(requests)):
                call(owner, qkv, requests)
                out = reader(rows(other_q, requests).flatten(1), None, None)
            assert error(out, expected([other_q, *qkv[1:]], requests, scale=0.1)) < BF16_TOLERANCE


@pytest.mark.parametrize("window", [None, 8])
def test_encoder(window):
    with engine() as vllm:
        layer = make_layer(vllm, layers.EncoderOnlyAttention, per_layer_sliding_window=window)
        vllm.start()
        qkv, requests = random_qkv(), STEPS[0]
        with vllm.step(vllm.describe(requests, padding=2)):
            out = call(layer, qkv, requests, padding=2)
        wanted = expected(qkv, requests, lambda r, p, j: abs(p - j) < (window or MAX_LEN))
        assert error(out, wanted) < BF16_TOLERANCE


def test_cross_attention():
    with engine() as vllm:
        layer = make_layer(vllm, layers.CrossAttention)
        vllm.start()
        (q, k, v), encoded = random_qkv(), np.array([90, 37], np.int32)
        lengths = {"encoder_seq_lens": torch.tensor(encoded), "encoder_seq_lens_cpu": encoded}
        new_k, new_v = (rows(x, [(n, n) for n in encoded]).flatten(1) for x in (k, v))
        for requests, new in ([(3, 3), (5, 5)], (new_k, new_v)), ([(1, 4), (1, 6)], (None, None)):
            with vllm.step(vllm.describe(requests, **lengths)):
                out = layer(rows(q, requests).flatten(1), *new)
            wanted = [
                attend(q[r, keys - n : keys], k[r, : encoded[r]], v[r, : encoded[r]], True, SCALE)[
                    0
                ]
                for r, (n, keys) in enumerate(requests)
            ]
            assert error(out, np.concatenate(wanted)) < BF16_TOLERANCE


def in_fp8(tensor, scale):
    return (tensor.float() / scale).to(FP8).double() * scale


@pytest.mark.parametrize("per_head", [False, True])
def test_fp8_cache(per_head):
    with engine(cache_dtype="fp8") as vllm:
        layer = make_layer(vllm)
        scales = torch.tensor([[0.25, 0.5], [0.125, 2.0]], dtype=torch.float32)[:, : 1 + per_head]
        layer._k_scale, layer._v_scale = (each.squeeze().clone() for each in scales)
        vllm.start()
        q, k, v = random_qkv()
        stored = [q, in_fp8(k, scales[0, :, None]), in_fp8(v, scales[1, :, None])]
        check_steps(vllm, layer, [q, k, v], stored)


def test_fp8_queries():
    with engine(cache_dtype="fp8") as vllm:
        layer = make_layer(vllm, dim=128, scale=0.1)
        assert layer.query_quant is not None
        layer._q_scale.fill_(0.25)
        vllm.start()
        qkv = random_qkv(dim=128)
        stored = [in_fp8(x, scale) for x, scale in zip(qkv, (0.25, 1, 1), strict=True)]
        check_steps(vllm, layer, qkv, stored, scale=0.1)


def test_fp8_output():
    with engine() as vllm:
        vllm.config.compilation_config.pass_config.fuse_attn_quant = True
        layer = make_layer(vllm)
        vllm.start()
        qkv, requests = random_qkv(), STEPS[0]
        q, k, v = (rows(x, requests) for x in qkv)
        out, scale = torch.empty_like(q, dtype=FP8), torch.tensor([0.01], dtype=torch.float32)
        with vllm.step(vllm.describe(requests)) as batch:
            layer.impl.do_kv_cache_update(layer, k, v, layer.kv_cache, batch.slot_mapping)
            layer.impl.forward(layer, q, k, v, layer.kv_cache, batch, out, scale)
        assert error(f64(out) * 0.01, expected(qkv, requests)) < TOLERANCE["float8_e4m3fn"]


@pytest.fixture
def schedules(monkeypatch):
    """The max_query_len of each plan that schedules."""
    seen, schedule = [], libattn.Plan.schedule

    def record(plan, *args, **batch):
        seen.append(plan.describe()["max_query_len"])
        return schedule(plan, *args, **batch)

    monkeypatch.setattr(libattn.Plan, "schedule", record)
    return seen


def test_a_kind_of_layer_schedules_once_and_by_the_longest_query_promised(schedules):
    with engine() as vllm:
        all_layers = [make_layer(vllm, name=name) for name in range(3)]
        vllm.start()
        qkv, requests = random_qkv(), [(1, 1), (1, 1)]
        for promised in (1, 2):  # A decode graph, and a mixed one that is captured on this batch.
            common = vllm.describe(requests, max_query_len=promised)
            with vllm.step(common, vllm.group.build_metadata_for_cudagraph_capture(common)):
                for layer in all_layers:
                    call(layer, qkv, requests)
        assert len(schedules) == 2 and schedules[0] == 1 and schedules[1] >= MAX_LEN


@pytest.mark.parametrize("is_told", [False, True])
def test_a_drafter_advances_its_lengths_in_place(is_told):
    with engine() as vllm:
        first = make_layer(vllm, name=0)
        second = make_layer(vllm, name=1, kv_sharing_target_layer_name=first.layer_name)
        vllm.start()
        qkv = random_qkv()
        with vllm.step(vllm.describe([(30, 30)])):
            call(first, qkv, [(30, 30)])
        common = vllm.describe([(1, 20)])
        with vllm.step(common) as batch:
            call(first, qkv, [(1, 20)])
            common.seq_lens += 1
            common.slot_mapping[0] = vllm.slot(0, 20)
            if is_told:
                vllm.group.get_metadata_builder().update_draft_decode_metadata(batch)
            out = call(second if is_told else first, qkv, [(1, 21)])
        assert error(out, expected(qkv, [(1, 21)])) < BF16_TOLERANCE


def test_the_cache_may_be_replaced():
    with engine() as vllm:
        layer = make_layer(vllm)
        for _ in range(2):
            vllm.start()
            check_steps(vllm, layer)
            assert not layer.kv_cache.isnan().all()


def test_batch_invariance(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with engine() as vllm:
        layer = make_layer(vllm)
        assert layer.impl.desc["batch_invariant"]
        vllm.start()
        qkv, outs = random_qkv(), []
        for requests in [(500, 500)], [(1, 500)], [(1, 500), (200, 200), (1, 1)]:
            with vllm.step(vllm.describe(requests)):
                outs.append(call(layer, qkv, requests))
        assert torch.equal(outs[1][0], outs[2][0])


def test_bad_metadata_stops_the_next_step():
    with engine() as vllm:
        layer = make_layer(vllm)
        vllm.start()
        common = vllm.describe(STEPS[0])
        vllm.page_table[2, 1] = PAGES
        # The CPU also raises at once. A GPU only fills in the record.
        with vllm.step(common), pytest.raises(libattn.MetadataError):
            call(layer, random_qkv(), STEPS[0])
        try:
            for check in (libattn.vllm.check_status, lambda: vllm.group.build_metadata(common)):
                with pytest.raises(libattn.MetadataError) as raised:
                    check()
                assert (raised.value.kind, raised.value.index) == ("page", 2)
        finally:
            status_on(torch.device("cpu")).record.zero_()


def test_refusals():
    with engine() as vllm, pytest.raises(libattn.UnsupportedError, match="cannot serve.*4096"):
        make_layer(vllm, dim=4096)
    with engine(cache_dtype="fp8_e5m2") as vllm, pytest.raises(ValueError, match="kv_cache_dtype"):
        make_layer(vllm)
    with engine() as vllm, pytest.raises(libattn.UnsupportedError, match="dual_chunk"):
        make_layer(vllm, dual_chunk_attention_config={})
    with engine() as vllm, pytest.raises(libattn.UnsupportedError, match="causal only in part"):
        make_layer(vllm)
        vllm.start()
        vllm.group.build_metadata(vllm.describe([(2, 2)], causal=torch.ones(1, dtype=torch.int32)))


def run_rank(store, rank):
    with engine() as vllm:
        parallel = vllm.config.parallel_config
        parallel.decode_context_parallel_size, parallel.cp_kv_cache_interleave_size = 2, 4
        join_ranks(store, 2, rank)
        mine = slice(2 * rank, 2 * rank + 2)
        sinks, qkv = torch.tensor([3.0, 0, -1, 1]), random_qkv(heads=(4, 1))
        layer = make_layer(vllm, heads=(2, 1), sinks=sinks[mine], alibi_slopes=SLOPES[mine])
        vllm.start()
        whole_slot = vllm.slot

        def slot(request, position):
            sharding = {"cp_size": 2, "cp_rank": rank, "cp_interleave": 4}
            local = int(local_positions(torch.tensor(position), **sharding))
            return -1 if local < 0 else whole_slot(request, local)

        vllm.slot = slot
        for requests in STEPS:
            with vllm.step(vllm.describe(requests, padding=1)):
                out = call(layer, [qkv[0][:, :, mine], *qkv[1:]], requests, padding=1)
            wanted = expected(qkv, requests, sinks=sinks, **FEATURES["alibi"][1])[:, mine]
            assert error(out, wanted) < BF16_TOLERANCE


def test_two_ranks_that_share_the_keys(tmp_path):
    spawn = multiprocessing.get_context("spawn")
    ranks = [spawn.Process(target=run_rank, args=(tmp_path / "store", rank)) for rank in range(2)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join(300)
        each.kill()
    assert [each.exitcode for each in ranks] == [0, 0]
