import csv
import json
import shutil
import socket
import struct
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import hclbr_dist as api
from data_prep.dataset import KINDS, RELATIONS, Split, attribute_file, ends
from hclbr_common.checksums import read_checked, write_checked
from hclbr_common.storage import Location
from hclbr_dist.store.arrays import Arrays
from hclbr_dist.store.run import Run

ROOT = Path(__file__).parent.parent
QUICK = {"batch_size": 256, "max_steps": 40, "validate_every": 10, "rerank": False, "scl_negatives": 32, "threads": 1}


def as_arguments(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def s3_server(failing_one_in=0):
    """Gives the URI of a path in a bucket on a loopback S3 server."""
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.flaky_s3", "127.0.0.1", str(port), str(failing_one_in)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(300):
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            query = f"endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"
            bucket = Location.of(f"s3://bucket?{query}&allow_bucket_creation=true")
            bucket.filesystem.create_dir("bucket")
            yield lambda path: f"s3://bucket/{path}?{query}"
        finally:
            server.terminate()


def write_source(folder, **tables):
    """Each table is a header and rows."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in tables.items():
        with open(folder / f"{name}.csv", "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
    return folder


def random_tables(seed, users=30, bundles=20, items=25, dated=False):
    rng = np.random.default_rng(seed)

    def pairs(left, right, sizes, count, with_time):
        drawn = sorted(
            {(f"{left[0]}{rng.integers(sizes[0])}", f"{right[0]}{rng.integers(sizes[1])}") for _ in range(count)}
        )
        rows = [[*pair, *([1_700_000_000 + int(rng.integers(60)) * 86_400] * with_time)] for pair in drawn]
        return [[f"{left}_id", f"{right}_id", *["timestamp"] * with_time], *rows]

    return {
        "user_bundle": pairs("user", "bundle", (users, bundles), users * 6, dated),
        "user_item": pairs("user", "item", (users + 2, items), users * 3, dated),
        "bundle_item": pairs("bundle", "item", (bundles - 1, items + 2), bundles * 4, False),
    }


def ids(dataset, kind):
    return dataset.id_map(kind).ids(np.arange(dataset.counts[kind])).to_pylist()


def edges(dataset, relation, splits=tuple(Split)):
    """A relation's pairs of IDs, with the split of each."""
    left, right = (ids(dataset, kind) for kind in ends(relation))
    chunks = dataset.edge_chunks(relation, range(len(left)), splits, ("source", "target", "split"))
    return {(left[s], right[t]): Split(split) for c in chunks for s, t, split in zip(*c.values(), strict=True)}


def all_edges(dataset):
    return {relation: edges(dataset, relation) for relation in RELATIONS}


def given_split(dataset, folder, change=lambda parts: parts):
    """The dataset's pairs as a source with a given split, after a change to its three parts."""
    parts = change([sorted(edges(dataset, "user_bundle", [split])) for split in list(Split)[:3]])
    tables = {
        f"user_bundle_{name}": [("user_id", "bundle_id"), *rows]
        for name, rows in zip(("train", "valid", "test"), parts, strict=True)
        if rows
    }
    for relation in RELATIONS[1:]:
        tables[relation] = [[f"{kind}_id" for kind in relation.split("_")], *edges(dataset, relation, [Split.TRAIN])]
    return api.prepare(write_source(folder / "source", **tables), folder / "dataset")


def served_tables(run):
    arrays = Arrays(Run.open(run).model_folder / "tables")
    return np.concatenate([arrays.whole(f"{kind}.values") for kind in KINDS])


def without_ids(run, folder, every):
    """A copy of a run, in which every nth ID of each kind is one that no dataset has."""
    shutil.copytree(run, folder)
    for file in folder.glob("model-*/ids/*.parquet"):
        table = pq.read_table(file)
        renamed = [f"gone {one}" if at % every == 0 else one for at, one in enumerate(table["id"].to_pylist())]
        pq.write_table(table.set_column(1, "id", [renamed]), file)
    index = read_checked(place := Run.open(folder).model_folder / "groups" / "index.json")
    del index["facts"]["checksums"]
    write_checked(place, index)
    return Run.open(folder)


def wandb_runs(folder):
    """What each offline W&B run below a folder holds, read back from its own file."""
    runs = []
    for file in sorted(folder.rglob("*.wandb")):
        run = {"config": {}, "history": [], "summary": {}}
        for record in _records(file.read_bytes()):
            if record.HasField("run"):
                run |= {"id": record.run.run_id, "group": record.run.run_group, "tags": list(record.run.tags)}
                run["config"] |= _values(record.run.config.update)
            run["summary"] |= _values(record.summary.update)
            run["history"] += [_values(record.history.item)] * record.HasField("history")
        runs.append(run)
    return runs


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records(content):
    """The file is a LevelDB log: 32 KiB blocks of fragments, of which types 1 and 4 end a record."""
    from wandb.proto.wandb_internal_pb2 import Record

    at, pending = 7, b""
    while at + 7 <= len(content):
        if -at % 32768 < 7:
            at += -at % 32768
        _, length, kind = struct.unpack_from("<IHB", content, at)
        pending, at = pending + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def prepared(folder, tables, **options):
    return api.prepare(write_source(folder / "source", **tables), folder / "dataset", api.PrepareOptions(**options))


def pairs(table):
    return list(zip(table["user_id"].to_pylist(), table["bundle_id"].to_pylist(), strict=True))


def flip_bit(file, bit):
    content = bytearray(file.read_bytes())
    content[bit // 8] ^= 1 << bit % 8
    file.write_bytes(content)


def grid_shop(dates=None):
    """Sixty users with six of thirty bundles each, and three of 32 items in a bundle. `dates` are of those six."""
    bought = [
        [f"u{user}", f"b{(user + 3 * nth) % 30}", *([dates[nth]] if dates else [])]
        for user in range(60)
        for nth in range(6)
    ]
    contents = [[f"b{bundle}", f"i{bundle + nth}"] for bundle in range(30) for nth in range(3)]
    return {
        "user_bundle": [["user_id", "bundle_id", *["timestamp"] * bool(dates)], *bought],
        "bundle_item": [["bundle_id", "item_id"], *contents],
    }


def attributes(dataset, kind):
    rows, names = pq.read_table(attribute_file(dataset.folder, kind).path).to_pylist(), ids(dataset, kind)
    return {names[row.pop("number")]: row for row in rows}


def popularity_model(dataset, folder):
    api.train(dataset.location, folder / "run", model="popularity")
    return api.Recommender.load(folder / "run")
