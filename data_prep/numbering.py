"""Codes become numbers. IDs are numbered in the order of their keys, so any range of numbers is a fair sample.

Each step is many tasks: one for each dictionary, or one for each range of the keys.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from data_prep.coding import IdCoder
from data_prep.dataset import DISLIKES, KINDS, NO_TIMESTAMP, RELATIONS, ends, id_file
from data_prep.dictionaries import MOST_RANGES, in_range, range_count
from data_prep.keys import keys_of
from data_prep.options import MAX_NODES
from data_prep.scratch import Arrays, Shuffle, read_batch, read_batches, write_batches
from data_prep.tables import Piece, Tables, numbered_batches, numbers_file
from hclbr_common.errors import InputError
from hclbr_common.storage import Location

EDGE_TABLES = (*RELATIONS, *DISLIKES, "returned_user_bundle", "returned_user_item", "viewed_user_bundle")
IDS_PER_ROW_GROUP, ENTRIES_PER_TASK = 1 << 16, 1 << 20
EXAMPLES_KEPT = 1000
# IDs that a source declares are numbered whether or not a table has them.
DECLARED = "declared"
_ID_SCHEMA = pa.schema({"key": pa.uint64(), "id": pa.string()})
RunStage = Callable[[str, Sequence[Callable[[], Any]]], list[Any]]


@dataclass
class Numbered:
    """What numbering one kind found."""

    kind: str
    count: int
    digest: int
    fits_int64: bool
    # How many IDs stand in exactly these tables.
    presence: Counter[frozenset[str]]
    # A fair sample of each table's IDs, and the rows that name any of this kind.
    examples: dict[str, list[str]]
    rows: dict[str, int]

    def count_in(self, *tables: str) -> int:
        return sum(count for present, count in self.presence.items() if present >= set(tables))


def _marks_file(dictionary: Location) -> Location:
    return dictionary.parent / f"marks-{dictionary.name}"


def _mark(kind: str, dictionary: Location, pieces: list[tuple[int, Piece]]) -> tuple[int, Counter[int]]:
    """Note which tables have each ID, as a bit for each. Returns the IDs, and the rows of each table."""
    codes = [batch["code"].to_numpy() for batch in read_batches(dictionary, ["code"])]
    present, rows = {bit: np.zeros(sum(map(len, codes)), bool) for bit, _ in pieces}, Counter[int]()
    for bit, piece in pieces:
        for batch in read_batches(piece.file, [kind]):
            present[bit][batch[kind].drop_null().to_numpy()] = True
            rows[bit] += len(batch)
    marks = sum(has * np.min_scalar_type(1 << max(present)).type(1 << bit) for bit, has in present.items())
    batches = [pa.record_batch({"marks": np.take(marks, own)}) for own in codes]
    write_batches(_marks_file(dictionary), batches[0].schema, batches)
    return sum(map(len, codes)), rows


def _number_range(dictionaries: list[Location], nth: int, ranges: int, folder: Location) -> int:
    """Sort the distinct IDs in one range of the keys, and note each code's place among them. Returns their count."""
    coder, entries = IdCoder(), []
    for dictionary in dictionaries:
        files = dictionary, _marks_file(dictionary)
        rows, marks = (pa.concat_batches(list(in_range(file, nth, ranges))) for file in files)
        bounds = np.searchsorted(rows["prefix"].to_numpy(), np.array([nth, nth + 1]) * (MOST_RANGES // ranges))
        ids, own_marks = rows["id"][slice(*bounds)], marks["marks"].to_numpy()[slice(*bounds)].copy()
        entries.append((coder.codes(ids if own_marks.all() else ids.filter(own_marks > 0)), own_marks))
    keys, marks = keys_of(coder.ids()), np.zeros(coder.count, np.result_type(*(own for _, own in entries)))
    for distinct, own_marks in entries:
        marks[distinct] |= own_marks[own_marks > 0]
    rows = pa.record_batch({"key": keys, "id": coder.ids(), "marks": marks})
    order = np.argsort(keys)
    if (np.diff(keys[order]) == 0).any():
        order = pc.sort_indices(rows, [("key", "ascending"), ("id", "ascending")]).to_numpy()
    places = np.empty(coder.count, np.int32)
    places[order] = np.arange(coder.count)
    # The keys are quick to find again, and scratch space is at its fullest now.
    rows = rows.drop_columns("key").take(order)
    write_batches(folder / f"ids-{nth}.arrow", rows.schema, [rows])
    batches = []
    for distinct, own_marks in entries:
        # An ID that no table has kept is never looked up.
        (own_places := np.zeros(len(own_marks), np.int32))[own_marks > 0] = places[distinct]
        batches.append(pa.record_batch({"place": own_places}))
    write_batches(folder / f"places-{nth}.arrow", batches[0].schema, batches)
    return coder.count


def _write_numbers(dictionary: Location, position: int, firsts: list[int], folder: Location) -> None:
    places = (read_batch(folder / f"places-{nth}.arrow", position)["place"] for nth in range(len(firsts)))
    codes = np.concatenate([batch["code"].to_numpy() for batch in read_batches(dictionary, ["code"])])
    numbers = np.empty(len(codes), np.int32)
    numbers[codes] = np.concatenate([own.to_numpy() + first for own, first in zip(places, firsts, strict=True)])
    batch = pa.record_batch({"number": numbers})
    write_batches(numbers_file(dictionary), batch.schema, [batch])


def _write_id_map(found: Numbered, ranges: int, folder: Location, dataset: Location) -> Numbered:
    names = list(found.examples)
    found = Numbered(found.kind, 0, 0, found.fits_int64, Counter(), {name: [] for name in names}, found.rows)
    with (
        id_file(dataset, found.kind).create() as stream,
        pq.ParquetWriter(stream, _ID_SCHEMA, use_dictionary=False) as writer,
    ):
        for nth in range(ranges):
            if len(batch := read_batch(folder / f"ids-{nth}.arrow", 0)):
                batch = batch.append_column("key", pa.array(keys_of(batch["id"])))
                writer.write_batch(batch.select(["key", "id"]), IDS_PER_ROW_GROUP)
                _take_note(found, batch, names)
    return found


def number_ids(tables: Tables, dataset: Location, run_stage: RunStage) -> dict[str, Numbered]:
    """Write the ID maps, and beside each dictionary the numbers of its codes."""
    found, users = {}, defaultdict(list)
    for kind in KINDS:
        names = [name for name in (*EDGE_TABLES, f"{kind}s") if kind in name and tables.pieces[name]]
        found[kind] = Numbered(kind, 0, 0, kind in tables.integer_kinds, Counter(), {name: [] for name in names}, {})
        for bit, name in enumerate([*names, f"{DECLARED}_{kind}"]):
            for piece in tables.pieces[name]:
                users[kind, str(piece.dictionaries[kind])].append((bit, piece))
    coded = [(kind, pieces[0][1].dictionaries[kind], pieces) for (kind, _), pieces in users.items()]
    sizes: dict[str, list[tuple[Location, int]]] = {kind: [] for kind in KINDS}
    for (kind, dictionary, _), (size, rows) in zip(
        coded, run_stage("Finding IDs", [partial(_mark, *c) for c in coded]), strict=True
    ):
        sizes[kind].append((dictionary, size))
        for bit, name in enumerate(found[kind].examples):
            found[kind].rows[name] = found[kind].rows.get(name, 0) + rows[bit]

    folders = {kind: tables.scratch / "numbering" / kind for kind in KINDS}
    ranges = {
        kind: range_count(sum(size for _, size in own), ENTRIES_PER_TASK) * bool(own) for kind, own in sizes.items()
    }
    tasks: list[Callable[[], Any]] = [
        partial(_number_range, [dictionary for dictionary, _ in sizes[kind]], nth, ranges[kind], folders[kind])
        for kind in KINDS
        for nth in range(ranges[kind])
    ]
    counts = iter(run_stage("Numbering IDs", tasks))
    for _, dictionary, _ in coded:
        _marks_file(dictionary).remove()
    tasks = [partial(_write_id_map, found[kind], ranges[kind], folders[kind], dataset) for kind in KINDS]
    for kind in KINDS:
        *firsts, total = np.cumsum([0, *(next(counts) for _ in range(ranges[kind]))]).tolist()
        if total > MAX_NODES:
            raise InputError(f"There are over {MAX_NODES:,} {kind} IDs, the limit. Cut the data down.")
        tasks += [partial(_write_numbers, file, at, firsts, folders[kind]) for at, (file, _) in enumerate(sizes[kind])]
    numbered = dict(zip(KINDS, run_stage("Writing IDs", tasks), strict=False))
    (tables.scratch / "numbering").remove()
    return numbered


def _take_note(found: Numbered, batch: pa.RecordBatch, names: list[str]) -> None:
    found.count += len(batch)
    found.digest = (found.digest + int(batch["key"].to_numpy().sum())) % 2**64
    marks = batch["marks"].to_numpy()
    for mark, count in enumerate(np.bincount(marks)):
        found.presence[frozenset(name for bit, name in enumerate(names) if mark >> bit & 1)] += int(count)
    for bit, name in enumerate(names[: 8 * marks.itemsize]):
        room = EXAMPLES_KEPT - len(found.examples[name])
        found.examples[name] += batch["id"].take(np.flatnonzero(marks >> bit & 1)[:room]).to_pylist()
    if found.fits_int64:
        try:
            batch["id"].cast(pa.int64())
        except pa.ArrowInvalid:
            found.fits_int64 = False


def number_edges(
    relation: str, pieces: list[Piece], is_dated: bool, has_views: bool, shuffle: Shuffle, chunk_rows: int
) -> None:
    """Send some pieces' edges towards their partitions."""
    dates = ["timestamp"] * is_dated + ["returned_at"] * relation.startswith("returned")
    details = ("split", *dates, *["event"] * has_views)
    names = dict(zip(ends(relation), ("source", "target"), strict=True)) | {name: name for name in details}

    def chunks() -> Iterator[list[pa.RecordBatch]]:
        chunk, rows = [], 0
        for batch in numbered_batches(pieces, names):
            chunk.append(batch)
            if (rows := rows + len(batch)) >= chunk_rows:
                yield chunk
                chunk, rows = [], 0
        # Even an empty table leaves files, so that every partition finds its columns.
        yield from [chunk] * bool(chunk or not pieces)

    for nth, chunk in enumerate(chunks()):
        edges: Arrays = {}
        for name, role in names.items():
            dtype, default = (
                (np.int64, NO_TIMESTAMP) if name in dates else (np.int8 if name in details else np.int32, 0)
            )
            columns = (
                batch[name].fill_null(default).to_numpy()
                if name in batch.schema.names
                else np.full(len(batch), default)
                for batch in chunk
            )
            edges[role] = np.concatenate([np.empty(0, dtype), *columns], dtype=dtype)
        shuffle.write(f"{pieces[0].file.name if pieces else 'empty'}-{nth}", edges)
