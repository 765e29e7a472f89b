"""Calls as custom operators, under torch.compile(fullgraph=True)."""

import weakref

import pytest
from layer import Layer, torch

import libattn
from libattn import _operators

# aot_eager copies whatever an operator writes, and inductor reuses and reorders memory.
compilers = pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


@pytest.fixture
def schedules(monkeypatch):
    """The steps that operators have scheduled."""
    steps, schedule = [], _operators._schedule_and_remember
    monkeypatch.setattr(
        _operators, "_schedule_and_remember", lambda *a: steps.append(schedule(*a)) or steps[-1]
    )
    return steps


def whole(function, compiler="aot_eager", **options):
    return torch.compile(function, backend=compiler, fullgraph=True, **options)


class Engine:
    """Layers that norm, rotate, write and attend, each with K and V laid out in its own way."""

    def __init__(self, device):
        torch.manual_seed(1)
        self.layer = layer = Layer(device, [(1, 40), (20, 33)])
        self.plan, (count, *page) = layer.plan(), layer.k.shape
        self.pages = [
            (layer.k.clone(), layer.v.clone()),
            layer.normal(2, count, *page).unbind(),
            layer.normal(count, 2, *page).unbind(1),
        ]
        scales = {
            "k_scale": layer.tensor([2], torch.float32),
            "v_scale": layer.normal(2).exp().float(),
        }
        self.caches = [libattn.Cache(layer.backend, k, v, **scales) for k, v in self.pages]
        self.norms = {"k_norm": "plain", "v_norm": "weight", "v_norm_weight": layer.normal(128)}
        self.cos_sin = layer.normal(64, 128).float()
        self.status = torch.zeros(1, dtype=torch.int64, device=device)

    def inputs(self, q_offsets, kv_lens):
        layer, tokens = self.layer, torch.arange(q_offsets[-1], device=self.layer.device)
        slots = layer.table[1, tokens // 16] * 16 + tokens % 16
        qkv = layer.normal(len(tokens), 12, 128)
        return qkv, slots, tokens, layer.tensor(q_offsets), layer.tensor(kv_lens)

    def forward(self, qkv, slots, positions, q_offsets, kv_lens):
        step = self.plan.schedule(q_offsets, kv_lens - 1, status=self.status)
        rotary = {"rotary": "halves", "cos_sin": self.cos_sin, "positions": positions}
        results = []
        for cache in self.caches:
            q, k, v = (qkv * 2).split([8, 2, 2], 1)
            cache.write(slots, k, v, q=q, norm_eps=0.1, **self.norms, **rotary)
            cache.copy(slots[:1], slots[1:2])
            lse = q.new_empty(q.shape[:2], dtype=torch.float32)
            results += [step.run(q, cache, self.layer.table, lse=lse, status=self.status), lse]
        return results


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@compilers
def test_an_engine_step_gives_the_eager_bits_for_any_batch(device, compiler, schedules):
    eager, ours = Engine(device), Engine(device)
    forward = whole(ours.forward, compiler)
    batches = [([0, 1, 21], [40, 33]), ([0, 9, 21], [30, 22]), ([0, 1, 2], [9, 30])]
    for batch in batches:
        inputs = eager.inputs(*batch)
        assert_same(forward(*inputs), eager.forward(*inputs))
        assert_same(ours.pages, eager.pages)
    libattn.check_status(ours.status)
    assert len(schedules) == len(batches)


@torch.inference_mode()
def test_tensors_that_were_made_in_inference_mode():
    eager, ours = Engine("cpu"), Engine("cpu")
    inputs = eager.inputs([0, 1, 21], [40, 33])
    assert_same(whole(ours.forward)(*inputs), eager.forward(*inputs))
    assert_same(ours.pages, eager.pages)


def test_inductor_writes_the_cache_in_place(device, monkeypatch):
    engine, seen, take_cache = Engine(device), set(), _operators._take_cache

    def spy(arguments, *prefix):
        seen.update(arguments[name].data_ptr() for name in {"cache_k", "cache_v"} & {*arguments})
        return take_cache(arguments, *prefix)

    monkeypatch.setattr(_operators, "_take_cache", spy)
    whole(engine.forward, "inductor")(*engine.inputs([0, 1, 21], [40, 33]))
    assert seen == {part.data_ptr() for pair in engine.pages for part in pair}


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_compiled_step_is_captured_in_a_graph(device):
    eager, ours = Engine(device), Engine(device)
    del eager.caches[2], ours.caches[2]  # PyTorch joins interleaved inputs into one of its own.
    for tensor in (ours.status, *ours.pages[0], *ours.pages[1]):
        torch._dynamo.mark_static_address(tensor)
    forward = whole(ours.forward, "inductor", mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    for split in (1, 9, 15, 4, 20):
        inputs = eager.inputs([0, split, 21], [40, 33])
        assert_same(forward(*inputs), eager.forward(*inputs))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0


@compilers
def test_copy_gather_and_merge(device, compiler):
    layer = Layer(device, [(1, 32)])
    offsets, pages = layer.tensor([0, 32]), layer.table[0]

    def function(k, v, outs, lses):
        cache, gathered = libattn.Cache(layer.backend, k, v), k.new_empty(32, 2, 128)
        cache.copy(pages[:1], pages[1:2], whole_pages=True)
        cache.gather(layer.table, offsets, v=gathered)
        layer.backend.merge(outs.unbind(), lses.unbind(), out=outs[0], lse=lses[0])
        return gathered

    eager = [layer.k, layer.v, layer.normal(2, 3, 4, 16), layer.normal(2, 3, 4).float()]
    ours = [tensor.clone() for tensor in eager]
    assert_same([whole(function, compiler)(*ours), *ours], [function(*eager), *eager])


@compilers
def test_one_shot_calls_with_lists(device, compiler):
    layer = Layer(device)
    batch = {name: getattr(layer.batch, name).tolist() for name in ("q_offsets", "kv_lens")}

    def function(q):
        options = {"page_table": layer.table, "window": 50, "k_scale": 0.5, **batch}
        out, lse = libattn.attention(q, layer.k, layer.v, return_lse=True, **options)
        other = libattn.attention(q, layer.v, layer.k, softcap=2.0, **options)
        return libattn.merge([out, other], [lse, lse], sinks=[0.5] * 8)

    assert_same(whole(function, compiler)(layer.q), function(layer.q))


@compilers
def test_an_indexer_feeds_attention(device, compiler, schedules):
    layer = Layer(device, [(1, 40), (20, 33)])
    sizes = layer.batch.capacities() | {"top_k": 2}
    blocks = {"score_kind": "block_max", "q_heads": 2, "dim": 128, "last_blocks": 1}
    indexer = libattn.SelectPlan(layer.backend, **blocks, **sizes)
    plan, cache = layer.plan(top_k=2, block_size=16), layer.cache()
    keys = libattn.Cache(layer.backend, layer.normal(len(layer.k), 16, 1, 128), dim_v=128)

    def function(q_offsets, kv_lens):
        step = indexer.schedule(q_offsets, kv_lens - 1)
        lists = [step.run(q, keys, layer.table) for q in layer.q[:, :4].split(2, 1)]
        attend = plan.schedule(q_offsets, kv_lens - 1)
        return lists, attend.run(layer.q, cache, layer.table, block_indices=lists[0])

    compiled = whole(function, compiler)
    for batch in [([0, 1, 21], [40, 33]), ([0, 9, 21], [35, 22])]:
        inputs = [layer.tensor(array) for array in batch]
        assert_same(compiled(*inputs), function(*inputs))
    assert len(schedules) == 4


@compilers
def test_an_indexer_gives_its_lengths(compiler):
    layer = Layer("cpu", [(1, 40), (20, 33)])
    sizes = layer.batch.capacities() | {"top_k": 3, "q_heads": 2, "dim": 128}
    indexer = libattn.SelectPlan(layer.backend, score_kind="block_max", **sizes)
    keys = libattn.Cache(layer.backend, layer.normal(len(layer.k), 16, 1, 128), dim_v=128)

    def function(q_offsets, kv_lens):
        lengths = torch.zeros(21, 2, dtype=torch.int32)
        step = indexer.schedule(q_offsets, kv_lens)
        return step.run(layer.q[:, :2], keys, layer.table, index_lens=lengths), lengths

    lists, lengths = whole(function, compiler)(layer.tensor([0, 1, 21]), layer.tensor([40, 33]))
    assert lengths.tolist() == (lists >= 0).sum(-1).tolist()


class Linear:
    """A linear-attention layer, whose second request is a draft."""

    def __init__(self, device, share_pages=False):
        torch.manual_seed(1)
        layer = Layer(device)
        sizes = {"max_requests": 2, "max_tokens": 8, "max_draft_len": 3, "conv_width": 4}
        self.plan = libattn.RecurPlan(layer.backend, v_heads=2, k_heads=1, dim_k=16, **sizes)
        self.slots = [
            [layer.normal(count, 2, 16, 16).float(), layer.normal(count, 3, 64)] for count in (4, 6)
        ]
        if share_pages:  # As in vLLM.
            pages = torch.cat([part.flatten(1).view(torch.uint8) for part in self.slots[0]], 1)
            self.slots[0] = [
                memory.view(part.dtype).view(part.shape)
                for memory, part in zip(pages.split(2048, 1), self.slots[0], strict=True)
            ]
        self.state, self.drafts = (libattn.State(layer.backend, *parts) for parts in self.slots)
        self.args = {
            "slots": layer.tensor([3, 1]),
            "is_draft": layer.tensor([0, 1], torch.bool),
            "a_log": layer.normal(2),
            "dt_bias": layer.normal(2),
            "conv_weight": layer.normal(64, 4),
        }
        self.inputs = layer.normal(8, 4, 16), layer.normal(2, 8, 2), layer.tensor([0, 5, 8])

    def forward(self, qkv, gates, q_offsets):
        args = {"a": gates[0], "b": gates[1], "draft_state": self.drafts, **self.args}
        step = self.plan.schedule(q_offsets)
        return [step.run(*qkv.split([1, 1, 2], 1), self.state, **args) for _ in range(2)]


@compilers
def test_a_linear_layer_updates_its_states(device, compiler, schedules):
    eager, ours = Linear(device), Linear(device)
    forward = whole(ours.forward, compiler)
    for _ in range(2):
        assert_same(forward(*ours.inputs), eager.forward(*eager.inputs))
        assert_same(ours.slots, eager.slots)
    assert len(schedules) == 2


def test_inductor_updates_a_state_in_place(device, monkeypatch):
    layer, seen = Linear(device), set()

    def spy(backend, recurrent, conv, first_slot):
        seen.update([recurrent.data_ptr(), conv.data_ptr()])
        return libattn.State(backend, recurrent, conv, first_slot)

    monkeypatch.setattr(_operators, "State", spy)
    whole(layer.forward, "inductor")(*layer.inputs)
    assert seen == {part.data_ptr() for parts in layer.slots for part in parts}


def test_a_state_in_one_allocation_breaks_the_graph():
    eager, ours = Linear("cpu"), Linear("cpu", share_pages=True)
    forward = torch.compile(ours.forward, backend="aot_eager")
    assert_same(forward(*ours.inputs), eager.forward(*eager.inputs))
    assert_same(ours.slots, eager.slots)


def test_v_as_part_of_k():
    layer = Layer("cpu", [(1, 20)], heads=(8, 1), dim=192)
    plan, new, slot = layer.plan(dim_v=128, scale=0.1), layer.normal(1, 1, 192), layer.table[0, :1]
    ours, eager = (
        libattn.Cache(layer.backend, k, k[..., :128]) for k in layer.k.repeat(2, 1, 1, 1, 1)
    )

    def function(cache):
        cache.write(slot * 16, new)
        return plan.schedule(*layer.lengths).run(layer.q, cache, layer.table)

    assert_same(whole(function)(ours), function(eager))


def test_steps_and_caches_pass_in_and_out_of_a_graph(device, schedules):
    layer = Layer(device)
    plan, (q_offsets, kv_lens) = layer.plan(), layer.lengths
    run = whole(lambda step, cache: step.run(layer.q, cache, layer.table))
    made = whole(lambda: (plan.schedule(q_offsets, kv_lens), layer.cache()))()
    layer.check(run(*made))
    assert len(schedules) == 1
    layer.check(made[0].run(layer.q, made[1], layer.table))

    workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device=device)
    step = plan.schedule(q_offsets, kv_lens, workspace=workspace)
    other = plan.schedule(q_offsets, q_offsets.diff(), workspace=workspace)
    expected = other.run(layer.q, made[1], layer.table)
    for _ in range(2):
        layer.check(run(step, made[1]))
        assert_same(other.run(layer.q, made[1], layer.table), expected)
        layer.check(run(step, made[1]))
        assert_same(run(other, made[1]), expected)


def test_one_compiled_layer_serves_every_plan_and_cache():
    layer = Layer("cpu", [(3, 41)])
    run = whole(lambda step, cache: step.run(layer.q, cache, layer.table), "eager")
    for window in range(1, 2 * torch._dynamo.config.recompile_limit):
        layer.v = layer.v.roll(1, 0)
        step = layer.plan(window=window).schedule(*layer.lengths)
        assert_same(run(step, layer.cache()), step.run(layer.q, layer.cache(), layer.table))


def test_operators_keep_no_tensor():
    layer = Layer("cpu")
    plan, kv_lens = layer.plan(), layer.lengths[1].clone()
    step = whole(lambda lens: plan.schedule(layer.lengths[0], lens), "eager")(kv_lens)
    references = [weakref.ref(tensor) for tensor in (kv_lens, *step._batch.values())]
    del step, kv_lens
    assert [reference() for reference in references] == [None] * 4


def test_errors_are_those_of_eager_calls():
    layer = Layer("cpu")
    step, cache = layer.plan().schedule(*layer.lengths), layer.cache()
    with pytest.raises(libattn.InvalidArgumentError, match="q has shape"):
        whole(lambda q: step.run(q, cache, layer.table))(layer.q[:, :4])
    with pytest.raises(libattn.MetadataError):
        whole(lambda table: step.run(layer.q, cache, table))(layer.table + 1000)
    with pytest.raises(TypeError, match="'sink'"):
        torch.compile(lambda q: step.run(q, cache, layer.table, sink=q), backend="eager")(layer.q)


def test_a_capture_breaks_the_graph(tmp_path):
    layer, path = Layer("cpu"), tmp_path / "run.capture"
    plan, cache = layer.plan(), layer.cache()

    def function(q):
        return plan.schedule(*layer.lengths).run(q, cache, layer.table, capture=path)

    layer.check(torch.compile(function, backend="eager")(layer.q))
    assert path.exists()


def test_backward_to_a_compiled_write_fails():
    layer = Layer("cpu", [(1, 16)])
    step, cache = layer.plan().schedule(*layer.lengths), layer.cache()

    def function(k):
        cache.write(layer.table[0, :1] * 16, k, k)
        return step.run(layer.q, cache, layer.table)

    out = torch.compile(function, backend="eager")(layer.normal(1, 2, 128).requires_grad_())
    with pytest.raises(libattn.UnsupportedError, match="no backward pass"):
        out.sum().backward()
