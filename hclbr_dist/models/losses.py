"""HCLBR's loss (equations 6 to 11). Each term is a mean over the batch."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hclbr_dist.config import Config
from hclbr_dist.models.views import Views
from hclbr_dist.ops.aggregate import unit_rows
from hclbr_dist.ops.rows import Indices, Picked, Rows, take
from hclbr_dist.ops.similarity import Pairs, exp_sums, pair_dots


class Members(NamedTuple):
    """The nodes that a contrastive term averages over. If some are listed again, `counted` is 0 for those."""

    rows: Indices
    counted: Tensor | None = None

    def mean(self, values: Tensor) -> Tensor:
        return values.mean() if self.counted is None else values @ self.counted / self.counted.sum()


@dataclass
class Batch:
    """`nodes` holds the batch's users, then its bundles. The rest are positions in it."""

    nodes: Indices
    # One entry for each training pair.
    user: Indices
    positive: Indices
    negative: Indices
    # SCL's distinct negatives, and those that a user has in training: as (user, index among them), or as a mask.
    shared_negatives: Indices
    chosen_negatives: Pairs | Tensor
    users: Members
    positives: Members

    @property
    def user_count(self) -> int:
        return len(self.users.rows)

    def drawn(self) -> list[np.ndarray]:
        """The nodes of the pairs' users, positives and negatives, and of the shared negatives."""
        positions = self.user, self.positive, self.negative, self.shared_negatives
        return [torch.as_tensor(self.nodes[at]).cpu().numpy() for at in positions]


def scores(views: Views, pairs: Pairs) -> Tensor:
    """Equation 6."""
    in_bundle_view = pair_dots(views.bundle, views.bundle, pairs)
    return in_bundle_view if views.item is None else in_bundle_view + pair_dots(views.item, views.item, pairs)


def bpr(views: Views, batch: Batch) -> Tensor:
    """Equation 7."""
    join: Any = torch.cat if isinstance(batch.user, Tensor) else np.concatenate
    both = join([batch.user, batch.user]), join([batch.positive, batch.negative])
    positive, negative = scores(views, both).chunk(2)
    return F.softplus(negative - positive).mean()


def ucl(first: Rows, second: Rows, nodes: Members, temperature: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Equation 8 on unit vectors, with anchors in the first view and then in the second."""
    agreement = nodes.mean(pair_dots(first, second, (nodes.rows, nodes.rows))) / temperature
    sides = Picked(first, nodes.rows), Picked(second, nodes.rows)
    from_first, from_second = exp_sums(*sides, temperature, dtype, counted=nodes.counted)
    return nodes.mean(from_first.log()) - agreement, nodes.mean(from_second.log()) - agreement


def scl(users: Rows, bundles: Rows, batch: Batch, temperature: float, dtype: torch.dtype) -> Tensor:
    """Equation 9 on unit vectors: users in one view, and bundles in the other."""
    chosen = pair_dots(users, bundles, (batch.user, batch.positive)) / temperature
    anchors = Picked(users, batch.users.rows)
    unchosen, _ = exp_sums(anchors, Picked(bundles, batch.shared_negatives), temperature, dtype, batch.chosen_negatives)
    return torch.log1p(take(unchosen, batch.user) * torch.exp(-chosen)).mean()


def loss_terms(views: Views, batch: Batch, config: Config) -> dict[str, Tensor]:
    """Each term that the settings use. A contrastive one is named after the view of its anchors."""
    terms = {"bpr": bpr(views, batch)}
    if views.item is None or not (config.ucl_weight or config.scl_weight):
        return terms
    bundle_view, item_view = unit_rows(views.bundle), unit_rows(views.item)
    contrast = (
        config.temperature,
        torch.bfloat16 if config.precision == "bfloat16" else views.bundle.values.dtype,
    )
    if config.ucl_weight:
        for kind, nodes in (("user", batch.users), ("bundle", batch.positives)):
            terms[f"ucl_{kind}_item_view"], other_way = ucl(item_view, bundle_view, nodes, *contrast)
            if config.ucl_directions == "both":
                terms[f"ucl_{kind}_bundle_view"] = other_way
    if config.scl_weight:
        terms["scl_item_view"] = scl(item_view, bundle_view, batch, *contrast)
        terms["scl_bundle_view"] = scl(bundle_view, item_view, batch, *contrast)
    return terms


def total_loss(terms: dict[str, Tensor], config: Config) -> Tensor:
    """Equations 10 and 11, less λ2, which the optimiser applies."""
    total = terms["bpr"]
    for prefix, weight in (("ucl", config.ucl_weight), ("scl", config.scl_weight)):
        if alike := [term for name, term in terms.items() if name.startswith(prefix)]:
            total = total + (weight or 0.0) * torch.stack(alike).sum()
    return total
