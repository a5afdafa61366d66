"""What a step drops. Every choice is a hash, so all plans, workers and devices make the same one."""

from typing import NamedTuple

import numpy as np

from data_prep.dataset import RELATIONS, undirected
from hclbr_dist.config import Config
from hclbr_dist.models.views import Hop
from hclbr_dist.ops.blocks import Mask
from hclbr_dist.ops.csr import key_of


class EdgeDropout(NamedTuple):
    key: int
    rate: float


def edge_dropout(config: Config, epoch: int) -> EdgeDropout | None:
    drops = config.augmentation == "edge" and config.dropout
    return EdgeDropout(key_of(config.seed, epoch), config.dropout) if drops else None


def drops_messages(config: Config, hop: Hop) -> bool:
    return config.augmentation == "message" and not hop.is_mean


def message_mask(config: Config, hop: Hop, layer: int, nodes: np.ndarray, step: int) -> Mask:
    key = key_of(key_of(config.seed, step, layer), RELATIONS.index(undirected(hop.relations[0])))
    return Mask.of(nodes, key, config.dropout) if drops_messages(config, hop) else Mask()


def kept_share(config: Config, hop: Hop) -> float:
    """Dividing a sum by this undoes, on average, what was dropped from it."""
    return 1 - config.dropout if config.augmentation == "edge" or drops_messages(config, hop) else 1.0
