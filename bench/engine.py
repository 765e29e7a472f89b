"""A vLLM engine, and what the end-to-end benchmark and the engine tests ask of one."""

import collections
import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import engine_float64
import engine_media
import engine_models
import numpy as np
import torch
import vllm
from vllm.compilation.passes.vllm_inductor_pass import get_match_table
from vllm.config import PoolerConfig
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

DECODE_STEPS = 128
SETTLING_STEPS = 8


@register_model_loader("random")
class RandomLoader(DummyModelLoader):
    def load_weights(self, model: Any, model_config: Any) -> None:
        super().load_weights(model, model_config)
        engine_models.draw_weights(model, model_config.hf_text_config)


class Engine:
    """The options are those of `vllm.LLM`. With `load_format="random"` it needs no weights."""

    def __init__(self, float64_attention: bool = False, **options: Any) -> None:
        if float64_attention:
            engine_float64.replace_flash_attention()
        if "pooler_config" in options:
            options["pooler_config"] = PoolerConfig(**options["pooler_config"])
        self._llm = vllm.LLM(**options)
        self._engine = self._llm.llm_engine
        self._config = self._engine.vllm_config
        self._names = map(str, itertools.count())
        self._profiler: Any = None
        self._seconds = 0.0
        self._least_cached = 0

    def describe(self) -> dict[str, Any]:
        """Also raises if libattn has met bad metadata."""
        compilation = self._config.compilation_config
        layers = compilation.static_forward_context.values()
        kinds = {type(layer.impl).__module__ for layer in layers if hasattr(layer, "impl")}
        if any(kind.startswith("libattn") for kind in kinds):
            import libattn.vllm

            libattn.vllm.check_status()
        return {
            "card": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
            "vllm": vllm.__version__,
            "torch": torch.__version__,
            "graphs": compilation.cudagraph_mode.name,
            "attention": sorted(kinds),
        }

    def set_cache_scales(self, q: float, k: float, v: float) -> None:
        """As a checkpoint with an FP8 cache would."""
        for layer in self._config.compilation_config.static_forward_context.values():
            for name, scale in {"_q_scale": q, "_k_scale": k, "_v_scale": v}.items():
                if hasattr(layer, name):
                    getattr(layer, name).data.fill_(scale)
                    setattr(layer, f"{name}_float", scale)

    def counts(self) -> dict[str, int]:
        """Of drafts, of layers that write FP8, and of the tokens that any last prompt found."""
        metrics = self._llm.get_metrics()

        def drafts(kind: str) -> int:
            name = f"vllm:spec_decode_num_{kind}_tokens"
            return int(sum(each.value for each in metrics if each.name == name))

        return {
            "drafted": drafts("draft"),
            "accepted": drafts("accepted"),
            "quantised_layers": get_match_table().get("attn_quant_fusion", 0),
            "least_cached": self._least_cached,
        }

    def embeddings(self, lengths: Sequence[int], together: bool) -> list[Any]:
        """For a prompt of each length, a row for each token."""
        inputs = [{"prompt_token_ids": self._prompt(length)} for length in lengths]
        return [
            out.outputs.data.float().numpy()
            for batch in _batches(inputs, together)
            for out in self._llm.encode(batch, pooling_task="token_embed", use_tqdm=False)
        ]

    def log_probabilities(
        self,
        lengths: Sequence[int],
        steps: int,
        together: bool,
        choices: list[int] | None = None,
        prefix: int = 0,
    ) -> list[list[tuple[int, dict[int, float]]]]:
        """For a prompt of each length, each greedy step's token and its 20 likeliest.

        `choices` are the only tokens that a step may pick. They do not change the probabilities.
        The same `prefix` tokens go before each prompt, once they have been sent alone.
        """
        self._llm.reset_prefix_cache()
        if start := self._prompt(prefix, 1):
            self._llm.generate({"prompt_token_ids": start}, self._greedy(1), use_tqdm=False)
        prompts = [self._prompt(length) for length in lengths]
        # One more finds its first pages in the prefix cache.
        longest = max(prompts, key=len)
        prompts.append(longest[: len(longest) // 2] + self._prompt(7))
        config = self._config.model_config.hf_config
        inputs = [engine_media.request(start + prompt, config) for prompt in prompts]
        greedy = self._greedy(steps, logprobs=20, allowed_token_ids=choices)
        outputs = [
            out
            for batch in _batches(inputs, together)
            for out in self._llm.generate(batch, greedy, use_tqdm=False)
        ]
        self._least_cached = min(out.num_cached_tokens or 0 for out in outputs)
        answers = [out.outputs[0] for out in outputs]
        return [
            [
                (token, {other: entry.logprob for other, entry in likeliest.items()})
                for token, likeliest in zip(answer.token_ids, answer.logprobs, strict=True)
            ]
            for answer in answers
        ]

    def decode(self, seed: int, batch: int, keys: int) -> float:
        """Tokens a second, with `keys` for each request on average."""
        # The prompts ignore the seed, so that the prefix cache saves all but the first prefill.
        length = keys - SETTLING_STEPS - DECODE_STEPS // 2
        names = [self._add(self._prompt(length, request), 1024) for request in range(batch)]
        while len(self._engine.step()) < batch:
            if not self._engine.has_unfinished_requests():
                raise RuntimeError(f"{batch} requests never ran together: is the cache too small?")
        for _ in range(SETTLING_STEPS):
            self._engine.step()
        with self._timed():
            tokens = sum(len(self._engine.step()) for _ in range(DECODE_STEPS))
        self._engine.abort_request(names)
        for _ in range(SETTLING_STEPS):  # Those in flight.
            self._engine.step()
        if tokens != batch * DECODE_STEPS:
            raise RuntimeError(f"{DECODE_STEPS} steps of {batch} requests gave {tokens} tokens")
        return tokens / self._seconds

    def serve(self, seed: int, at_once: int, tokens_in: int, tokens_out: int) -> float:
        """Output tokens a second, where each of `at_once` clients sends three requests in turn."""
        waiting = [self._prompt(tokens_in, seed, request) for request in range(3 * at_once)]
        total, free = len(waiting) * tokens_out, at_once
        with self._timed():
            while waiting or free < at_once:
                for _ in range(min(free, len(waiting))):
                    self._add(waiting.pop(), tokens_out)
                    free -= 1
                free += sum(output.finished for output in self._engine.step())
        return total / self._seconds

    def first_token(self, seed: int, length: int) -> float:
        """Prompt tokens a second."""
        prompt = self._prompt(length, seed)
        with self._timed():
            self._add(prompt, 1)
            while self._engine.has_unfinished_requests():
                self._engine.step()
        return length / self._seconds

    def profile(self, method: str, *args: int) -> dict[str, dict[str, float]]:
        """For each kernel in the timed part of a case: its calls, and times in us.

        `own` is from its start to its end. `added` leaves out what overlaps earlier kernels, and
        `idle` is the gap before it, so that those two add up to the whole.
        """
        cuda = torch.profiler.ProfilerActivity.CUDA
        profiler = self._profiler = torch.profiler.profile(activities=[cuda])
        getattr(self, method)(*args)
        self._profiler = None
        runs = sorted(
            (event.start_ns(), event.end_ns(), event.name())
            for event in profiler.profiler.kineto_results.events()
            if event.device_type() == torch.autograd.DeviceType.CUDA
        )
        kernels: dict[str, dict[str, float]] = {}
        busy_until = runs[0][0]
        for start, end, name in runs:
            kernel = kernels.setdefault(name, collections.defaultdict(float))
            kernel["calls"] += 1
            kernel["own"] += (end - start) / 1e3
            kernel["added"] += max(end - max(start, busy_until), 0) / 1e3
            kernel["idle"] += max(start - busy_until, 0) / 1e3
            busy_until = max(busy_until, end)
        return kernels

    @contextmanager
    def _timed(self) -> Iterator[None]:
        if self._profiler:
            torch.cuda.synchronize()
            self._profiler.start()
        start = time.perf_counter()
        yield
        self._seconds = time.perf_counter() - start
        if self._profiler:
            torch.cuda.synchronize()
            self._profiler.stop()

    def _prompt(self, length: int, *seeds: int) -> list[int]:
        vocabulary = self._config.model_config.get_vocab_size()
        random = np.random.default_rng([length, *seeds])
        return list(map(int, random.integers(vocabulary // 100, vocabulary * 3 // 4, length)))

    def _greedy(self, tokens: int, **options: Any) -> Any:
        return vllm.SamplingParams(
            max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False, **options
        )

    def _add(self, prompt: list[int], tokens: int) -> str:
        name = next(self._names)
        self._engine.add_request(name, {"prompt_token_ids": prompt}, self._greedy(tokens))
        return name


def _batches(inputs: list[Any], together: bool) -> list[list[Any]]:
    return [inputs] if together else [[each] for each in inputs]
