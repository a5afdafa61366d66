"""A private Ray in a process of its own.

Ray reads its token and settings once in a process. Were the private one started in the caller's, their own
`ray.init()` would fail, whether it came before or after.
"""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

from hclbr_common.errors import Diverged, InputError

_process_is_ours = threading.Event()


def claim_process() -> None:
    """Say that no caller shares this process, as on the command line."""
    _process_is_ours.set()


def apart_from_caller[T](call: Callable[[], T]) -> T:
    """Make a picklable call that may start a private Ray."""
    from hclbr_dist.cluster.connection import on_a_cluster

    if _process_is_ours.is_set() or on_a_cluster():
        return call()
    with tempfile.TemporaryDirectory(prefix="hclbr-") as scratch:
        (file := Path(scratch, "call")).write_bytes(pickle.dumps(call))
        # A notebook shows only what goes through its own streams.
        output = None if sys.stderr is sys.__stderr__ else subprocess.PIPE
        with subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as this; this.answer()", file],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output and subprocess.STDOUT,
            text=True,
            # Ctrl-C reaches it once, through its input.
            process_group=0,
        ) as child:
            assert child.stdin
            try:
                sys.stderr.writelines(child.stdout or ())
                child.wait()
            finally:
                child.stdin.close()
                child.wait()
        if child.returncode:
            raise ChildProcessError(f"The process that ran Ray ended with status {child.returncode}.")
        result, error = pickle.loads(file.read_bytes())
    if error:
        raise error
    return result


def _stop_when_input_closes() -> None:
    os.read(0, 1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def answer() -> None:
    """The child's side. It stops when its input closes, as it does if the caller dies."""
    claim_process()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    threading.Thread(target=_stop_when_input_closes, daemon=True).start()
    outcome: tuple[object, Exception | None]
    file = Path(sys.argv[1])
    try:
        outcome = pickle.loads(file.read_bytes())(), None
    except (InputError, Diverged, OSError) as error:
        outcome = None, error
    except Exception:
        outcome = None, RuntimeError(traceback.format_exc())
    except KeyboardInterrupt:
        shutil.rmtree(file.parent, ignore_errors=True)
        raise SystemExit(130) from None
    file.write_bytes(pickle.dumps(outcome))
