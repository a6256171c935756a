"""An object that lives in a child process, and is called through that process's own pipes.

`multiprocessing` would not do. It either forks, which is unsafe beside threads, or runs the user's
script again in each child and leaves a tracking process behind.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fcil_proto.errors import FcilError, StateError

# Ctrl-C reaches the children too, and is the parent's to deal with.
_START = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:] = sys.argv[1:]
from {__name__} import serve
serve()
"""
_EXIT_SECONDS = 10
_ALLOCATOR = {"MALLOC_ARENA_MAX": "1", "MALLOC_TOP_PAD_": str(64 * 2**20)}
"""Settings for glibc: threads take turns with one heap, which keeps its pages between arrays."""
_BROKEN_PIPE = (OSError, EOFError, pickle.UnpicklingError)


class WorkerProcess:
    """A child process that starts at once and imports `kind`, so as to be ready for `make`.

    The process ends with `close`, or as soon as this one does. It is given no time to tidy up, but
    `close` deletes its temporary files.
    """

    def __init__(self, kind: Callable[..., object]) -> None:
        self._stack = contextlib.ExitStack()
        try:
            folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="fcil-"))
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=_ALLOCATOR | os.environ | {"TMPDIR": folder},
            )
            assert self._process.stdin is not None
            assert self._process.stdout is not None
            self._requests, self._answers = self._process.stdin, self._process.stdout
            self._stack.callback(self._end)
            self._send(kind)
        except BaseException:
            self.close()
            raise

    def make(self, *arguments: Any) -> None:
        """Have the child make `kind(*arguments)`, once and before any call.

        If that fails, every call fails.
        """
        self._send(arguments)

    def begin(self, method: str, *arguments: Any) -> None:
        """Begin a call of the object's `method`."""
        self._send((method, arguments))

    def result(self) -> Any:
        """Wait for the oldest open call, and return or raise what it did."""
        try:
            value, error = pickle.load(self._answers)
        except _BROKEN_PIPE:
            raise self._lost() from None
        if error:
            raise error
        return value

    def _send(self, request: object) -> None:
        try:
            pickle.dump(request, self._requests, pickle.HIGHEST_PROTOCOL)
            self._requests.flush()
        except OSError:
            raise self._lost() from None

    def _lost(self) -> StateError:
        self.close()
        return StateError(
            f"A process with some of the simulation's devices ended with the status "
            f"{self._process.returncode}. If memory ran out, use fewer devices or images."
        )

    def _end(self) -> None:
        with contextlib.suppress(OSError):
            self._requests.close()
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._answers.close()

    def close(self) -> None:
        self._stack.close()


def serve() -> None:
    """Serve calls, in the child.

    They run on a second thread, so that this one sees the parent go.
    """
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # Whatever the object's code reads or prints must not touch the pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    caller = ThreadPoolExecutor(1)

    def answer(method: str, arguments: tuple[Any, ...]) -> None:
        try:
            content = pickle.dumps((getattr(made.result(), method)(*arguments), None))
        except BaseException as error:
            content = pickle.dumps((None, _portable(error)))
        answers.write(content)
        answers.flush()

    try:
        kind = pickle.load(requests)
        made = caller.submit(kind, *pickle.load(requests))
        while True:
            caller.submit(answer, *pickle.load(requests))
    except _BROKEN_PIPE:
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _portable(error: BaseException) -> BaseException:
    """Return `error` with its traceback as a note, or a plainer one if pickle cannot copy it."""
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = FcilError(str(error)) if isinstance(error, FcilError) else RuntimeError(repr(error))
    copy.add_note("".join(traceback.format_exception(error)))
    return copy
