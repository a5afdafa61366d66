"""Everything that a run learns: the tables, and the dense parameters of any module, with their optimiser."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.distributed.tables import Lookup, Tables
from hclbr_dist.ops.updates import adam


class _Together(nn.ModuleList):
    def forward(self, loss: Callable[[], Tensor]) -> Tensor:
        return loss()


class Parameters:
    """Whatever is not sharded is under DistributedDataParallel. Every worker must start with the same values."""

    def __init__(self, tables: Tables, dense: nn.Module, group: ProcessGroup) -> None:
        self.tables, self._dense = tables, dense
        self._moments = {name: [torch.zeros_like(p), torch.zeros_like(p)] for name, p in dense.named_parameters()}
        self.module: nn.Module = _Together([tables, dense])
        if group.peers and any(True for _ in self.module.parameters()):
            # A batch may not reach every dense parameter. Looking for those also keeps DDP from reordering its
            # buckets after the first step, which would make a resumed run add in another order.
            self.module = nn.parallel.DistributedDataParallel(
                self.module, init_sync=False, find_unused_parameters=bool(self._moments)
            )

    def differentiate(self, losses: Callable[[], Tensor]) -> Tensor:
        """Compute the gradient of the last of some losses, as a mean over the workers. Returns them all."""
        self.module.zero_grad()
        (found := self.module(losses))[-1].backward()
        return found.detach().clone()

    def update(self, lookup: Lookup, step: int, rate: float, decay: float) -> None:
        self.tables.update(lookup, step, rate, decay)
        for name, parameter in self._dense.named_parameters():
            if parameter.grad is not None:
                adam(parameter.detach(), parameter.grad, self._moments[name], step, rate, decay)

    def dense_state(self, with_optimiser: bool) -> dict[str, Tensor]:
        moments = {f"{name}.moment{at}": m for name, both in self._moments.items() for at, m in enumerate(both, 1)}
        return self._dense.state_dict() | (moments if with_optimiser else {})

    def reset_optimiser(self) -> None:
        for moments in (self.tables.state.values(), *self._moments.values()):
            for moment in moments:
                moment.zero_()
