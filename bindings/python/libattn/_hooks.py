"""What the native module calls, by name, when it is off its fast path."""

from collections.abc import Callable
from typing import Any, NoReturn

from libattn._errors import InvalidArgumentError, exception_for
from libattn._frameworks import framework_of, require_tensor
from libattn._types import DTYPE_NAMES, Stream, Tensor, dtype_name

# By DLDeviceType. Pinned memory is the CPU's, and managed memory is CUDA's.
_DEVICE_TYPES = {1: "cpu", 2: "cuda", 3: "cpu", 10: "hip", 11: "cpu", 13: "cuda"}


def device_name(device: tuple[int, int]) -> str:
    kind = _DEVICE_TYPES.get(device[0], f"DLPack device type {device[0]}")
    return kind if kind == "cpu" else f"{kind}:{device[1]}"


def raise_status(status: int, message: bytes) -> NoReturn:
    raise exception_for(status, message.decode(errors="replace"))


def refuse_device(name: str, actual: tuple[int, int], wanted: tuple[int, int]) -> NoReturn:
    raise InvalidArgumentError(
        f"{name} is on {device_name(actual)}, but the backend is {device_name(wanted)}"
    )


def inspect_type(tensor_type: type) -> tuple[object, Callable[[int], int] | None]:
    """The type's DLPack C interface, and its framework's stream query, where they exist."""
    return (
        getattr(tensor_type, "__dlpack_c_exchange_api__", None),
        getattr(framework_of(tensor_type), "current_stream", None),
    )


def stream_address(stream: Stream) -> int:
    if hasattr(stream, "cuda_stream"):  # PyTorch
        return int(stream.cuda_stream)
    if hasattr(stream, "ptr"):  # CuPy
        return int(stream.ptr)
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise TypeError(f"stream is a {type(stream).__name__}, but must be a stream or its address")


def export_slowly(name: str, tensor: Tensor, stream: int | None) -> tuple[Any, int]:
    """Exports a tensor whose plain `__dlpack__` call failed.

    Returns a capsule, and the dtype to take its bits for, or 0.
    """
    require_tensor(name, tensor)
    if getattr(tensor, "requires_grad", False):
        tensor = tensor.detach()
    if device_name(tensor.__dlpack_device__()) == "cpu":
        stream = None

    # DLPack has the types of ml_dtypes, but NumPy does not export them.
    code = 0
    dtype = getattr(tensor, "dtype", None)
    if getattr(dtype, "type", object).__module__.startswith("ml_dtypes"):
        code = next((key for key, known in DTYPE_NAMES.items() if known == dtype_name(dtype)), 0)
        tensor = tensor.view(f"u{tensor.itemsize}") if code else tensor

    try:
        try:
            return tensor.__dlpack__(stream=stream, max_version=(1, 0)), code
        except TypeError:  # A producer from before DLPack 1.0.
            return tensor.__dlpack__(stream=stream), code
    except BufferError as error:
        raise InvalidArgumentError(f"{name} cannot be shared through DLPack: {error}") from error
