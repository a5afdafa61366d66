"""What a step drops. Every choice is a hash, so all plans, workers and devices make the same one."""

from typing import NamedTuple

from hclbr_dist.config import Config
from hclbr_dist.graph.shards import GRAPHS
from hclbr_dist.ops.csr import key_of


class EdgeDropout(NamedTuple):
    key: int
    rate: float


def edge_dropout(config: Config, epoch: int) -> EdgeDropout | None:
    drops = config.augmentation == "edge" and config.dropout
    return EdgeDropout(key_of(config.seed, epoch), config.dropout) if drops else None


def masks(config: Config, graph: str) -> bool:
    """Message dropout acts on propagated layers, and not on pooling."""
    return config.augmentation == "message" and graph != "pooling"


def mask_key(config: Config, graph: str, step: int, layer: int) -> int:
    return key_of(key_of(config.seed, step, layer), list(GRAPHS).index(graph))


def kept_share(config: Config, graph: str) -> float:
    """Dividing a sum by this undoes, on average, what was dropped from it."""
    return 1 - config.dropout if config.augmentation == "edge" or masks(config, graph) else 1.0
