"""A model's own copy of the IDs and attributes, so that it serves without its dataset."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from data_prep.dataset import KINDS, Dataset, attribute_file, id_file
from data_prep.errors import InputError, suggestion
from data_prep.idmap import UNKNOWN, IdMap
from data_prep.reading.values import parse_moment
from data_prep.sets import sorted_set
from data_prep.storage import Location
from hclbr_dist.config import Config
from hclbr_dist.ranking.attributes import Grouping
from hclbr_dist.sharding.team import Team
from hclbr_dist.store.arrays import Arrays, ArrayWriter

Id = str | int
_WHOLE_NUMBER = re.compile(r"(-?\d+)(\.0+)?")


def check_cecf_columns(dataset: Dataset, config: Config) -> None:
    available = [name for names in dataset.manifest["attributes"].values() for name in names]
    for name in set(config.cecf_columns or ()) - set(available):
        raise InputError(f"cecf_columns: {dataset.location} has no attribute {name}. {suggestion(name, available)}")


def write_catalogue(folder: Location, dataset: Dataset, config: Config, team: Team) -> None:
    """Of users' attributes, only each one's clique is kept."""
    writer, groupings = ArrayWriter(folder / "groups", team), {}
    for kind in KINDS[team.rank :: team.size]:
        id_file(dataset.folder, kind).copy_to(id_file(folder, kind))
        file = attribute_file(dataset.folder, kind) if kind in dataset.manifest["attributes"] else None
        grouping = Grouping.fit(file, config.cecf_columns)
        groupings[kind] = grouping.to_json()
        writer.add(kind, grouping.assign_all(file, dataset.counts[kind]))
        if file and kind != "user":
            file.copy_to(attribute_file(folder, kind))
    facts = {name: dataset.manifest[name] for name in ("counts", "integer_ids", "attributes")}
    writer.finish(facts | {"groupings": {kind: g for part in team.gather(groupings) for kind, g in part.items()}})


def as_text(ids: Id | Iterable[Any]) -> list[str]:
    ids = [ids] if isinstance(ids, str | int) else ids
    return [str(int(one) if isinstance(one, float) and one.is_integer() else one) for one in ids]


class Catalogue:
    def __init__(self, folder: Location) -> None:
        stored = Arrays(folder / "groups")
        self.counts: dict[str, int] = stored.facts["counts"]
        self.integer_ids: list[str] = stored.facts["integer_ids"]
        self.ids = {kind: IdMap(id_file(folder, kind)) for kind in KINDS}
        self.groupings = {kind: Grouping.from_json(stored.facts["groupings"][kind]) for kind in KINDS}
        self.groups = {kind: stored.whole(kind) for kind in KINDS}
        self.has_demographics = len(self.groupings["user"]) > 1
        described = stored.facts["attributes"].keys() - {"user"}
        self._files = {kind: pq.ParquetFile(attribute_file(folder, kind).open()) for kind in described}
        self._read: dict[tuple[str, str], Any] = {}
        # Bundles added since training, whose numbers follow the others', and their attributes.
        self._added: dict[str, Mapping[str, Any]] = {}

    def numbers(self, kind: str, ids: Sequence[str]) -> np.ndarray:
        numbers = self.ids[kind].numbers(ids)
        if kind == "bundle" and self._added:
            added = {one: number for number, one in enumerate(self._added, self.counts[kind])}
            numbers = np.array([added.get(one, number) for one, number in zip(ids, numbers, strict=True)], np.int32)
        # As in `prepare`, 7.0 is 7: pandas writes integers so when their column has a gap.
        matches = ((at, _WHOLE_NUMBER.fullmatch(ids[at])) for at in np.flatnonzero(numbers == UNKNOWN).tolist())
        if respelt := {at: match[1] + ("" if match[2] else ".0") for at, match in matches if match}:
            numbers[list(respelt)] = self.ids[kind].numbers(list(respelt.values()))
        return numbers

    def known(self, kind: str, ids: Iterable[Id]) -> np.ndarray:
        """The sorted numbers of those IDs that are known. If none is, their format must be wrong."""
        text = as_text(ids)
        numbers = sorted_set(self.numbers(kind, text))
        if numbers.tolist() == [UNKNOWN]:
            raise InputError(
                f"None of the {kind} IDs {text[:3]} is known, but {self.examples(kind)} are. Check their format."
            )
        return numbers[numbers != UNKNOWN]

    def examples(self, kind: str) -> str:
        return f"IDs like {self.ids[kind].ids(np.arange(min(3, self.counts[kind]))).to_pylist()}"

    def ids_of(self, kind: str, numbers: np.ndarray) -> pa.Array:
        """IDs in the type that the source gave them."""
        count = self.counts[kind]
        ids = self.ids[kind].ids(np.minimum(numbers, count - 1))
        if kind == "bundle" and self._added:
            ids = pc.if_else(numbers < count, ids, pa.array(list(self._added)).take(np.maximum(numbers - count, 0)))
        return ids.cast(pa.int64()) if kind in self.integer_ids else ids

    def add_bundles(self, ids: list[str], attributes: list[Mapping[str, Any]]) -> None:
        for one, number in zip(ids, self.numbers("bundle", ids), strict=True):
            if number != UNKNOWN or len(set(ids)) < len(ids):
                raise InputError(f"Bundle {one!r} exists already. Give the new one another ID.")
        attributes = [{name: self._typed(name, value) for name, value in given.items()} for given in attributes]
        if not all(re.fullmatch(r"0|-?[1-9]\d{0,17}", one) for one in ids):
            self.integer_ids = [kind for kind in self.integer_ids if kind != "bundle"]
        self._added |= dict(zip(ids, attributes, strict=True))
        self._read.clear()

    def _typed(self, name: str, value: Any) -> Any:
        """An added bundle's attribute, in the type that the others have."""
        if (column := self.column("bundle", name)) is None:
            raise InputError(f"The model's bundles have no {name}, so a new one cannot. Leave it out.")
        if pa.types.is_timestamp(column.type) and value is not None:
            return parse_moment(str(value), name)
        try:
            return pa.scalar(value).cast(column.type).as_py()
        except pa.ArrowException as error:
            raise InputError(f"{name}={value!r} is not like the other bundles'. Give a {column.type}.") from error

    def column(self, kind: str, name: str) -> pa.Array | None:
        """An attribute of every bundle or item, by number, if the data had it."""
        if kind not in self._files or name not in self._files[kind].schema_arrow.names:
            return None
        if (kind, name) not in self._read:
            table, rows = self._files[kind].read(["number", name]), np.full(self.counts[kind], -1)
            rows[table["number"].to_numpy()] = np.arange(len(table))
            stored = table[name].combine_chunks().take(pa.array(rows, mask=rows < 0))
            added = [attributes.get(name) for attributes in self._added.values() if kind == "bundle"]
            self._read[kind, name] = pa.concat_arrays([stored, pa.array(added, stored.type)])
        return self._read[kind, name]

    def values(self, kind: str, name: str) -> np.ndarray | None:
        """An amount, or a moment in microseconds, with NaN where it is missing."""
        if (column := self.column(kind, name)) is None:
            return None
        numbers = column.cast(pa.int64()) if pa.types.is_timestamp(column.type) else column
        return numbers.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
