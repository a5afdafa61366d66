"""The first stage: one file or frame becomes rows of coded IDs and timestamps, with every row accounted for."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_prep.dataset import KINDS, Split, ends
from data_prep.dictionaries import CodedFile, CodedWriter
from data_prep.reading.arrays import is_list, is_number, plain, without_placeholders
from data_prep.reading.attributes import as_attribute, is_row_number
from data_prep.reading.cells import RARE_SEPARATORS, JoinedCells
from data_prep.reading.columns import GIVEN_SPLITS, NODE_TABLES, squeeze, tidy
from data_prep.reading.condition import Condition
from data_prep.reading.events import Event, EventReader, event_columns
from data_prep.reading.ids import as_ids, null_words_in, without_words
from data_prep.reading.parts import Part
from data_prep.reading.timestamps import MONTH_FIRST, DateEvidence, as_timestamps
from data_prep.reading.vectors import VECTOR, as_vectors
from data_prep.sql import Connection, lazy_database
from hclbr_common.errors import InputError
from hclbr_common.storage import Location

DATE_COLUMNS = ("timestamp", "available_from", "available_to")
# Contents read from order lines are staged apart, because a given bundle_item wins over them.
ORDERED_CONTENTS = "ordered_bundle_item"
# So is a given split, because an unsplit table may lie beside it.
GIVEN_PAIRS = "given_user_bundle"
_ID_COLUMNS = tuple(f"{kind}_id" for kind in KINDS)
_DATE_LIKE = r"(?i:date|time|(^|[\W_])(at|on|ts|dt|day|when)$)|[a-z](At|On)$"
# Rows of other events than purchases are staged as tables such as viewed_user_item.
_ROLES = {
    "viewed_": (Event.VIEW,),
    "returns_": (Event.CANCELLED, Event.REFUNDED, Event.RETURN),
    "disliked_": (Event.DISLIKE,),
}
_DROPPED = {"return": _ROLES["returns_"], "dislike": (Event.DISLIKE,), "no event": (Event.IGNORE,)}


@dataclass
class Staged:
    """What one file or frame became."""

    origin: str
    table: str
    # The scratch files of each staged table.
    outputs: dict[str, list[CodedFile]] = field(default_factory=lambda: defaultdict(list))
    rows: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    dates: dict[str, DateEvidence] = field(default_factory=lambda: defaultdict(DateEvidence))
    events: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    # The staged tables in which a row is known to be a purchase.
    with_purchases: set[str] = field(default_factory=set)
    joined: dict[str, JoinedCells] = field(default_factory=lambda: defaultdict(JoinedCells))
    # Null words that an attribute table lists as IDs, and those that were read as missing.
    listed_null_words: set[str] = field(default_factory=set)
    null_words: set[str] = field(default_factory=set)
    # Kinds whose every ID here is typed as a number, or is text like 7.0.
    integer_kinds: dict[str, bool] = field(default_factory=dict)
    float_text_kinds: dict[str, bool] = field(default_factory=dict)
    # Each of our columns, with the squeezed name that it had.
    columns_found: set[tuple[str, str]] = field(default_factory=set)
    filtered: bool = False
    # Columns whose names suggest a date, in a table that was read without one.
    unread_dates: set[str] = field(default_factory=set)
    unusable_attributes: set[str] = field(default_factory=set)


def stage_parts(
    parts: list[Part], scratch: Location, real_null_words: dict[str, set[str]], dictionary_bytes: int
) -> list[Staged]:
    results = []
    with lazy_database() as connect, CodedWriter(scratch, dictionary_bytes) as writer:
        for part in parts:
            results.append(staged := Staged(str(part), part.columns.table))
            stager = _Stager(part, staged, connect, real_null_words)
            for batch in part.batches(stager.wanted):
                for table, rows in stager.stage(batch):
                    if len(rows):
                        staged.outputs[table] += writer.write(
                            table, rows, [table[:-1]] if table in NODE_TABLES else KINDS
                        )
            writer.close_files()
            staged.rows += len(part.blank_lines)
            staged.dropped["empty row"] += len(part.blank_lines)
    return results


class _Stager:
    def __init__(
        self, part: Part, staged: Staged, connect: Callable[[], Connection], real_null_words: dict[str, set[str]]
    ) -> None:
        self.part, self.staged, self.connect, self.real_null_words = part, staged, connect, real_null_words
        self.table, self.options = part.columns.table, part.options
        self.is_interaction = self.table not in (*NODE_TABLES, "bundle_item")
        self.condition = Condition(part, connect()) if self.options.where and self.is_interaction else None
        self.event_reader = EventReader(self.options.event)
        staged.events = self.event_reader.counts

    def wanted(self, names: list[str]) -> list[str]:
        found = self.part.columns.require(names, self.part)
        self.staged.columns_found |= {(column, squeeze(names[at])) for column, at in found.items()}
        if self.is_interaction and "timestamp" not in found:
            self.staged.unread_dates |= {name for name in names if re.search(_DATE_LIKE, name)}
        if self.table in NODE_TABLES:
            return [name for at, name in enumerate(names) if at in found.values() or not is_row_number(name)]
        in_condition = set(map(squeeze, self.condition.columns if self.condition else ()))
        # An order's number serves only to match its statuses.
        unused = () if found.keys() & {"status", "payment_status", "line_type", "returned"} else ("order_id",)
        used = {at for column, at in found.items() if column not in unused}
        return [name for at, name in enumerate(names) if at in used or squeeze(name) in in_condition]

    def stage(self, batch: pa.RecordBatch) -> Iterator[tuple[str, pa.RecordBatch]]:
        found = self.part.columns.find(batch.schema.names)
        batch = self._with_lists_expanded(batch, found)
        self.staged.rows += len(batch)
        self.keep = pa.repeat(True, len(batch))
        raw = {column: plain(batch.column(position)) for column, position in found.items()}
        raw = self._without_repeated_header(raw, batch.schema.names, found)
        values = self._ids(raw, batch) | self._timestamps(raw)

        missing = {kind: values[kind].is_null() for kind in KINDS if kind in values}
        if any(values[kind].null_count for kind in missing):
            self._drop("empty row", _all(list(missing.values())))
            if self.table == "orders":
                no_product = _all([absent for kind, absent in missing.items() if kind != "user"])
                missing = {"user": missing["user"], "item": no_product}
            for kind, absent in missing.items():
                self._drop(f"no {kind}_id", absent)
        # A condition such as amount > 0 must not hide the return that undoes a sale which it keeps.
        self.may_undo = self.keep
        if self.condition:
            meets = self.condition.test(batch, values, self.keep, self.staged.dates["timestamp"])
            if meets is not None:
                self.staged.filtered = True
                self._drop("--where", pc.invert(meets))
            if self.condition.tests_time:
                self.may_undo = self.keep

        if self.table in NODE_TABLES:
            yield self.table, self._attributes(batch, found, raw, values).filter(self.keep)
        elif self.table == "bundle_item":
            yield self.table, _edges(self.table, values, self.keep)
        else:
            yield from self._interactions(raw, values)

    def _drop(self, reason: str, rows: pa.Array) -> None:
        rows = pc.and_(self.keep, rows.fill_null(False))
        self.staged.dropped[reason] += rows.true_count
        self.keep = pc.and_not(self.keep, rows)

    def _with_lists_expanded(self, batch: pa.RecordBatch, found: dict[str, int]) -> pa.RecordBatch:
        """A row for each ID in a list. Other lists of the same lengths, such as quantities, go along."""
        listed = [at for column, at in found.items() if column in _ID_COLUMNS and is_list(batch.column(at).type)]
        if not listed or self.table in NODE_TABLES:
            return batch
        lengths = pc.list_value_length(batch.column(listed[0])).fill_null(0).to_numpy()
        # An empty list stays a row, so that it is counted, and so that an order line keeps its bundle.
        parents = self.part.parent_rows = np.repeat(np.arange(len(batch)), np.maximum(lengths, 1))
        filled = lengths[parents] > 0
        columns = []
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if not is_list(column.type):
                columns.append(plain(column).take(parents))
            elif np.array_equal(pc.list_value_length(column).fill_null(0).to_numpy(), lengths):
                columns.append(plain(column.flatten()).take(pa.array(filled.cumsum() - 1, mask=~filled)))
            else:
                raise InputError(f"{self.part}: the lists in {name} and those of IDs differ in length. Expand one.")
        return pa.record_batch(columns, names=batch.schema.names)

    def _without_repeated_header(
        self, raw: dict[str, pa.Array], names: list[str], found: dict[str, int]
    ) -> dict[str, pa.Array]:
        """Files joined end to end repeat their header."""
        required = [name for name in self.part.columns.required if name in raw]
        if self.part.format != "text":
            return raw
        repeats = _all([pc.ends_with(raw[name], names[found[name]]) for name in required[:1]])
        if not repeats.true_count:
            return raw
        # A later file may bring its byte-order mark along.
        repeats = _all([pc.equal(pc.utf8_ltrim(raw[name], "\ufeff"), names[found[name]]) for name in required])
        self._drop("repeated header", repeats)
        return {name: pc.if_else(repeats, "", column) for name, column in raw.items()}

    def _ids(self, raw: dict[str, pa.Array], batch: pa.RecordBatch) -> dict[str, pa.Array]:
        ids = {}
        integers, float_text = self.staged.integer_kinds, self.staged.float_text_kinds
        for kind in KINDS:
            if (column := raw.get(f"{kind}_id")) is None:
                continue
            ids[kind] = as_ids(column, self.part)
            if not is_number(column.type):
                rare = RARE_SEPARATORS * ((self.table, kind) == ("bundle_item", "item"))
                self.staged.joined[kind].note(ids[kind], self.part, self.options.list_separator, rare)
                ids[kind] = self._without_null_words(kind, ids[kind], batch)
            if ids[kind].null_count == len(column):
                continue
            integers[kind] = integers.get(kind, True) and is_number(column.type)
            if float_text.get(kind, not self.options.literal_ids):
                # The first few nearly always settle it.
                tried = (pc.match_substring_regex(some, r"^-?\d+\.0+$") for some in (ids[kind][:16], ids[kind]))
                float_text[kind] = not any(matches.false_count for matches in tried)
        return ids

    def _without_null_words(self, kind: str, ids: pa.Array, batch: pa.RecordBatch) -> pa.Array:
        if self.options.literal_ids or not (words := null_words_in(ids) - self.real_null_words.get(kind, set())):
            return ids
        if self.table in NODE_TABLES:
            # A row that holds nothing but null words lists nobody.
            cells = [as_attribute(plain(column)) for column in batch.columns]
            filled = [without_placeholders(c.cast(pa.string())).is_valid() for c in cells if c is not None]
            described = ids.filter(pa.array(np.any(filled, 0))) if len(filled) > 1 else ids
            self.staged.listed_null_words |= null_words_in(described)
            return pc.if_else(np.any(filled, 0), ids, without_words(ids, words)) if len(filled) > 1 else ids
        # In order lines, that is the usual way to say that a line is no bundle's.
        self.staged.null_words |= set() if (self.table, kind) == ("orders", "bundle") else words
        return without_words(ids, words)

    def _timestamps(self, raw: dict[str, pa.Array]) -> dict[str, pa.Array]:
        timestamps = {}
        for name in DATE_COLUMNS:
            if name in raw:
                evidence = self.staged.dates[name]
                readings = as_timestamps(
                    raw[name], self.part, evidence, self.connect, self.options.date_order, name == "available_to"
                )
                timestamps[name] = readings[0]
                if readings[1].null_count < len(readings[1]):
                    timestamps[name + MONTH_FIRST] = readings[1]
        return timestamps

    def _interactions(
        self, raw: dict[str, pa.Array], values: dict[str, pa.Array]
    ) -> Iterator[tuple[str, pa.RecordBatch]]:
        relations = {GIVEN_PAIRS if self.table in GIVEN_SPLITS else self.table: self.may_undo}
        if self.table == "orders":
            values.setdefault("bundle", pa.nulls(len(self.keep), pa.string()))
            in_bundle = pc.and_(self.may_undo, values["bundle"].is_valid())
            relations = {"user_bundle": in_bundle, "user_item": pc.and_not(self.may_undo, in_bundle)}
            # Any line shows what a bundle holds, even one that is no purchase.
            shows_content = pc.and_(values["bundle"].is_valid(), values["item"].is_valid())
            buyer = {"user": values["user"]} if self.options.split == "last" else {}
            yield ORDERED_CONTENTS, _edges(ORDERED_CONTENTS, values, shows_content, **buyer)
        split = GIVEN_SPLITS.index(self.table) if self.table in GIVEN_SPLITS else Split.TRAIN
        events, kept = np.full(len(self.keep), Event.PURCHASE, np.int8), self.keep
        details: dict[str, pa.Array] = {}
        if columns := event_columns(raw):
            events, details = self.event_reader.read(columns, self.keep)
            for reason, meanings in _DROPPED.items():
                self._drop(reason, pa.array(np.isin(events, meanings)))
            if "order_id" in raw:
                details["order_id"] = without_placeholders(raw["order_id"].cast(pa.string()))
        for relation, rows in relations.items():
            more = details | (
                {"line": values["item"]} if columns and relation == "user_bundle" and "item" in values else {}
            )
            sales = pc.and_(pc.and_(rows, kept), events <= Event.PURCHASE) if columns else pc.and_(rows, kept)
            if (pc.and_(sales, events == Event.PURCHASE) if columns else sales).true_count:
                self.staged.with_purchases.add(relation)
            yield relation, _edges(relation, values, sales, split, **more)
            for role, meanings in _ROLES.items() if columns else ():
                chosen = pc.and_(pc.and_(rows, kept) if role == "viewed_" else rows, np.isin(events, meanings))
                kinds = {} if role == "disliked_" else {"event": pa.array(events)}
                undoing = more if role == "returns_" else {}
                yield role + relation, _edges(relation, values, chosen, split, **kinds, **undoing)

    def _attributes(
        self, batch: pa.RecordBatch, found: dict[str, int], raw: dict[str, pa.Array], values: dict[str, pa.Array]
    ) -> pa.RecordBatch:
        given = {name: column for name, column in raw.items() if not name.endswith("_id") and name not in values}
        for position, name in enumerate(batch.schema.names):
            if position not in found.values():
                free_name = tidy(name)
                while free_name in (*given, *values, "number"):
                    free_name += "_"
                given[free_name] = plain(batch.column(position))
        columns = dict(values)
        for name, column in given.items():
            attribute = as_vectors(column, self.staged.origin) if name == VECTOR else None
            if attribute is None and (attribute := as_attribute(column)) is None:
                self.staged.unusable_attributes.add(name)
            else:
                columns[name] = attribute
        return pa.record_batch(columns)


def _edges(
    relation: str, values: dict[str, pa.Array], keep: pa.Array, split: int = Split.TRAIN, **more: pa.Array
) -> pa.RecordBatch:
    columns = {
        name: column for name, column in values.items() if name in ends(relation) or name.startswith("timestamp")
    }
    if split != Split.TRAIN:
        more["split"] = pa.repeat(pa.scalar(int(split), pa.int8()), len(keep))
    rows = pa.record_batch(columns | more)
    return rows if keep.true_count == len(keep) else rows.filter(keep)


def _all(marks: list[pa.Array]) -> pa.Array:
    together = marks[0]
    for mark in marks[1:]:
        together = pc.and_(together, mark)
    return together
