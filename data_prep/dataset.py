"""The dataset format (docs/formats.md) and its reader."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa

from data_prep.idmap import IdMap
from data_prep.parquet import StoredParquet
from hclbr_common.checksums import checked
from hclbr_common.errors import Damaged, InputError
from hclbr_common.sets import all_below
from hclbr_common.storage import Location, PathLike

FORMAT = "hclbr-dataset"
FORMAT_VERSION = 3
MANIFEST = "manifest.json"
KINDS = ("user", "bundle", "item")
RELATIONS = ("user_bundle", "user_item", "bundle_item")
# Kept in one direction only, and only where there are any.
DISLIKES = ("disliked_user_bundle", "disliked_user_item")
# These keep a log of their events, where those are more than the pairs themselves say.
INTERACTIONS = RELATIONS[:2]
NO_TIMESTAMP = np.iinfo(np.int64).min
EDGES_PER_ROW_GROUP = 1 << 19
ATTRIBUTE_ROWS_AT_ONCE = 100_000
EDGE_COLUMNS = ("source", "target", "split")


class Split(IntEnum):
    TRAIN = 0
    VALIDATION = 1
    TEST = 2
    # Edges that only the serving state may see.
    WITHHELD = 3
    # Bought before validation starts, and returned before the test does. Training cannot know that yet.
    RETURNED = 4
    # Returned after the test starts: a training pair, and a validation pair.
    TRAIN_RETURNED_LATER = 5
    VALIDATION_RETURNED_LATER = 6
    # As RETURNED, and bought again after the test starts.
    BOUGHT_AGAIN = 7


# What each state sees: that which trains, that which is refitted up to a test in time, and that which serves.
TRAINING = (Split.TRAIN, Split.RETURNED, Split.TRAIN_RETURNED_LATER, Split.BOUGHT_AGAIN)
VALIDATING = (Split.VALIDATION, Split.VALIDATION_RETURNED_LATER)
BACKTEST = (Split.TRAIN, Split.TRAIN_RETURNED_LATER, *VALIDATING)
SERVING = (Split.TRAIN, Split.VALIDATION, Split.TEST, Split.WITHHELD, Split.BOUGHT_AGAIN)
TESTING = (Split.TEST,)


def is_among(splits: np.ndarray, wanted: Sequence[Split]) -> np.ndarray:
    return np.isin(np.arange(len(Split)), wanted)[splits]


def periods(timestamps: np.ndarray, *cuts: int) -> np.ndarray:
    """The splits that start at up to three cuts: VALIDATION, TEST and WITHHELD."""
    return sum(((timestamps >= cut).view(np.int8) for cut in cuts), np.zeros(len(timestamps), np.int8))


def events_of(relation: str) -> str:
    return f"events_{relation}"


def ends(relation: str) -> tuple[str, str]:
    *_, source, target = relation.split("_")
    return source, target


def reverse(relation: str) -> str:
    return "_".join(reversed(ends(relation)))


def undirected(relation: str) -> str:
    return relation if relation in RELATIONS else reverse(relation)


def edge_file(folder: Location, relation: str, part: int) -> Location:
    return folder / "edges" / relation / f"part-{part:05d}.parquet"


def id_file(folder: Location, kind: str) -> Location:
    return folder / "ids" / f"{kind}.parquet"


def attribute_file(folder: Location, kind: str) -> Location:
    return folder / "attributes" / f"{kind}.parquet"


def share(count: int, part: int, parts: int) -> range:
    """The numbers that one of several equal, consecutive parts holds."""
    size = -(-count // parts)
    return range(min(count, part * size), min(count, (part + 1) * size))


def read_description(file: Location, format_: str, newest: int, otherwise: str) -> dict[str, Any]:
    """The JSON file that makes a folder a dataset or a run. `otherwise` says what the folder is not."""
    try:
        description = file.read_json()
    except (FileNotFoundError, NotADirectoryError) as error:
        raise InputError(f"{file.parent} is not {otherwise}.") from error
    except ValueError as error:
        raise Damaged(file) from error
    version = description.get("version") if isinstance(description, dict) else None
    if isinstance(version, int) and version > newest and description.get("format") == format_:
        raise InputError(
            f"{file} has format version {version} and this release reads up to {newest}. Upgrade hclbr-dist."
        )
    if checked(description, file).get("format") != format_:
        raise InputError(f"{file.parent} is not {otherwise}.")
    return description


@dataclass(frozen=True)
class Dataset:
    """A prepared dataset. Opening one reads only its manifest."""

    location: Location
    manifest: dict[str, Any]
    _verified: set[str] = field(default_factory=set, compare=False, repr=False)

    @classmethod
    def open(cls, where: PathLike) -> "Dataset":
        location = Location.of(where)
        otherwise = "a dataset. Make one with `hclbr prepare SOURCE DATASET`"
        return cls(location, read_description(location / MANIFEST, FORMAT, FORMAT_VERSION, otherwise))

    @property
    def folder(self) -> Location:
        return self.location / self.manifest["folder"]

    @property
    def counts(self) -> dict[str, int]:
        return self.manifest["counts"]

    @property
    def fingerprint(self) -> str:
        return self.manifest["fingerprint"]

    def edge_count(self, relation: str, splits: Sequence[Split] = tuple(Split)) -> int:
        counts = self.manifest["edges"][undirected(relation)]
        return sum(counts.get(split.name.lower(), 0) for split in set(splits))

    def checksum(self, file: Location) -> int | None:
        return self.manifest.get("checksums", {}).get(file.path.removeprefix(f"{self.folder.path}/"))

    def parquet(self, file: Location) -> StoredParquet:
        """One of the dataset's files, which is verified the first time."""
        stored = StoredParquet(file, None if file.path in self._verified else self.checksum(file))
        self._verified.add(file.path)
        return stored

    def edge_chunks(
        self, relation: str, sources: range, splits: Sequence[Split], columns: Sequence[str] = ("source", "target")
    ) -> Iterator[dict[str, np.ndarray]]:
        """The edges that leave `sources`, in order, touching only the row groups that hold them."""
        is_stored = relation not in DISLIKES or relation in self.manifest["edges"]
        for file in self._files(relation, sources) if is_stored else ():
            yield from self._chunks(file, relation, sources, splits, columns)

    def event_chunks(self, relation: str, sources: range, splits: Sequence[Split]) -> Iterator[dict[str, np.ndarray]]:
        """The `source`, `target`, `split`, `second` and `viewed` of events, in the order of their pairs.

        An undated event's second is NO_TIMESTAMP. A chunk holds all of a pair's events.
        """
        for log, edges in zip(self._files(events_of(relation), sources), self._files(relation, sources), strict=True):
            if self.checksum(log) is not None:
                yield from self._chunks(log, relation, sources, splits, (*EDGE_COLUMNS, "second", "viewed"))
                continue
            # Before format 3, only each user-bundle pair's first timestamp was kept.
            dates = ["timestamp"] * (relation == "user_bundle" and self.manifest["dated"])
            for chunk in self._chunks(edges, relation, sources, splits, (*EDGE_COLUMNS, *dates)):
                times = chunk.pop("timestamp", np.full(len(chunk["source"]), np.datetime64("NaT", "s")))
                yield chunk | {"second": times.astype("M8[s]").view(np.int64), "viewed": np.zeros(len(times), bool)}

    def event_facts(self, relation: str) -> dict[str, int]:
        """How many of a relation's events are `dated`, `views` and `repeats`, where any are."""
        older = {"user_bundle": {"dated": self.edge_count(relation)}} if self.manifest["dated"] else {}
        return self.manifest.get("events", older).get(relation, {})

    @property
    def cuts(self) -> list[int] | None:
        """For a backtest: where validation starts, and where the test starts and ends, in microseconds."""
        return self.manifest["split"].get("cuts")

    def _files(self, relation: str, sources: range) -> Iterator[Location]:
        for part in range(parts := self.manifest["partitions"]):
            held = share(self.counts[ends(relation)[0]], part, parts)
            if held.stop > sources.start and held.start < sources.stop:
                yield edge_file(self.folder, relation, part)

    def _chunks(
        self, location: Location, relation: str, sources: range, splits: Sequence[Split], columns: Sequence[str]
    ) -> Iterator[dict[str, np.ndarray]]:
        stored, limits = self.parquet(location), {"target": self.counts[ends(relation)[1]], "split": len(Split)}
        with stored.reading() as file:
            bounds = [file.metadata.row_group(at).column(0).statistics for at in range(file.num_row_groups)]
        for group, bound in enumerate(bounds):
            if bound is None or bound.max < sources.start or bound.min >= sources.stop:
                continue
            with stored.reading() as file:
                table = file.read_row_group(group, columns=list({"source", "split", *columns}))
                if "second" in columns:
                    seconds = table["second"].fill_null(NO_TIMESTAMP)
                    table = table.drop_columns("second").append_column("second", seconds)
                edges = {name: table[name].to_numpy() for name in table.column_names}
            source, in_range = edges["source"], (all_below(edges[name], limits[name]) for name in edges.keys() & limits)
            if not all(in_range) or (source[1:] < source[:-1]).any():
                raise Damaged(location)
            keep = is_among(edges["split"], splits) & (source >= sources.start) & (source < sources.stop)
            yield {name: edges[name][keep] for name in columns}

    def attribute_batches(
        self, kind: str, columns: list[str] | None = None, numbers: range = range(2**31)
    ) -> Iterator[pa.RecordBatch]:
        """The attributes of some or all numbers, in order. A node may have no row."""
        if kind in self.manifest["attributes"]:
            with self.parquet(attribute_file(self.folder, kind)).reading() as file:
                for batch in file.iter_batches(ATTRIBUTE_ROWS_AT_ONCE, columns=columns and ["number", *columns]):
                    start, stop = np.searchsorted(batch["number"].to_numpy(), [numbers.start, numbers.stop])
                    yield from [batch[start:stop]] * bool(stop > start)

    def id_map(self, kind: str) -> IdMap:
        return IdMap(self.parquet(id_file(self.folder, kind)), self.counts[kind])
