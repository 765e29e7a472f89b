"""The library's statuses and faults as exceptions."""

from typing import Any

from libattn import _capi


class Error(Exception):
    """Any failure that libattn reports."""


class InvalidArgumentError(Error, ValueError):
    """The call breaks the contract."""


class UnsupportedError(Error, NotImplementedError):
    """The call is valid, but this build or device cannot serve it."""


class DeviceError(Error, RuntimeError):
    """The driver or the device failed."""


class FileError(Error, OSError):
    """A capture or a tuning profile cannot be read or written, or is damaged."""


class MetadataError(Error, ValueError):
    """Offsets, lengths, pages or slots on the device are wrong.

    `check_status` sets `kind`, such as "page", and `index`, the lowest request, token or pair at
    fault.
    """

    kind: str | None = None
    index: int | None = None


_EXCEPTIONS: dict[int, type[Exception]] = {
    _capi.ATTN_ERROR_INVALID: InvalidArgumentError,
    _capi.ATTN_ERROR_UNSUPPORTED: UnsupportedError,
    _capi.ATTN_ERROR_DEVICE: DeviceError,
    _capi.ATTN_ERROR_METADATA: MetadataError,
    _capi.ATTN_ERROR_OUT_OF_MEMORY: MemoryError,
    _capi.ATTN_ERROR_FILE: FileError,
}


def exception_for(status: int, message: str) -> Exception:
    if status in _EXCEPTIONS:
        return _EXCEPTIONS[status](message)
    return Error(f"{_capi.attn_status_name(status)}: {message}")


def enum_names(prefix: str) -> dict[int, str]:
    """The lower-case names of one of the header's enums, by value."""
    return {
        value: name.removeprefix(prefix).lower()
        for name, value in vars(_capi).items()
        if name.startswith(prefix)
    }


def check_status(status: Any) -> None:
    """Raises MetadataError if a status tensor holds a fault. On a GPU this waits for the stream.

    The tensor keeps its fault until the caller zeroes it.
    """
    record = status if isinstance(status, int) else int(status.item())
    fault = _capi.attn_fault()
    try:
        _capi.attn_fault_decode(record % 2**64, fault)
    except MetadataError as error:
        error.kind = enum_names("ATTN_FAULT_").get(fault.kind)
        error.index = fault.index
        raise
