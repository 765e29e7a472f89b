"""The engines that the tests start, and what each must show."""

from typing import NamedTuple

LENGTHS = (1, 5, 16, 17, 100, 129, 300, 500, 1000, 1500, 2047, 3000)
LONG_LENGTHS = (*LENGTHS, 6000, 10000)  # An indexer drops most of these keys.
STEPS = 32
PREFIX = 1000
ENGINE = {
    "max_model_len": 4096,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 2048,
    "kv_cache_memory_bytes": 400 << 20,
    "gpu_memory_utilization": 0.02,
    "disable_log_stats": False,
}
GRAPHS = {"cudagraph_capture_sizes": [1, 4, 16, 64, 512]}

# For the engines that are timed. vLLM compiles only the Triton kernels that they come to use.
LONG = {
    "max_model_len": 20480,
    "max_num_batched_tokens": 8192,
    "kv_cache_memory_bytes": 2 << 30,
    "kernel_config": {"enable_jit_warmup": False},
}
HYBRID = LONG | {"additional_config": {"gdn_prefill_backend": "triton"}}
FP8 = {"kv_cache_dtype": "fp8", "attention_config": {"flash_attn_version": 3}}
FINER = {
    "attention_backend": "TRITON_ATTN",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 1 << 30,
    "compilation_config": {},
    "speculative_config": None,
}
# Other attention than the stock backend's, to which the rule is applied for comparison.
CONTROLS = {
    "TRITON_ATTN": {"attention_backend": "TRITON_ATTN"},
    "float64": {
        "attention_backend": "FLASH_ATTN",
        "float64_attention": True,
        "compilation_config": GRAPHS | {"cudagraph_mode": "PIECEWISE"},
    },
}
FP16 = {"dtype": "float16"}
FINER_MLA = FP16 | {"attention_backend": "TRITON_MLA"}
N_GRAMS = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}
EAGLE = {"method": "eagle", "num_speculative_tokens": 3}  # From the model's own folder.
POOLING = {
    "runner": "pooling",
    "pooler_config": {"task": "token_embed", "use_activation": False},
    "max_num_batched_tokens": 4096,
}
WHOLE_PROMPTS = {
    "enable_chunked_prefill": False,
    "enable_prefix_caching": False,
    "max_num_batched_tokens": 4096,
}
ONE_TOKEN = [100]  # Runs then never part, however far apart they are.


class Case(NamedTuple):
    model: str
    stock: str = "FLASH_ATTN"
    fused_layers: int = 6  # Those whose write takes over RoPE.
    normed_layers: int = 0  # Those whose write takes over norms too.
    quantised_layers: int = 0  # Those whose run writes FP8 for the next product.
    options: dict = {}
    # Where the stock backend's batched and single runs share most of their roundings, they say
    # little about the noise. A run with these options then shows how far each is from the truth.
    finer: dict = {}
    takes_over: str = ""  # What libattn says that it serves, beside attention.
    is_timed: bool = False
    lengths: tuple = LENGTHS
    prefix: int = 0  # The tokens that all prompts start with. They are sent alone first.
    graphs: str = "FULL"  # A part of the name of the mode that vLLM must settle on.
    is_invariant: bool = False  # Whether batched and single runs must give the same bits.
    # Changes to the model's config that turn a feature off. Such an engine must fail the test.
    without: dict = {}
    # A model that may pick only two tokens repeats itself, so some drafts are right and some wrong.
    choices: list | None = None
    control: str = ""  # One of CONTROLS. Its ratio is printed, and decides nothing.


CASES = {
    "llama": Case("llama"),
    "llama-fp8": Case(
        "llama",
        fused_layers=0,
        options=FP8,
        finer={"dtype": "float16", "kv_cache_dtype": "auto"},
        control="TRITON_ATTN",
    ),
    "llama-mixed-graphs": Case(
        "llama", options={"compilation_config": GRAPHS | {"cudagraph_mode": "FULL"}}
    ),
    "gpt-oss": Case("gpt-oss"),
    "gemma-3": Case("gemma-3", normed_layers=6, finer={"dtype": "float32"}, control="float64"),
    "gemma-3-n-grams": Case(
        "gemma-3",
        normed_layers=6,
        options={"speculative_config": N_GRAMS},
        finer={"dtype": "float32"},
        control="float64",
    ),
    "gemma-4": Case("gemma-4", "TRITON_ATTN", fused_layers=4, normed_layers=4, finer=FP16),
    "qwen3": Case("qwen3", normed_layers=6, finer=FP16),
    "deepseek-v3": Case("deepseek-v3", "FLASHMLA", fused_layers=0, finer=FINER_MLA),
    "mistral-small-4": Case("mistral-small-4", "TRITON_MLA", fused_layers=0, finer=FINER_MLA),
    "deepseek-v3.2": Case(
        "deepseek-v3.2",
        "FLASHMLA_SPARSE",
        fused_layers=0,
        options=LONG | {"kv_cache_dtype": "fp8_ds_mla"},
        finer={"kv_cache_dtype": "bfloat16", "attention_backend": "FLASHMLA_SPARSE"},
        takes_over="the indexer",
        is_timed=True,
        lengths=LONG_LENGTHS,
    ),
    "minimax-m3": Case(
        "minimax-m3",
        fused_layers=0,
        options=LONG | {"block_size": 128},
        takes_over="MiniMax M3",
        is_timed=True,
        lengths=LONG_LENGTHS,
    ),
    "qwen3.5": Case(
        "qwen3.5",
        fused_layers=0,
        options=HYBRID,
        finer=FP16,
        takes_over="the linear layers",
        is_timed=True,
        lengths=LONG_LENGTHS,
    ),
    "qwen3.5-n-grams": Case(
        "qwen3.5",
        fused_layers=0,
        options=HYBRID | {"speculative_config": N_GRAMS},
        finer=FP16,
        takes_over="the linear layers",
        lengths=LONG_LENGTHS,
        choices=[100, 200],
    ),
    "kimi-linear": Case(
        "kimi-linear",
        "FLASHMLA",
        fused_layers=0,
        options=HYBRID,
        takes_over="the linear layers",
        is_timed=True,
        lengths=LONG_LENGTHS,
    ),
    "smollm2": Case("smollm2", fused_layers=30, finer={"dtype": "float32"}, control="float64"),
    "bert": Case("bert", fused_layers=0, options=POOLING, finer=FP16, graphs="PIECEWISE"),
    "modern-bert": Case(
        "modern-bert",
        fused_layers=0,
        options=POOLING,
        finer=FP16,
        graphs="PIECEWISE",
        without={"local_attention": 8192},
    ),
    "whisper": Case(
        "whisper",
        fused_layers=0,
        options={"max_model_len": 448, "max_num_batched_tokens": 4096},
        finer=FP16,
        lengths=(1, 5, 16, 17, 100, 129, 300, 400),
    ),
    "gemma-3-images": Case(
        "gemma-3-vision",
        "TRITON_ATTN",
        normed_layers=6,
        options={"limit_mm_per_prompt": {"image": 2}},
        finer={"dtype": "float32"},
        choices=ONE_TOKEN,
        without={"is_mm_prefix_lm": False},
    ),
    # FlashAttention-3 has no ALiBi.
    "bloom": Case("bloom", "TRITON_ATTN", fused_layers=0, finer=FP16),
    "gemma-2": Case(
        "gemma-2",
        finer={"dtype": "float32"},
        choices=ONE_TOKEN,
        without={"attn_logit_softcapping": None},
    ),
    "llama-4": Case(
        "llama-4",
        fused_layers=0,
        finer=FP16,
        graphs="PIECEWISE",
        choices=ONE_TOKEN,
        without={"attention_chunk_size": 4096},
    ),
    "qwen3-invariant": Case(
        "qwen3", fused_layers=0, options=WHOLE_PROMPTS, finer=FP16, is_invariant=True
    ),
    "qwen3-fp8-output": Case(
        "qwen3-fp8",
        fused_layers=0,
        options={"compilation_config": GRAPHS | {"pass_config": {"fuse_attn_quant": True}}},
        finer=FP16,
        quantised_layers=6,
    ),
    "deepseek-v3-fp8": Case(
        "deepseek-v3",
        "FLASHMLA",
        fused_layers=0,
        options={"kv_cache_dtype": "fp8"},
        finer=FINER_MLA | {"kv_cache_dtype": "auto"},
    ),
    "llama-eagle": Case(
        "llama-twin",
        fused_layers=12,
        options={"speculative_config": EAGLE},
        finer=FP16,
        lengths=tuple(range(500, 2000, 131)),  # A drafter never sees a prompt's first token.
    ),
    "glm-5": Case(
        "glm-5",
        "FLASHMLA_SPARSE",
        fused_layers=0,
        options=LONG | {"kv_cache_dtype": "fp8_ds_mla"},
        finer={"kv_cache_dtype": "bfloat16", "attention_backend": "FLASHMLA_SPARSE"},
        takes_over="the indexer",
        lengths=(100, 3000, 4000, 5000, 6000, 8000, 10000),
        choices=ONE_TOKEN,
        without={"indexer_types": ["full"] * 6},
    ),
    "qwen3-prefix": Case("qwen3", normed_layers=6, finer=FP16, prefix=PREFIX),
    "deepseek-v3-prefix": Case(
        "deepseek-v3", "FLASHMLA", fused_layers=0, finer=FINER_MLA, prefix=PREFIX
    ),
}
