"""A model's own copy of the IDs and attributes, so that it serves without its dataset."""

import copy
import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_prep.dataset import KINDS, Dataset, attribute_file, id_file
from data_prep.idmap import UNKNOWN, IdMap
from data_prep.parquet import StoredParquet
from data_prep.reading.amounts import as_amounts
from data_prep.reading.arrays import as_column
from data_prep.reading.attributes import as_attribute, is_row_number
from data_prep.reading.origin import Origin
from data_prep.reading.timestamps import read_timestamps
from data_prep.reading.vectors import VECTOR, as_vectors
from hclbr_common.checksums import file_checksum
from hclbr_common.errors import Damaged, InputError, suggestion
from hclbr_common.sets import all_below, sorted_set
from hclbr_common.storage import Location
from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.ranking.attributes import Grouping
from hclbr_dist.ranking.availability import as_floats
from hclbr_dist.store.arrays import INDEX, Arrays, ArrayWriter

Id = str | int
# Attributes by ID.
Described = dict[str, dict[str, Any]]
_WHOLE_NUMBER = re.compile(r"(-?\d+)(\.0+)?")
SEPARATORS = re.compile(r"\s*[,;|\s]\s*")


def check_cecf_columns(dataset: Dataset, config: Config) -> None:
    available = [name for names in dataset.manifest["attributes"].values() for name in names]
    for name in set(config.cecf_columns or ()) - set(available):
        raise InputError(f"cecf_columns: {dataset.location} has no attribute {name}. {suggestion(name, available)}")


def _key(file: Location) -> str:
    return f"{file.parent.name}/{file.name}"


def write_catalogue(folder: Location, dataset: Dataset, config: Config, group: ProcessGroup) -> None:
    """Of users' attributes, only each one's clique is kept."""
    writer, groupings, checksums = ArrayWriter(folder / "groups", group), {}, {}
    for kind in KINDS[group.rank :: group.size]:
        grouping = Grouping.fit(dataset, kind, config.cecf_columns)
        groupings[kind] = asdict(grouping)
        writer.add(kind, grouping.assign_all(dataset, kind))
        copies_attributes = kind in dataset.manifest["attributes"] and kind != "user"
        for file_of in (id_file, attribute_file) if copies_attributes else (id_file,):
            (original := file_of(dataset.folder, kind)).copy_to(own := file_of(folder, kind))
            own.sync()
            checksums[_key(own)] = file_checksum(own)
            if dataset.checksum(original) not in (None, checksums[_key(own)]):
                raise Damaged(original)
    facts = {name: dataset.manifest[name] for name in ("counts", "integer_ids", "attributes")}
    for name, own_part in (("groupings", groupings), ("checksums", checksums)):
        facts[name] = {key: value for part in group.all_gather(own_part) for key, value in part.items()}
    writer.finish(facts)


class Catalogue:
    def __init__(self, folder: Location) -> None:
        stored = Arrays(folder / "groups")

        def verified(file: Location) -> StoredParquet:
            return StoredParquet(file, stored.facts.get("checksums", {}).get(_key(file)))

        try:
            self.counts: dict[str, int] = {kind: stored.facts["counts"][kind] for kind in KINDS}
            self.integer_ids: list[str] = stored.facts["integer_ids"]
            self.attribute_names: dict[str, list[str]] = stored.facts["attributes"]
            self.groupings = {kind: Grouping.from_json(stored.facts["groupings"][kind]) for kind in KINDS}
        except (KeyError, TypeError) as error:
            raise Damaged(stored.folder / INDEX) from error
        self.ids = {kind: IdMap(verified(id_file(folder, kind)), self.counts[kind]) for kind in KINDS}
        self.groups = {kind: stored.numbers(kind, self.counts[kind], len(self.groupings[kind])) for kind in KINDS}
        self.has_demographics = len(self.groupings["user"]) > 1
        self._files = {kind: verified(attribute_file(folder, kind)) for kind in self.attribute_names if kind != "user"}
        self._columns: dict[tuple[str, str], pa.Array] = {}
        self._values: dict[tuple[str, str], np.ndarray] = {}
        # By kind, the products added since training, whose numbers follow the others', and their attributes.
        self._added: dict[str, Described] = {kind: {} for kind in KINDS}

    def _exact_numbers(self, kind: str, ids: Sequence[str]) -> np.ndarray:
        numbers, added = self.ids[kind].numbers(ids), self._added[kind]
        for at in np.flatnonzero(numbers == UNKNOWN).tolist() if added else ():
            numbers[at] = added[ids[at]]["number"] if ids[at] in added else UNKNOWN
        return numbers

    def numbers(self, kind: str, ids: Sequence[str]) -> np.ndarray:
        numbers = self._exact_numbers(kind, ids)
        # As in `prepare`, 7.0 is 7: pandas writes integers so when their column has a gap.
        matches = ((at, _WHOLE_NUMBER.fullmatch(ids[at])) for at in np.flatnonzero(numbers == UNKNOWN).tolist())
        if respelt := {at: match[1] + ("" if match[2] else ".0") for at, match in matches if match}:
            numbers[list(respelt)] = self._exact_numbers(kind, list(respelt.values()))
        return numbers

    def several_in_one(self, kind: str, unknown: Sequence[str]) -> dict[str, list[str]]:
        """Those of some unknown IDs, such as `b9,b15`, that are mostly known ones written together."""
        lists = {one: SEPARATORS.split(one.strip("[] ")) for one in unknown if SEPARATORS.search(one)}
        if not (lists := {one: [part.strip("'\"") for part in parts if part] for one, parts in lists.items()}):
            return {}
        parts = [part for parts in lists.values() for part in parts]
        known = {part for part, number in zip(parts, self.numbers(kind, parts), strict=True) if number != UNKNOWN}
        return {one: parts for one, parts in lists.items() if 2 * sum(map(known.__contains__, parts)) > len(parts)}

    def look_up(self, kind: str, ids: Sequence[str]) -> tuple[np.ndarray, list[str]]:
        """The sorted numbers of the known IDs in a list, and the unknown IDs."""
        numbers = self.numbers(kind, ids)
        unknown = [ids[at] for at in np.flatnonzero(numbers == UNKNOWN).tolist()]
        if several := self.several_in_one(kind, unknown):
            more, also_unknown = self.look_up(kind, [part for parts in several.values() for part in parts])
            numbers, unknown = np.append(numbers, more), [one for one in unknown if one not in several] + also_unknown
        return sorted_set(numbers[numbers != UNKNOWN]), unknown

    def examples(self, kind: str) -> list[str]:
        return self.ids[kind].ids(np.arange(min(3, self.counts[kind]))).to_pylist()

    def ids_of(self, kind: str, numbers: np.ndarray) -> pa.Array:
        """IDs in the type that the source gave them."""
        count = self.counts[kind]
        ids = self.ids[kind].ids(np.minimum(numbers, count - 1))
        if added := list(self._added[kind]):
            ids = pc.if_else(numbers < count, ids, pa.array(added).take(np.maximum(numbers - count, 0)))
        return ids.cast(pa.int64()) if kind in self.integer_ids else ids

    def names(self, kind: str, numbers: np.ndarray) -> pa.Array:
        """Titles, or IDs where there are none."""
        ids, titles = self.ids_of(kind, numbers).cast(pa.string()), self.column(kind, "title")
        return ids if titles is None else pc.coalesce(titles.take(numbers).cast(pa.string()), ids)

    def with_products(self, kind: str, added: Described) -> tuple["Catalogue", pa.RecordBatch]:
        """A catalogue that also has these, and their attributes in the types that the others have."""
        for one, number in zip(added, self.numbers(kind, list(added)), strict=True):
            if number != UNKNOWN:
                raise InputError(f"{kind.capitalize()} {one!r} exists already. Give the new one another ID.")
        first, wider = len(self.groups[kind]), self.with_unnamed({kind: len(added)})
        columns = {"number": pa.array(range(first, first + len(added)), pa.int64())}
        for name in dict.fromkeys(name for own in added.values() for name in own):
            given = as_column([own.get(name) for own in added.values()])
            # As in `prepare`, row numbers and most nested columns are no attributes.
            given = as_vectors(given, f"{kind}s") or as_attribute(given) if name == VECTOR else as_attribute(given)
            if given is not None and not is_row_number(name):
                columns[name] = self._typed(kind, name, given)
        rows = pa.record_batch(columns)
        if not all(re.fullmatch(r"0|-?[1-9]\d{0,17}", one) for one in added):
            wider.integer_ids = [other for other in self.integer_ids if other != kind]
        wider._added = self._added | {kind: self._added[kind] | dict(zip(added, rows.to_pylist(), strict=True))}
        return wider, rows

    def with_unnamed(self, counts: dict[str, int]) -> "Catalogue":
        """With more products of some kinds. For scoring, which needs no IDs."""
        wider = copy.copy(self)
        wider.groups, wider._columns, wider._values = dict(self.groups), {}, {}
        for kind, count in counts.items():
            wider.groups[kind] = np.pad(self.groups[kind], (0, count), constant_values=len(self.groupings[kind]) - 1)
        return wider

    def _typed(self, kind: str, name: str, given: pa.Array) -> pa.Array:
        if name not in self.attribute_names.get(kind, ()):
            raise InputError(f"The model's {kind}s have no {name}, so a new one cannot. Leave it out.")
        with self._files[kind].reading() as file:
            type_ = file.schema_arrow.field(name).type
        if pa.types.is_timestamp(type_):
            given = read_timestamps(given, name, Origin(name))
        try:
            return (as_amounts(given, name) if name in ("price", "profit") else given).cast(type_)
        except pa.ArrowException as error:
            raise InputError(f"A new {kind}'s {name} is not like the others' ({error}). Give a {type_}.") from error

    def column(self, kind: str, name: str) -> pa.Array | None:
        """An attribute of every bundle or item, by number, if the data had it."""
        if kind not in self._files or name not in self.attribute_names[kind]:
            return None
        if (kind, name) not in self._columns:
            with self._files[kind].reading() as file:
                table, rows = file.read(["number", name], use_threads=False), np.full(self.counts[kind], -1)
                numbers, stored = table["number"].to_numpy(), table[name].combine_chunks()
            if not all_below(numbers, len(rows)):
                raise Damaged(self._files[kind].location)
            rows[numbers] = np.arange(len(table))
            added = pa.array([own.get(name) for own in self._added[kind].values()], stored.type)
            self._columns[kind, name] = pa.concat_arrays([stored.take(pa.array(rows, mask=rows < 0)), added])
        return self._columns[kind, name]

    def values(self, kind: str, name: str) -> np.ndarray | None:
        """An amount, or a timestamp in microseconds, with NaN where it is missing."""
        if (kind, name) not in self._values:
            if (column := self.column(kind, name)) is None:
                return None
            self._values[kind, name] = as_floats(column)
        return self._values[kind, name]

    def needed(self, attribute: str, by: str) -> np.ndarray:
        if (values := self.values("bundle", attribute)) is None:
            raise InputError(f"{by} needs a {attribute} column in the bundles table, and this run had none.")
        return values
