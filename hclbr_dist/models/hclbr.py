"""HCLBR (Lin et al., 2023). The equation numbers are the paper's, and docs/model.md lists the departures from it."""

import torch
from torch import Tensor

from hclbr_dist.config import Config
from hclbr_dist.models.base import Model, Named, Terms
from hclbr_dist.models.losses import Batch, info_nce
from hclbr_dist.models.views import View, light_gcn, mean
from hclbr_dist.ops.aggregate import unit_rows
from hclbr_dist.ops.similarity import exp_sums, pair_dots


class Hclbr(Model):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.item_view and config.scl_weight:
            self.shared_negatives = config.scl_negatives

    def declare_views(self, config: Config) -> dict[str, View]:
        layers = [1.0] * config.layers, config.normalize_layers
        # Equations 1 and 2, and then 3 to 5.
        bundle_view = [light_gcn("user_bundle", *layers)]
        item_view = [light_gcn("user_item", *layers), mean("bundle_item")]
        if config.item_view_from == "bundles":
            item_view = [mean("bundle_item"), light_gcn("user_bundle", *layers)]
        return {"bundle_view": bundle_view} | ({"item_view": item_view} if config.item_view else {})

    def loss_terms(self, embeddings: Named, batch: Batch) -> Terms:
        """Equations 10 and 11, less λ2, which the optimiser applies. A contrast is named after its anchors' view."""
        config = self.config
        # Equations 6 and 7.
        terms = {"bpr": (1.0, self.bpr(embeddings, batch))}
        if not config.item_view or not (config.ucl_weight or config.scl_weight):
            return terms
        bundle_view, item_view = unit_rows(embeddings["bundle_view"]), unit_rows(embeddings["item_view"])
        if config.ucl_weight:
            for kind, nodes in (("user", batch.users), ("bundle", batch.positives)):
                # Equation 8: a node's two views, against the other nodes of its kind.
                from_items, from_bundles = info_nce(item_view, bundle_view, nodes, config.temperature, self.precision)
                terms[f"ucl_{kind}_item_view"] = config.ucl_weight, from_items
                if config.ucl_directions == "both":
                    terms[f"ucl_{kind}_bundle_view"] = config.ucl_weight, from_bundles
        if config.scl_weight:
            terms["scl_item_view"] = config.scl_weight, self._scl(item_view, bundle_view, batch)
            terms["scl_bundle_view"] = config.scl_weight, self._scl(bundle_view, item_view, batch)
        return terms

    def _scl(self, users: Tensor, bundles: Tensor, batch: Batch) -> Tensor:
        """Equation 9: a user in one view and a chosen bundle in the other, against unchosen bundles."""
        temperature, sides = self.config.temperature, (users, batch.users.rows, bundles, batch.shared_negatives)
        chosen = pair_dots(users, batch.user, bundles, batch.positive) / temperature
        unchosen, _ = exp_sums(*sides, temperature, self.precision, excluded=batch.chosen_negatives)
        return torch.log1p(unchosen.index_select(0, batch.user) * torch.exp(-chosen)).mean()
