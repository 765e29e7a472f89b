"""The example, the real-input check and the snippets of the Python pages run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


def run(script, *arguments):
    command = [sys.executable, ROOT / script, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def snippets(page):
    text = (ROOT / "docs" / page).read_text()
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


def test_example():
    assert "matches the reference" in run("examples/paged.py")


def test_real_input(smollm2, tmp_path):
    saved = tmp_path / "layers.safetensors"
    run("tests/real_input.py", "--model", smollm2, "--save", saved)
    assert saved.stat().st_size < 10e6
    assert run("tests/real_input.py", "--load", saved).count(" ok") == 4


def test_docs_snippets():
    pytest.importorskip("torch")
    scope = {}
    for page in ("python.md", "torch-compile.md"):
        exec(snippets(page), scope)
        assert scope["out"].shape == (6, 32, 128) and scope.pop("out").isfinite().all()


def test_the_recur_page():
    pytest.importorskip("torch")
    scope = {}
    exec(snippets("recur.md"), scope)
    assert scope["out"].shape == (6, 4, 128) and scope["out"].isfinite().all()
    assert scope["recurrent"].flatten(1).any(1).nonzero().flatten().tolist() == [3, 7]


def test_the_sparse_page():
    pytest.importorskip("torch")
    scope = {}
    exec(snippets("sparse.md"), scope)
    assert scope["out"].shape == (1, 16, 512) and scope["out"].isfinite().all()


def test_the_transformers_page(smollm2, memory_for_batching):
    scope = {}
    exec(snippets("transformers.md"), scope)
    assert len(scope["answers"]) == 2 and scope["answers"][0].startswith(" Paris")
