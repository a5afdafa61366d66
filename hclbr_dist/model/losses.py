"""HCLBR's loss (equations 6 to 11). Each term is a mean over the batch."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hclbr_dist.config import Config
from hclbr_dist.model.views import Views
from hclbr_dist.ops.aggregate import Picked, unit_rows
from hclbr_dist.ops.rows import Rows, on_device
from hclbr_dist.ops.similarity import Pairs, exp_sums, pair_dots


@dataclass
class Batch:
    """`nodes` holds the batch's distinct users, then its distinct bundles. The rest are positions in it."""

    nodes: np.ndarray
    user_count: int
    # One entry for each training pair.
    user: np.ndarray
    positive: np.ndarray
    negative: np.ndarray
    # SCL's distinct negatives, and the (user, index among them) of those that a user has in training.
    shared_negatives: np.ndarray
    chosen_negatives: Pairs


def scores(views: Views, pairs: Pairs) -> Tensor:
    """Equation 6."""
    in_bundle_view = pair_dots(views.bundle, views.bundle, pairs)
    return in_bundle_view if views.item is None else in_bundle_view + pair_dots(views.item, views.item, pairs)


def bpr(views: Views, batch: Batch) -> Tensor:
    """Equation 7."""
    both = np.concatenate([batch.user, batch.user]), np.concatenate([batch.positive, batch.negative])
    positive, negative = scores(views, both).chunk(2)
    return F.softplus(negative - positive).mean()


def ucl(first: Rows, second: Rows, nodes: np.ndarray, temperature: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Equation 8 on unit vectors, with anchors in the first view and then in the second."""
    agreement = pair_dots(first, second, (nodes, nodes)).mean() / temperature
    from_first, from_second = exp_sums(Picked(first, nodes), Picked(second, nodes), temperature, dtype)
    return from_first.log().mean() - agreement, from_second.log().mean() - agreement


def scl(users: Rows, bundles: Rows, batch: Batch, temperature: float, dtype: torch.dtype) -> Tensor:
    """Equation 9 on unit vectors: users in one view, and bundles in the other."""
    chosen = pair_dots(users, bundles, (batch.user, batch.positive)) / temperature
    anchors = Picked(users, np.arange(batch.user_count, dtype=np.int32))
    unchosen, _ = exp_sums(anchors, Picked(bundles, batch.shared_negatives), temperature, dtype, batch.chosen_negatives)
    return torch.log1p(unchosen.index_select(0, on_device(batch.user, unchosen)) * torch.exp(-chosen)).mean()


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
        users = np.arange(batch.user_count, dtype=np.int32)
        positives = np.flatnonzero(np.bincount(batch.positive)).astype(np.int32)
        for kind, nodes in (("user", users), ("bundle", positives)):
            terms[f"ucl_{kind}_item_view"], other_way = ucl(item_view, bundle_view, nodes, *contrast)
            if config.ucl_directions == "both":
                terms[f"ucl_{kind}_bundle_view"] = other_way
    if config.scl_weight:
        terms["scl_item_view"] = scl(item_view, bundle_view, batch, *contrast)
        terms["scl_bundle_view"] = scl(bundle_view, item_view, batch, *contrast)
    return terms


def total_loss(terms: dict[str, Tensor], config: Config) -> Tensor:
    """Equations 10 and 11, less λ2, which the optimiser applies."""
    weights = {"bpr": 1.0, "ucl": config.ucl_weight or 0.0, "scl": config.scl_weight}
    stacked = torch.stack(list(terms.values()))
    return stacked @ stacked.new_tensor([weights[name[:3]] for name in terms])
