"""Checkpoints: the parameters, their optimiser and the loop's state, which open at any worker count."""

import uuid
from dataclasses import asdict, dataclass, field

import torch
from torch import Tensor

from data_prep.dataset import KINDS, share
from hclbr_common.errors import Damaged, InputError
from hclbr_common.storage import Location
from hclbr_dist.distributed.parameters import Parameters
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.distributed.tables import Tables
from hclbr_dist.store.arrays import INDEX, Arrays, ArrayWriter

CHECKPOINTS_KEPT = 2


@dataclass
class LoopState:
    """With the seed, `step` and `pairs_seen` are the whole random state: every draw is a hash of them."""

    step: int = 0
    pairs_seen: int = 0
    train_seconds: float = 0.0
    best_step: int = 0
    best_pairs_seen: int = 0
    best_score: float = -1.0
    # The folder that holds the best tables so far.
    best: str | None = None
    validations_since_best: int = 0
    plateaus: int = 0
    history: list[dict[str, float]] = field(default_factory=list)


def _matrices(tables: Tables, with_values: bool, with_optimiser: bool) -> dict[str, Tensor]:
    return ({"values": tables.values} if with_values else {}) | (tables.state if with_optimiser else {})


def write_parameters(
    folder: Location, parameters: Parameters, group: ProcessGroup, state: LoopState | None = None, durable: bool = True
) -> None:
    """Each worker writes its share of the rows. With a `state`, the optimiser's go too."""
    writer, ownership = ArrayWriter(folder, group), parameters.tables.ownership
    are_the_best = bool(state and state.best and state.best_step == state.step)
    for kind in KINDS:
        rows = ownership.rows(kind, share(ownership.counts[kind], group.rank, group.size))
        for name, matrix in _matrices(parameters.tables, not are_the_best, state is not None).items():
            writer.add(f"{kind}.{name}", matrix[rows].cpu().numpy())
    for name, tensor in parameters.dense_state(state is not None).items():
        writer.add_once(f"dense.{name}", tensor.cpu().numpy().ravel())
    writer.finish(asdict(state) if state else None, durable)


def read_dense(arrays: Arrays, state: dict[str, Tensor]) -> None:
    for name, tensor in state.items():
        if len(stored := arrays.whole(f"dense.{name}")) != tensor.numel():
            raise Damaged(arrays.folder / INDEX)
        tensor.copy_(torch.from_numpy(stored).view(tensor.shape))


def read_parameters(folder: Location, parameters: Parameters, with_optimiser: bool = False) -> None:
    arrays, ownership = Arrays(folder), parameters.tables.ownership
    # A checkpoint of the best step does not repeat its tables.
    if not (has_values := "user.values" in arrays):
        read_parameters(folder.parent / arrays.facts["best"], parameters)
    for kind in KINDS:
        for name, matrix in _matrices(parameters.tables, has_values, with_optimiser).items():
            for numbers, piece in arrays.read(f"{kind}.{name}", ownership.numbers(kind)):
                matrix[ownership.rows(kind, numbers)] = torch.from_numpy(piece.copy())
    read_dense(arrays, parameters.dense_state(with_optimiser))


class Checkpoints:
    """A folder counts once its index is there, and the index is written last."""

    def __init__(self, folder: Location, group: ProcessGroup) -> None:
        self.folder, self._group = folder, group
        # The best tables that each checkpoint on the disk points at.
        self._kept: dict[str, str | None] = {}

    def _new_name(self, prefix: str, step: int) -> str:
        return self._group.broadcast_object(f"{prefix}-{step:09d}-{uuid.uuid4().hex[:6]}")

    def save_best(self, parameters: Parameters, state: LoopState) -> None:
        state.best = self._new_name("best", state.step)
        write_parameters(self.folder / state.best, parameters, self._group, durable=False)
        self._prune(state.best)

    def sync_best(self, state: LoopState) -> None:
        for file in (self.folder / state.best).files() if state.best and self._group.is_leader else ():
            file.sync()

    def save(self, parameters: Parameters, state: LoopState) -> None:
        self.sync_best(state)
        name = self._new_name("step", state.step)
        write_parameters(self.folder / name, parameters, self._group, state)
        self._kept = dict([*self._kept.items(), (name, state.best)][-CHECKPOINTS_KEPT:])
        self._prune(state.best)

    def _prune(self, current_best: str | None) -> None:
        for entry in self.folder.children() if self._group.is_leader else ():
            if entry.name not in (*self._kept, *self._kept.values(), current_best):
                (entry / INDEX).remove()
                entry.remove()
        self._group.barrier()

    def _problem(self, name: str, parameters: Parameters, with_optimiser: bool) -> str:
        """Load a folder, and say what any worker found wrong with it."""
        problem = ""
        try:
            read_parameters(self.folder / name, parameters, with_optimiser)
        except (Damaged, KeyError) as error:
            problem = str(error)
        if problem := max(self._group.all_gather(problem)):
            self._group.say(f"{name} is skipped: {problem}")
        return problem

    def written(self) -> list[str]:
        """The checkpoints whose writing was finished, oldest first."""
        entries = self.folder.children() if self._group.is_leader else ()
        return self._group.broadcast_object(
            [e.name for e in entries if e.name.startswith("step-") and (e / INDEX).exists()]
        )

    def restore(self, parameters: Parameters) -> LoopState | None:
        """Load the newest checkpoint that is whole on every worker."""
        states, written = {}, self.written()
        for name in written if self._group.is_leader else ():
            try:
                states[name] = LoopState(**Arrays(self.folder / name).facts)
            except (Damaged, TypeError):
                self._group.say(f"{name} is skipped: its {INDEX} is damaged.")
        states = self._group.broadcast_object(states)
        self._kept = {name: state.best for name, state in states.items()}
        for name, state in reversed(states.items()):
            if state.best and self._problem(state.best, parameters, with_optimiser=False):
                state.best, state.best_score = None, -1.0
            if not self._problem(name, parameters, with_optimiser=True):
                return state
            del self._kept[name]
        if written:
            raise InputError(f"No checkpoint in {self.folder} is whole. Remove that folder to train from the start.")
        return None
