import contextlib
import os
import signal
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from fcil_fleet.simulation.worker_process import WorkerProcess
from fcil_proto.errors import FcilError, InputError, StateError


@contextlib.contextmanager
def holding(module):
    with contextlib.closing(WorkerProcess(import_module)) as worker:
        worker.make(module)
        yield worker


def call(worker, method, *arguments):
    worker.begin(method, *arguments)
    return worker.result()


def test_printing_does_not_disturb_the_answers():
    with holding("os") as worker:
        assert call(worker, "write", 1, b"noise") == 5
        assert call(worker, "getpid") != os.getpid()


def test_an_error_is_raised_here_with_its_traceback():
    with holding("fcil_proto.names") as worker:
        with pytest.raises(InputError, match="must be text") as raised:
            call(worker, "clean_name", 0.5)
        assert "clean_name" in raised.value.__notes__[0]
        assert call(worker, "clean_name", " cat ") == "cat"
    with holding("no_such_module") as worker, pytest.raises(ModuleNotFoundError):
        call(worker, "anything")


def test_an_error_that_pickle_cannot_rebuild_keeps_its_message():
    code = "from fcil_proto.errors import RefusedError; raise RefusedError('revoked', 'No.')"
    with holding("builtins") as worker, pytest.raises(FcilError, match=r"^No\."):
        call(worker, "exec", code, {})


def test_a_process_that_dies_is_reported():
    with holding("os") as worker, pytest.raises(StateError, match="status 3"):
        call(worker, "_exit", 3)


def test_closing_ends_a_call_and_deletes_temporary_files():
    with holding("builtins") as worker:
        folder = Path(call(worker, "eval", "__import__('tempfile').mkdtemp()", {}))
        assert folder.exists()
        worker.begin("eval", "__import__('time').sleep(600)", {})
    assert worker._process.returncode == 0
    assert not folder.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot signal one process")
def test_ctrl_c_is_left_to_the_parent():
    with holding("os") as worker:
        os.kill(call(worker, "getpid"), signal.SIGINT)
        assert call(worker, "getppid") == os.getpid()


def test_a_script_with_no_main_guard_runs_once_and_its_death_ends_the_child(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import importlib, os\n"
        "from fcil_fleet.simulation.worker_process import WorkerProcess\n"
        "worker = WorkerProcess(importlib.import_module)\n"
        "worker.make('time')\n"
        "worker.begin('sleep', 0)\n"
        "print(worker.result(), flush=True)\n"
        "worker.begin('sleep', 90)\n"
        "os._exit(0)\n"
    )
    # The child has the script's stderr, so this returns only once both have ended.
    done = subprocess.run(
        [sys.executable, script],
        capture_output=True,
        text=True,
        timeout=60,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    )
    assert (done.stdout, done.stderr) == ("None\n", "")
