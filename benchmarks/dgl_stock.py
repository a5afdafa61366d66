"""HCLBR by DGL's stock recipe: NeighborSampler, sparse nn.Embedding and SparseAdam. One layer."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data_prep.dataset import Dataset, Split, ends
from hclbr_dist.config import Config
from hclbr_dist.graph.dgl_import import import_dgl

RELATIONS = ("user_bundle", "bundle_user", "user_item", "item_user", "item_bundle")


class StockRecipe:
    def __init__(self, dataset: Dataset, config: Config, device: torch.device) -> None:
        self.device = device
        self.dgl, self.config, counts = import_dgl(), config, dataset.counts
        edges = {}
        for relation in RELATIONS:
            source, target = ends(relation)
            chunks = list(dataset.edge_chunks(relation, range(counts[source]), [Split.TRAIN]))
            edges[source, relation, target] = tuple(
                torch.from_numpy(np.concatenate([chunk[end] for chunk in chunks])).long()
                for end in ("source", "target")
            )
        self.pairs = edges["user", "user_bundle", "bundle"]
        self.graph = self.dgl.heterograph(edges, counts).formats("csc")
        self.scales = {
            relation: self.graph.in_degrees(etype=relation).clamp(min=1).rsqrt()[:, None].to(device)
            for relation in RELATIONS
        }
        near, far = config.fanouts
        # The second hop is only for the pooled items' users.
        fanouts = [{r: far * (r == "user_item") for r in RELATIONS}, {r: near * (r != "user_item") for r in RELATIONS}]
        self.sampler = self.dgl.dataloading.NeighborSampler(fanouts, fused=False)
        self.tables = nn.ModuleDict(
            {f"{kind}_table": nn.Embedding(count, config.embedding_size, sparse=True) for kind, count in counts.items()}
        ).to(device)
        self.optimiser = torch.optim.SparseAdam(list(self.tables.parameters()))

    def _sums(self, block: Any, rows: Tensor) -> Tensor:
        if self.device.type == "cpu":
            return self.dgl.ops.copy_u_sum(block, rows)
        # PyPI's DGL has no GPU kernels.
        sources, targets = (end.to(self.device) for end in block.edges())
        return rows.new_zeros(block.num_dst_nodes(), rows.shape[1]).index_add(0, targets, rows[sources])

    def _layer(self, block: Any, relation: str, rows: dict[str, Tensor]) -> Tensor:
        (source, target), part = ends(relation), block[relation]
        nodes = part.srcnodes[source].data[self.dgl.NID].to(self.device)
        sums = self._sums(part, rows[source][: len(nodes)] * self.scales[f"{target}_{source}"][nodes])
        return rows[target][: len(sums)] + F.normalize(sums)

    def step(self) -> float:
        config = self.config
        size, bundle_count = config.batch_size, self.graph.num_nodes("bundle")
        picked = torch.randint(len(self.pairs[0]), (size,))
        users, user = self.pairs[0][picked].unique(return_inverse=True)
        user = user.to(self.device)
        drawn = torch.cat([self.pairs[1][picked], torch.randint(bundle_count, (size + config.scl_negatives,))])
        bundles, places = drawn.unique(return_inverse=True)
        positive, negative, shared = places.to(self.device).split([size, size, config.scl_negatives])
        inputs, _, (far, near) = self.sampler.sample_blocks(self.graph, {"user": users, "bundle": bundles})

        rows = {kind: self.tables[f"{kind}_table"](nodes.to(self.device)) for kind, nodes in inputs.items()}
        users_b, bundles_b, users_i = (self._layer(near, r, rows) for r in ("bundle_user", "user_bundle", "item_user"))
        sizes = near["item_bundle"].in_degrees().clamp(min=1).to(self.device)
        bundles_i = self._sums(near["item_bundle"], self._layer(far, "user_item", rows)) / sizes[:, None]

        gap = sum(
            (u[user] * (b[negative] - b[positive])).sum(1) for u, b in ((users_b, bundles_b), (users_i, bundles_i))
        )
        users_b, bundles_b, users_i, bundles_i = map(F.normalize, (users_b, bundles_b, users_i, bundles_i))
        contrast, distinct = torch.zeros((), device=self.device), positive.unique()
        for first, second in ((users_i, users_b), (bundles_i[distinct], bundles_b[distinct])):
            logits, own = first @ second.T / config.temperature, torch.arange(len(first), device=self.device)
            contrast = contrast + F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)
        for anchors, others in ((users_i[user], bundles_b), (users_b[user], bundles_i)):
            logits = torch.cat([(anchors * others[positive]).sum(1, keepdim=True), anchors @ others[shared].T], 1)
            contrast = contrast + F.cross_entropy(logits / config.temperature, torch.zeros_like(user))
        loss = F.softplus(torch.as_tensor(gap)).mean() + config.scl_weight * contrast
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return loss.item()
