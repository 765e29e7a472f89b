"""What the native module calls, by name, when it is off its fast path."""

from typing import Any, NoReturn

from libattn._errors import InvalidArgumentError, exception_for
from libattn._frameworks import Torch, framework_of, require_tensor
from libattn._types import DTYPE_NAMES, Stream, Tensor, dtype_name
from libattn._types import stream_address as stream_address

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


def refuse_export(name: str, error: BaseException) -> NoReturn:
    reason = str(error).partition("\n")[0]  # PyTorch goes on with its C++ stack.
    raise InvalidArgumentError(f"{name} cannot be shared through DLPack: {reason}")


def inspect_type(tensor_type: type) -> tuple[object, object, object]:
    """The type's DLPack C interface, stream query and PyTorch's `is_neg`, where it has them."""
    framework = framework_of(tensor_type)
    return (
        getattr(tensor_type, "__dlpack_c_exchange_api__", None),
        getattr(framework, "current_stream", None),
        getattr(tensor_type, "is_neg", None) if isinstance(framework, Torch) else None,
    )


def forbid_backward(result: Tensor, inputs: list[Tensor]) -> None:
    require_tensor("a result", result).forbid_backward(result, *inputs)


def lend(tensor: Tensor, stream: Stream, address: int) -> object:
    return require_tensor("an array", tensor).lend(tensor, address if stream is None else stream)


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
        refuse_export(name, error)
