"""The command line and the table of the scripts that time an operation beside its peers."""

import argparse
import functools
import re
import sys
from collections.abc import Callable, Mapping
from typing import TypeVar

import timing
import torch
from peer_inputs import DEVICE, Layers
from results import Row, failure, meets, operation_targets, print_line

import libattn

Shape = TypeVar("Shape")


def _peer_us(layers: Layers) -> float:
    layers.run(0)  # Compiles and tunes its kernels, which cannot happen in a graph.
    us, _ = timing.in_model_us(layers.run, layers.size)
    if us <= 0:
        raise RuntimeError("its time is lost in noise")
    return us


def _print_row(name: str, us: float, target: Row, peer: Callable[[], Layers]) -> bool:
    """Times the peer, and returns whether it failed."""
    wanted = float(target["target_speedup"])
    try:
        peer_us = _peer_us(peer())
    except Exception as error:
        is_missing = isinstance(error, ImportError)
        note = f"{target['peer']} {'is skipped' if is_missing else 'failed'}: {failure(error)}"
        print_line(name, [f"{us:.2f}", "", "", f"{wanted:.2f}", ""], note)
        return not is_missing
    gain = peer_us / us
    cells = [f"{us:.2f}", f"{peer_us:.2f}", f"{gain:.3f}", f"{wanted:.2f}"]
    print_line(name, [*cells, "yes" if meets(gain, wanted) else "no"], target["peer"])
    return False


def _chosen(description: str | None, names: list[str]) -> list[str]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", default="", metavar="REGEX", help="rows whose name matches")
    only = parser.parse_args().only
    try:
        chosen = [name for name in names if re.search(only, name)]
    except re.error as error:
        parser.error(f"--only {only}: {error}")
    if not chosen:
        parser.error(f"--only {only} matches no row")
    return chosen


def main(
    description: str | None,
    rows: Mapping[str, Shape],
    libattn_us: Callable[[libattn.Backend, Shape], float],
    peer: Callable[[libattn.Backend, Shape], Layers],
) -> None:
    """Only the rows of operations.csv have a peer."""
    names, failed = _chosen(description, list(rows)), []
    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA GPU, and a CUDA build of PyTorch")
    backend = libattn.Backend(DEVICE)
    print(f"{backend.name}, PyTorch {torch.__version__}. The targets are for an H100.")
    print_line("times in us", ["libattn", "peer", "speed-up", "target", "met"])
    for name in names:
        us, target = libattn_us(backend, rows[name]), operation_targets().get(name)
        if target is None:
            print_line(name, [f"{us:.2f}", "", "", "", ""])
        elif _print_row(name, us, target, functools.partial(peer, backend, rows[name])):
            failed.append(name)
    if failed:
        sys.exit(f"A peer failed on {', '.join(failed)}")
