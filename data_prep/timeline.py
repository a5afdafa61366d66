"""The unit of time, and a split's cuts as text for manifests and reports."""

from datetime import UTC, datetime, timedelta
from typing import Any

CUTS = ("validation_from", "test_from", "test_until")
MICROSECONDS, NEVER = 10**6, 2**63 - 1


def date_text(timestamp: int, is_counter: bool) -> str:
    if is_counter:
        return f"{timestamp / MICROSECONDS:.15g}"
    return f"{datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=timestamp):%Y-%m-%d %H:%M:%S}"


def described_split(split: dict[str, Any]) -> dict[str, Any]:
    """A manifest's account of its split, with the exact cuts as dates."""
    cuts = zip(CUTS, split.get("cuts", ()), strict=False)
    stated = {name: value for name, value in split.items() if "cuts" not in split or name in ("method", "reason")}
    return stated | {name: date_text(cut, split["is_counter"]) for name, cut in cuts if cut != NEVER}


def windows_of(split: dict[str, Any]) -> list[str]:
    return [f"{name.replace('_', ' ')} {split[name]}{' UTC' * (':' in split[name])}" for name in CUTS if name in split]
