"""What DLPack leaves to each framework: making tensors, streams, threads and gradients.

No framework is imported here. One is only used once the caller has passed one of its tensors.
"""

import functools
import sys
from contextlib import nullcontext
from typing import Any

from libattn._errors import InvalidArgumentError, UnsupportedError
from libattn._types import Stream, Tensor, stream_address

Shape = tuple[int, ...]


class Framework:
    """Any producer with an array API namespace, such as NumPy."""

    def is_capturing(self, like: Tensor) -> bool:
        return False

    def threads(self) -> int:
        """How many the framework has been told to use on the CPU, or 0."""
        return 0

    def unusable_kind(self, tensor: Tensor) -> str | None:
        """What the tensor is, if it is not strided memory."""
        return None

    def empty(self, like: Tensor, shape: Shape, dtype: str, stream: Stream = None) -> Tensor:
        """A tensor beside `like`, for work on `stream`."""
        namespace = self._namespace(like)
        return namespace.empty(shape, dtype=self._dtype(namespace, dtype), **self._place(like))

    def constant(self, like: Tensor, values: Any, dtype: str) -> Tensor:
        namespace = self._namespace(like)
        return namespace.asarray(values, dtype=self._dtype(namespace, dtype), **self._place(like))

    def full(self, like: Tensor, shape: Shape, dtype: str, value: float) -> Tensor:
        tensor = self.empty(like, shape, dtype)
        tensor[...] = value
        return tensor

    def lend(self, tensor: Tensor, stream: Stream) -> object:
        """Keeps the tensor's memory from reuse while `stream` works on it.

        The caller holds the result until it has given the stream the last of that work.
        """
        return None

    def forbid_backward(self, result: Tensor, *inputs: Tensor) -> None:
        """Makes a backward pass from `result` to the inputs fail, and not skip them in silence."""

    def share_allocation(self, first: Tensor, second: Tensor | None) -> bool:
        """Whether a compiler sees the tensors lie in one allocation."""
        return False

    def are_slices_of_one(self, first: Tensor, second: Tensor | None) -> bool:
        """Whether a compiler sees the tensors lie one after the other in one allocation."""
        return False

    def _namespace(self, like: Tensor) -> Any:
        if hasattr(like, "__array_namespace__"):
            return like.__array_namespace__()
        if hasattr(like, "__array_interface__") and "numpy" in sys.modules:
            return sys.modules["numpy"]
        raise TypeError(
            f"libattn cannot make tensors like a {type(like).__name__}: pass a PyTorch, CuPy or "
            "NumPy tensor, or give a Plan its `workspace` and `out`"
        )

    def _place(self, like: Tensor) -> dict[str, Any]:
        return {"device": like.device} if hasattr(like, "device") else {}

    def _dtype(self, namespace: Any, name: str) -> Any:
        if hasattr(namespace, name):
            return getattr(namespace, name)
        import ml_dtypes  # Gives NumPy and CuPy their bf16 and FP8.

        return getattr(ml_dtypes, name)


class Torch(Framework):
    def __init__(self) -> None:
        self.torch: Any = sys.modules["torch"]

        class NoBackward(self.torch.autograd.Function):  # type: ignore[misc, name-defined]
            @staticmethod
            def forward(context: Any, result: Tensor, *inputs: Tensor) -> Tensor:
                context.mark_dirty(result)
                return result

            @staticmethod
            def backward(context: Any, *gradients: Tensor) -> None:
                raise UnsupportedError("libattn is for inference, and has no backward pass")

        self._no_backward = NoBackward

    def current_stream(self, device_index: int) -> int:
        return int(self.torch.cuda.current_stream(device_index).cuda_stream)

    def is_capturing(self, like: Tensor) -> bool:
        return bool(like.is_cuda and self.torch.cuda.is_current_stream_capturing())

    def threads(self) -> int:
        return int(self.torch.get_num_threads())

    def unusable_kind(self, tensor: Tensor) -> str | None:
        if tensor.is_nested:
            return "nested"
        if tensor.layout != self.torch.strided:
            return str(tensor.layout).removeprefix("torch.")
        return "meta" if tensor.is_meta else None

    def empty(self, like: Tensor, shape: Shape, dtype: str, stream: Stream = None) -> Tensor:
        if stream is None or not like.is_cuda:
            return like.new_empty(shape, dtype=getattr(self.torch, dtype))
        with self.torch.cuda.stream(self._stream(like, stream)):
            tensor = self.empty(like, shape, dtype)
        tensor.record_stream(self.torch.cuda.current_stream(like.device))  # Its likely reader.
        return tensor

    def full(self, like: Tensor, shape: Shape, dtype: str, value: float) -> Tensor:
        return self.empty(like, shape, dtype).fill_(value)

    def lend(self, tensor: Tensor, stream: Stream) -> object:
        tensor.record_stream(self._stream(tensor, stream))
        return stream

    def forbid_backward(self, result: Tensor, *inputs: Tensor) -> None:
        if self.torch.is_grad_enabled():
            self._no_backward.apply(result, *inputs)

    def share_allocation(self, first: Tensor, second: Tensor | None) -> bool:
        if not isinstance(second, self.torch.Tensor):
            return False
        return first.untyped_storage() is second.untyped_storage()

    def are_slices_of_one(self, first: Tensor, second: Tensor | None) -> bool:
        if second is None or not self.share_allocation(first, second):
            return False
        return bool(abs(first.data_ptr() - second.data_ptr()) >= min(first.nbytes, second.nbytes))

    def _stream(self, like: Tensor, stream: Stream) -> Any:
        if isinstance(stream, self.torch.cuda.Stream):
            return stream
        if address := stream_address(stream):
            return self.torch.cuda.ExternalStream(address, like.device)
        return self.torch.cuda.default_stream(like.device)

    def _namespace(self, like: Tensor) -> Any:
        return self.torch


class CuPy(Framework):
    def __init__(self) -> None:
        self.cupy: Any = sys.modules["cupy"]

    def current_stream(self, device_index: int) -> int:
        return int(self.cupy.cuda.get_current_stream(device_index).ptr)

    def is_capturing(self, like: Tensor) -> bool:
        return bool(self.cupy.cuda.get_current_stream(like.device.id).is_capturing())

    def empty(self, like: Tensor, shape: Shape, dtype: str, stream: Stream = None) -> Tensor:
        with like.device, nullcontext() if stream is None else self._stream(stream):
            return self.cupy.empty(shape, self._dtype(self.cupy, dtype))

    def constant(self, like: Tensor, values: Any, dtype: str) -> Tensor:
        with like.device:
            return self.cupy.asarray(values, dtype)

    def lend(self, tensor: Tensor, stream: Stream) -> object:
        return _Loan(self._stream(stream))

    def _stream(self, stream: Stream) -> Any:
        address = stream_address(stream)
        for known in (stream, self.cupy.cuda.get_current_stream()):
            if getattr(known, "ptr", None) == address:
                return known  # It keeps the stream alive.
        return self.cupy.cuda.ExternalStream(address)


class _Loan:
    """Waits for a CuPy stream when it is dropped, since CuPy's pool cannot be told to."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __del__(self) -> None:
        if not self._stream.is_capturing():
            self._stream.synchronize()


@functools.cache
def framework_of(tensor_type: type) -> Framework:
    packages = {base.__module__.partition(".")[0] for base in tensor_type.__mro__}
    if "torch" in packages:
        return Torch()
    if "cupy" in packages:
        return CuPy()
    return Framework()


def require_tensor(name: str, value: Any) -> Framework:
    """The framework of an argument that must be a tensor."""
    if not hasattr(value, "__dlpack__"):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a DLPack tensor")
    tensor_type: type = type(value)
    framework = framework_of(tensor_type)
    if kind := framework.unusable_kind(value):
        raise InvalidArgumentError(
            f"{name} cannot be shared through DLPack: it is a {kind} tensor, but must be a dense "
            "one that has memory"
        )
    return framework
