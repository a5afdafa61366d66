"""`prepare`: the stages in order, and a dataset that appears whole or not at all."""

import hashlib
import re
import uuid
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

from data_prep import echo
from data_prep.dataset import FORMAT, FORMAT_VERSION, KINDS, MANIFEST, RELATIONS, Dataset, Split, attribute_file
from data_prep.errors import InputError
from data_prep.matching import check_matching
from data_prep.numbering import number_edges, number_ids, write_attributes
from data_prep.options import PrepareOptions
from data_prep.partitions import Partitions, Tally, distinct
from data_prep.progress import tracked
from data_prep.reading.columns import GIVEN_SPLITS
from data_prep.sources import Source, find_source
from data_prep.splits import NEVER, SplitRule, choose_rule, date_text
from data_prep.staging import stage_file
from data_prep.storage import Location, PathLike
from data_prep.summary import graph_facts
from data_prep.tables import Cutter, gather
from data_prep.tasks import Map, core_count, in_threads

T = TypeVar("T")

# The split and the echo are judged on the rows of this many users, fewer if their rows would be too many.
SAMPLE_USERS = 100_000
SAMPLE_ROWS = 2_000_000
FEWEST_BUYERS = 1.1
BYTES_PER_PARTITION_ROW = 150
MOST_ROWS_PER_PARTITION = 4_000_000
_OWN_NAMES = re.compile(r"data-[0-9a-f]{12}|\.manifest\.json\..*\.tmp")


def prepare(
    source: PathLike, dataset: PathLike, options: PrepareOptions | None = None, run_tasks: Map = in_threads
) -> Dataset:
    """Turn the tables in `source` into a dataset. An earlier dataset there stays until this one is whole."""
    options = options or PrepareOptions()
    target = Location.of(dataset)
    tables = find_source(Location.of(source), options)
    existed = target.exists()
    _check_replaceable(target)
    folder = target / f"data-{uuid.uuid4().hex[:12]}"
    try:
        manifest = _Preparation(tables, folder, options, run_tasks).run()
        (folder / "scratch").remove()
        for file in folder.files():
            file.sync()
        (target / MANIFEST).write_json(manifest)
    except BaseException:
        with suppress(OSError):
            (folder if existed else target).remove()
        raise
    for entry in target.children():
        if _OWN_NAMES.fullmatch(entry.name) and entry.name != folder.name:
            entry.remove()
    return Dataset(target, manifest)


def _check_replaceable(target: Location) -> None:
    if target.is_file() or any(not _OWN_NAMES.fullmatch(entry.name) for entry in target.children()):
        try:
            Dataset.open(target)
        except InputError as error:
            raise InputError(
                f"{target} exists and is not a dataset that this release can replace. Choose a new folder."
            ) from error


class _Preparation:
    def __init__(self, source: Source, folder: Location, options: PrepareOptions, run_tasks: Map) -> None:
        self.source, self.folder, self.options, self.run_tasks = source, folder, options, run_tasks
        self.scratch = folder / "scratch"
        # Python, Arrow and buffers in flight need the rest.
        self.memory = options.memory_bytes // 2
        self.threads = max(1, min(core_count(), self.memory // (250 * 10**6)))
        self.partition_rows = min(MOST_ROWS_PER_PARTITION, self.memory // self.threads // BYTES_PER_PARTITION_ROW)

    def _each(self, label: str, tasks: Sequence[Callable[[], T]], light: bool = False) -> list[T]:
        """Run a stage. One that is not `light` uses all the cores and memory in each task."""
        return list(tracked(self.run_tasks(tasks, self.threads if light else 1), label, len(tasks)))

    def run(self) -> dict[str, Any]:
        source, options, folder = self.source, self.options, self.folder
        files = [file for table in source.files.values() for file in table]
        staged = self._each("Reading files", [partial(stage_file, f, self.scratch) for f in files], light=True)
        (tables,) = self._each("Cutting", [Cutter(gather(staged, options), options, self.scratch).run])

        declared = {} if options.sample_users or options.k_core > 1 else source.declared_counts
        tasks = [partial(number_ids, kind, tables, declared.get(kind, 0), folder, self.memory) for kind in KINDS]
        numbered = dict(zip(KINDS, self._each("Numbering IDs", tasks), strict=True))
        counts = {kind: found.count for kind, found in numbered.items()}
        if not numbered["user"].rows.get("user_bundle"):
            raise InputError(
                f"{files[0].location.parent} leaves no user-bundle pair. Loosen the filters, or name the "
                "bundle column with --column bundle_id=NAME."
            )
        if not options.allow_unmatched:
            check_matching(numbered, tables, declared, "orders" in source.files)
        described = [kind for kind in KINDS if numbered[kind].rows.get(f"{kind}s")]
        written = self._each(
            "Attributes", [partial(write_attributes, k, tables, folder, self.memory) for k in described]
        )
        for kind, (_, kept) in zip(described, written, strict=True):
            tables.dropped[f"{kind}s"]["repeat"] += numbered[kind].rows[f"{kind}s"] - kept

        rows = numbered["user"].rows | numbered["item"].rows
        largest = max(rows.get(relation, 0) for relation in RELATIONS)
        parts = options.partitions or -(-largest // self.partition_rows)
        partitions = Partitions(folder, self.scratch, counts, parts, "orders" in source.files)
        self._each(
            "Numbering edges",
            [
                partial(number_edges, r, tables, folder, partitions.shuffle(r), self.memory, self.partition_rows)
                for r in RELATIONS
            ],
        )
        sampled_users = max(1, min(SAMPLE_USERS, counts["user"] * SAMPLE_ROWS // largest))
        ((rule, heard),) = self._each(
            "Choosing the split", [partial(_judge, partitions, sampled_users, source, options)]
        )
        tally = self._write_graphs(partitions, rule, heard.found and not options.keep_echo)

        edges = {
            relation: {name: n for s in Split if (n := tally.sums[f"{relation} {(name := s.name.lower())}"])}
            for relation in RELATIONS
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
            "attributes": {kind: names for kind, (names, _) in zip(described, written, strict=True)},
            "split": _described(rule),
            "summary": graph_facts(tally, counts, edges, folder)
            | {
                "echo": asdict(heard) | {"found": heard.found, "kept": options.keep_echo},
                "withheld": {why: n for why in ("withheld as future", "withheld as echo") if (n := tally.sums[why])},
                "rows_read": dict(tables.rows_read),
                "dropped": {table: dict(+reasons) for table, reasons in tables.dropped.items() if +reasons},
                "notes": self._notes(
                    rule, tables.dated, edges, tally, sorted(set().union(*(s.unread_dates for s in staged)))
                ),
            },
        }

    def _write_graphs(self, partitions: Partitions, rule: SplitRule, guard_echo: bool) -> Tally:
        parts, tally = range(partitions.parts), Tally()
        forward = [partial(partitions.write_forward, part, rule, guard_echo) for part in parts]
        backward = [partial(partitions.write_reverse, part) for part in parts]
        for label, tasks in (("Splitting", forward), ("Reversing", backward)):
            for counted in self._each(label, tasks, light=True):
                tally.merge(counted)
        return tally

    def _notes(
        self,
        rule: SplitRule,
        dated: Container[str],
        edges: dict[str, dict[str, int]],
        tally: Tally,
        unread_dates: list[str],
    ) -> list[str]:
        notes = []
        if unread_dates:
            notes.append(
                f"{', '.join(unread_dates[:5])} was not read. If it dates the rows, pass --column timestamp=NAME"
            )
        if rule.method == "random" and (unread_dates or "user_bundle" in dated):
            notes.append("a random split trains on the future, so its metrics overstate what serving will achieve")
        if sum(edges["user_bundle"].values()) < FEWEST_BUYERS * tally.sums["bundle_user sources"]:
            notes.append(
                "most bundles have one user. If bundle_id numbers orders, name the column of kits or sets instead"
            )
        if edges["user_item"] and "user_item" not in dated and rule.method in ("time", "last"):
            notes.append("user_item has no timestamps, so it could not be cut in time")
        if self.source.ignored:
            notes.append(f"not read, since no table has their names: {', '.join(self.source.ignored[:10])}")
        return notes


def _judge(partitions: Partitions, users: int, source: Source, options: PrepareOptions) -> tuple[SplitRule, echo.Echo]:
    pairs = distinct(partitions.sample("user_bundle", users), with_moments=True)
    rule = choose_rule(pairs, source.has_given_split, GIVEN_SPLITS[1] not in source.files, options)
    pairs["split"] = rule.assign(pairs)
    contents = partitions.gather_contents()
    heard = echo.measure(pairs, distinct(partitions.sample("user_item", users)), contents)
    if heard.found:
        partitions.keep_contents(contents)
    return rule, heard


def _digest(files: list[Location]) -> str:
    digest = hashlib.sha256()
    for file in files:
        with file.open() as stream:
            while piece := stream.read(1 << 22):
                digest.update(piece)
    return digest.hexdigest()[:16]


def _described(rule: SplitRule) -> dict[str, str]:
    starts = {"validation_from": rule.validation_from, "test_from": rule.test_from}
    dates = {name: date_text(moment) for name, moment in starts.items() if moment != NEVER}
    return {"method": rule.method, "reason": rule.reason} | dates
