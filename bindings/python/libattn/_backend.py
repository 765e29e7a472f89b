"""One device and its kernels."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from libattn import _capi
from libattn._errors import InvalidArgumentError, UnsupportedError, enum_names
from libattn._keywords import MergeArgs, takes
from libattn._tracing import enrol, is_tracing, traced
from libattn._types import (
    Path,
    PlanDesc,
    RecurDesc,
    SelectDesc,
    Tensor,
    enum_value,
    filled,
    plan_desc,
    recur_desc,
    select_desc,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

_DEVICE_TYPES = enum_names("ATTN_DEVICE_")
_VERSION = _capi.attn_version()
__version__ = f"{_VERSION // 10000}.{_VERSION // 100 % 100}.{_VERSION % 100}"


def device_count(device_type: str) -> int:
    """Counts the "cpu", "cuda" or "hip" devices. A build without that type counts 0."""
    return int(_capi.attn_device_count(enum_value("device_type", device_type, _DEVICE_TYPES)))


def _parse_device(device: object) -> tuple[str, int]:
    """A type and an index, as PyTorch understands them if the program uses it."""
    device_type, colon, index = str(device).partition(":")
    if colon and not index.isdecimal():
        raise InvalidArgumentError(f"device is {device!r}, but must be like 'cpu' or 'cuda:0'")
    torch: Any = sys.modules.get("torch")
    if torch and device_type in ("cuda", "hip"):
        if torch.version.hip:  # Its ROCm build calls AMD's GPUs "cuda".
            device_type = "hip"
        if not colon and torch.cuda.is_initialized():
            index = torch.cuda.current_device()
    return device_type, int(index or 0)


def _profile_path(profile: Path) -> bytes:
    try:
        path = os.fsencode(profile)
    except TypeError:
        raise TypeError(f"profile is a {type(profile).__name__}, but must be a path") from None
    if b"\0" in path:  # C would stop reading there.
        raise InvalidArgumentError(f"profile is {os.fspath(profile)!r}, but must hold no NUL")
    return path


@dataclass(frozen=True)
class KernelInfo:
    """What a plan would make of one kernel."""

    name: str
    phase: str  # "decode" or "prefill"
    device_type: str
    priority: int
    built: bool
    verdict: str  # "chosen", "usable" or "rejected"
    reasons: tuple[str, ...]


def _kernel_info(info: Any) -> KernelInfo:
    return KernelInfo(
        name=info.name,
        phase=enum_names("ATTN_PHASE_")[info.phase],
        device_type=_DEVICE_TYPES[info.device_type],
        priority=info.priority,
        built=bool(info.built),
        verdict=enum_names("ATTN_VERDICT_")[info.verdict],
        reasons=tuple(filter(None, info.reasons.split("; "))),
    )


class Backend:
    """One device and its kernels. Threads may share it.

    `device` is "auto", "cpu", "cuda", "cuda:1", "hip:0" or a `torch.device`. A bare "cuda" is
    PyTorch's current device. With an `architecture` such as "sm_90" there is no device, and the
    backend can only `explain`. `profile` is a file from `attn tune`: by default $ATTN_PROFILE, and
    "" for none.
    """

    def __init__(
        self,
        device: object = "auto",
        *,
        threads: int = 0,
        multiprocessors: int = 0,
        shared_memory_bytes: int = 0,
        architecture: str | None = None,
        profile: Path | None = None,
    ) -> None:
        device_type, index = _parse_device(device)
        fields = {
            "device_type": enum_value("device", device_type, _DEVICE_TYPES),
            "device_index": index,
            "threads": threads,
            "multiprocessors": multiprocessors,
            "shared_memory_bytes": shared_memory_bytes,
            "architecture": architecture,
            "profile": None if profile is None else _profile_path(profile),
        }
        try:
            self._native = _capi.Backend(filled(_capi.attn_backend_desc(), fields))
        except UnsupportedError as error:
            if "ATTN_CUDA" not in str(error):
                raise
            raise UnsupportedError(
                f"{error}. To get CUDA in Python, install libattn again on a machine with the GPU, "
                "or name its architecture: ATTN_CUDA_ARCHITECTURES=90 pip install "
                "--force-reinstall --no-cache-dir <the source>"
            ) from None

        self._number = enrol(self)
        info = self._native.info()
        self.device_type: str = _DEVICE_TYPES[info.device_type]
        self.device_index: int = info.device_index
        self.name: str = info.name
        self.architecture: str = info.architecture
        self.multiprocessors: int = info.multiprocessors
        self.shared_memory_bytes: int = info.shared_memory_bytes
        self.threads: int = info.threads
        self.profile_entries: int = info.profile_entries
        self.profile_note: str = info.profile_note

    def __repr__(self) -> str:
        return f"<libattn.Backend {self.device_type}:{self.device_index}, {self.name}>"

    def explain(self, **desc: Unpack[PlanDesc]) -> list[KernelInfo]:
        """Lists every kernel with its verdict for a plan, even one that no kernel can serve.

        With no arguments, the verdicts say which kernels run on this device at all.
        """
        struct = plan_desc(desc) if desc else None
        count = _capi.attn_kernel_count()
        return [_kernel_info(self._native.explain(struct, i)) for i in range(count)]

    def explain_recur(self, **desc: Unpack[RecurDesc]) -> list[KernelInfo]:
        """As `explain`, for a `RecurPlan`."""
        struct = recur_desc(desc) if desc else None
        count = _capi.attn_recur_kernel_count()
        return [_kernel_info(self._native.explain_recur(struct, i)) for i in range(count)]

    def explain_select(self, **desc: Unpack[SelectDesc]) -> list[KernelInfo]:
        """As `explain`, for a `SelectPlan`."""
        struct = select_desc(desc) if desc else None
        count = _capi.attn_select_kernel_count()
        return [_kernel_info(self._native.explain_select(struct, i)) for i in range(count)]

    @takes(MergeArgs)
    def merge(
        self,
        outs: Sequence[Tensor],
        lses: Sequence[Tensor],
        *,
        out: Tensor,
        **args: Unpack[MergeArgs],
    ) -> None:
        """Combines partial results over disjoint keys into `out` and `lse`, which may be partials.

        The partials must have run without the sinks.
        """
        outs, lses = tuple(outs), tuple(lses)
        if len(outs) != len(lses):
            raise InvalidArgumentError(f"outs has {len(outs)} tensors, but lses has {len(lses)}")
        keywords = {**args, "outs": outs, "lses": lses, "out": out}
        if is_tracing():
            traced().merge_into(self, keywords)
        else:
            self._native.merge(keywords)


def require_backend(backend: object) -> None:
    if not isinstance(backend, Backend):
        raise TypeError(f"backend is a {type(backend).__name__}, but must be a libattn.Backend")
