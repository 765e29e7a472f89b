"""DLPack, checks, errors and lifetimes, with NumPy on the CPU."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from reference import Batch, error

import libattn
from libattn import InvalidArgumentError, _keywords


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


@pytest.fixture
def layer(cpu):
    batch = Batch([(5, 37), (1, 20)])
    k, v = normal(2, batch.pages, 16, 2, 32)
    q = normal(batch.tokens, 4, 32)
    geometry = {"q_heads": 4, "kv_heads": 2, "dim_qk": 32, "q_dtype": "f32", "causal": True}
    plan = libattn.Plan(cpu, **geometry, **batch.capacities())
    step = plan.schedule(batch.q_offsets, batch.kv_lens)
    arguments = {"q": q, "cache": libattn.Cache(cpu, k, v), "page_table": batch.page_table}
    expected = batch.expected(q, k, v)[0]
    return SimpleNamespace(**locals())


def read_only(array):
    array.flags.writeable = False
    return array


def test_import_needs_no_framework():
    code = "import libattn, sys; assert not {'numpy', 'torch', 'cupy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"q": normal(6, 4, 16)}, r"q has shape \[6, 4, 16\], but must be \[\*, 4, 32\]"),
        ({"q": normal(6, 128)}, r"q has shape \[6, 128\]"),
        ({"q": normal(6, 4, 32).astype(np.float64)}, "q has dtype float64, but must be float32"),
        ({"q": normal(6, 4, 64)[..., ::2]}, "last dimension must be contiguous"),
        ({"q": normal(6, 4, 32)[::-1]}, "none may be negative"),
        ({"q": np.broadcast_to(normal(32), (6, 4, 32))}, "cannot be broadcast"),
        ({"q": np.zeros((6, 4, 32), object)}, "q cannot be shared through DLPack"),
        ({"out": normal(5, 4, 32)}, r"out has shape \[5, 4, 32\], but must be \[6, 4, 32\]"),
        ({"out": read_only(normal(6, 4, 32))}, "out is read-only"),
        ({"lse": np.zeros((6, 4), np.float16)}, "lse has dtype float16"),
        ({"page_table": np.zeros((1, 3), np.int32)}, r"page_table has shape \[1, 3\]"),
        ({"page_table": np.zeros((2, 3), np.int16)}, "must be int32 or int64"),
        ({"page_table": None}, "page_table"),
        ({"cache": None}, "cache"),
        ({"sinks": normal(3)}, r"sinks has shape \[3\], but must be \[4\]"),
        ({"sinks": np.zeros(4, np.float16)}, "float16, but must be float32 or bfloat16$"),
        ({"sinks": normal(8)[::2]}, "must be contiguous"),
        ({"q_scale": normal(3)}, "q_scale has 3 values, but must have 1 or 4"),
        ({"status": np.zeros(1, np.int32)}, "must be int64 or uint64"),
    ],
)
def test_run_names_a_bad_argument(layer, wrong, message):
    with pytest.raises(InvalidArgumentError, match=message):
        layer.step.run(**{**layer.arguments, **wrong})


@pytest.mark.parametrize("name", ["q", "cache", "page_table", "lse", "stream"])
def test_a_list_is_a_type_error(layer, name):
    with pytest.raises(TypeError, match=f"{name} is a list"):
        layer.step.run(**{**layer.arguments, name: [1, 2]})


def test_each_call_reads_its_keywords_and_refuses_others(layer):
    cache, index, row = layer.arguments["cache"], np.zeros(1, np.int32), normal(1, 2, 32)
    batch = layer.batch
    for method, arguments, keywords in [
        (libattn.Cache, (layer.cpu, layer.k, layer.v), _keywords.CacheDesc),
        (cache.write, (index, row, row), _keywords.WriteArgs),
        (partial(cache.gather, k=row), (batch.page_table, np.arange(2)), _keywords.GatherArgs),
        (cache.copy, (index, index), _keywords.CopyArgs),
        (layer.plan.schedule, (batch.q_offsets, batch.kv_lens), _keywords.Batch),
        (layer.step.run, layer.arguments.values(), _keywords.RunArgs),
        (partial(layer.cpu.merge, out=row), ([row], [normal(1, 2)]), _keywords.MergeArgs),
    ]:
        defaults = {"rotary": "none", "k": row} if keywords is not _keywords.RunArgs else {}
        method(*arguments, **{name: defaults.get(name) for name in keywords.__annotations__})
        with pytest.raises(TypeError, match="unexpected keyword argument 'sink'"):
            method(*arguments, sink=None)
    assert "block_indices" in libattn.Step.run.__doc__


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"q_norm": "rms"}, "q_norm is 'rms'"),
        ({"q_norm_weight": np.ones(7, np.float32)}, "q_norm_weight has shape"),
        ({"k_norm_weight": np.ones(8, np.float16)}, "k_norm_weight has dtype float16"),
        ({"norm_eps": 0.0}, "norm_eps is 0"),
        ({"mrope_sections": (2, 2)}, "must have 3 entries"),
        ({"mrope_sections": (0, 0, 0)}, "all 0"),
        ({"positions": np.zeros(1, np.int32)}, "positions has shape"),
        ({"slots": np.zeros(1, np.int32)}, "k is required"),
    ],
)
def test_bad_steps_of_a_write_leave_q_as_it_was(cpu, wrong, message):
    cache = libattn.Cache(cpu, normal(1, 1, 1, 8), dim_v=8)
    q = np.full((1, 1, 8), 3, np.float32)
    good = {"q": q, "q_norm": "weight", "q_norm_weight": np.ones(8, np.float32), "norm_eps": 16}
    good |= {"rotary": "halves", "cos_sin": np.float32([[1] * 4 + [0] * 4])}
    good |= {"positions": np.zeros((3, 1), np.int32), "mrope_sections": (2, 1, 1)}
    with pytest.raises(InvalidArgumentError, match=message):
        cache.write(**good | wrong)
    cache.write(**good)
    assert np.allclose(q, 0.6)


@pytest.mark.parametrize(
    ("wrong", "exception", "message"),
    [
        ({"q_offsets": [0, 4.5, 6]}, TypeError, "q_offsets holds 4.5"),
        ({"q_offsets": "056"}, TypeError, "q_offsets holds '056'"),
        ({"kv_lens": [37, 2**32 + 20]}, InvalidArgumentError, "kv_lens holds 4294967316"),
        ({"page_table": [[0, 1, 2], [3, 4]]}, InvalidArgumentError, "page_table has rows of"),
    ],
)
def test_lists_of_indices_are_never_altered(layer, wrong, exception, message):
    good = {"q_offsets": (0, np.int64(5), 6), "kv_lens": [37, 20]}
    good["page_table"] = list(layer.batch.page_table)
    assert error(libattn.attention(layer.q, layer.k, layer.v, **good), layer.expected) < 1e-5
    with pytest.raises(exception, match=message):
        libattn.attention(layer.q, layer.k, layer.v, **good | wrong)


@pytest.mark.parametrize(("q_offsets", "shape"), [([0, 6], (1, 0)), ([0], (0, 3))])
def test_a_batch_with_no_keys_may_have_an_empty_page_table(layer, q_offsets, shape):
    batch = {"kv_lens": [0] * shape[0], "page_table": np.zeros(shape, np.int32)}
    out, lse = libattn.attention(
        layer.q, layer.k, layer.v, q_offsets=q_offsets, **batch, return_lse=True
    )
    assert (out == 0).all() and np.isneginf(lse).all()


def test_calls_work_inside_torch_compile(layer):
    torch = pytest.importorskip("torch")
    batch = {
        name: torch.from_numpy(getattr(layer.batch, name)) for name in ("q_offsets", "kv_lens")
    }
    k, v, table = map(torch.from_numpy, (layer.k, layer.v, layer.batch.page_table))

    def model(q):
        out, lse = libattn.attention(q * 2, k, v, **batch, page_table=table, return_lse=True)
        merged, _ = libattn.merge([out], [lse])
        return merged + layer.plan.schedule(**batch).run(q * 2, layer.arguments["cache"], table)

    result = torch.compile(model, backend="eager")(torch.from_numpy(layer.q / 2))
    assert error(result.numpy() / 2, layer.expected) < 1e-5


def test_plan_fields_are_checked(cpu):
    good = {"q_heads": 4, "dim_qk": 32, "max_requests": 1, "max_tokens": 1, "max_kv_len": 1}
    with pytest.raises(TypeError, match="causal"):
        libattn.Plan(cpu, **good)
    good["causal"] = False
    assert libattn.Plan(cpu, **{**good, "q_heads": np.int64(4)}).workspace_size > 0
    for wrong, exception, message in [
        ({"windw": 3}, TypeError, "no field 'windw'"),
        ({"window": 1.5}, TypeError, "window cannot be 1.5"),
        ({"window": 2**40}, InvalidArgumentError, "window is 1099511627776"),
        ({"q_dtype": np.float64}, InvalidArgumentError, "q_dtype is float64"),
        ({"scale": 0.0}, InvalidArgumentError, "scale is 0.0"),
        ({"scale": 1e-60}, InvalidArgumentError, "scale is 1e-60"),
        ({"kv_heads": 3}, InvalidArgumentError, "kv_heads"),
        ({"decode_kernel": "no_such"}, libattn.Error, "no_such"),
    ]:
        with pytest.raises(exception, match=message):
            libattn.Plan(cpu, **{**good, **wrong})


def test_backends(cpu):
    assert (cpu.device_type, cpu.threads, libattn.device_count("cpu")) == ("cpu", 2, 1)
    for device in ("tpu", "cuda:x"):
        with pytest.raises(InvalidArgumentError, match=device):
            libattn.Backend(device)


def test_a_device_name_is_no_backend(layer):
    makers = [libattn.Plan, libattn.RecurPlan, libattn.SelectPlan]
    for make in [*makers, partial(libattn.Cache, k=layer.k), partial(libattn.State, recurrent=0)]:
        with pytest.raises(TypeError, match=r"backend is a str, but must be a libattn\.Backend"):
            make("cpu")


@pytest.mark.parametrize("wrong", [{"sinks": [0, None, 0, 0]}, {"k_scale": "2"}])
def test_lists_of_floats_hold_only_numbers(layer, wrong):
    k, v = layer.k[0], layer.v[0]
    with pytest.raises(TypeError, match=f"^{next(iter(wrong))} holds .*only numbers"):
        libattn.attention(layer.q, k, v, q_offsets=[0, 6], kv_lens=[16], **wrong)


def test_a_tensor_on_another_device_is_refused(layer):
    with pytest.raises(InvalidArgumentError, match="k is on cpu, but the backend is cuda:0"):
        libattn.Cache(libattn.Backend(architecture="sm_90"), layer.k, layer.v)


def test_a_build_without_cuda_says_how_to_get_it():
    if any(kernel.built for kernel in libattn.Backend(architecture="sm_90").explain()
           if kernel.device_type == "cuda"):  # fmt: skip
        pytest.skip("needs a build without CUDA")
    with pytest.raises(libattn.UnsupportedError, match="ATTN_CUDA_ARCHITECTURES=90 pip install"):
        libattn.Backend("cuda")


def test_explain_gives_the_kernels_that_a_plan_takes(layer):
    desc = {**layer.geometry, **layer.batch.capacities(), "max_tokens": 512, "max_kv_len": 512}
    kernels = layer.cpu.explain(**desc)
    chosen = {kernel.phase: kernel.name for kernel in kernels if kernel.verdict == "chosen"}
    assert set(chosen) == {"decode", "prefill"}
    assert all(kernel.reasons for kernel in kernels if kernel.verdict == "rejected")
    libattn.Plan(
        layer.cpu, **desc, decode_kernel=chosen["decode"], prefill_kernel=chosen["prefill"]
    )


def test_a_fault_has_its_kind_and_request(layer):
    status = np.zeros(1, np.int64)
    layer.step.run(**layer.arguments, status=status)
    libattn.check_status(status)
    layer.batch.page_table[1, 0] = 1000
    with pytest.raises(libattn.MetadataError):
        layer.step.run(**layer.arguments, status=status)
    with pytest.raises(libattn.MetadataError) as caught:
        libattn.check_status(status)
    assert (caught.value.kind, caught.value.index) == ("page", 1)


def test_a_short_workspace_is_refused(layer):
    workspace = np.empty(layer.plan.workspace_size - 1, np.uint8)
    with pytest.raises(InvalidArgumentError, match="workspace"):
        layer.plan.schedule(layer.batch.q_offsets, layer.batch.kv_lens, workspace=workspace)


def test_handles_keep_their_tensors_alive_and_no_longer(layer):
    backend = libattn.Backend("cpu", threads=1)
    held = [x.copy() for x in (layer.k, layer.v, layer.batch.q_offsets, layer.batch.kv_lens)]
    cache = libattn.Cache(backend, *held[:2])
    step = libattn.Plan(backend, **layer.geometry, **layer.batch.capacities()).schedule(*held[2:])
    references = [weakref.ref(x) for x in held]
    del held, backend
    gc.collect()
    assert all(reference() is not None for reference in references)
    assert error(step.run(layer.q, cache, layer.batch.page_table), layer.expected) < 1e-5
    del cache, step
    assert all(reference() is None for reference in references)


def test_calls_leak_no_references(layer):
    before = sys.getrefcount(layer.q)
    layer.step.run(**layer.arguments)
    with pytest.raises(InvalidArgumentError):
        layer.step.run(**layer.arguments, sinks=normal(3))
    gc.collect()
    after = sys.getrefcount(layer.q)
    assert after == before


def test_read_only_tensors_are_read_but_never_written(layer):
    cache = libattn.Cache(layer.cpu, read_only(layer.k.copy()), layer.v)
    out = layer.step.run(read_only(layer.q), cache, layer.batch.page_table)
    assert error(out, layer.expected) < 1e-5
    with pytest.raises(InvalidArgumentError, match="read-only"):
        cache.write(np.zeros(1, np.int32), normal(1, 2, 32), normal(1, 2, 32))


def test_a_producer_from_before_dlpack_1_works(layer):
    class Old:
        def __dlpack__(self, stream=None):
            return layer.q.__dlpack__()

        def __dlpack_device__(self):
            return (1, 0)

    out = layer.step.run(**{**layer.arguments, "q": Old()}, out=np.empty_like(layer.q))
    assert error(out, layer.expected) < 1e-5


def test_numpy_passes_bf16_and_fp8_through_ml_dtypes():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    batch = Batch([(5, 37)])
    q = normal(5, 4, 32).astype(ml_dtypes.bfloat16)
    k, v = normal(2, batch.pages, 16, 2, 32).astype(ml_dtypes.float8_e4m3fn)
    out = libattn.attention(q, k, v, q_offsets=[0, 5], kv_lens=[37], page_table=batch.page_table)
    assert out.dtype == ml_dtypes.bfloat16
    assert error(out, batch.expected(q, k, v)[0]) < 5e-3


def test_threads_share_a_plan(layer):
    def work(_):
        step = layer.plan.schedule(layer.batch.q_offsets, layer.batch.kv_lens)
        return error(step.run(**layer.arguments), layer.expected)

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(work, range(40))) < 1e-5


def test_run_releases_the_gil(cpu):
    """With switching all but off, another thread can only run while a call has let go."""
    q = normal(256, 4, 32)
    capacities = {"max_requests": 1, "max_tokens": 256, "max_kv_len": 256}
    plan = libattn.Plan(cpu, q_heads=4, dim_qk=32, q_dtype="f32", causal=False, **capacities)
    step, out = plan.schedule(np.array([0, 256]), np.array([256])), np.empty_like(q)
    step.run(q, k=q, v=q, out=out)
    gate, ran = threading.Lock(), []
    gate.acquire()
    other = threading.Thread(target=lambda: ran.append(gate.acquire()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        gate.release()
        for _ in range(5000):
            if not ran:
                step.run(q, k=q, v=q, out=out)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_a_plan_resolves_its_defaults(cpu, layer):
    desc = layer.plan.describe()
    assert (desc["dim_v"], desc["out_dtype"], desc["causal"]) == (32, "f32", True)
    assert (desc["decode_kernel"], desc["scale"]) == ("cpu_decode", pytest.approx(32**-0.5))
    assert libattn.Plan(cpu, **desc).describe() == desc


def test_a_capture_holds_the_result_and_is_no_profile(layer, tmp_path):
    path = tmp_path / "call"
    for tensors in (True, False):
        out = layer.step.run(**layer.arguments, capture=path, capture_tensors=tensors)
        assert error(out, layer.expected) < 5e-5
        assert (out.tobytes() in path.read_bytes()) == tensors
    with pytest.raises(libattn.FileError, match="not a libattn tuning profile, but a capture"):
        libattn.Backend("cpu", profile=path)
    with pytest.raises(OSError, match="No such file"):
        layer.step.run(**layer.arguments, capture=tmp_path / "missing" / "call")


def test_a_nul_never_cuts_a_path_or_a_name(layer, tmp_path):
    with pytest.raises(InvalidArgumentError, match=r"^profile is .*no NUL"):
        libattn.Backend("cpu", profile=tmp_path / "a\0b")
    with pytest.raises(InvalidArgumentError, match=r"^architecture is .*no NUL"):
        libattn.Backend(architecture="sm_90\0b")
    with pytest.raises(InvalidArgumentError, match=r"^decode_kernel is .*no NUL"):
        libattn.Plan(layer.cpu, **layer.plan.describe() | {"decode_kernel": "cpu_decode\0b"})
    with pytest.raises(ValueError, match="null byte"):
        layer.step.run(**layer.arguments, capture=tmp_path / "a\0b")
    assert not list(tmp_path.iterdir())


def test_a_path_that_is_not_utf_8(layer, tmp_path, monkeypatch):
    path = tmp_path / os.fsdecode(b"caf\xe9")
    layer.step.run(**layer.arguments, capture=path)
    assert os.listdir(bytes(tmp_path)) == [b"caf\xe9"]
    for spelling in (path, str(path), bytes(path)):
        with pytest.raises(libattn.FileError, match="but a capture"):  # So it was opened.
            libattn.Backend("cpu", profile=spelling)
    monkeypatch.setenv("ATTN_PROFILE", str(path))
    with pytest.raises(libattn.FileError, match="but a capture"):
        libattn.Backend("cpu")


def test_none_never_turns_a_switch_off(layer, tmp_path):
    k, v = layer.k[0], layer.v[0]
    with pytest.raises(TypeError, match="causal is None, but must be True or False"):
        libattn.attention(layer.q, k, v, q_offsets=[0, 6], kv_lens=[16], causal=None)
    out = layer.step.run(**layer.arguments, capture=tmp_path / "call", capture_tensors=None)
    assert out.tobytes() in (tmp_path / "call").read_bytes()


@pytest.mark.filterwarnings("ignore:.*(nested|[sS]parse).*:UserWarning")
@pytest.mark.parametrize("kind", ["meta", "sparse", "nested", "jagged"])
def test_a_tensor_that_is_not_strided_memory_is_named(layer, kind):
    torch = pytest.importorskip("torch")
    spoil = {
        "meta": lambda x: x.to("meta"),
        "sparse": lambda x: x.to_sparse(),
        "nested": lambda x: torch.nested.as_nested_tensor([x]),
        "jagged": lambda x: torch.nested.as_nested_tensor([x], layout=torch.jagged),
    }[kind]
    q, k, v = map(torch.from_numpy, (layer.q, layer.k, layer.v))
    arrays = ("q_offsets", "kv_lens", "page_table")
    good = {name: torch.from_numpy(getattr(layer.batch, name)) for name in arrays}
    good |= {"q": q, "k": k, "v": v}
    for name, tensor in good.items():
        with pytest.raises(InvalidArgumentError, match=f"^{name} (cannot be shared|has no memory)"):
            libattn.attention(**good | {name: spoil(tensor)})
    with pytest.raises(InvalidArgumentError, match=r"^q cannot be shared"):
        layer.step.run(**layer.arguments | {"q": spoil(q)})
    with pytest.raises(InvalidArgumentError, match=r"^q_offsets cannot be shared"):
        layer.plan.schedule(spoil(good["q_offsets"]), good["kv_lens"])
    with pytest.raises(InvalidArgumentError, match=r"^outs\[0\] cannot be shared"):
        libattn.merge([spoil(q)], [q[..., 0]])


def test_a_run_with_bad_metadata_is_captured_and_still_fails(layer, tmp_path):
    layer.batch.page_table[0, 0] = 10**6
    with pytest.raises(libattn.MetadataError, match="a page id is outside"):
        layer.step.run(**layer.arguments, capture=tmp_path / "call")
    assert (tmp_path / "call").read_bytes()[8:12] == b"ATNC"
