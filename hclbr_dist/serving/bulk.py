"""`recommend` and `export`: results for many users, streamed to files."""

import hashlib
import json
import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from data_prep.idmap import UNKNOWN
from data_prep.reading.id_lists import as_id_table, read_id_file, text_ids
from data_prep.reading.ids import null_words_in
from hclbr_common.errors import InputError
from hclbr_common.lock import LOCK, locked
from hclbr_common.progress import say, tracked
from hclbr_common.storage import Location, PathLike
from hclbr_common.tasks import Map, MethodCall, Retried, in_threads
from hclbr_dist.config import RecommendOptions
from hclbr_dist.ranking.state import CandidatePool
from hclbr_dist.serving.filters import listed_ids, on_offer
from hclbr_dist.serving.outputs import OutputFile
from hclbr_dist.serving.recommender import Recommender
from hclbr_dist.store.run import Run

ROWS_PER_PART = 1_000_000
VECTORS_PER_GROUP = 1 << 16
PLAN, SUMMARY, SUCCESS = "_plan.json", "_summary.json", "_SUCCESS"
_OWN_FILES = re.compile(r"part-\d+\.parquet|_plan\.json|_summary\.json|_SUCCESS|\..*\.tmp|\.lock")


@dataclass
class _Job:
    """A pickle holds only what was asked for, so each process loads the model, and builds its index, for itself."""

    run: Run
    options: RecommendOptions
    key: str
    user_count: int = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _Job, (self.run, self.options, self.key, self.user_count)

    @cached_property
    def recommender(self) -> Recommender:
        return Recommender(self.run)

    @cached_property
    def pool(self) -> CandidatePool:
        return self.recommender.pool(self.options, self.user_count)

    def table(self, users: range | pa.Table) -> pa.Table:
        rank = self.recommender.for_numbers if isinstance(users, range) else self.recommender.for_table
        return rank(users, self.pool, self.options)

    def write(self, users: range | pa.Table, file: Location) -> None:
        OutputFile(file).write(iter([self.table(users)]))

    def facts(self) -> tuple[dict[str, Any], str]:
        """What the summary says of the offer and the search, and a digest of what is on offer."""
        pool, unavailable = self.pool, on_offer(self.recommender.catalogue, self.options).unavailable
        facts: dict[str, Any] = {"at": self.options.at, "on_offer": len(pool.numbers), "unavailable": unavailable}
        facts["search"] = "index" if pool.is_indexed else "exact"
        if pool.is_indexed:
            sample = pool.state.sample_audience(1)
            assert sample.vectors is not None
            facts["recall@20_of_exact"] = pool.state.index().recall(sample.vectors, sample.hidden, pool.allowed)
        return facts, hashlib.sha256(pool.allowed.tobytes()).hexdigest()


def recommend(
    run: PathLike,
    out: PathLike,
    users: Any = None,
    users_file: PathLike | Sequence[PathLike] | None = None,
    options: RecommendOptions | None = None,
    run_tasks: Map = in_threads,
) -> dict[str, Any]:
    """Write recommendations for the given users, or for all. Returns a summary."""
    options, target, finished = options or RecommendOptions(), Location.of(out), Run.open(run)
    if file := OutputFile.named(target):
        file.check_replaceable()
    else:
        _check_folder(target)
    job = _Job(finished, options, uuid.uuid4().hex)
    parts = _audience_parts(job, users, users_file)
    job.options, job.user_count = _settled(job), sum(map(len, parts))
    facts, offer_digest = next(run_tasks([Retried(MethodCall(job, "facts"))], 1))
    summary = {"users": job.user_count, "k": options.k} | facts
    if file:
        tables = run_tasks([Retried(MethodCall(job, "table", (part,))) for part in parts], 1)
        summary["rows"] = file.write(tracked(tables, "Recommending", len(parts)))
    else:
        with locked(target):
            _write_parts(target, job, offer_digest, parts, summary, run_tasks)
    return summary


def _settled(job: _Job) -> RecommendOptions:
    """The options with their files read and their clock stopped, so that every part has the same offer."""
    options, lists = job.options, {}
    for name in ("allow", "exclude"):
        if (given := getattr(options, name)) is not None:
            catalogue, kind = job.recommender.catalogue, options.products
            ids = lists[name] = listed_ids(given, name, kind, catalogue)
            if unknown := catalogue.look_up(kind, ids)[1]:
                _say_unknown(unknown, len(ids), kind, f"in --{name} are unknown")
    now = datetime.now(UTC).isoformat()
    return replace(options, at=options.at or now, allow=lists.get("allow"), exclude=lists.get("exclude"))


def _say_unknown(unknown: list[str], count: int, kind: str, consequence: str) -> None:
    say(f"{len(unknown):,} of the {count:,} {kind} IDs {consequence}, such as {unknown[0]!r}.")


def _audience_parts(job: _Job, users: Any, files: Any) -> list[range | pa.Table]:
    step = max(1, ROWS_PER_PART // job.options.k)
    if users is None and files is None:
        everyone = range(job.run.record["dataset"]["counts"]["user"])
        return [everyone[first : first + step] for first in everyone[::step]]
    tables = [] if users is None else [as_id_table(users, "user", "users")]
    tables += [read_id_file(file, "user") for file in (files if isinstance(files, list | tuple) else [files]) if file]
    given = _distinct_users(job.recommender, tables, job.options)
    return [given.take(np.arange(first, min(first + step, len(given)))) for first in range(0, len(given), step)]


def _distinct_users(recommender: Recommender, tables: list[pa.Table], options: RecommendOptions) -> pa.Table:
    catalogue, tables = recommender.catalogue, [t.set_column(0, "user_id", t[0].cast(pa.string())) for t in tables]
    try:
        table = pa.concat_tables(tables, promote_options="permissive")
    except (pa.ArrowTypeError, pa.ArrowInvalid) as error:
        raise InputError(f"The lists of users do not fit together ({error}). Join them first.") from error
    ids = table["user_id"].combine_chunks()
    words = sorted(null_words_in(ids))
    if missing := [word for word, n in zip(words, catalogue.numbers("user", words), strict=True) if n == UNKNOWN]:
        say(f"{', '.join(missing)} was read as no user.")
    distinct = ids.filter(pc.invert(pc.is_in(ids, pa.array(missing, pa.string())))).unique()
    if not len(distinct):
        raise InputError("No user was given. Leave the list out to recommend for everyone.")
    recommender.check_mostly_known(table := table.take(pc.index_in(distinct, ids)), options)
    text = text_ids(table, "user")
    if unknown := [text[at] for at in np.flatnonzero(catalogue.numbers("user", text) == UNKNOWN)]:
        _say_unknown(unknown, len(text), "user", "are unknown, and are served as new users")
    if "user" in catalogue.integer_ids and pc.all(pc.match_substring_regex(distinct, r"^(0|-?[1-9]\d{0,18})$")).as_py():
        with suppress(pa.ArrowInvalid):
            table = table.set_column(0, "user_id", distinct.cast(pa.int64()))
    return table


def _check_folder(folder: Location) -> None:
    names = [] if folder.is_file() else [entry.name for entry in folder.children()]
    strange_parts = any(name.startswith("part-") for name in names) and PLAN not in names
    if folder.is_file() or strange_parts or not all(map(_OWN_FILES.fullmatch, names)):
        raise InputError(f"{folder} holds other files. Choose a new folder.")


def _write_parts(
    folder: Location,
    job: _Job,
    offer_digest: str,
    parts: Sequence[range | pa.Table],
    summary: dict[str, Any],
    run_tasks: Map,
) -> None:
    # Parts that were written at another time are kept only if the same products were on offer then.
    asked = [job.run.model_folder.name, asdict(replace(job.options, at=None)), offer_digest]
    digest = hashlib.sha256(json.dumps(asked).encode())
    for part in parts:
        digest.update(str(part if isinstance(part, range) else part.to_pydict()).encode())
    plan = {"digest": digest.hexdigest(), "parts": len(parts)}
    resumes = False
    with suppress(FileNotFoundError, ValueError):
        resumes = (folder / PLAN).read_json() == plan and not (folder / SUCCESS).exists()
    if not resumes:
        for entry in sorted(folder.children(), key=lambda entry: entry.name != SUCCESS):
            if entry.name not in (PLAN, LOCK):
                entry.remove()
        (folder / PLAN).write_json(plan)
    files = [folder / f"part-{number:05d}.parquet" for number in range(len(parts))]
    tasks = [
        Retried(MethodCall(job, "write", (part, file)))
        for part, file in zip(parts, files, strict=True)
        if not OutputFile(file).is_whole()
    ]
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
    if folder.is_file():
        raise InputError(f"{folder} is a file. Choose a new folder.")
    files = {kind: OutputFile(folder / f"{kind}s.parquet") for kind in ("user", "bundle")}
    for kind, file in files.items():
        file.check_replaceable(re.compile(f"{kind}_id vector"))

    def tables(kind: str) -> Iterator[pa.Table]:
        count = recommender.catalogue.counts[kind]
        for first in range(0, count, VECTORS_PER_GROUP):
            numbers = np.arange(first, min(first + VECTORS_PER_GROUP, count))
            rows = state.known_users(numbers).vectors if kind == "user" else bundle_vectors[numbers]
            assert rows is not None
            vectors = pa.FixedSizeListArray.from_arrays(rows.numpy().ravel(), rows.shape[1])
            yield pa.table({f"{kind}_id": recommender.catalogue.ids_of(kind, numbers), "vector": vectors})

    for kind, file in files.items():
        file.write(tables(kind))
    return folder
