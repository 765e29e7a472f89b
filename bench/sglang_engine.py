"""An SGLang engine, and what the end-to-end benchmark and the engine tests ask of one."""

import asyncio
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import engine_models
import numpy as np
import sglang
import sglang_trace
import torch
from sglang.srt.entrypoints import engine as entry_point

TOKENS_AT_AN_END = 128  # Those by which the start and the end of an answer are timed.
PROFILED_TOKENS = 20


def _schedule_with_random_weights(*args: Any, **keywords: Any) -> None:
    from sglang.srt.model_loader import loader

    fill = loader.initialize_dummy_weights

    def draw(model: Any) -> None:
        fill(model)
        engine_models.draw_weights(model, model.config)
        # This head reads the embeddings alone, so with its target's layers it drafts much like it.
        if type(model).__name__ == "LlamaForCausalLMEagle":
            torch.nn.init.eye_(model.model.fc.weight)

    loader.initialize_dummy_weights = draw
    entry_point.run_scheduler_process(*args, **keywords)


class _RandomEngine(entry_point.Engine):
    run_scheduler_process_func = staticmethod(_schedule_with_random_weights)


class Engine:
    """The options are those of `sglang.Engine`. With `load_format="dummy"` it draws its weights."""

    def __init__(self, **options: Any) -> None:
        self._engine = _RandomEngine(skip_tokenizer_init=True, log_level="info", **options)
        self._drafts_accepted = self._tokens_cached = 0

    def describe(self) -> dict[str, Any]:
        info = self._engine.get_server_info()
        return {
            "sglang": sglang.__version__,
            "attention": info["attention_backend"],
            "page_size": info["page_size"],
            "drafts_accepted": self._drafts_accepted,
            "tokens_cached": self._tokens_cached,
        }

    def log_probabilities(
        self, lengths: Sequence[int], steps: int, together: bool
    ) -> list[list[tuple[int, dict[int, float]]]]:
        """For a prompt of each length, each greedy step's token and its 20 likeliest."""
        self._engine.flush_cache()
        prompts = [self._prompt(length) for length in lengths]
        batches = [prompts] if together else [[prompt] for prompt in prompts]
        # One more finds its first pages in the radix cache.
        longest = max(prompts, key=len)
        batches.append([longest[: len(longest) // 2] + self._prompt(7)])
        answers = [
            answer["meta_info"]
            for batch in batches
            for answer in self._engine.generate(
                input_ids=batch,
                sampling_params=_greedy(steps),
                return_logprob=True,
                top_logprobs_num=20,
            )
        ]
        self._drafts_accepted += sum(each.get("spec_num_correct_drafts", 0) for each in answers)
        self._tokens_cached += sum(each["cached_tokens"] for each in answers)
        return [
            [
                (chosen[1], {token: value for value, token, _ in likeliest})
                for chosen, likeliest in zip(
                    answer["output_token_logprobs"], answer["output_top_logprobs"], strict=True
                )
            ]
            for answer in answers
        ]

    def answer(self, seed: int, tokens_in: int, tokens_out: int) -> dict[str, float]:
        """Tokens a second for a lone request: over all of it, at its start and at its end."""
        prompt, start = self._prompt(tokens_in, seed), time.perf_counter()
        stream = self._engine.generate(
            input_ids=prompt, sampling_params=_greedy(tokens_out), stream=True
        )
        counts, times = zip(
            *((part["meta_info"]["completion_tokens"], time.perf_counter()) for part in stream),
            strict=True,
        )
        if counts[-1] != tokens_out:
            raise RuntimeError(f"{tokens_out} tokens were asked for, and {counts[-1]} came")

        def speed(part: slice) -> float:
            return float(1 / np.polyfit(counts[part], times[part], 1)[0])

        return {
            "whole": tokens_out / (times[-1] - start),
            "start": speed(slice(1, 1 + TOKENS_AT_AN_END)),
            "end": speed(slice(-TOKENS_AT_AN_END, None)),
        }

    def serve(
        self, seed: int, at_once: int, requests: int, tokens_in: int, tokens_out: int
    ) -> dict[str, float]:
        """Output tokens a second, where `at_once` clients send the requests between them."""
        self._engine.flush_cache()
        waiting = [self._prompt(tokens_in, seed, request) for request in range(requests)]

        async def client() -> int:
            tokens = 0
            while waiting:
                answer = await self._engine.async_generate(
                    input_ids=waiting.pop(), sampling_params=_greedy(tokens_out)
                )
                tokens += answer["meta_info"]["completion_tokens"]
            return tokens

        async def clients() -> int:
            return sum(await asyncio.gather(*(client() for _ in range(at_once))))

        start = time.perf_counter()
        tokens = self._engine.loop.run_until_complete(clients())
        return {"whole": tokens / (time.perf_counter() - start)}

    def profile(self, keys: int) -> dict[str, dict[str, float]]:
        """The kernels of a lone request's decode step, after about so many tokens."""
        with tempfile.TemporaryDirectory() as folder:
            self._engine.start_profile(output_dir=folder, activities=["GPU"], with_stack=False)
            self._engine.generate(
                input_ids=self._prompt(keys), sampling_params=_greedy(PROFILED_TOKENS)
            )
            self._engine.stop_profile()
            (trace,) = Path(folder).glob("*.trace.json.gz")
            return sglang_trace.decode_step(trace)

    def _prompt(self, length: int, *seeds: int) -> list[int]:
        vocabulary = self._engine.tokenizer_manager.model_config.vocab_size
        random = np.random.default_rng([length, *seeds])
        return list(map(int, random.integers(vocabulary // 100, vocabulary * 3 // 4, length)))


def _greedy(tokens: int) -> dict[str, Any]:
    return {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
