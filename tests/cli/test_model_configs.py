"""attn explain --config against the layers that transformers builds from the same file.

pytest runs this with the Python package's tests, which have transformers.
"""

import copy
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.17")

from model_layers import layer_plans, plan_from_weights  # noqa: E402

ATTN = Path(os.environ.get("ATTN_BUILD_DIR", "build")) / "attn"
pytestmark = pytest.mark.skipif(not ATTN.exists(), reason="needs the command in $ATTN_BUILD_DIR")

TABLE = (Path(__file__).parents[2] / "src/cli/explain/known_models.json").read_text()
ROWS = json.loads(re.sub("//.*", "", TABLE))
LISTED = {name for row in ROWS for name in row["types"]}
IMPLIED = {name for name in transformers.CONFIG_MAPPING.keys() if f"{name}_text" in LISTED}
# These compute attention themselves, so that no function can record it.
SELF_CONTAINED = {"bloom", "falcon", "gptj", "mpt"}
# The first shows a function its two caches as one, and the second is built as deepseek_v3.
RECORDED = sorted((LISTED | IMPLIED) - SELF_CONTAINED - {"deepseek_v4", "kimi_k2"})
NESTING = {
    name for name in RECORDED if "text_config" in transformers.CONFIG_MAPPING[name].sub_configs
}

LAYERS = 6  # Every pattern of layers has shown all of its kinds by then.
# Without these keys the models do not run.
MENDED = {
    "deepseek_v2": {"num_experts_per_tok": 2},
    "glm4_moe": {"head_dim": 128},
    "qwen2_vl_text": {"hidden_size": 8192},
    "qwen2_5_vl_text": {"hidden_size": 8192},
}


def explanation(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    words = [ATTN, "explain", "--architecture", "cpu", "--config", folder / "config.json"]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert not done.stderr and "Not known" not in done.stdout
    return done.stdout


@pytest.fixture
def explain(tmp_path):
    def explain(config):
        text = explanation(tmp_path, config)
        return in_order(map(plan_of, re.findall(r"^\S.*?: (--.*)$", text, re.MULTILINE)))

    return explain


def plan_of(flags):
    plan = {
        name: float(value) if value else True
        for name, value in re.findall(r"--(\S+)(?: ([\d.]+))?", flags)
        if name not in ("q-dtype", "spans")  # The models get text alone.
    }
    if plan.get("block-size", 1) > 1:
        assert plan.pop("block-size") == plan["page-size"]
    return {"kv-heads": plan["q-heads"], "dim-v": plan["dim-qk"]} | plan


def in_order(plans):
    return sorted(sorted(plan.items()) for plan in plans)


def load(keys):
    return transformers.AutoConfig.for_model(**copy.deepcopy(keys))


def saved(config):
    return json.loads(config.to_json_string())


def default_keys(model_type):
    if model_type not in NESTING:
        return {"model_type": model_type, "num_hidden_layers": LAYERS} | MENDED.get(model_type, {})
    config = load({"model_type": model_type})
    return {"model_type": model_type, "text_config": default_keys(config.text_config.model_type)}


@pytest.mark.parametrize("model_type", RECORDED)
def test_the_config_that_transformers_saves(explain, model_type):
    config = load(default_keys(model_type))
    assert explain(saved(config)) == in_order(layer_plans(config))


@pytest.mark.parametrize("model_type", [name for name in RECORDED if name not in NESTING])
def test_a_config_that_leaves_out_all_that_it_can(explain, model_type):
    keys = default_keys(model_type)
    if hasattr(config := load(keys), "kv_lora_rank"):
        sizes = ("num_attention_heads", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        keys |= {name: getattr(config, name) for name in sizes}
    else:  # With these, no default passes for a value that follows from them.
        keys = {"num_attention_heads": 64, "hidden_size": 64 * 96} | keys
    assert explain(keys) == in_order(layer_plans(load(keys)))


@pytest.mark.parametrize(
    "row", [row for row in ROWS if "index_n_heads" in row], ids=lambda row: row["types"][0]
)
def test_the_default_indexer(tmp_path, row):
    [model_type] = row["types"]
    config = load({"model_type": model_type})
    keys = {"model_type": model_type, "num_attention_heads": 64, "qk_rope_head_dim": 64}
    if hasattr(config, "index_topk"):
        top_k = config.index_topk // getattr(config, "index_kpool", 1)
    else:
        top_k, keys["layer_types"] = config.index_topk_blocks, ["minimax_m3_sparse"]
    sizes = f"{config.index_n_heads} heads of {config.index_head_dim}, top_k {top_k},"
    assert f"indexer: {sizes}" in explanation(tmp_path, keys)


GLOBAL_HEADS = {"global_head_dim": 128, "num_global_key_value_heads": 2}
SPARSE = {"sparse_attention_freq": [0, 1] * 3, "sparse_topk_blocks": 8, "sparse_block_size": 64}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 100, "max_window_layers": 3}


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("bert", {"is_decoder": True}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("gemma4_text", GLOBAL_HEADS),
        ("gemma4_text", GLOBAL_HEADS | {"attention_k_eq_v": True}),
        ("gemma4_text", {"per_layer_config": {"05": {"num_key_value_heads": 1}}}),
        ("llama", {"is_decoder": False}),
        ("minimax_m3_vl_text", {"layer_types": ["full_attention", "minimax_m3_sparse"] * 3}),
        ("minimax_m3_vl_text", {"layer_types": None, "sparse_attention_config": SPARSE}),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"is_causal": False}),
        ("modernbert", {"local_attention": 50}),
        ("phi3", {"sliding_window": 2047}),
        ("qwen2", QWEN_WINDOW | {"layer_types": None}),
        ("qwen3_moe", QWEN_WINDOW),
    ],
)
def test_settings_that_no_default_has(explain, model_type, keys):
    base = saved(load(default_keys(model_type)))
    base.pop("per_layer_config", None)
    assert explain(base | keys) == in_order(layer_plans(load(base | keys)))


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        *((name, {}) for name in sorted(SELF_CONTAINED)),
        ("falcon", {"multi_query": False, "alibi": True}),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    ],
)
def test_models_that_compute_attention_themselves(explain, model_type, keys):
    small = {"num_hidden_layers": 1, "num_attention_heads": 4, "hidden_size": 256, "vocab_size": 8}
    keys = {"model_type": model_type} | small | keys
    config = load(keys)
    assert explain(keys) == explain(saved(config)) == in_order([plan_from_weights(config)])
