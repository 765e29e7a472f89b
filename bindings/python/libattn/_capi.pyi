# SWIG generates this module from bindings/swig/python.i, without types.
from typing import Any

def __getattr__(name: str) -> Any: ...
