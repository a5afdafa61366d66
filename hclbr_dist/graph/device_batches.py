"""Training batches drawn on the device, many steps at a time, and always of one shape."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.graph.batches import Batches
from hclbr_dist.models.losses import Batch, Members
from hclbr_dist.ops.csr import key_of
from hclbr_dist.ops.device_hashing import high_bits, scrambled
from hclbr_dist.ops.rows import upload

VALUES_AT_ONCE = 1 << 24


def _first_of_each(values: Tensor) -> Tensor:
    """1 for one place that holds each of a row's values, and 0 for its repeats."""
    ordered, places = values.sort(dim=1, stable=True)
    is_first = ordered.diff(dim=1, prepend=ordered[:, :1] - 1) != 0
    return torch.zeros(values.shape, device=values.device).scatter_(1, places, is_first.float())


class DeviceBatches:
    """Draws as `Batches` does, in an order of its own. A node is listed as often as it was drawn."""

    def __init__(self, like: Batches, config: Config, group: ProcessGroup) -> None:
        self._like, self._config, self._group = like, config, group
        history, device, size = like.history.packed(), group.device, config.batch_size
        rows, bundles = history.pairs()
        keys = (rows + like.users.start) * like.node_count + bundles
        self._pair_keys = upload(keys, device)
        self._first_pair, self._known = upload(history.starts[rows], device), upload(history.lengths[rows], device)
        # Less its place in the user's list, a bundle's key counts the earlier bundles that the user lacks.
        self._gap_keys = upload(keys - (np.arange(len(rows)) - history.starts[rows]), device)

        places = torch.arange(3 * size + like.shared_count, device=device)
        user, positive, negative, shared = places.split([size, size, size, like.shared_count])
        counted = torch.zeros(2, size, device=device)
        chosen = torch.zeros(size, like.shared_count, dtype=torch.bool, device=device)
        members = Members(user, counted[0]), Members(positive, counted[1])
        self.batch = Batch(nodes := places.clone(), user, positive, negative, shared, chosen, *members)
        self._buffers = nodes, counted, chosen

    def fill(self, steps: range, pairs_seen: int) -> Iterator[int]:
        """Put each step's batch into `batch`, whose tensors stay where they are."""
        size, like = self._config.batch_size, self._like
        at_once = max(1, VALUES_AT_ONCE // max(like.bundle_count, size * (like.shared_count + 1)))
        for first in range(0, len(steps), at_once):
            some = steps[first : first + at_once]
            drawn = self._draw(some, pairs_seen // self._group.size + first * size)
            for step, *parts in zip(some, *drawn, strict=True):
                for buffer, part in zip(self._buffers, parts, strict=True):
                    buffer.copy_(part)
                yield step

    def _random(self, purpose: int, rows: range, width: int) -> Tensor:
        """Non-negative integers that depend only on the seed, the worker, the purpose and their place."""
        places = torch.arange(rows.start * width, rows.stop * width, device=self._group.device)
        return high_bits(scrambled(places, key_of(self._config.seed, self._group.rank, purpose)), 63).view(-1, width)

    def _draw(self, steps: range, done: int) -> tuple[Tensor, Tensor, Tensor]:
        like, size, count = self._like, self._config.batch_size, len(self._pair_keys)
        passes = range(done // count, (done + len(steps) * size - 1) // count + 1)
        pairs = self._random(0, passes, count).argsort(dim=1).view(-1)[done % count :][: len(steps) * size]
        keys, known, first_pair = (
            values.index_select(0, pairs).view(-1, size) for values in (self._pair_keys, self._known, self._first_pair)
        )
        users, positives = keys // like.node_count, keys % like.node_count

        wanted = like.first_bundle + self._random(1, steps, size) % (like.bundle_count - known).clamp(min=1)
        passed = torch.searchsorted(self._gap_keys, keys - positives + wanted, right=True) - first_pair
        negatives = torch.where(known < like.bundle_count, wanted + passed, positives)

        shared = self._random(2, steps, like.bundle_count).topk(like.shared_count).indices + like.first_bundle
        offered = (keys - positives)[:, :, None] + shared[:, None]
        chosen = self._pair_keys.take(torch.searchsorted(self._pair_keys, offered).clamp_(max=count - 1)) == offered
        counted = torch.stack([_first_of_each(users), _first_of_each(positives)], 1)
        return torch.cat([users, positives, negatives, shared], 1), counted, chosen
