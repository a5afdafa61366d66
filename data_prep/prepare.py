"""`prepare`: the stages in order, and a dataset that appears whole or not at all."""

import copy
import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from data_prep import echo
from data_prep.attribute_files import write_attributes
from data_prep.cutting import Cutter
from data_prep.dataset import (
    DISLIKES,
    FORMAT,
    FORMAT_VERSION,
    INTERACTIONS,
    KINDS,
    MANIFEST,
    RELATIONS,
    Dataset,
    Split,
    attribute_file,
    reverse,
)
from data_prep.event_log import Log, distinct
from data_prep.generations import check_replaceable, new_generation, pinned, prune
from data_prep.matching import check_matching
from data_prep.numbering import DECLARED, EDGE_TABLES, number_edges, number_ids
from data_prep.options import PrepareOptions
from data_prep.partitions import Partitions, Tally
from data_prep.reading.columns import GIVEN_SPLITS, NODE_TABLES
from data_prep.sources import Source, find_source
from data_prep.splits import SplitRule, choose_rule
from data_prep.staging import Staged, stage_parts
from data_prep.summary import event_facts, graph_facts, notes
from data_prep.tables import SCAN_ROWS, Tables, gather
from data_prep.timeline import described_split
from hclbr_common.checksums import file_checksum, write_checked
from hclbr_common.errors import InputError
from hclbr_common.lock import locked
from hclbr_common.progress import tracked
from hclbr_common.sets import sorted_set
from hclbr_common.storage import Location, PathLike
from hclbr_common.tasks import Map, Retried, core_count, in_threads

# The split and the echo are judged on the rows of this many users, fewer if their rows would be too many.
SAMPLE_USERS = 100_000
SAMPLE_ROWS = 2_000_000
BYTES_PER_PARTITION_ROW, BYTES_PER_STAGED_ROW = 150, 16
# The more that one task reads, the fewer dictionaries repeat an ID.
BYTES_READ_PER_TASK, SIZES_AT_ONCE = 1 << 29, 16
MOST_ROWS_PER_PARTITION = 4_000_000
EVENT_FACTS = ("dated", "views", "repeats")


def prepare(
    source: Any, dataset: PathLike, options: PrepareOptions | None = None, run_tasks: Map = in_threads
) -> Dataset:
    """Turn the tables in `source` into a dataset. An earlier dataset there stays until this one is whole.

    `source` is a path, a frame of order lines, or a mapping from tables' names to paths and frames.
    """
    options, target = options or PrepareOptions(), Location.of(dataset)
    tables = find_source(source, options)
    check_replaceable(target)
    with ExitStack() as stack:
        if target.is_local and not target.exists():
            stack.callback(_remove_if_empty, target)
        stack.enter_context(locked(target))
        with pinned(folder := new_generation(target)):
            try:
                manifest = _Preparation(tables, folder, options, run_tasks).run()
            except BaseException:
                with suppress(OSError):
                    folder.remove()
                raise
            write_checked(target / MANIFEST, manifest)
        prune(target)
    return Dataset(target, manifest)


def _remove_if_empty(folder: Location) -> None:
    with suppress(OSError):
        os.rmdir(folder.path)


class _Plan(NamedTuple):
    """What a sample of the users decides for every partition."""

    rule: SplitRule
    echo: echo.Echo
    guard: echo.Guard | None
    cuts_contents: bool


class _Preparation:
    def __init__(self, source: Source, folder: Location, options: PrepareOptions, run_tasks: Map) -> None:
        self.source, self.folder, self.options, self.run_tasks = source, folder, options, run_tasks
        self.scratch = folder / "scratch"
        # Python, Arrow and buffers in flight need the rest.
        self.memory = options.memory_bytes // 2
        self.threads = max(1, min(core_count(), self.memory // (250 * 10**6)))
        self.partition_rows = min(MOST_ROWS_PER_PARTITION, self.memory // self.threads // BYTES_PER_PARTITION_ROW)
        self.dictionary_bytes = self.memory // self.threads // 4

    def _each[T](
        self, label: str, tasks: Sequence[Callable[[], T]], light: bool = True, inputs: Sequence[list[Location]] = ()
    ) -> list[T]:
        """Run a stage. One that is not `light` uses all the cores and memory in each task.

        A task's `inputs` are removed once it is known to have finished, since until then it may be run again.
        """
        tries: list[Callable[[], T]] = list(map(Retried, tasks))
        if inputs and self.run_tasks is in_threads:
            # A thread's task cannot be lost, and a removal that waited its turn would fall behind the writing.
            tries, inputs = [partial(_then_remove, *both) for both in zip(tries, inputs, strict=True)], ()
        results = []
        for nth, result in enumerate(tracked(self.run_tasks(tries, self.threads if light else 1), label, len(tasks))):
            results.append(result)
            for used in inputs[nth] if inputs else ():
                used.remove()
        return results

    def _stage(self) -> list[Staged]:
        """Attribute tables come first, since they say which null words are real IDs."""
        staged: list[Staged] = []
        for label, are_attributes in (("Reading attributes", True), ("Reading files", False)):
            listed = {kind: {w for s in staged if s.table == f"{kind}s" for w in s.listed_null_words} for kind in KINDS}
            tables = [parts for table, parts in self.source.files.items() if (table in NODE_TABLES) == are_attributes]
            sizes = [list(in_threads([part.size for part in parts], SIZES_AT_ONCE)) for parts in tables]
            most = min(BYTES_READ_PER_TASK, sum(map(sum, sizes)) // (2 * self.threads))
            runs = (run for parts, own in zip(tables, sizes, strict=True) for run in _runs(parts, own, most))
            tasks = [partial(stage_parts, run, self.scratch, listed, self.dictionary_bytes) for run in runs]
            staged += (file for files in self._each(label, tasks) for file in files)
        return staged

    def _number_edges(self, tables: Tables, partitions: Partitions) -> None:
        tasks, inputs = [], []
        for relation in partitions.tables:
            pieces, shuffle = tables.pieces[relation], partitions.shuffle(relation)
            # Views that are kept as user-bundle pairs count as purchases.
            has_views = relation != "user_bundle" and any("event" in piece.columns for piece in pieces)
            details = relation in tables.dated, has_views
            sizes = list(in_threads([piece.file.size for piece in pieces], SIZES_AT_ONCE))
            for run in _runs(pieces, sizes, BYTES_PER_STAGED_ROW * self.partition_rows) or [[]]:
                tasks.append(partial(number_edges, relation, run, *details, shuffle, self.partition_rows))
                inputs.append([piece.file for piece in run])
        self._each("Numbering edges", tasks, inputs=inputs)
        (self.scratch / "numbers").remove()
        self._divide(partitions, partitions.tables)

    def _divide(self, partitions: Partitions, relations: Iterable[str]) -> None:
        groups = [(shuffle, first) for shuffle in map(partitions.shuffle, relations) for first in shuffle.groups()]
        inputs = [[shuffle.place(first, of_group=True)] for shuffle, first in groups]
        self._each("Shuffling", [partial(shuffle.divide, first) for shuffle, first in groups], inputs=inputs)

    def run(self) -> dict[str, Any]:
        source, options, folder, staged = self.source, self.options, self.folder, self._stage()
        declared = {} if options.sample_users or options.k_core > 1 else source.declared_counts
        (tables,) = self._each(
            "Cutting",
            [partial(_cut, gather(staged, options, self.scratch, self.dictionary_bytes), options, declared)],
            light=False,
        )
        numbered = number_ids(tables, folder, self._each)
        counts = {kind: found.count for kind, found in numbered.items()}
        if not numbered["user"].rows.get("user_bundle"):
            raise InputError(
                f"{source.name} leaves no user-bundle pair. Loosen the filters, name the bundle column with "
                "--column bundle_id=NAME, or say what is a purchase with --event WORD=purchase."
            )
        if not options.allow_unmatched:
            check_matching(numbered, tables, declared, "orders" in source.files)
        (self.scratch / "ids").remove()
        described = [kind for kind in KINDS if numbered[kind].rows.get(f"{kind}s")]
        written = self._each(
            "Attributes",
            [
                partial(write_attributes, k, counts[k], tables, folder, self.memory, self._decimal_mark(k))
                for k in described
            ],
            light=False,
            inputs=[[piece.file for piece in tables.pieces[f"{kind}s"]] for kind in described],
        )
        for kind, (_, kept) in zip(described, written, strict=True):
            tables.dropped[f"{kind}s"]["repeat"] += numbered[kind].rows[f"{kind}s"] - kept

        rows = numbered["user"].rows | numbered["item"].rows
        largest = max(rows.get(relation, 0) for relation in RELATIONS)
        parts = options.partitions or -(-largest // self.partition_rows)
        present = tuple(table for table in EDGE_TABLES if table in RELATIONS or tables.pieces[table])
        partitions = Partitions(folder, self.scratch, counts, parts, "orders" in source.files, present)
        self._number_edges(tables, partitions)
        sampled_users = max(1, min(SAMPLE_USERS, counts["user"] * SAMPLE_ROWS // largest))
        given = source.has_given_split, GIVEN_SPLITS[1] not in source.files
        (plan,) = self._each(
            "Choosing the split",
            [partial(_plan, partitions, sampled_users, given, options, tables.is_counter)],
            light=False,
        )
        rule, tally = plan.rule, self._write_graphs(partitions, plan)

        edges = {
            relation: {name: n for s in Split if (n := tally.sums[f"{relation} {(name := s.name.lower())}"])}
            for relation in present
            if relation in (*RELATIONS, *DISLIKES)
        }
        for part in ("train", "validation"):
            if part not in edges["user_bundle"]:
                raise InputError(
                    f"The {rule.method} split leaves no {part} pairs among {sum(edges['user_bundle'].values()):,}. "
                    "Bring more data, or choose another --split."
                )
        for relation in RELATIONS:
            tables.dropped[relation]["repeat"] += tally.sums[f"{relation} repeats"]
        tables.dropped["user_bundle"]["further line of a purchase"] += tally.sums["further lines"]
        identity = [tally.sums["digest"] % 2**64, *(found.digest for found in numbered.values())]
        return {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "folder": folder.name,
            "fingerprint": hashlib.sha256(str(identity).encode()).hexdigest()[:16],
            "attribute_fingerprint": _digest([attribute_file(folder, kind) for kind in described]),
            "partitions": partitions.parts,
            "dated": "user_bundle" in tables.dated,
            "counts": counts,
            "integer_ids": [kind for kind, found in numbered.items() if found.fits_int64],
            "edges": edges,
            "events": {
                relation: {fact: n for fact in EVENT_FACTS if (n := tally.sums[f"{relation} events {fact}"])}
                for relation in INTERACTIONS
            },
            "attributes": {kind: names for kind, (names, _) in zip(described, written, strict=True)},
            "split": _described(rule, tables.is_counter),
            "summary": graph_facts(tally, counts, edges, folder)
            | {
                "echo": asdict(plan.echo) | {"found": plan.echo.found, "kept": options.keep_echo},
                "withheld": {why: n for why in ("withheld as future", "withheld as echo") if (n := tally.sums[why])},
                "rows_read": dict(tables.rows_read),
                "dropped": {table: dict(+reasons) for table, reasons in tables.dropped.items() if +reasons},
                "events": event_facts(staged),
                "notes": notes(source, staged, tables, rule, edges, tally),
            },
            "checksums": self._finish_files(),
        }

    def _decimal_mark(self, kind: str) -> str | None:
        is_json = all(part.format == "json" for part in self.source.files[f"{kind}s"])
        return self.options.decimal_mark or ("." if is_json else None)

    def _write_graphs(self, partitions: Partitions, plan: _Plan) -> Tally:
        parts, tally = range(partitions.parts), Tally()
        forward = [partial(partitions.write_forward, part, plan.rule, plan.guard, plan.cuts_contents) for part in parts]
        backward = [partial(partitions.write_reverse, part) for part in parts]
        for label, tasks, relations in (
            ("Splitting", forward, partitions.tables),
            ("Reversing", backward, tuple(map(reverse, RELATIONS))),
        ):
            if tasks is backward:
                self._divide(partitions, relations)
            inputs = [[partitions.shuffle(relation).place(part) for relation in relations] for part in parts]
            for counted in self._each(label, tasks, inputs=inputs):
                tally.merge(counted)
        return tally

    def _finish_files(self) -> dict[str, int]:
        """Put every file on the disk, and return their checksums."""
        self.scratch.remove()
        files = self.folder.files()
        checksums = self._each("Checksums", [partial(_finished, file) for file in files])
        return {file.path.removeprefix(f"{self.folder.path}/"): crc for file, crc in zip(files, checksums, strict=True)}


def _runs[T](parts: Sequence[T], sizes: list[int], most: int) -> list[list[T]]:
    """Consecutive parts, about `most` bytes to a run."""
    turns = (np.cumsum(sizes) - sizes) // max(most, 1)
    return [[parts[at] for at in np.flatnonzero(turns == turn).tolist()] for turn in np.unique(turns)]


def _then_remove[T](task: Callable[[], T], inputs: list[Location]) -> T:
    result = task()
    for used in inputs:
        used.remove()
    return result


def _cut(tables: Tables, options: PrepareOptions, declared: dict[str, int]) -> Tables:
    # A second try must find the tables as the first did.
    tables = Cutter(copy.deepcopy(tables), options).run()
    for kind, count in declared.items():
        runs = (np.arange(first, min(first + SCAN_ROWS, count)) for first in range(0, count, SCAN_ROWS))
        batches = (pa.record_batch({kind: pa.array(run).cast(pa.string())}) for run in runs)
        tables.pieces[f"{DECLARED}_{kind}"] = tables.write(batches, DECLARED)
    return tables


def _finished(file: Location) -> int:
    file.sync()
    return file_checksum(file)


def _plan(
    partitions: Partitions, users: int, given: tuple[bool, bool], options: PrepareOptions, is_counter: bool
) -> _Plan:
    """`given` says whether the source has a split, and whether that lacks validation."""
    pairs = Log.of(partitions.sample("user_bundle", users)).pairs
    items = distinct(partitions.sample("user_item", users))
    rule = choose_rule(
        pairs, sorted_set(items["source"]), min(users / partitions.counts["user"], 1), *given, options, is_counter
    )
    pairs["split"] = rule.assign(pairs)
    contents, any_earlier = partitions.gather_contents(rule.validation_from)
    measured, guard = echo.measure(pairs, items, contents)
    if guard := None if options.keep_echo else guard:
        partitions.keep_contents(contents)
    # If all contents are dated after the cut, that is the date of their export.
    return _Plan(rule, measured, guard, rule.method == "time" and any_earlier)


def _digest(files: list[Location]) -> str:
    digest = hashlib.sha256()
    for file in files:
        with file.open() as stream:
            while piece := stream.read(1 << 22):
                digest.update(piece)
    return digest.hexdigest()[:16]


def _described(rule: SplitRule, is_counter: bool) -> dict[str, Any]:
    split: dict[str, Any] = {"method": rule.method, "reason": rule.reason, "is_counter": is_counter}
    if rule.method == "time":
        split["cuts"] = list(map(int, (rule.validation_from, rule.test_from, rule.test_until)))
    return split | described_split(split)
