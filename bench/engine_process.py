"""A vLLM engine in a process of its own, so that several can share a card and start together."""

import multiprocessing
import os
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


class EngineError(RuntimeError):
    pass


class EngineProcess:
    """Starts an `engine.Engine` with these options, and sends all that it prints to `log`."""

    def __init__(self, log: Path, timeout: float, **options: Any) -> None:
        self._log, self._timeout = log, timeout
        log.write_text("")
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe()
        self._child = spawn.Process(target=_serve, args=(theirs, log, options), daemon=True)
        self._child.start()
        theirs.close()

    def __enter__(self) -> "EngineProcess":
        return self

    def __exit__(self, *error: object) -> None:
        self._child.kill()
        self._child.join()

    def send(self, method: str, *args: Any) -> None:
        """Has the engine call one of its methods, once it has started."""
        try:
            self._pipe.send((method, args))
        except OSError:
            raise self._error("has ended") from None

    def receive(self) -> Any:
        try:
            if self._pipe.poll(self._timeout):
                return self._pipe.recv()
        except (EOFError, OSError):
            raise self._error("failed") from None
        raise self._error(f"gave no answer within {self._timeout:g} s")

    def call(self, method: str, *args: Any) -> Any:
        self.send(method, *args)
        return self.receive()

    def _error(self, what: str) -> EngineError:
        last_lines = "\n".join(self._log.read_text(errors="replace").splitlines()[-25:])
        return EngineError(f"The engine {what}. {self._log} ends with:\n{last_lines}")


def _serve(pipe: Connection, log: Path, options: dict[str, Any]) -> None:
    file = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The model too runs in this process.
    try:
        from engine import Engine

        engine = Engine(**options)
        while True:
            method, args = pipe.recv()
            pipe.send(getattr(engine, method)(*args))
    except BaseException:
        os.write(2, traceback.format_exc().encode())
        os._exit(1)  # vLLM's own shutdown may hang after a fault.
