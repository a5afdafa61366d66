"""Bundle recommenders, trained on a laptop or a Ray cluster. Each name loads its part when first used."""

import importlib
from typing import Any

_HOMES = {
    "Config": "hclbr_dist.config",
    "InputError": "hclbr_common.errors",
    "PrepareOptions": "data_prep.options",
    "RecommendOptions": "hclbr_dist.config",
    "Recommender": "hclbr_dist.serving.recommender",
    "SynthOptions": "data_prep.options",
    "check": "hclbr_dist.cluster.preflight",
    "compare": "hclbr_dist.evaluation.comparison",
    "download": "data_prep.download",
    "evaluate": "hclbr_dist.evaluation.rescoring",
    "export": "hclbr_dist.serving.bulk",
    "prepare": "data_prep.prepare",
    "recommend": "hclbr_dist.serving.bulk",
    "sweep": "hclbr_dist.cluster.sweep",
    "synth": "data_prep.synth",
    "train": "hclbr_dist.cluster.launch",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
