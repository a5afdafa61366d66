"""The workers of a job, and what they can do together. A team of one needs no process group."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
# Long enough for the slowest worker's share of loading or saving. Ray notices a frozen one much sooner.
COLLECTIVE_SECONDS = 7200


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")
    # The Gloo group that carries host values. Rows go through the default group, which suits the device.
    group: Any = None

    @classmethod
    def joined(cls, device: torch.device) -> "Team":
        """The team of this process's default group."""
        return cls(dist.get_rank(), dist.get_world_size(), device).with_own_group()

    def with_own_group(self) -> "Team":
        """The same workers, for a thread whose host exchanges must not interleave with this one's."""
        group = dist.new_group(backend="gloo", timeout=timedelta(seconds=COLLECTIVE_SECONDS)) if self.size > 1 else None
        return Team(self.rank, self.size, self.device, group)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def alone(self) -> "Team":
        return Team(device=self.device)

    def gather(self, value: T) -> list[T]:
        """Every worker's small value, in rank order. It is also a barrier."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def agree(self, value: T) -> T:
        """The leader's value."""
        return self.gather(value)[0]

    def sum(self, values: np.ndarray) -> np.ndarray:
        """Add up an array over the workers, in place."""
        if self.size > 1:
            dist.all_reduce(torch.from_numpy(values), group=self.group)
        return values

    def broadcast(self, rows: Tensor, owner: int) -> None:
        if self.size > 1 and rows.numel():
            dist.broadcast(rows, owner)

    def swap(self, values: np.ndarray, sent: np.ndarray, received: np.ndarray) -> np.ndarray:
        """Send each worker its run of `values`, and return their runs for this one."""
        if self.size == 1:
            return values
        out = np.empty(received.sum(), values.dtype)
        sizes = received.tolist(), sent.tolist()
        dist.all_to_all_single(torch.from_numpy(out), torch.from_numpy(values), *sizes, group=self.group)
        return out
