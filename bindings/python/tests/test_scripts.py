"""The example, the real-input check and the snippets of docs/python.md run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


def run(script, *arguments):
    command = [sys.executable, ROOT / script, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_example():
    assert "matches the reference" in run("examples/paged.py")


def test_real_input(smollm2, tmp_path):
    saved = tmp_path / "layers.safetensors"
    run("tests/real_input.py", "--model", smollm2, "--save", saved)
    assert saved.stat().st_size < 10e6
    assert run("tests/real_input.py", "--load", saved).count(" ok") == 4


def test_docs_snippets():
    pytest.importorskip("torch")
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    scope = {}
    exec("\n".join(code for code in snippets if "from_pretrained" not in code), scope)
    assert scope["out"].shape == (6, 32, 128) and scope["out"].isfinite().all()
