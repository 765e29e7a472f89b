"""How vLLM finds the backend."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

import pytest
import vllm_on_cpu  # noqa: F401

# isort: split
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

import libattn.vllm


def test_the_entry_point_names_register():
    project = (Path(__file__).parents[4] / "pyproject.toml").read_text()
    assert '"vllm.general_plugins"]\nlibattn = "libattn.vllm:register"' in project


def test_importing_the_plugin_loads_neither_the_backend_nor_pytorch():
    script = "import sys, libattn.vllm; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not [name for name in modules if name.startswith(("torch", "vllm", "libattn.vllm."))]


def test_another_version_fails_only_when_the_backend_is_asked_for(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.360.1")
    libattn.vllm.register()
    with pytest.raises(libattn.UnsupportedError, match="for vLLM 0.36, and this is vLLM 0.360.1"):
        AttentionBackendEnum.CUSTOM.get_class()


def test_another_plugin_keeps_the_name():
    register_backend(AttentionBackendEnum.CUSTOM, "another.Backend")
    try:
        libattn.vllm.register()
        assert AttentionBackendEnum.CUSTOM.get_path() == "another.Backend"
    finally:
        AttentionBackendEnum.CUSTOM.clear_override()
        libattn.vllm.register()
