"""MultiCBR (Ma et al., TOIS 2024, doi:10.1145/3640810): three views, fused before they are scored and contrasted."""

import torch

from hclbr_dist.config import Config
from hclbr_dist.models.base import Model, Named, Terms
from hclbr_dist.models.losses import Batch, info_nce
from hclbr_dist.models.views import Hop, View, light_gcn, mean
from hclbr_dist.ops.aggregate import unit_rows

# The weights of layers 1 and 2, where a node's own row has 1. Any further layer weighs as much as the second.
LAYER_WEIGHTS = {"user_bundle": (2 / 7, 1 / 7), "user_item": (1 / 3, 1 / 3), "bundle_item": (1 / 6, 1 / 2)}


class MultiCbr(Model):
    def declare_views(self, config: Config) -> dict[str, View]:
        def propagation(relation: str) -> Hop:
            weights = [LAYER_WEIGHTS[relation][min(layer, 1)] for layer in range(config.layers)]
            return light_gcn(relation, weights, config.normalize_layers)

        # A graph joins two kinds of node, and the third kind is the mean of its items.
        return {
            "user_bundle_view": [propagation("user_bundle")],
            "user_item_view": [propagation("user_item"), mean("bundle_item")],
            "bundle_item_view": [propagation("bundle_item"), mean("user_item")],
        }

    def fuse(self, views: Named) -> Named:
        """The views come weighted by `view_weights`."""
        return {"fused": torch.stack(list(views.values())).sum(0)}

    def loss_terms(self, embeddings: Named, batch: Batch) -> Terms:
        config = self.config
        terms = {"bpr": (1.0, self.bpr(embeddings, batch))}
        if config.ucl_weight:
            # As in the authors' code, one augmented embedding stands on both sides of the contrast.
            fused = unit_rows(embeddings["fused"])
            for kind, nodes in (("user", batch.users), ("bundle", batch.positives)):
                contrast, _ = info_nce(fused, fused, nodes, config.temperature, self.precision)
                terms[f"contrast_{kind}"] = config.ucl_weight, contrast
        return terms
