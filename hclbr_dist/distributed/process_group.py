"""The workers of a job, and what they can do together. A group of one needs no torch.distributed."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from hclbr_common.progress import say
from hclbr_common.watchdog import watchdog
from hclbr_dist.distributed.rendezvous import Rendezvous

# One worker may wait long for another that is at work. It is the watchdog that notices when none is.
COLLECTIVE_SECONDS = 7200


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")
    # The Gloo group that carries host values. Rows go through the default group, which suits the device.
    gloo: Any = None

    @classmethod
    def joined(cls, device: torch.device) -> "ProcessGroup":
        """The workers of torch's default process group."""
        return cls(dist.get_rank(), dist.get_world_size(), device).with_own_group()

    def with_own_group(self) -> "ProcessGroup":
        """The same workers, for a thread whose host exchanges must not interleave with this one's."""
        group = dist.new_group(backend="gloo", timeout=timedelta(seconds=COLLECTIVE_SECONDS)) if self.size > 1 else None
        return ProcessGroup(self.rank, self.size, self.device, group)

    def __reduce__(self) -> tuple[Any, ...]:
        """In another process, host values go through that process's default group."""
        return ProcessGroup, (self.rank, self.size, self.device)

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @property
    def peers(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank]

    def say(self, message: str) -> None:
        if self.is_leader:
            say(message)

    def alone(self) -> "ProcessGroup":
        return ProcessGroup(device=self.device)

    def rendezvous(self) -> Rendezvous:
        """Where other processes can meet, as these workers did."""
        return Rendezvous.of(dist.distributed_c10d._get_default_store())

    def watchdog(self, seconds: float) -> AbstractContextManager[None]:
        """End this process once no worker has done anything for so long."""
        # A connection of its own, since the workers' may be the very one that is held up.
        shared = partial(self.rendezvous().connect().add, "activity") if self.size > 1 else None
        return watchdog(seconds, shared, waits_busily=self.device.type == "cuda")

    def all_gather[T](self, value: T) -> list[T]:
        """Every worker's small value, in rank order."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.gloo)
        return values

    def barrier(self) -> None:
        self.all_gather(None)

    def broadcast_object[T](self, value: T) -> T:
        """The leader's value."""
        return self.all_gather(value)[0]

    def all_reduce(self, values: np.ndarray) -> np.ndarray:
        """Add up an array over the workers, in place."""
        if self.size > 1:
            dist.all_reduce(torch.from_numpy(values), group=self.gloo)
        return values

    def broadcast(self, rows: Tensor, owner: int) -> None:
        if self.size > 1 and rows.numel():
            dist.broadcast(rows, owner)

    def swap(self, outgoing: dict[int, Tensor], incoming: dict[int, Tensor], of_rows: bool = False) -> None:
        """Send each other worker its tensor, and fill one from each. all_to_all would also copy its own part."""
        group, others = None if of_rows else self.gloo, self.peers
        transfers = [dist.P2POp(dist.irecv, incoming[rank], rank, group) for rank in others]
        transfers += [dist.P2POp(dist.isend, outgoing[rank], rank, group) for rank in others]
        for transfer in dist.batch_isend_irecv(transfers) if others else ():
            transfer.wait()
