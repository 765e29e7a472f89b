"""Sparse layers of transformers' models, served as an engine would: write, select, attend.

transformers has no FP8, and near the k-th score a rounding decides which key is kept. So its layer
is given the engine's rounded values and lists, each after a check against its own.
"""

import itertools

import pytest
from reference import TOLERANCE, error

import libattn

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.12")

SMALL = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 16,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# A layer rounds its projections, and then again what it has normed and rotated.
LAYER_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 4 * TOLERANCE["bfloat16"]}
# Of the largest score of a query. Hopper's FP8 products are summed in fewer bits than fp32.
SCORE_ROUNDING = {"cpu": 1e-5, "cuda": 1e-3}


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


class Layer:
    """A model of one layer in fp32, with the input `x` of its attention `module`."""

    def __init__(self, name, tokens, **overrides):
        config = transformers.AutoConfig.for_model(name, **{**SMALL, **overrides})
        self.model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
        self.module, self.ids = self.model.layers[0].self_attn, torch.randint(3, 97, (1, tokens))
        for parameter_name, parameter in self.module.named_parameters():
            if parameter_name.endswith("norm.weight"):
                parameter.uniform_(0.1, 0.8)
        [self.x] = self.through(self.model.layers[0].input_layernorm)[1]

    def through(self, part):
        """Runs the model, and returns the arguments and the result of one of its modules."""
        seen = []
        with part.register_forward_hook(lambda _, *call: seen.append(call)):
            self.model(self.ids, use_cache=False)
        [call] = seen
        return call

    def cos_and_sin(self, *layer_type):
        return self.model.rotary_emb(self.x, torch.arange(len(self.x))[None], *layer_type)

    def rotary_table(self):
        return torch.cat([half[0].chunk(2, -1)[0] for half in self.cos_and_sin()], -1)

    def check(self, engine, out, projection):
        """`out` must be what the module gives to its output projection."""
        [[expected]], _ = self.through(projection)
        assert error(out, expected) < LAYER_TOLERANCE[engine.dtype]


class Pages:
    """One request's cache, in pages that lie in random order and start as NaN."""

    def __init__(self, engine, rows, page_size, dim, *, heads=1, dtype=None, has_v=False, **desc):
        count, self.engine, self.shape = -(-rows // page_size), engine, (rows, heads, dim)
        self.table = torch.randperm(count, dtype=torch.int32)[None].to(engine.device)
        self.slots = (self.table.T * page_size + engine.indices(range(page_size))).flatten()
        row_format = desc.get("row_format", 0)
        self.dtype = torch.float8_e4m3fn if row_format else dtype or engine.dtype
        self.desc = {"page_size": page_size, "kv_dtype": self.dtype, "row_format": row_format}
        page_bytes = page_size * (row_format or heads * dim * self.dtype.itemsize)
        stride = -(-page_bytes // 576) * 576 if row_format == 584 else page_bytes
        memory = torch.full((1 + has_v, count, stride), 255, dtype=torch.uint8).to(engine.device)
        parts = memory[..., :page_bytes].view(self.dtype).unflatten(-1, (page_size, heads, -1))
        self.cache = libattn.Cache(engine.backend, *parts, **desc)

    def write(self, rows, new, **steps):
        """Stores those rows of `new`'s k and v, and returns those of its q, normed and rotated."""
        engine = self.engine
        new = {name: engine.activations(x[rows]) for name, x in new.items()}
        steps = {key: x.to(engine.device) if torch.is_tensor(x) else x for key, x in steps.items()}
        if "rotary" in steps:
            steps["positions"] = engine.indices(range(rows.start, rows.stop))
        if rows.stop > rows.start:
            self.cache.write(self.slots[rows], **new, **steps)
        return new.get("q")

    def keys(self):
        k = torch.empty(self.shape, device=self.engine.device)
        self.cache.gather(self.table, self.engine.indices([0, len(k)]), k=k)
        return k.cpu()

    def stand_in_for(self, norm, width):
        """From now on the first values of a norm's result are those that the cache holds."""
        stored = self.keys()[:, 0, :width]

        def replace(_module, _args, result):
            assert error(stored, result[0, :, :width]) < tolerance(self.dtype)
            return torch.cat([stored[None], result[..., width:]], -1)

        norm.register_forward_hook(replace)


def tolerance(dtype):
    return LAYER_TOLERANCE.get(dtype, TOLERANCE["float8_e4m3fn"])


class Engine:
    """Serves a request in two chunks of prefill and then two steps of decode."""

    def __init__(self, device, dtype, has_fp8):
        self.device, self.dtype, self.has_fp8 = device, dtype, has_fp8
        self.backend = libattn.Backend(device)

    def indices(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def activations(self, x):
        return x.to(self.device, self.dtype, copy=True)

    def packed(self, row_format):
        return {"row_format": row_format} if self.has_fp8 else {}

    def steps(self, tokens):
        ends = [0, tokens - 41, tokens - 2, tokens - 1, tokens]
        return itertools.starmap(slice, itertools.pairwise(ends))

    def plan(self, kind, pages, tokens, **desc):
        capacities = {"max_requests": 1, "max_tokens": tokens, "max_kv_len": tokens}
        return kind(self.backend, **{"q_dtype": self.dtype, **pages.desc, **capacities, **desc})

    def run(self, plan, pages, q, kv_len, **args):
        step = plan.schedule(self.indices([0, len(q)]), self.indices([kv_len]))
        return step.run(q, pages.cache, pages.table, **args)


@pytest.fixture(params=["fp32", "bf16", "fp8"])
def engine(request, device):
    if request.param == "fp32" and device != "cpu":
        pytest.skip("GPUs do not compute attention in fp32")
    dtype = torch.float32 if request.param == "fp32" else torch.bfloat16
    return Engine(device, dtype, has_fp8=request.param == "fp8")


class Indexer(torch.overrides.TorchFunctionMode):
    """An engine's indexer, which can then stand in for the products and the top-k of a model's."""

    def __init__(self, engine, pages, tokens, **desc):
        super().__init__()
        self.engine, self.pages, self.queries, self.lists = engine, pages, [], []
        self.by_blocks = desc.get("score_kind") == "block_max"
        desc |= {"dim": 128, "q_dtype": pages.dtype}
        self.plan = engine.plan(libattn.SelectPlan, pages, tokens, **desc)

    def select(self, rows, q, weights=None):
        scale, args = torch.ones_like(q[..., :1], dtype=torch.float32), {}
        if self.pages.desc["row_format"]:
            scale = (q.float().abs().amax(-1, keepdim=True).clamp(1e-4) / 448).log2().ceil().exp2()
        q = (q / scale).to(self.pages.dtype)
        if weights is not None:
            args["weights"] = weights[rows].to(q.device) * scale[..., 0]
        lists = self.engine.run(self.plan, self.pages, q, rows.stop, **args)
        self.queries.append((q.float() * scale).cpu())
        self.lists.append(lists.cpu())
        return lists

    def stand_in_for(self, module):
        def forward(*args, forward=module.forward, **kwargs):
            self.awaited = ["matmul", "topk"]
            with self:
                result = forward(*args, **kwargs)
            assert not self.awaited
            return result

        module.forward = forward

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if [function.__name__] != self.awaited[:1] or args[0].shape[-1] == 1:  # RoPE's angles.
            return function(*args, **kwargs)
        if self.awaited.pop(0) == "matmul":
            return self.in_layout_of_model(self.products, function(*args, **kwargs))
        return function(self.in_layout_of_model(self.kept, args[0]), *args[1:], **kwargs)

    def in_layout_of_model(self, method, x):
        """Applies a method that takes and gives [tokens, heads or lists, candidates]."""
        if self.by_blocks:
            return method(x[0].transpose(0, 1)).transpose(0, 1)[None].contiguous()
        return method(x[0].view(x.shape[1], -1, x.shape[-1])).view(x.shape)

    def products(self, expected):
        products = torch.cat(self.queries) @ self.pages.keys()[:, 0].T
        assert error(products, expected) < tolerance(self.pages.dtype)
        return products

    def kept(self, scores):
        """Checks that the lists hold the best scores, and returns those with -inf for the rest."""
        lists, visible = torch.cat(self.lists).long(), scores > torch.finfo().min / 2
        candidates, top_k = scores.shape[-1], lists.shape[-1]
        listed = torch.zeros(*scores.shape[:2], candidates + 1, dtype=torch.bool)
        listed = listed.scatter(-1, lists.where(lists != -1, candidates), True)[..., :-1]
        assert visible.sum(-1).max() > top_k
        assert not (listed & ~visible).any()
        assert listed.sum(-1).equal(visible.sum(-1).clamp(max=top_k))
        assert listed.sum(-1).equal((lists != -1).sum(-1))
        worst_kept = scores.where(listed, torch.inf).amin(-1)
        best_dropped = scores.where(visible & ~listed, -torch.inf).amax(-1)
        largest = scores.where(visible & scores.isfinite(), 0).abs().amax(-1)
        assert (best_dropped <= worst_kept + SCORE_ROUNDING[self.engine.device] * largest).all()
        return scores.where(listed, -torch.inf)


@pytest.mark.parametrize(
    ("name", "index_rotary"), [("deepseek_v32", "halves"), ("glm_moe_dsa", "interleaved")]
)
def test_deepseek_v32_and_glm_5(engine, name, index_rotary):
    tokens, heads, top_k = 200, SMALL["num_attention_heads"], 80
    layer = Layer(name, tokens, num_key_value_heads=heads, q_lora_rank=32, index_topk=top_k)
    module, theirs, x, cos_sin = layer.module, layer.module.indexer, layer.x, layer.rotary_table()
    low_rank = module.q_a_layernorm(module.q_a_proj(x))

    index_new = {
        "q": theirs.wq_b(low_rank).view(tokens, -1, 128),
        "k": theirs.k_norm(theirs.wk(x))[:, None],
    }
    weights = theirs.weights_proj(x) * (128 * theirs.n_heads) ** -0.5
    index_pages = Pages(engine, tokens, 64, 128, dim_v=128, **engine.packed(132))
    indexer = Indexer(engine, index_pages, tokens, q_heads=theirs.n_heads, top_k=top_k)

    nope = module.qk_nope_head_dim
    to_k, to_v = module.kv_b_proj.weight.view(heads, -1, 512).split([nope, module.v_head_dim], 1)
    q_nope, q_rope = module.q_b_proj(low_rank).view(tokens, heads, -1).split([nope, 64], -1)
    new = {
        "q": torch.cat([torch.einsum("thd,hdc->thc", q_nope, to_k), q_rope], -1),
        "k": module.kv_a_proj_with_mqa(x)[:, None],
    }
    norm = {"k_norm": "weight", "k_norm_weight": module.kv_a_layernorm.weight, "k_norm_dim": 512}
    rotary = {"rotary": "interleaved", "rotary_offset": 512, "cos_sin": cos_sin}
    pages = Pages(engine, tokens, 64, 576, dim_v=512, **engine.packed(656))
    sizes = {"q_heads": heads, "kv_heads": 1, "dim_qk": 576, "dim_v": 512, "scale": module.scaling}
    plan = engine.plan(libattn.Plan, pages, tokens, causal=True, top_k=top_k, block_size=1, **sizes)

    outs = []
    for rows in engine.steps(tokens):
        index_q = index_pages.write(rows, index_new, rotary=index_rotary, cos_sin=cos_sin)
        lists = indexer.select(rows, index_q, weights)
        q = pages.write(rows, new, **norm, **rotary)
        outs.append(engine.run(plan, pages, q, rows.stop, block_indices=lists))

    indexer.stand_in_for(theirs)
    pages.stand_in_for(module.kv_a_layernorm, 512)
    out = torch.einsum("thc,hdc->thd", torch.cat(outs).cpu().float(), to_v)
    layer.check(engine, out, module.o_proj)


def test_minimax_m3(engine):
    tokens, top_k = 700, 3
    layer = Layer(
        "minimax_m3_vl_text",
        tokens,
        num_attention_heads=8,
        num_key_value_heads=4,
        layer_types=["minimax_m3_sparse"],
        mlp_layer_types=["dense"],
        dense_intermediate_size=32,
        index_topk_blocks=top_k,
        rope_parameters={"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5},
    )
    module, theirs = layer.module, layer.module.indexer

    def projections(part, names):
        return {n: getattr(part, f"{n}_proj")(layer.x).view(tokens, -1, 128) for n in names}

    def write_steps(part):
        norms = {f"{n}_norm": "one_plus_weight" for n in "qk"}
        norms |= {f"{n}_norm_weight": getattr(part, f"{n}_norm").weight for n in "qk"}
        return {**norms, "rotary": "halves", "cos_sin": layer.rotary_table()}

    index_dtype = torch.float8_e4m3fn if engine.has_fp8 else None
    index_pages = Pages(engine, tokens, 128, 128, dtype=index_dtype, dim_v=128)
    blocks = {"score_kind": "block_max", "last_blocks": theirs.local_blocks}
    indexer = Indexer(engine, index_pages, tokens, q_heads=4, top_k=top_k, **blocks)
    pages = Pages(engine, tokens, 128, 128, heads=4, has_v=True)
    sizes = {"q_heads": 8, "kv_heads": 4, "dim_qk": 128}
    plan = engine.plan(libattn.Plan, pages, tokens, causal=True, top_k=top_k, **sizes)

    outs, index_new, new = [], projections(theirs, "qk"), projections(module, "qkv")
    for rows in engine.steps(tokens):
        lists = indexer.select(rows, index_pages.write(rows, index_new, **write_steps(theirs)))
        q = pages.write(rows, new, **write_steps(module))
        outs.append(engine.run(plan, pages, q, rows.stop, block_indices=lists))

    indexer.stand_in_for(theirs)
    layer.check(engine, torch.cat(outs), module.o_proj)


@pytest.mark.parametrize(("ratio", "top_k"), [(4, 40), (128, 0)])
def test_deepseek_v4(engine, ratio, top_k):
    """Ratio 128 has no indexer: a query sees every entry that is complete."""
    tokens, heads = 260, SMALL["num_attention_heads"]
    kind = "compressed_sparse_attention" if ratio == 4 else "heavily_compressed_attention"
    experts = {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
    ranks = {"q_lora_rank": 32, "o_lora_rank": 8}
    layer = Layer("deepseek_v4", tokens, layer_types=[kind], index_topk=40, **experts, **ranks)
    module, x, (cos, sin) = layer.module, layer.x, layer.cos_and_sin("compress")
    module.sinks.normal_(2)

    new = {
        "q": module.q_b_proj(module.q_a_norm(module.q_a_proj(x))).view(tokens, heads, 512),
        "k": module.kv_proj(x)[:, None],
    }
    norms = {"q_norm": "plain", "k_norm": "weight", "k_norm_weight": module.kv_norm.weight}
    rotary = {"rotary": "interleaved", "rotary_offset": 448}
    rotary["cos_sin"] = torch.cat([cos[0], sin[0]], -1)
    sizes = {"q_heads": heads, "kv_heads": 1, "dim_qk": 512, "v_in_k": True}
    window = Pages(engine, tokens, 64, 512, dim_v=512, **engine.packed(584))

    # An engine makes the entries itself, so they come from the model.
    new_entries = {"k": layer.through(module.compressor)[1][0][0].transpose(0, 1)}
    entries = Pages(engine, tokens // ratio, 256 // ratio, 512, dim_v=512, **engine.packed(584))
    sizes |= {"extra_ratio": ratio, "extra_page_size": 256 // ratio, "top_k": top_k}
    plan = engine.plan(libattn.Plan, window, tokens, causal=True, window=128, **sizes)
    if ratio == 4:
        theirs = module.compressor.indexer
        ([index_q], [index_k], _), _ = layer.through(theirs.scorer)
        weights = theirs.scorer.weights_proj(x) * (128 * theirs.num_heads) ** -0.5
        index_pages = Pages(engine, tokens // ratio, 64, 128, dim_v=128, **engine.packed(132))
        desc = {"q_heads": theirs.num_heads, "top_k": top_k, "ratio": ratio}
        indexer = Indexer(engine, index_pages, tokens, **desc)

    outs, lists, sinks = [], None, module.sinks.to(engine.device)
    extra = {"extra_cache": entries.cache, "extra_page_table": entries.table}
    for rows in engine.steps(tokens):
        completed = slice(rows.start // ratio, rows.stop // ratio)
        if ratio == 4:
            index_pages.write(completed, {"k": index_k[:, None]})
            lists = indexer.select(rows, engine.activations(index_q[rows]), weights)
        q = window.write(rows, new, **norms, **rotary)
        entries.write(completed, new_entries)
        outs.append(
            engine.run(plan, window, q, rows.stop, block_indices=lists, sinks=sinks, **extra)
        )

    if ratio == 4:
        indexer.stand_in_for(theirs)
    window.stand_in_for(module.kv_norm, 448)
    entries.stand_in_for(module.compressor.kv_norm, 448)
    rotate = transformers.models.deepseek_v4.modeling_deepseek_v4.apply_rotary_pos_emb
    out = rotate(torch.cat(outs).cpu().float()[None], cos, -sin, unsqueeze_dim=2)[0]
    layer.check(engine, out, module.o_a_proj)
