"""Progress: a bar on a terminal, occasional plain lines in a job's log."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Self

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 15


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


class Progress:
    def __init__(self, label: str, total: int, done: int = 0, shown: bool = True) -> None:
        self._label, self._total, self._first, self._done = label, total, done, done
        self._started = self._last_line = time.monotonic()
        on_terminal = sys.stderr.isatty()
        self._plain = shown and not on_terminal
        self._bar = tqdm(desc=label, total=total, initial=done, leave=False, disable=not shown or self._plain)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def advance(self, count: int = 1) -> None:
        self._done += count
        self._bar.update(count)
        now = time.monotonic()
        if self._plain and count and now - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = now
            left = (now - self._started) * (self._total - self._done) / (self._done - self._first)
            say(f"{self._label}: {self._done:,} of {self._total:,}, {tqdm.format_interval(left)} left")


def tracked[T](values: Iterable[T], label: str, total: int) -> Iterator[T]:
    with Progress(label, total) as progress:
        for value in values:
            yield value
            progress.advance()
