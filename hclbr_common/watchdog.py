"""Ending a process that has stalled, so that Ray starts it again. Ray sees a frozen process, but not a waiting one."""

import faulthandler
import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from traceback import walk_stack

STALL_SECONDS = 300.0
LOOKS_PER_STALL = 30
# An idle Ray worker's own threads use less of a core than this.
BUSY_SHARE = 0.1
_ticks = itertools.count()
_patient_until: list[float] = []


def tick() -> None:
    """Say that a loop has moved on. From outside, one that spends its time on a single line may look stuck."""
    next(_ticks)


@contextmanager
def patience(seconds: float) -> Iterator[None]:
    """Count as work a wait that may rightly be so long."""
    _patient_until.append(until := time.monotonic() + seconds)
    try:
        yield
    finally:
        _patient_until.remove(until)


class _Activity:
    """Tells whether a thread, or a pool that it waits for, has worked since the last look."""

    def __init__(self, waits_busily: bool) -> None:
        self._thread, self._waits_busily, self._looks = threading.get_ident(), waits_busily, 0
        self._clock = time.pthread_getcpuclockid(self._thread)
        self._last = self._look()

    def _look(self) -> tuple[float, float, float, object]:
        self._looks += 1
        # Keeping a frame would keep its arrays alive.
        stack = [(frame.f_code, frame.f_lasti) for frame, _ in walk_stack(sys._current_frames()[self._thread])]
        place = stack, next(_ticks) - self._looks
        return time.monotonic(), time.clock_gettime(self._clock), time.process_time(), place

    def __call__(self) -> bool:
        before, now = self._last, self._look()
        self._last, passed = now, now[0] - before[0]
        if now[3] != before[3] or now[0] < max(_patient_until, default=0):
            return True
        is_busy = now[1] - before[1] > 1e-3 * passed or now[2] - before[2] > BUSY_SHARE * passed
        return is_busy and not self._waits_busily


@contextmanager
def watchdog(seconds: float, shared: Callable[[int], int] | None = None, waits_busily: bool = False) -> Iterator[None]:
    """Print every thread's stack and exit, once nothing has moved for `seconds`.

    `shared` adds to a count that a job's workers share, so that one may wait for as long as another works. A thread
    that `waits_busily`, as on a GPU, counts as working only when it has moved on in its code.
    """
    has_worked, done = _Activity(waits_busily), threading.Event()

    def watch() -> None:
        count = 0
        while not done.wait(seconds / LOOKS_PER_STALL):
            before, worked = count, has_worked()
            with suppress(RuntimeError):
                count = shared(worked) if shared else count + worked
            if (worked or count != before) and not done.is_set():
                faulthandler.dump_traceback_later(seconds, file=2, exit=True)

    faulthandler.dump_traceback_later(seconds, file=2, exit=True)
    (thread := threading.Thread(target=watch, name="watchdog", daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        faulthandler.cancel_dump_traceback_later()
