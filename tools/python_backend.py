"""The package's build backend: scikit-build-core, run with the project's pinned toolchain.

ATTN_CUDA_ARCHITECTURES picks the GPUs as it does for ./dev: native (the default), all, cpu, or
compute capabilities such as 80,90. ATTN_SYSTEM_TOOLCHAIN=1 uses the machine's own tools instead.
"""

import os
import shutil
import subprocess
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import build_sdist, get_requires_for_build_sdist

__all__ = [
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]

_ACTIVATE = """
set -euo pipefail
die() { echo "libattn: $*" >&2; exit 1; }
source tools/toolchain.sh
use_toolchain "$@" >&2
env -0
"""


def _activate_toolchain(groups: list[str]) -> None:
    # pip's isolation hides the installed packages, among them the pip that the installer may need.
    outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = ["bash", "-c", _ACTIVATE, "bash", *groups]
    listing = subprocess.run(command, env=outside, stdout=subprocess.PIPE, check=True).stdout
    inside = dict(os.fsdecode(entry).split("=", 1) for entry in listing.split(b"\0") if entry)
    for name in outside.keys() - inside.keys():
        del os.environ[name]
    os.environ.update(inside)


def _prepare() -> dict[str, str]:
    """Sets up the environment, and returns settings for scikit-build-core."""
    architectures = os.environ.get("ATTN_CUDA_ARCHITECTURES") or "native"
    if architectures == "native":
        cuda = "AUTO" if shutil.which("nvidia-smi") else "OFF"
    else:
        cuda = "OFF" if architectures == "cpu" else "ON"
    settings = {"cmake.define.ATTN_CUDA": cuda}
    if cuda != "OFF":
        settings["cmake.define.ATTN_CUDA_ARCHITECTURES"] = architectures
    if os.environ.get("ATTN_SYSTEM_TOOLCHAIN") == "1":
        return settings

    _activate_toolchain(["test", "python"] + ([] if cuda == "OFF" else ["cuda"]))
    # A distribution's Python headers may be missing, or need its own compiler. The toolchain's
    # serve every interpreter, since the module keeps to the stable ABI.
    settings["cmake.python-hints"] = "false"
    settings["cmake.define.Python_EXECUTABLE"] = f"{os.environ['CMAKE_PREFIX_PATH']}/bin/python3"
    return settings


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return list(build.get_requires_for_build_wheel({**_prepare(), **(config_settings or {})}))


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    settings = {**_prepare(), **(config_settings or {})}
    return str(build.build_wheel(wheel_directory, settings, metadata_directory))
