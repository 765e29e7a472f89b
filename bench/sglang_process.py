"""An SGLang engine in a process of its own, so that several can share a card and start together."""

import multiprocessing
import os
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from engine_process import EngineProcess

# An engine's cache has `max_total_tokens`, whatever the others leave of the card.
_SHARING = {"mem_fraction_static": 0.99, "sleep_on_idle": True}


class SGLangProcess(EngineProcess):
    """Starts an `sglang_engine.Engine` with these options, and sends all that it prints to `log`.

    The process is no daemon, since it starts SGLang's scheduler. That ends when its parent does.
    """

    def __init__(self, log: Path, timeout: float, **options: Any) -> None:
        self._log, self._timeout = log, timeout
        log.write_text("")
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe()
        self._child = spawn.Process(target=_serve, args=(theirs, log, _SHARING | options))
        self._child.start()
        theirs.close()


def private_ranks(file: Path) -> dict[str, str]:
    """Has an engine's ranks meet in `file`, since engines that start together may pick one port."""
    file.unlink(missing_ok=True)
    return {
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{file.resolve()}",
    }


def _serve(pipe: Connection, log: Path, options: dict[str, Any]) -> None:
    file = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    os.environ.update(private_ranks(log.with_suffix(".ranks")))
    try:
        from sglang_engine import Engine

        engine = Engine(**options)
        while True:
            method, args = pipe.recv()
            pipe.send(getattr(engine, method)(*args))
    except BaseException:
        os.write(2, traceback.format_exc().encode())
        os._exit(1)
