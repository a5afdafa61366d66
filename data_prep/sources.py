"""Finding a SOURCE's tables, and their files or frames."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from data_prep.dataset import KINDS
from data_prep.options import MAX_NODES, PrepareOptions
from data_prep.reading.arrays import as_table, is_frame
from data_prep.reading.columns import GIVEN_SPLITS, TABLES, Columns, squeeze
from data_prep.reading.files import SourceFile, format_of
from data_prep.reading.parts import Part, SourceFrame
from hclbr_common.errors import InputError, suggestion
from hclbr_common.storage import Location

_OTHER_NAMES = {
    "user_bundle_tune": "user_bundle_valid",
    "user_bundle_val": "user_bundle_valid",
    "user_bundle_validation": "user_bundle_valid",
    "user_bundles": "user_bundle",
    "user_items": "user_item",
    "bundle_items": "bundle_item",
    "order_lines": "orders",
    "item_titles": "items",
}
_TABLE_BY_NAME = {squeeze(name): _OTHER_NAMES.get(name, name) for name in (*TABLES, *_OTHER_NAMES)}


@dataclass
class Source:
    name: str
    files: dict[str, list[Part]] = field(default_factory=dict)
    # The benchmark layout declares its IDs as 0 to a count.
    declared_counts: dict[str, int] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def has_given_split(self) -> bool:
        return GIVEN_SPLITS[0] in self.files


def find_source(given: Any, options: PrepareOptions) -> Source:
    """`given` is a place, a frame of order lines, or a mapping from tables to places and frames."""
    for table in options.encodings.keys() - {"", *TABLES}:
        raise InputError(f"--encoding {table}=... names no table. {suggestion(table, TABLES)}")
    tables = given if isinstance(given, Mapping) else {"orders": given} if is_frame(given) else {}
    location = None if is_frame(given) else Location.of(given)
    if location and not location.exists():
        raise InputError(f"{location} does not exist. Give the folder that holds your tables.")
    source, places = Source(str(location or "SOURCE")), {}
    for table, place in {**tables, **options.table}.items():
        if squeeze(table) not in _TABLE_BY_NAME:
            raise InputError(f"--table {table} is unknown. {suggestion(table, TABLES)}")
        if location and isinstance(place, str) and "://" not in place and (location / place).exists():
            place = location / place
        if (
            not (is_path := isinstance(place, str | os.PathLike | Location))
            and not is_frame(place)
            and not hasattr(place, "iloc")
        ):
            raise InputError(f"{table} is given as a {type(place).__name__}. Give a path or a frame.")
        places[_TABLE_BY_NAME[squeeze(table)]] = Location.of(place) if is_path else as_table(place)
    if location:
        places = _find_places(location, places, source)
    if places.keys() & {"user_bundle", "orders"} and options.split_method not in ("auto", "given"):
        # Another split was asked for, and there is an unsplit table to make it from.
        source.notes += [
            f"{table} was not read, since another split was asked for" for table in places if table in GIVEN_SPLITS
        ]
        places = {table: place for table, place in places.items() if table not in GIVEN_SPLITS}
    _check_tables(set(places), source.name)
    source.files = {table: _parts(place, table, options) for table, place in places.items()}
    return source


def _find_places(location: Location, named: dict[str, Any], source: Source) -> dict[str, Any]:
    taken = [place for place in named.values() if isinstance(place, Location)]
    places = dict(named)
    for entry in [location] if location.is_file() else location.children():
        if entry.name.startswith((".", "_", "~$")) or entry in taken:
            continue
        name = _TABLE_BY_NAME.get(squeeze(entry.name.split(".")[0]))
        readable = format_of(entry.name) or "." not in entry.name
        if entry.name.lower().endswith("_data_size.txt"):
            source.declared_counts = _declared_counts(entry)
        elif name is None or name in named:
            source.ignored.append(entry.name)
        elif not readable:
            raise InputError(f"{entry} is not Parquet, CSV, TSV or JSON Lines. Convert it, or move it away.")
        elif name in places:
            raise InputError(f"Both {places[name]} and {entry} could be {name}. Pick with --table {name}=PATH.")
        else:
            places[name] = entry

    # A lone file, or a lone folder of parts, can only be order lines.
    lone = [name for name in source.ignored if format_of(name) or "=" in name]
    if location.is_file() and not places:
        places["orders"], source.ignored = location, []
    elif lone and not places.keys() & {"orders", "user_bundle", *GIVEN_SPLITS}:
        if len(lone) == 1:
            places["orders"] = location / lone[0]
            source.ignored.remove(lone[0])
        elif not places and all(re.search(r"=|\d", name) for name in lone):
            places["orders"], source.ignored = location, []
    if location in taken:
        source.ignored = []
    return places


def _check_tables(tables: set[str], location: str) -> None:
    given = tables & set(GIVEN_SPLITS)
    if given and GIVEN_SPLITS[0] not in given:
        raise InputError(f"{location} has {min(given)} but no user_bundle_train. Add it.")
    if not given and not tables & {"user_bundle", "orders"}:
        raise InputError(f"{location} has no user_bundle or orders table. Name its file with --table user_bundle=PATH.")
    if not tables & {"bundle_item", "orders"}:
        raise InputError(f"{location} has no bundle_item table. Name its file with --table bundle_item=PATH.")


def _parts(place: Location | pa.Table, table: str, options: PrepareOptions) -> list[Part]:
    columns = Columns.of(table, options.column)
    if not isinstance(place, Location):
        return [SourceFrame(place, f"the {table} frame", columns, options)]
    if place.is_file():
        return [SourceFile(place, columns, options)]
    files: list[Part] = []
    for file in place.files():
        steps = file.path[len(place.path) + 1 :].split("/")
        if steps[0] in ("_delta_log", ".hoodie") or file.name.endswith(".metadata.json"):
            raise InputError(f"{place} is a lakehouse table, whose files include deleted rows. Export it first.")
        if any(step.startswith((".", "_")) and "=" not in step for step in steps):
            continue
        partitions = (map(unquote, step.split("=", 1)) for step in steps[:-1] if "=" in step)
        constants = {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in partitions}
        files.append(SourceFile(file, columns, options, constants, may_be_empty=True))
    if not files:
        raise InputError(f"{place} is missing or holds no files. Export {table} again.")
    return files


def _declared_counts(file: Location) -> dict[str, int]:
    with file.open() as stream:
        counts = [int(digits) for digits in re.findall(rb"\d+", stream.read(1000))]
    if len(counts) < len(KINDS):
        raise InputError(f"{file} should hold three numbers: users, bundles and items. Mend or remove it.")
    if max(counts) > MAX_NODES:
        raise InputError(f"{file} declares more than the limit of {MAX_NODES:,} IDs of a kind. Check it.")
    return dict(zip(KINDS, counts, strict=False))
