"""Exclusive groups from binned attribute columns: CECF's cliques and product groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_prep.dataset import Dataset
from data_prep.reading.attributes import attribute_numbers, attribute_text, bin_edges

QUANTILES = 4
MOST_CATEGORIES = 40
MOST_GROUPS = 512
SMALLEST_MEAN_GROUP = 5
_NEVER_AUTOMATIC = {"number", "title", "profit", "available_from", "available_to"}


@dataclass
class Bins:
    """One column's bins. The last holds what is missing or was never seen."""

    column: str
    edges: list[float]
    categories: list[str]

    @classmethod
    def fit(cls, name: str, column: pa.Array) -> "Bins":
        counts = pc.value_counts(attribute_text(column).drop_null())
        numbers = attribute_numbers(column)
        if len(counts) > 2 * QUANTILES and np.isfinite(numbers).sum() > 0.9 * (len(column) - column.null_count):
            return cls(name, bin_edges(numbers, QUANTILES), [])
        by_count = sorted(counts.to_pylist(), key=lambda entry: (-entry["counts"], entry["values"]))
        return cls(name, [], [entry["values"] for entry in by_count[: MOST_CATEGORIES + 1]])

    def __len__(self) -> int:
        return (len(self.edges) + 1 if self.edges else len(self.categories)) + 1

    def assign(self, column: pa.Array) -> np.ndarray:
        if not self.edges:
            return (
                pc.index_in(attribute_text(column), pa.array(self.categories, pa.string()))
                .fill_null(len(self) - 1)
                .to_numpy()
            )
        numbers = attribute_numbers(column)
        return np.where(np.isnan(numbers), len(self) - 1, np.searchsorted(self.edges, numbers))


@dataclass
class Grouping:
    """A group is one combination of bins that occurs, the most common first. The last is everyone else."""

    bins: list[Bins]
    combinations: list[list[int]]

    @classmethod
    def fit(cls, dataset: Dataset, kind: str, chosen: Sequence[str] | None) -> "Grouping":
        """Use the `chosen` columns, or as many with few values as leave the groups well filled."""
        sample = next(dataset.attribute_batches(kind), None)
        if sample is None:
            return cls([], [])
        usable = [
            field.name
            for field in sample.schema
            if not pa.types.is_nested(field.type) and not pa.types.is_binary(field.type)
        ]
        names = [name for name in usable if (name not in _NEVER_AUTOMATIC if chosen is None else name in chosen)]
        grouping = cls([], [])
        for bins in sorted((Bins.fit(name, sample[name]) for name in names), key=len):
            wider = cls([*grouping.bins, bins], [])
            found, counts = np.unique(wider._codes(sample), axis=0, return_counts=True)
            wider.combinations = found[np.argsort(-counts, kind="stable")[:MOST_GROUPS]].tolist()
            informative = 2 < len(bins) <= MOST_CATEGORIES + 1
            if chosen is not None or (
                informative and len(found) <= min(MOST_GROUPS, len(sample) / SMALLEST_MEAN_GROUP)
            ):
                grouping = wider
        return grouping

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Grouping":
        return cls([Bins(**bins) for bins in stored["bins"]], stored["combinations"])

    def __len__(self) -> int:
        return len(self.combinations) + 1

    def _codes(self, rows: pa.RecordBatch) -> np.ndarray:
        given = rows.schema.names
        return np.column_stack(
            [b.assign(rows[b.column] if b.column in given else pa.nulls(len(rows))) for b in self.bins]
        )

    def assign(self, rows: pa.RecordBatch) -> np.ndarray:
        """Each row's group. One with values missing joins the largest group that fits the rest."""
        if not self.bins:
            return np.zeros(len(rows), np.int16)
        codes, sizes = self._codes(rows), [len(bins) for bins in self.bins]
        keys = codes.astype(np.uint64) @ np.cumprod([1, *sizes[:-1]], dtype=np.uint64)
        _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
        codes = codes[firsts]
        missing, equal = codes == np.array(sizes) - 1, codes[:, None] == np.array(self.combinations)
        exact, fits = equal.all(2), (equal | missing[:, None]).all(2) & ~missing.all(1, keepdims=True)
        groups = np.select([exact.any(1), fits.any(1)], [exact.argmax(1), fits.argmax(1)], len(self) - 1)
        return groups[places].astype(np.int16)

    def assign_all(self, dataset: Dataset, kind: str) -> np.ndarray:
        groups = np.full(dataset.counts[kind], len(self) - 1, np.int16)
        for rows in dataset.attribute_batches(kind, [bins.column for bins in self.bins]) if self.bins else ():
            groups[rows["number"].to_numpy()] = self.assign(rows)
        return groups
