"""`sglang serve` on a GPU: a random checkpoint's completions over HTTP, against transformers."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
from test_sglang_engines import pytestmark  # noqa: F401
from test_vllm_engines import BENCH, distance

LENGTHS, STEPS, SECONDS = (1, 40, 300), 32, 420
NARROW = {
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "head_dim": 128,
    "intermediate_size": 2048,
    "vocab_size": 8192,
}
# So that it can share a card. The context, the graphs and all else are as SGLang chooses them.
FLAGS = ["--max-total-tokens", "16384", "--mem-fraction-static", "0.99", "--sleep-on-idle"]


def write_checkpoint(folder):
    import engine_models
    import torch
    import transformers

    engine_models.write(engine_models.LLAMA_8B | NARROW, folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    engine_models.draw_weights(model, config)
    model.save_pretrained(folder)


@contextmanager
def server(model, log):
    """Yields the port, once the server has warmed up."""
    from sglang_process import private_ranks

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["sglang", "serve", model, "--attention-backend", "libattn", *FLAGS]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    environment = os.environ | private_ranks(log.with_suffix(".ranks"))
    environment["PATH"] = sysconfig.get_path("scripts") + os.pathsep + environment["PATH"]
    with log.open("w") as file:
        process = subprocess.Popen(
            command, stdout=file, stderr=file, env=environment, start_new_session=True
        )
    try:
        deadline = time.monotonic() + SECONDS
        while "ready to roll" not in (text := log.read_text(errors="replace")):
            assert process.poll() is None, f"the server has ended:\n{text[-3000:]}"
            assert time.monotonic() < deadline, f"the server is not ready:\n{text[-3000:]}"
            time.sleep(0.2)
        yield port
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def complete(port, prompt):
    """Each greedy step's token and its 20 likeliest. The word `wN` is token N."""
    request = {"model": "default", "prompt": " ".join(f"w{token}" for token in prompt)}
    request |= {"max_tokens": STEPS, "temperature": 0, "logprobs": 20, "ignore_eos": True}
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=SECONDS)
    headers = {"Content-Type": "application/json"}
    connection.request("POST", "/v1/completions", json.dumps(request), headers)
    with connection.getresponse() as response:
        assert response.status == 200, response.read()
        (choice,) = json.load(response)["choices"]
    connection.close()
    words, likeliest = choice["logprobs"]["tokens"], choice["logprobs"]["top_logprobs"]
    assert len(words) == STEPS
    assert choice["text"].split() == words
    return [
        (int(word[1:]), {int(other[1:]): value for other, value in others.items()})
        for word, others in zip(words, likeliest, strict=True)
    ]


def follow(folder, dtype, prompts, answers):
    """The same from transformers on the CPU, which is given the answers' tokens."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    results = []
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens = [token for token, _ in answer]
        with torch.no_grad():
            logits = model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=STEPS).logits[0]
        values, likeliest = (each.tolist() for each in logits.float().log_softmax(1).topk(20))
        steps = zip(tokens, likeliest, values, strict=True)
        results.append([(token, dict(zip(*rest, strict=True))) for token, *rest in steps])
    return results


def test_a_server_is_as_near_to_float32_as_transformers_is_in_bfloat16(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    model, log, random = tmp_path / "model", tmp_path / "server.log", np.random.default_rng(0)
    write_checkpoint(model)
    prompts = [random.integers(3, NARROW["vocab_size"], length).tolist() for length in LENGTHS]
    with server(model, log) as port, ThreadPoolExecutor() as clients:
        answers = list(clients.map(complete, [port] * len(prompts), prompts))

    truth, rounded = (follow(model, dtype, prompts, answers) for dtype in ("float32", "bfloat16"))
    ours, theirs = distance(answers, truth), distance(rounded, truth)
    print(f"server: from float32: {json.dumps({'libattn': ours, 'transformers': theirs})}")
    assert "libattn fused RoPE into the cache writes of 4 layers" in log.read_text(errors="replace")
    assert ours <= 1.25 * theirs
