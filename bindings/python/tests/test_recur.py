"""Gated DeltaNet and KDA layers against transformers, with each engine's state and drafts."""

from types import SimpleNamespace

import pytest

import libattn

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.17")

TOKENS, HIDDEN, DIM = 80, 64, 128
STEPS = [(0, 2), (2, 75), (75, 78), (78, 79), (79, 80)]
# Besides libattn's own error, the inputs are rounded to the type and transformers' are not.
TOLERANCES = {torch.float32: 5e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def build(family, name, **sizes):
    """The first layer's module `name`, of a model with random weights and long memories."""
    config = transformers.AutoConfig.for_model(
        family, hidden_size=HIDDEN, num_hidden_layers=1, layer_types=["linear_attention"], **sizes
    )
    folder = family.removesuffix("_text")
    module = getattr(getattr(getattr(transformers.models, folder), f"modeling_{folder}"), name)
    module = module(config, 0).eval()
    for parameter_name, parameter in module.named_parameters():
        if parameter_name.endswith("dt_bias"):
            parameter.uniform_(-6, 0)
        elif parameter_name.endswith("A_log"):
            parameter.uniform_(-1, 1)
    return module


def qwen3_5(x):
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    module = build("qwen3_5_text", "Qwen3_5GatedDeltaNet", **heads)
    return SimpleNamespace(
        module=module,
        norm=module.norm,
        plan={"k_heads": 2, "v_heads": 4},
        tokens={name: getattr(module, f"in_proj_{name}")(x) for name in ("qkv", "a", "b")},
        gates={"a_log": module.A_log, "dt_bias": module.dt_bias},
    )


def kda(module, x, **plan):
    gate = module.forget_gate
    return SimpleNamespace(
        module=module,
        norm=module.o_norm,
        plan={"k_heads": 2, "v_heads": 2, "channel_gates": True, **plan},
        tokens={
            "qkv": torch.cat([module.q_proj(x), module.k_proj(x), module.v_proj(x)], -1),
            "a": gate.f_b_proj(gate.f_a_proj(x)).unflatten(-1, (2, DIM)),
            "b": module.b_proj(x),
        },
        gates={"a_log": gate.A_log.flatten(), "dt_bias": gate.dt_bias.view(2, DIM)},
    )


def kimi_linear(x):
    return kda(build("kimi_linear", "KimiLinearDeltaAttention", linear_num_heads=2), x)


def glm5_next(x):
    module = build("glm5_next_text", "Glm5NextTextLinearAttention", linear_num_heads=2)
    return kda(module, x, gate_bound=-module.forget_gate.safe_gate_lower_bound)


class Layer:
    """A layer of transformers, what it gives to its output norm, and libattn's plan for it."""

    def __init__(self, make, device, dtype, **plan):
        self.device, self.dtype, self.backend = device, dtype, libattn.Backend(device)
        self.x = torch.randn(TOKENS, HIDDEN)
        self.model = make(self.x)
        self.heads = (
            self.model.plan["k_heads"],
            self.model.plan["k_heads"],
            self.model.plan["v_heads"],
        )
        sizes = {"dim_k": DIM, "conv_width": 4, "max_requests": 2, "max_tokens": TOKENS}
        self.plan = libattn.RecurPlan(self.backend, dtype=dtype, **sizes, **self.model.plan, **plan)

    def indices(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def slots(self, count, rows=3):
        """Recurrent and conv tensors of NaN, as vLLM cuts them from padded pages."""
        sizes = [rows * sum(self.heads) * DIM * self.dtype.itemsize, self.heads[2] * DIM * DIM * 4]
        pages = torch.full((count, sum(sizes) + 64), 255, dtype=torch.uint8, device=self.device)
        conv, recurrent, _ = pages.split([*sizes, 64], 1)
        return (
            recurrent.view(torch.float32).unflatten(1, (-1, DIM, DIM)),
            conv.view(self.dtype).unflatten(1, (rows, -1)),
        )

    def arguments(self, rows):
        tokens = {n: t[rows].to(self.device, self.dtype) for n, t in self.model.tokens.items()}
        q, k, v = tokens.pop("qkv").unflatten(1, (-1, DIM)).split(self.heads, 1)
        weights = {"conv_weight": self.model.module.conv1d.weight[:, 0], **self.model.gates}
        return {"q": q, "k": k, "v": v, **tokens} | {
            n: w.to(self.device) for n, w in weights.items()
        }

    def run(self, rows, state, slots, is_new=False, **args):
        """One request, whose tokens are `rows` of the input."""
        rows = list(rows)
        step = self.plan.schedule(
            self.indices([0, len(rows)]), self.indices([len(rows) + 1 - is_new])
        )
        return step.run(state=state, slots=self.indices(slots), **self.arguments(rows), **args)

    def assert_continues(self, before, rows, out):
        """That `out` is what transformers gives for `rows` after the tokens `before`."""
        seen = []
        with self.model.norm.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            self.model.module(self.x[None, [*before, *rows]])
        want = seen[0].reshape(-1, self.heads[2] * DIM)[len(before) :]
        errors = (out.cpu().flatten(1) - want).norm(dim=1)
        # A first token's output is one product of q and k, which may happen to be tiny.
        sizes = want.norm(dim=1).clamp(min=want.norm(dim=1).mean())
        assert (errors / sizes).max() < TOLERANCES[self.dtype]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("make", [qwen3_5, kimi_linear, glm5_next])
def test_prefill_and_then_decode(device, make, dtype):
    layer = Layer(make, device, dtype)
    recurrent, conv = layer.slots(3)
    state = libattn.State(layer.backend, recurrent, conv, first_slot=1)
    outs = [layer.run(range(*step), state, [2], is_new=step[0] == 0) for step in STEPS]
    layer.assert_continues([], range(TOKENS), torch.cat(outs))
    assert not layer.run([0], state, [0]).any()
    assert recurrent[:2].isnan().all() and conv[:2].isnan().all()


@pytest.mark.parametrize("make", [qwen3_5, kimi_linear])
def test_drafts_as_vllm_keeps_them(device, make):
    layer = Layer(make, device, torch.bfloat16, max_draft_len=3)
    state = libattn.State(layer.backend, *layer.slots(4, rows=5), first_slot=1)
    table, kept = [[3, 1, 2, 0]], list(range(9))
    no_draft = torch.tensor([False], device=device)
    layer.run(kept, state, table, is_new=True, accepted=layer.indices([1]), is_draft=no_draft)
    previous = 1
    for first, accepted in [(10, 2), (20, 3), (30, 1), (40, 1)]:
        rows = range(first, first + 3)
        out = layer.run(rows, state, table, accepted=layer.indices([previous]))
        layer.assert_continues(kept, rows, out)
        kept, previous = [*kept, *rows[:accepted]], accepted


def test_a_tree_as_sglang_keeps_it(device):
    layer = Layer(qwen3_5, device, torch.bfloat16, max_draft_len=4)

    def pool(count):
        recurrent, conv = layer.slots(count)
        return recurrent.contiguous(), conv.transpose(1, 2).contiguous().transpose(1, 2)

    own, scratch = pool(1), pool(4)
    state, drafts = libattn.State(layer.backend, *own), libattn.State(layer.backend, *scratch)
    layer.run(range(9), state, [0], is_new=True)
    parents = layer.indices([[-1, 0, 0, 2]])
    out = layer.run([10, 11, 12, 13], state, [0], draft_state=drafts, parents=parents)
    layer.assert_continues(range(9), [10, 11], out[:2])
    layer.assert_continues(range(9), [10, 12, 13], out[[0, 2, 3]])
    for part, stored in zip(own, scratch, strict=True):
        part[0] = stored[3]
    layer.assert_continues([*range(9), 10, 12, 13], [20], layer.run([20], state, [0]))


def test_a_column_of_a_block_table_gives_the_slots(device):
    layer = Layer(qwen3_5, device, torch.bfloat16)
    state = libattn.State(layer.backend, *layer.slots(2))
    step = layer.plan.schedule(layer.indices([0, 5, 8]), layer.indices([5, 3]))
    slots = layer.indices([[1, 7, 7], [0, 7, 7]])[:, 0]
    out = step.run(state=state, slots=slots, **layer.arguments(slice(8)))
    layer.assert_continues([], range(5), out[:5])
    layer.assert_continues([], range(5, 8), out[5:])


def test_a_state_follows_its_tensor():
    layer = Layer(qwen3_5, "cpu", torch.float32)
    recurrent, conv = (part.clone() for part in layer.slots(1))
    state = libattn.State(layer.backend, recurrent, conv)
    recurrent.set_(recurrent.clone())
    layer.run([0], state, [0], is_new=True)
    assert recurrent.isfinite().all()


def test_a_plan_describes_and_explains_itself(cpu):
    sizes = {"v_heads": 2, "dim_k": 16, "max_requests": 1, "max_tokens": 1}
    desc = libattn.RecurPlan(cpu, **sizes).describe()
    assert (desc["scale"], desc["state_dtype"], desc["decode_kernel"]) == (0.25, "f32", "cpu_recur")
    assert libattn.RecurPlan(cpu, **desc).describe() == desc
    kernels = libattn.Backend(architecture="sm_90").explain_recur(**sizes)
    assert [kernel.name for kernel in kernels if kernel.verdict == "chosen"] == ["portable_recur"]


def test_bad_arguments_are_named():
    layer = Layer(qwen3_5, "cpu", torch.float32, max_draft_len=3)
    recurrent, conv = layer.slots(3, rows=5)
    state, step = (
        libattn.State(layer.backend, recurrent, conv),
        layer.plan.schedule(layer.indices([0, 1])),
    )
    good = {"state": state, "slots": layer.indices([0]), **layer.arguments([0])}
    for change, error, message in [
        ({"a": None}, libattn.InvalidArgumentError, "a is required"),
        ({"b": good["b"].half()}, libattn.InvalidArgumentError, "b has dtype float16"),
        ({"accepted": layer.indices([1])}, libattn.InvalidArgumentError, r"must be \[1, 3\]"),
        ({"is_draft": layer.indices([1])}, libattn.InvalidArgumentError, "must be bool"),
        ({"slots": layer.indices([3])}, libattn.MetadataError, "slot is past the end"),
        ({"state": recurrent}, TypeError, "must be a libattn.State"),
        ({"beta": good["b"]}, TypeError, "unexpected keyword argument 'beta'"),
    ]:
        with pytest.raises(error, match=message):
            step.run(**good | change)
    with pytest.raises(libattn.InvalidArgumentError, match="recurrent has strides"):
        libattn.State(layer.backend, recurrent.transpose(2, 3))
    with pytest.raises(TypeError, match="no field 'heads'"):
        libattn.RecurPlan(layer.backend, heads=2)


def test_a_captured_call_runs_once_and_holds_the_state_before_and_after(tmp_path):
    backend, path = libattn.Backend("cpu"), tmp_path / "call"
    sizes = {"v_heads": 1, "dim_k": 1, "max_requests": 1, "max_tokens": 1}
    plan = libattn.RecurPlan(backend, **sizes, dtype=torch.float32, norm_eps=1e-12)
    step = plan.schedule(torch.tensor([0, 1]))
    recurrent, x = torch.full((1, 1, 1, 1), 12.0), torch.full((1, 1, 1), 32.0)
    before, zero = recurrent.numpy().tobytes(), torch.zeros(1, 1)
    gates = {"a": zero, "b": zero, "a_log": zero[0], "dt_bias": zero[0]}
    step.run(x, x, x, libattn.State(backend, recurrent), torch.tensor([0]), **gates, capture=path)
    assert recurrent.item() == pytest.approx(12 / 4 + 16)
    assert before in path.read_bytes()
    assert recurrent.numpy().tobytes() in path.read_bytes()
