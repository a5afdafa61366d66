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
FORMAT_VERSION = 2
MANIFEST = "manifest.json"
KINDS = ("user", "bundle", "item")
RELATIONS = ("user_bundle", "user_item", "bundle_item")
# Kept in one direction only, and only where there are any.
DISLIKES = ("disliked_user_bundle", "disliked_user_item")
EDGES_PER_ROW_GROUP = 1 << 19
ATTRIBUTE_ROWS_AT_ONCE = 100_000


class Split(IntEnum):
    TRAIN = 0
    VALIDATION = 1
    TEST = 2
    # Edges that only the serving state may see.
    WITHHELD = 3
    # Bought before a cut in time and returned after it. Training cannot know that yet, and serving does.
    RETURNED = 4


TRAINING = (Split.TRAIN, Split.RETURNED)
SERVING = (Split.TRAIN, Split.VALIDATION, Split.TEST, Split.WITHHELD)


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
        return sum(counts.get(split.name.lower(), 0) for split in splits)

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
        (count, targets), parts = map(self.counts.__getitem__, ends(relation)), self.manifest["partitions"]
        wanted_split = np.isin(np.arange(len(Split)), splits)
        for part in range(parts if relation not in DISLIKES or relation in self.manifest["edges"] else 0):
            held = share(count, part, parts)
            if held.stop <= sources.start or held.start >= sources.stop:
                continue
            stored = self.parquet(edge_file(self.folder, relation, part))
            with stored.reading() as file:
                bounds = [file.metadata.row_group(at).column(0).statistics for at in range(file.num_row_groups)]
            for group, bound in enumerate(bounds):
                if bound is None or bound.max < sources.start or bound.min >= sources.stop:
                    continue
                with stored.reading() as file:
                    names = list({"source", "split", *columns})
                    table = file.read_row_group(group, columns=names)
                    edges = {name: table[name].to_numpy() for name in names}
                source, limits = edges["source"], {"target": targets, "split": len(Split)}
                in_range = (all_below(edges[name], limits[name]) for name in edges.keys() & limits)
                if not all(in_range) or (source[1:] < source[:-1]).any():
                    raise Damaged(stored.location)
                keep = wanted_split[edges["split"]] & (source >= sources.start) & (source < sources.stop)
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
