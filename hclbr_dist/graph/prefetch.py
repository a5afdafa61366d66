"""Steps planned ahead of their use: on one thread, or in several planner processes that share the worker's shard.

Each step is planned whole by one planner, from its own seed, so the samples do not depend on how many there are.
The nth planners of all the workers have a process group of their own.
"""

import os
import pickle
import subprocess
import sys
import threading
import uuid
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from itertools import count
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import torch.distributed as dist

from hclbr_dist.distributed.process_group import COLLECTIVE_SECONDS, ProcessGroup
from hclbr_dist.graph.batches import Batches
from hclbr_dist.graph.dgl_import import import_dgl, planning_thread
from hclbr_dist.graph.steps import Step, Steps
from hclbr_dist.ops.memory import keep_on_host
from hclbr_dist.ops.shared_memory import Slot, dumps_for_child, nameless_file

STEPS_AHEAD = 2


@dataclass
class Planning:
    """All that a planner needs. It holds none of the model's parameters."""

    batches: Batches
    steps: Steps
    pairs_per_step: int
    pair_count: int

    def __call__(self, step: int, pairs_seen: int) -> Step:
        return self.steps.of(self.batches.draw(step, pairs_seen), step, pairs_seen // self.pair_count)

    def requests(self, first: int, pairs_seen: int) -> Iterator[tuple[int, int]]:
        return zip(count(first), count(pairs_seen, self.pairs_per_step))


def on_thread(planning: Planning, steps: range, pairs_seen: int, ahead: bool) -> Iterator[Step]:
    requests = planning.requests(steps.start, pairs_seen)
    futures, coming = (planning_thread().submit(planning, *request) for request in requests), None
    for step in steps:
        ready = (coming or next(futures)).result()
        coming = next(futures) if ahead and step + 1 in steps else None
        yield ready


class _PlannerProcess:
    def __init__(self, shared: set[int]) -> None:
        self.connection, theirs = Pipe()
        self.slots = [Slot(nameless_file()) for _ in range(STEPS_AHEAD)]
        # Each end of this pipe and of its input closes when its process dies, which the other process then sees.
        self.life, their_life = os.pipe()
        descriptors = [theirs.fileno(), *(slot.descriptor for slot in self.slots)]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as this; this.serve()", *map(str, descriptors)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            pass_fds=[*descriptors, *shared, their_life],
            process_group=0,
        )
        theirs.close()
        os.close(their_life)

    def end(self) -> None:
        self.process.kill()
        self.process.communicate()
        self.connection.close()
        for descriptor in (self.life, *(slot.descriptor for slot in self.slots)):
            os.close(descriptor)


def _end(planners: list[_PlannerProcess]) -> None:
    for planner in planners:
        planner.end()


class PlannerProcesses:
    def __init__(self, planning: Planning, planners: int, group: ProcessGroup) -> None:
        self._planning, (setup, shared) = planning, dumps_for_child((planning, group))
        name, rendezvous = group.broadcast_object(uuid.uuid4().hex), group.rendezvous() if group.size > 1 else None
        self.planners = [_PlannerProcess(shared) for _ in range(planners)]
        self._end = weakref.finalize(self, _end, self.planners)
        self._pending: deque[tuple[tuple[int, int], _PlannerProcess, int]] = deque()
        self._turns = count()
        for nth, planner in enumerate(self.planners):
            self._send(planner, (rendezvous, f"{name}-{nth}", setup))

    def _died(self, planner: _PlannerProcess) -> ChildProcessError:
        status = planner.process.wait()
        self._pending.clear()
        self._end()
        return ChildProcessError(f"A planner ended with status {status}. If it was killed for memory, lower planners.")

    def _send(self, planner: _PlannerProcess, message: object) -> None:
        try:
            planner.connection.send(message)
        except ConnectionError:
            raise self._died(planner) from None

    def _receive(self) -> Step:
        _, planner, slot = self._pending.popleft()
        lives: dict[Any, _PlannerProcess] = {other.life: other for other in self.planners}
        for ended in lives.keys() & wait([planner.connection, *lives]):
            raise self._died(lives[ended])
        try:
            return planner.slots[slot].read(*planner.connection.recv())
        except (EOFError, ConnectionError):
            raise self._died(planner) from None

    def _drain(self) -> None:
        while self._pending:
            self._receive()

    def planned(self, steps: range, pairs_seen: int) -> Iterator[Step]:
        """A step holds until the next is asked for. Planning runs on past the last, since the next round follows."""
        if self._pending and self._pending[0][0] != (steps.start, pairs_seen):
            self._drain()
        ahead = len(self._pending)
        requests = self._planning.requests(steps.start + ahead, pairs_seen + ahead * self._planning.pairs_per_step)
        for _ in steps:
            while len(self._pending) < STEPS_AHEAD * len(self.planners):
                turn, nth = divmod(next(self._turns), len(self.planners))
                self._pending.append((request := next(requests), self.planners[nth], slot := turn % STEPS_AHEAD))
                self._send(self.planners[nth], (request, slot))
            yield self._receive()

    def close(self, in_order: bool) -> None:
        """`in_order` lets other workers' planners finish the exchanges that they have begun with these."""
        if in_order:
            self._drain()
        self._end()


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


def serve() -> None:
    """A planner process."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    connection, slots = Connection(int(sys.argv[1])), [Slot(int(descriptor)) for descriptor in sys.argv[2:]]
    keep_on_host()
    import_dgl()
    rendezvous, name, setup = connection.recv()
    planning, group = pickle.loads(setup)
    if rendezvous:
        store = dist.PrefixStore(name, rendezvous.connect())
        dist.init_process_group("gloo", None, timedelta(seconds=COLLECTIVE_SECONDS), group.size, group.rank, store)

    def answer() -> None:
        while True:
            request, slot = connection.recv()
            connection.send(slots[slot].write(planning(*request), group.device))

    planning_thread().submit(answer).result()
