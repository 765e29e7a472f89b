"""Tensors that move or have no memory, and workspaces that steps and threads share."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from layer import Layer, torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import libattn
from libattn import InvalidArgumentError


def move(tensor, how):
    """Gives a tensor other memory, and spoils the old where that can still be reached."""
    if how == "share_memory_":
        tensor.share_memory_()
    elif how == "data":
        old, tensor.data = tensor.data, tensor.data.clone()
        old.fill_(-1)
    else:
        saved, storage = tensor.clone(), tensor.untyped_storage()
        storage.resize_(2 * storage.nbytes())
        assert tensor.equal(saved)


MOVES = pytest.mark.parametrize("how", ["share_memory_", "data", "resize_"])


@MOVES
def test_a_cache_follows_its_tensors(device, how):
    layer = Layer(device)
    layer.k, layer.v, scale = layer.k.clone(), layer.v.clone(), layer.tensor([2], torch.float32)
    cache = libattn.Cache(layer.backend, layer.k, layer.v, v_scale=scale)
    step, (k, v) = layer.plan().schedule(*layer.lengths), layer.normal(2, 1, 2, 128)
    move(layer.k, how)
    cache.write(layer.tensor([17]), k, v)
    assert layer.k[1, 1].equal(k[0])
    move(layer.v, how)
    cache.copy(layer.tensor([17]), layer.tensor([2]))
    assert layer.v[0, 2].equal(v[0] / 2)
    move(layer.v, how)
    gathered = torch.zeros_like(v)
    cache.gather(layer.tensor([[0]]), layer.tensor([0, 1]), starts=layer.tensor([2]), v=gathered)
    assert gathered.equal(v)
    move(scale, how)
    layer.check(step.run(layer.q, cache, layer.table) / 2)


@MOVES
def test_a_step_follows_its_tensors(device, how):
    layer = Layer(device)
    plan, cache = layer.plan(), layer.cache()
    workspace = torch.zeros(plan.workspace_size, dtype=torch.int8, device=device)
    step = plan.schedule(*layer.lengths, workspace=workspace)
    for tensor in (workspace, *layer.lengths):
        move(tensor, how)
        layer.check(step.run(layer.q, cache, layer.table))


def test_a_cache_is_refused_while_its_memory_is_freed(device):
    layer = Layer(device)
    step, cache, saved = layer.plan().schedule(*layer.lengths), layer.cache(), layer.k._base.clone()
    layer.k.untyped_storage().resize_(0)
    with pytest.raises(InvalidArgumentError, match="k has no memory"):
        step.run(layer.q, cache, layer.table)
    layer.k.untyped_storage().resize_(saved.nbytes)
    layer.k.copy_(saved[0])
    layer.v.copy_(saved[1])
    layer.check(step.run(layer.q, cache, layer.table))


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


def freed_view(tensor):
    view = torch.stack([tensor, tensor])[1]
    view.untyped_storage().resize_(0)
    return view


def wrapped_view(tensor):
    return AsyncCollectiveTensor(torch.stack([tensor, tensor]))[1]


@pytest.mark.parametrize("spoil", [lambda tensor: tensor.to("meta"), torch.Tensor.to_sparse])
def test_a_tensor_that_pytorch_cannot_share_is_named(cpu, spoil):
    k = torch.zeros(1, 16, 2, 32)
    with pytest.raises(InvalidArgumentError, match=r"^v cannot be shared through DLPack: .+\Z"):
        libattn.Cache(cpu, k, spoil(k))


@pytest.mark.parametrize("name", ["q", "k", "v", "sinks", "v_scale"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (freed, "has no memory"),
        (freed_view, "has no memory"),
        (AsyncCollectiveTensor, "has no memory"),
        (wrapped_view, "has no memory"),
        (torch._neg_view, "has its negative bit set"),
    ],
)
def test_a_tensor_whose_memory_is_not_its_values_is_refused(device, name, spoil, message):
    layer = Layer(device, [(2, 16)])
    tensors = {"q": layer.q, "k": layer.k[0], "v": layer.v[0], "sinks": layer.normal(8)}
    tensors["v_scale"] = layer.tensor([2], torch.float32)
    with pytest.raises(InvalidArgumentError, match=f"^{name} {message}"):
        libattn.attention(**tensors | {name: spoil(tensors[name])}, q_offsets=[0, 2], kv_lens=[16])


@pytest.mark.parametrize("name", ["k", "v"])
def test_a_result_may_not_overlap_the_keys(device, name):
    layer = Layer(device, [(2, 16)])
    out = getattr(layer, name).flatten()[: layer.q.numel()].view_as(layer.q)
    with pytest.raises(InvalidArgumentError, match="overlap"):
        layer.plan().schedule(*layer.lengths).run(layer.q, layer.cache(), layer.table, out=out)


@pytest.mark.parametrize("shift", [0, 16])
def test_steps_take_turns_in_a_workspace(device, shift):
    layer = Layer(device)
    plan, cache = layer.plan(spans=True), layer.cache()
    memory = torch.zeros(plan.workspace_size + shift, dtype=torch.uint8, device=device)

    def schedule(end, workspace):
        spans = {"span_offsets": layer.tensor([0, 0, 1, 1, 1]), "spans": layer.tensor([[70, end]])}
        return plan.schedule(*layer.lengths, **spans, workspace=workspace)

    def check(step, end):
        layer.check(
            step.run(layer.q, cache, layer.table),
            visible=lambda r, p, j: (j <= p) | (r == 1) & (p >= 70) & (p < end) & (j < end),
        )

    first, second = schedule(99, memory), schedule(120, memory[shift:])
    check(first, 99)
    check(second, 120)
    del second
    check(first, 99)


@pytest.mark.parametrize("steps", [1, 2])
def test_threads_share_a_workspace(device, steps):
    """One long request is split among workers, whose partial results lie in the workspace."""
    layer = Layer(device, [(1, 4096)], heads=(4, 1), dim=64)
    plan, cache, queries = layer.plan(), layer.cache(), layer.normal(4, 1, 4, 64)
    workspace = torch.zeros(plan.workspace_size, dtype=torch.uint8, device=device)
    lens = [layer.tensor([4096 >> i]) for i in range(steps)]
    shared = [plan.schedule(layer.lengths[0], n, workspace=workspace) for n in lens]

    def run(i):
        return shared[i % steps].run(queries[i % 4], cache, layer.table)

    expected = [run(i) for i in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert all(out.equal(expected[i % 4]) for i, out in enumerate(pool.map(run, range(200))))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_child_of_a_fork_can_run_a_step_that_another_thread_was_running():
    layer = Layer("cpu", [(1, 4096)], heads=(4, 1), dim=64)
    layer.backend = libattn.Backend("cpu", threads=1)
    step, cache, done = layer.plan().schedule(*layer.lengths), layer.cache(), threading.Event()
    expected, out = step.run(layer.q, cache, layer.table), torch.empty_like(layer.q)

    def run_until_done():
        while not done.is_set():
            step.run(layer.q, cache, layer.table, out=out)

    thread = threading.Thread(target=run_until_done)
    thread.start()
    try:
        for _ in range(3):
            if (child := os.fork()) == 0:
                try:
                    signal.alarm(60)
                    os._exit(0 if step.run(layer.q, cache, layer.table).equal(expected) else 1)
                finally:
                    os._exit(2)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        done.set()
        thread.join()
