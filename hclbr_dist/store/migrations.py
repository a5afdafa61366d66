"""What runs of earlier formats stored, in today's shape."""

from collections.abc import Container
from typing import Any

_GATES = ["always", "short_history", "no_buyers", "no_demographics"]
_WALK_FEATURES = ["relative", "relative_root", "root"]
_FEATURES = {
    "popularity": ["log", "log_squared", "none"],
    "recent_popularity": ["log"],
    "bundle_size": ["log", "log_squared"],
    "cecf": ["probability", "habit"],
}


def with_all_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Earlier formats had no content encoder, hard negatives or derived item view."""
    return {"features": "off", "hard_negatives": 1, "item_view_from": "items"} | settings


def stored_name(arrays: Container[str], name: str) -> str:
    """Before format 3, the one array that new bundles are made from had a name of its own."""
    return "item_vectors" if name == "item_view.1.item" and "item_vectors" in arrays else name


def with_named_weights(scorer: dict[str, Any]) -> dict[str, Any]:
    """Format 1 named only the signal behind each column of the reranker's weights."""
    if "signals" not in scorer:
        return scorer
    views = ["bundle_view", "item_view"][: scorer["signals"].count("embeddings") // 2]
    named = _FEATURES | {"embeddings": [*views, *(f"{view}_by_popularity" for view in views)]}
    features = [
        f"{signal}.{own}" for signal in dict.fromkeys(scorer["signals"]) for own in named.get(signal, _WALK_FEATURES)
    ]
    return scorer | {"gates": _GATES[: len(scorer["weights"])], "features": features}
