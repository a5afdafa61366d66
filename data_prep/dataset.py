"""The dataset format (docs/formats.md) and its reader."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from data_prep.errors import InputError
from data_prep.idmap import IdMap
from data_prep.storage import Location, PathLike

FORMAT = "hclbr-dataset"
FORMAT_VERSION = 1
MANIFEST = "manifest.json"
KINDS = ("user", "bundle", "item")
RELATIONS = ("user_bundle", "user_item", "bundle_item")
EDGES_PER_ROW_GROUP = 1 << 19


class Split(IntEnum):
    TRAIN = 0
    VALIDATION = 1
    TEST = 2
    # User-item rows that only the serving state may see.
    WITHHELD = 3


def ends(relation: str) -> tuple[str, str]:
    source, target = relation.split("_")
    return source, target


def reverse(relation: str) -> str:
    return "_".join(reversed(ends(relation)))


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
    except (FileNotFoundError, NotADirectoryError, ValueError):
        description = None
    if not isinstance(description, dict) or description.get("format") != format_:
        raise InputError(f"{file.parent} is not {otherwise}.")
    if description["version"] > newest:
        raise InputError(
            f"{file.parent} has format version {description['version']} and this release reads up to {newest}. "
            "Upgrade hclbr-dist."
        )
    return description


@dataclass(frozen=True)
class Dataset:
    """A prepared dataset. Opening one reads only its manifest."""

    location: Location
    manifest: dict[str, Any]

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
        counts = self.manifest["edges"][relation if relation in RELATIONS else reverse(relation)]
        return sum(counts.get(split.name.lower(), 0) for split in splits)

    def _parquet(self, file: Location) -> pq.ParquetFile:
        try:
            return pq.ParquetFile(file.open())
        except (FileNotFoundError, pa.ArrowInvalid) as error:
            raise InputError(f"{file} is missing or damaged. Prepare the dataset again.") from error

    def edge_chunks(
        self,
        relation: str,
        sources: range,
        splits: Sequence[Split],
        columns: Sequence[str] = ("source", "target"),
    ) -> Iterator[dict[str, np.ndarray]]:
        """The edges that leave `sources`, in order, touching only the row groups that hold them."""
        count, parts = self.counts[ends(relation)[0]], self.manifest["partitions"]
        wanted_split = np.isin(np.arange(len(Split)), splits)
        for part in range(parts):
            held = share(count, part, parts)
            if held.stop <= sources.start or held.start >= sources.stop:
                continue
            file = self._parquet(edge_file(self.folder, relation, part))
            for group in range(file.num_row_groups):
                bounds = file.metadata.row_group(group).column(0).statistics
                if bounds is None or bounds.max < sources.start or bounds.min >= sources.stop:
                    continue
                table = file.read_row_group(group, columns=list({"source", "split", *columns}))
                source = table["source"].to_numpy()
                keep = wanted_split[table["split"].to_numpy()]
                keep &= (source >= sources.start) & (source < sources.stop)
                yield {name: table[name].to_numpy()[keep] for name in columns}

    def id_map(self, kind: str) -> IdMap:
        return IdMap(id_file(self.folder, kind))
