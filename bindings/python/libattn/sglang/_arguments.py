"""Gets libattn past the checks that list SGLang's own backends by name.

Where libattn has all that a check asks for, the check sees `triton` in its place. Each function is
named after the step of SGLang's that it wraps.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution

from libattn.sglang import NAME

Resolve = Callable[[Any], None]

_STAND_IN = "triton"
# These are checked for sinks, chunked masks, heads of 512 values or windows.
_MODELS = ("GptOssFor", "Llama4For", "Gemma4For", "Gemma4UnifiedFor", "Exaone4For")


def handle_model_specific_adjustments(args: Any, flags: list[str], resolve: Resolve) -> None:
    is_served = model_config_of(args).hf_config.architectures[0].startswith(_MODELS)
    _resolve_as_stand_in(args, flags if is_served else [], resolve)


def handle_speculative_decoding(args: Any, flags: list[str], resolve: Resolve) -> None:
    """Draft trees are checked for pages of more than one token."""
    _resolve_as_stand_in(args, flags if args.speculative_algorithm else [], resolve)


def _resolve_as_stand_in(args: Any, flags: list[str], resolve: Resolve) -> None:
    def rename(old: str, new: str) -> None:
        view = resolving_view(args)
        declare_resolution(args, NAME, **{f: new for f in flags if getattr(view, f) == old})

    flags = [flag for flag in flags if getattr(resolving_view(args), flag) == NAME]
    rename(NAME, _STAND_IN)
    resolve(args)
    rename(_STAND_IN, NAME)
