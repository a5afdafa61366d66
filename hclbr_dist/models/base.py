"""What a model declares. The engine derives everything else from it."""

import importlib
from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hclbr_common.errors import InputError
from hclbr_common.storage import Location
from hclbr_dist.config import MODELS, Config
from hclbr_dist.models.content import ContentEncoder
from hclbr_dist.models.losses import Batch
from hclbr_dist.models.views import View
from hclbr_dist.models.vocabulary import Vocabulary
from hclbr_dist.ops.similarity import pair_dots
from hclbr_dist.store.arrays import Arrays
from hclbr_dist.store.checkpoints import read_dense

# Matrices by name, with the same nodes as rows and `embedding_size` columns.
Named = dict[str, Tensor]
# Loss terms by name, each with its weight in the total.
Terms = dict[str, tuple[float, Tensor]]


class Model(nn.Module, ABC):
    """The tables are the engine's. Any parameter that a model holds is dense, and is trained and saved for it."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.views = config, self.declare_views(config)
        self.encoder: ContentEncoder | None = None
        # How many negatives a batch shares, beside the one for each pair.
        self.shared_negatives = config.scl_negatives if (config.hard_negatives or 1) > 1 else 0
        # Of the contrastive products.
        self.precision: torch.dtype = getattr(torch, config.precision or "float32")

    @abstractmethod
    def declare_views(self, config: Config) -> dict[str, View]: ...

    @abstractmethod
    def loss_terms(self, embeddings: Named, batch: Batch) -> Terms: ...

    def fuse(self, views: Named) -> Named:
        """From some nodes' rows in each view to their embeddings, row by row."""
        return views

    def forward(self, views: Named) -> Named:
        if weights := self.config.view_weights:
            views = {name: rows * weight for (name, rows), weight in zip(views.items(), weights, strict=True)}
        return self.fuse(views)

    @torch.no_grad()
    def vectors(self, views: Named) -> Tensor:
        """The embeddings side by side, outside training. The dot product of a user's and a bundle's is the score."""
        return torch.cat(list(self.eval()(views).values()), 1)

    def score(self, embeddings: Named, users: Tensor, bundles: Tensor) -> Tensor:
        """The sum of the embeddings' dot products. Search relies on that form."""
        return torch.stack([pair_dots(rows, users, rows, bundles) for rows in embeddings.values()]).sum(0)

    def bpr(self, embeddings: Named, batch: Batch) -> Tensor:
        negative = (
            self.hardest_negatives(embeddings, batch) if (self.config.hard_negatives or 1) > 1 else batch.negative
        )
        return F.softplus(
            self.score(embeddings, batch.user, negative) - self.score(embeddings, batch.user, batch.positive)
        ).mean()

    @torch.no_grad()
    def hardest_negatives(self, embeddings: Named, batch: Batch) -> Tensor:
        """For each pair, the highest-scoring of its own negative and its turn of the shared ones."""
        pairs, count = len(batch.user), self.config.hard_negatives or 1
        turns = torch.arange(pairs * (count - 1), device=batch.user.device).view(pairs, -1) % len(
            batch.shared_negatives
        )
        options = torch.cat([batch.negative[:, None], batch.shared_negatives[turns]], 1)
        detached = {name: rows.detach() for name, rows in embeddings.items()}
        scores = self.score(detached, batch.user.repeat_interleave(count), options.flatten()).view(pairs, count)
        scores[:, 1:].masked_fill_(batch.chosen_negatives[batch.user[:, None], turns], -torch.inf)
        return options.gather(1, scores.argmax(1, keepdim=True)).flatten()

    @property
    def relations(self) -> set[str]:
        """The directed relations that the views read."""
        return {relation for view in self.views.values() for hop in view for relation in hop.relations}

    def embedding_names(self) -> list[str]:
        """In the order in which they lie side by side in a node's vector."""
        return list(self.eval()(dict.fromkeys(self.views, torch.empty(0, self.config.embedding_size))))

    def inherit(self, earlier: "Model") -> None:
        """In a warm start, take over each dense parameter that has kept its name and shape."""
        own, theirs = self.state_dict(), earlier.state_dict()
        for name in own.keys() & theirs.keys() - {"encoder.tokens"}:
            if own[name].shape == theirs[name].shape:
                own[name].copy_(theirs[name])
        if self.encoder and earlier.encoder:
            self.encoder.inherit(earlier.encoder)


def build_model(config: Config, vocabulary: Vocabulary | None = None) -> Model:
    """On the CPU, with dense parameters that depend on the seed alone."""
    module, _, name = MODELS[config.model]["class"].rpartition(".")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        model: Model = getattr(importlib.import_module(f"{__package__}.{module}"), name)(config)
        model.encoder = ContentEncoder(vocabulary, config.embedding_size) if vocabulary else None
    if config.view_weights and len(config.view_weights) != len(model.views):
        raise InputError(f"view_weights needs one number for each of {', '.join(model.views)}.")
    return model


def stored_model(folder: Location, config: Config) -> Model:
    """The one that a finished run serves."""
    arrays = Arrays(folder / "tables")
    model = build_model(config, Vocabulary.stored_in(folder, needed="dense.encoder.tokens" in arrays))
    read_dense(arrays, model.state_dict())
    return model
