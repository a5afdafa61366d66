"""A DATASET's generations: each `prepare` writes a new one, and an old one stays while a job reads it."""

import fcntl
import re
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from data_prep.dataset import MANIFEST, Dataset, id_file
from hclbr_common.errors import Damaged, InputError
from hclbr_common.lock import LOCK, heartbeat
from hclbr_common.progress import say
from hclbr_common.storage import Location, PathLike

# An object store has no locks, so a reader keeps rewriting a lease. One this old was left by a killed job.
LEASE_SECONDS = 900
_GENERATION = re.compile(r"data-[0-9a-f]{12}")
_LEASE = re.compile(rf"\.lease-({_GENERATION.pattern})-[0-9a-f]+")
_DRAFT = re.compile(rf"\.{re.escape(MANIFEST)}\..*\.tmp")


def new_generation(dataset: Location) -> Location:
    return dataset / f"data-{uuid.uuid4().hex[:12]}"


def check_replaceable(dataset: Location) -> None:
    names = [] if dataset.is_file() else [entry.name for entry in dataset.children()]
    others = {name for name in names if not any(own.fullmatch(name) for own in (_GENERATION, _LEASE, _DRAFT))}
    if dataset.is_file() or others - {LOCK}:
        try:
            Dataset.open(dataset)
        except InputError as error:
            if not (isinstance(error, Damaged) and any(map(_GENERATION.fullmatch, names))):
                raise InputError(
                    f"{dataset} exists and is not a dataset that this release can replace. Choose a new folder."
                ) from error


def _pin_file(generation: Location) -> str:
    """Every format has this file, and locking it needs no right to write."""
    return id_file(generation, "user").path


@contextmanager
def pinned(generation: Location) -> Iterator[None]:
    """Keep `prune` from a generation."""
    with ExitStack() as stack:
        if generation.is_local:
            with suppress(FileNotFoundError):
                fcntl.flock(stack.enter_context(open(_pin_file(generation), "rb")), fcntl.LOCK_SH)
        else:
            lease = generation.parent / f".lease-{generation.name}-{uuid.uuid4().hex[:12]}"
            try:
                lease.create().close()
            except OSError:
                say(f"{generation.parent} cannot be written, so a `prepare` there would not wait for this job.")
            else:
                stack.callback(lease.remove)
                stack.enter_context(heartbeat(lambda: lease.create().close()))
        yield


@contextmanager
def held_dataset(where: PathLike) -> Iterator[Dataset]:
    """A dataset that stays readable, whatever is prepared in its place."""
    while True:
        dataset = Dataset.open(where)
        with pinned(dataset.folder):
            # A generation that was still the current one after it was pinned cannot have been pruned.
            if Dataset.open(dataset.location).folder == dataset.folder:
                yield dataset
                return


def prune(dataset: Location) -> None:
    """Remove every generation that is neither current nor pinned."""
    entries, leased = dataset.children(), set()
    # The manifest was just written, so its time is the store's own clock.
    now = (dataset / MANIFEST).modified()
    # Listed again, after the generations, so that each one's writer is seen to hold it.
    for entry in dataset.children():
        if lease := _LEASE.fullmatch(entry.name):
            if now - entry.modified() < LEASE_SECONDS:
                leased.add(lease[1])
            else:
                entry.remove()
    kept = leased | {Dataset.open(dataset).folder.name}
    for entry in entries:
        if _DRAFT.fullmatch(entry.name):
            entry.remove()
        elif _GENERATION.fullmatch(entry.name) and entry.name not in kept:
            _remove_unless_locked(entry)


def _remove_unless_locked(generation: Location) -> None:
    with ExitStack() as stack, suppress(BlockingIOError):
        if generation.is_local:
            with suppress(FileNotFoundError):
                pin = stack.enter_context(open(_pin_file(generation), "r+b"))
                fcntl.flock(pin, fcntl.LOCK_EX | fcntl.LOCK_NB)
        generation.remove()
