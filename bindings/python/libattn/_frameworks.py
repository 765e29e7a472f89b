"""What DLPack leaves to each framework: making tensors, and finding the current stream.

No framework is imported here. One is only used once the caller has passed one of its tensors.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from libattn._errors import UnsupportedError
from libattn._types import Tensor

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class Framework:
    """Any producer with an array API namespace, such as NumPy."""

    def is_capturing(self, like: Tensor) -> bool:
        return False

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor:
        namespace = self._namespace(like)
        return namespace.empty(shape, dtype=self._dtype(namespace, dtype), **self._place(like))

    def constant(self, like: Tensor, values: Any, dtype: str) -> Tensor:
        namespace = self._namespace(like)
        return namespace.asarray(values, dtype=self._dtype(namespace, dtype), **self._place(like))

    def full(self, like: Tensor, shape: tuple[int, ...], dtype: str, value: float) -> Tensor:
        tensor = self.empty(like, shape, dtype)
        tensor[...] = value
        return tensor

    def forbid_backward(self, result: Tensor, *inputs: Tensor) -> Tensor:
        return result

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
                return result.detach()

            @staticmethod
            def backward(context: Any, *gradients: Tensor) -> None:
                raise UnsupportedError("libattn is for inference, and has no backward pass")

        self._no_backward = NoBackward

    def current_stream(self, device_index: int) -> int:
        return int(self.torch.cuda.current_stream(device_index).cuda_stream)

    def is_capturing(self, like: Tensor) -> bool:
        return bool(like.is_cuda and self.torch.cuda.is_current_stream_capturing())

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor:
        return like.new_empty(shape, dtype=getattr(self.torch, dtype))

    def full(self, like: Tensor, shape: tuple[int, ...], dtype: str, value: float) -> Tensor:
        return self.empty(like, shape, dtype).fill_(value)

    def forbid_backward(self, result: Tensor, *inputs: Tensor) -> Tensor:
        """Makes a backward pass fail, where it would otherwise skip attention in silence."""
        tracked = [tensor for tensor in inputs if getattr(tensor, "requires_grad", False)]
        if tracked and self.torch.is_grad_enabled():
            return self._no_backward.apply(result, *tracked)
        return result

    def _namespace(self, like: Tensor) -> Any:
        return self.torch


class CuPy(Framework):
    def __init__(self) -> None:
        self.cupy: Any = sys.modules["cupy"]

    def current_stream(self, device_index: int) -> int:
        return int(self.cupy.cuda.get_current_stream(device_index).ptr)

    def is_capturing(self, like: Tensor) -> bool:
        return bool(self.cupy.cuda.get_current_stream(like.device.id).is_capturing())

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor:
        with like.device:
            return self.cupy.empty(shape, self._dtype(self.cupy, dtype))

    def constant(self, like: Tensor, values: Any, dtype: str) -> Tensor:
        with like.device:
            return self.cupy.asarray(values, dtype)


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
    return framework_of(tensor_type)


def untraced(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Makes torch.compile call the function as it is, since DLPack cannot be traced."""

    @functools.wraps(function)
    def call(*args: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        compiler: Any = sys.modules.get("torch.compiler")
        target = compiler.disable(function) if compiler and compiler.is_compiling() else function
        return target(*args, **keywords)

    return call
