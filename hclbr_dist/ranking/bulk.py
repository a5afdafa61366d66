"""`recommend` and `export`: results for many users, streamed to files."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from data_prep.errors import InputError
from data_prep.idmap import UNKNOWN
from data_prep.progress import say, tracked
from data_prep.reading.id_lists import read_id_list
from data_prep.storage import Location, PathLike
from data_prep.tasks import Map, in_threads
from hclbr_dist.config import RecommendOptions
from hclbr_dist.ranking.catalogue import Id, as_text
from hclbr_dist.ranking.recommender import Recommender, as_user_table
from hclbr_dist.ranking.search import IndexSearch
from hclbr_dist.store.run import Run

ROWS_PER_PART = 1_000_000
VECTORS_PER_GROUP = 1 << 16
PLAN, SUMMARY, SUCCESS = "_plan.json", "_summary.json", "_SUCCESS"
_OWN_FILES = re.compile(r"part-\d+\.parquet|_plan\.json|_summary\.json|_SUCCESS|\..*\.tmp")
# A spreadsheet would run these. IDs such as -42 or +ab3 cannot call anything, and stay as they are.
_FORMULA, _HARMFUL_ID = r"^([-=+@\t\r])", r"^([=\t\r]|[-+@].*[(|!])"

# Each process keeps its model, and with it the index, from one part to the next.
_loaded: dict[str, Recommender] = {}


def _recommender(run: Run) -> Recommender:
    if (key := str(run.model_folder)) not in _loaded:
        _loaded.clear()
        _loaded[key] = Recommender(run)
    return _loaded[key]


@dataclass(frozen=True)
class _Job:
    run: Run
    options: RecommendOptions
    user_count: int

    def table(self, users: range | pa.Table) -> pa.Table:
        recommender = _recommender(self.run)
        shelf = recommender.shelf(self.options, self.user_count)
        rank = recommender.for_numbers if isinstance(users, range) else recommender.for_table
        return rank(users, shelf, self.options)

    def write(self, users: range | pa.Table, file: Location) -> None:
        table = self.table(users)
        with file.replace() as stream:
            pq.write_table(table, stream)

    def search_facts(self) -> dict[str, Any]:
        recommender = _recommender(self.run)
        shelf = recommender.shelf(self.options, self.user_count)
        if not shelf.is_indexed:
            return {"search": "exact"}
        sample = recommender.sample_audience(1)
        assert isinstance(shelf.search, IndexSearch) and sample.vectors is not None
        return {"search": "index", "recall@20_of_exact": shelf.search.recall(sample.vectors, sample.hidden)}


def recommend(
    run: PathLike,
    out: PathLike,
    users: Iterable[Id] | None = None,
    users_file: PathLike | None = None,
    options: RecommendOptions | None = None,
    run_tasks: Map = in_threads,
) -> dict[str, Any]:
    """Write recommendations for the given users, or for all. Returns a summary."""
    options, target, finished = options or RecommendOptions(), Location.of(out), Run.open(run)
    step = max(1, ROWS_PER_PART // options.k)
    parts: list[range | pa.Table]
    if users is None and users_file is None:
        count = finished.record["dataset"]["counts"]["user"]
        parts = [range(first, min(first + step, count)) for first in range(0, count, step)]
    else:
        given = _given_users(_recommender(finished), users, users_file, options)
        count = len(given)
        parts = [given.take(np.arange(first, min(first + step, count))) for first in range(0, count, step)]
    for name, ids in (("--allow", options.allow), ("--exclude", options.exclude)):
        if ids is not None:
            _say_unknown(_recommender(finished), options.products, ids, f"in {name} are unknown, and change nothing")
    job = _Job(finished, options, count)
    is_file = target.name.lower().endswith((".parquet", ".csv"))
    if is_file and target.exists() and not target.is_file():
        raise InputError(f"{target} is a folder. Choose another name.")
    try:
        summary = {"users": count, "k": options.k} | next(run_tasks([job.search_facts], 1))
        if is_file:
            tables = run_tasks([partial(job.table, part) for part in parts], 1)
            summary["rows"] = _write_file(target, tracked(tables, "Recommending", len(parts)))
        else:
            _write_parts(target, job, parts, summary, run_tasks)
    finally:
        _loaded.clear()
    return summary


def _say_unknown(recommender: Recommender, kind: str, ids: Sequence[Id], consequence: str) -> None:
    text = as_text(ids)
    if len(unknown := np.flatnonzero(recommender.catalogue.numbers(kind, text) == UNKNOWN)):
        say(f"{len(unknown):,} of the {len(text):,} {kind} IDs {consequence}, such as {text[unknown[0]]!r}.")


def _given_users(
    recommender: Recommender, users: Iterable[Id] | None, file: PathLike | None, options: RecommendOptions
) -> pa.Table:
    tables = [] if users is None else [as_user_table(users).cast(pa.schema({"user_id": pa.string()}))]
    tables += [] if file is None else [read_id_list(file, "user")]
    table = pa.concat_tables(tables, promote_options="default")
    if not len(table):
        raise InputError("No user was given. Leave the list out to recommend for everyone.")
    ids = table["user_id"].combine_chunks()
    table = table.take(pc.index_in(ids.unique(), ids))
    recommender.check_mostly_known(table["user_id"], options)
    _say_unknown(recommender, "user", table["user_id"].to_pylist(), "are unknown, and are served as new users")
    plain_integers = pc.all(pc.match_substring_regex(ids, r"^(0|-?[1-9]\d{0,18})$")).as_py()
    if "user" in recommender.catalogue.integer_ids and plain_integers:
        with suppress(pa.ArrowInvalid):
            table = table.set_column(table.column_names.index("user_id"), "user_id", table["user_id"].cast(pa.int64()))
    return table


def _write_file(file: Location, tables: Iterator[pa.Table]) -> int:
    as_csv = file.name.lower().endswith(".csv")
    tables = map(_safe_in_spreadsheets, tables) if as_csv else tables
    first, rows = next(tables), 0
    with (
        file.replace() as stream,
        (pyarrow.csv.CSVWriter if as_csv else pq.ParquetWriter)(stream, first.schema) as writer,
    ):
        for table in itertools.chain([first], tables):
            writer.write_table(table)
            rows += len(table)
    return rows


def _safe_in_spreadsheets(table: pa.Table) -> pa.Table:
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        column = pc.binary_join(column, "; ") if pa.types.is_list(column.type) else column
        columns[name] = column
        if pa.types.is_string(column.type):
            columns[name] = pc.replace_substring_regex(
                column, _HARMFUL_ID if name.endswith("_id") else _FORMULA, r"'\1"
            )
            if name.endswith("_id") and not columns[name].equals(column):
                say(f"Some {name}s look like formulas, so the CSV has ' before them. Parquet keeps them as they are.")
    return pa.table(columns)


def _write_parts(
    folder: Location, job: _Job, parts: Sequence[range | pa.Table], summary: dict[str, Any], run_tasks: Map
) -> None:
    if (
        folder.is_file()
        or any(not _OWN_FILES.fullmatch(entry.name) for entry in folder.children())
        or (any(entry.name.startswith("part-") for entry in folder.children()) and not (folder / PLAN).exists())
    ):
        raise InputError(f"{folder} holds other files. Choose a new folder.")
    digest = hashlib.sha256(json.dumps([job.run.model_folder.name, asdict(job.options)], default=str).encode())
    for part in parts:
        digest.update(str(part if isinstance(part, range) else part.to_pydict()).encode())
    plan = {"digest": digest.hexdigest(), "parts": len(parts)}
    # Only an unfinished job is resumed. A finished one is done again, since availability moves with the date.
    resumes = (folder / PLAN).exists() and (folder / PLAN).read_json() == plan and not (folder / SUCCESS).exists()
    if not resumes:
        for entry in sorted(folder.children(), key=lambda entry: entry.name != SUCCESS):
            if entry.name != PLAN:
                entry.remove()
        (folder / PLAN).write_json(plan)
    files = [folder / f"part-{number:05d}.parquet" for number in range(len(parts))]
    tasks = [partial(job.write, part, file) for part, file in zip(parts, files, strict=True) if not file.exists()]
    for _ in tracked(run_tasks(tasks, 1), "Recommending", len(tasks)):
        pass
    summary["rows"] = sum(pq.read_metadata(file.path, filesystem=file.filesystem).num_rows for file in files)
    (folder / SUMMARY).write_json(summary)
    (folder / SUCCESS).create().close()


def export(run: PathLike, out: PathLike) -> Location:
    """Write users.parquet and bundles.parquet, whose vectors' dot product is the embeddings' score."""
    recommender, folder = Recommender.load(run), Location.of(out)
    state, bundle_vectors = recommender.state, recommender.state.bundle_vectors
    if bundle_vectors is None:
        raise InputError(f"{recommender.run.location} is a {recommender.run.config.model} model, which has no vectors.")
    for kind in ("user", "bundle"):
        file = folder / f"{kind}s.parquet"
        if folder.is_file() or (file.exists() and pq.read_schema(file.open()).names != [f"{kind}_id", "vector"]):
            raise InputError(f"{folder} holds other files. Choose a new folder.")

    def tables(kind: str) -> Iterator[pa.Table]:
        count = recommender.catalogue.counts[kind]
        for first in range(0, count, VECTORS_PER_GROUP):
            numbers = np.arange(first, min(first + VECTORS_PER_GROUP, count))
            rows = state.known_users(numbers).vectors if kind == "user" else bundle_vectors[numbers]
            assert rows is not None
            vectors = pa.FixedSizeListArray.from_arrays(rows.numpy().ravel(), rows.shape[1])
            yield pa.table({f"{kind}_id": recommender.catalogue.ids_of(kind, numbers), "vector": vectors})

    for kind in ("user", "bundle"):
        _write_file(folder / f"{kind}s.parquet", tables(kind))
    return folder
