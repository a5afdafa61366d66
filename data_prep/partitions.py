"""One partition's work: drop repeats, split, guard against echo, and write each graph both ways."""

import io
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse

from data_prep import echo
from data_prep.dataset import EDGES_PER_ROW_GROUP, RELATIONS, Split, edge_file, ends, reverse, share
from data_prep.hashing import scramble
from data_prep.numbering import NO_MOMENT
from data_prep.reading.values import DAY
from data_prep.scratch import Arrays, Shuffle
from data_prep.sets import sorted_set
from data_prep.splits import SplitRule
from data_prep.storage import Location


@dataclass
class Tally:
    """Counts that add up over partitions, and each graph's best-connected node."""

    sums: Counter[str] = field(default_factory=Counter)
    # Degree, then the negated number, so that ties fall alike however the work is split.
    hubs: dict[str, tuple[int, int]] = field(default_factory=dict)

    def merge(self, other: "Tally") -> None:
        self.sums.update(other.sums)
        for relation, hub in other.hubs.items():
            self.hubs[relation] = max(hub, self.hubs.get(relation, hub))


def _packed(edges: Arrays) -> np.ndarray:
    """Source, target and split in one integer, which sorts many times faster than three."""
    keys = edges["source"].astype(np.uint64)
    keys <<= np.uint64(31)
    keys |= edges["target"].astype(np.uint32)
    keys <<= np.uint64(2)
    keys |= edges["split"].astype(np.uint8)
    return keys


def _unpacked(keys: np.ndarray) -> Arrays:
    return {
        "source": (keys >> np.uint64(33)).astype(np.int32),
        "target": (keys >> np.uint64(2)).astype(np.int32) & np.int32(2**31 - 1),
        "split": keys.astype(np.int8) & np.int8(3),
    }


def _first_of_each_pair(keys: np.ndarray) -> np.ndarray:
    first = np.ones(len(keys), bool)
    np.greater(keys[1:] ^ keys[:-1], 3, out=first[1:])
    return first


def distinct(edges: Arrays, with_moments: bool = False) -> Arrays:
    """Each pair once, sorted, in the earliest split and at the earliest moment that it has."""
    keys = _packed(edges)
    if not (with_moments and "timestamp" in edges):
        keys.sort()
        return _unpacked(keys[_first_of_each_pair(keys)])
    order = np.argsort(keys)
    keys = keys[order]
    starts = np.flatnonzero(_first_of_each_pair(keys))
    # An undated repeat must not hide a date: shifted by one, NO_MOMENT wraps round to the latest.
    return _unpacked(keys[starts]) | {"timestamp": np.minimum.reduceat(edges["timestamp"][order] - 1, starts) + 1}


@dataclass(frozen=True)
class Partitions:
    folder: Location
    scratch: Location
    counts: dict[str, int]
    parts: int
    from_orders: bool

    def shuffle(self, relation: str) -> Shuffle:
        return Shuffle(self.scratch / "shuffle" / relation, self.counts[ends(relation)[0]], self.parts)

    def sample(self, relation: str, users: int) -> Arrays:
        """The rows of the first users, who are a fair sample whatever the number of partitions."""
        pieces = []
        for part in range(self.parts):
            if part == 0 or share(self.counts["user"], part, self.parts).start < users:
                edges = self.shuffle(relation).read(part)
                wanted = edges["source"] < users
                pieces.append({name: values[wanted] for name, values in edges.items()})
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}

    def gather_contents(self) -> sparse.csr_array:
        parts = [distinct(self.shuffle("bundle_item").read(part)) for part in range(self.parts)]
        bundles, items = (np.concatenate([part[name] for part in parts]) for name in ("source", "target"))
        return echo.as_matrix(bundles, items, (self.counts["bundle"], self.counts["item"]))

    def keep_contents(self, contents: sparse.csr_array) -> None:
        """Each partition's echo guard needs every bundle's items."""
        sparse.save_npz(saved := io.BytesIO(), contents, compressed=False)
        with (self.scratch / "contents").create() as stream:
            stream.write(saved.getbuffer())

    def _contents(self) -> sparse.csr_array:
        with (self.scratch / "contents").open() as stream:
            return sparse.load_npz(stream)

    def write_forward(self, part: int, rule: SplitRule, guard_echo: bool) -> Tally:
        tally = Tally()
        users = share(self.counts["user"], part, self.parts)
        rows = self.shuffle("user_bundle").read(part)
        pairs = distinct(rows, with_moments=True)
        pairs["split"] = rule.assign(pairs)
        purchases = len(rows["source"])
        if self.from_orders:
            # A bundle's lines at one moment are one purchase.
            purchases = len(sorted_set(_packed(rows) ^ scramble(rows.get("timestamp", np.zeros(1, np.int64)))))
            tally.sums["further lines"] += len(rows["source"]) - purchases
        self._write_both_ways("user_bundle", part, pairs, purchases, tally)

        rows = self.shuffle("user_item").read(part)
        items = self._user_items(rows, pairs, users, rule, guard_echo, tally)
        self._write_both_ways("user_item", part, items, len(rows["source"]), tally)

        rows = self.shuffle("bundle_item").read(part)
        self._write_both_ways("bundle_item", part, distinct(rows), len(rows["source"]), tally)
        return tally

    def _user_items(
        self, rows: Arrays, pairs: Arrays, users: range, rule: SplitRule, guard_echo: bool, tally: Tally
    ) -> Arrays:
        cutoffs = rule.item_cutoffs(pairs, users) if "timestamp" in rows else None
        if cutoffs is not None:
            future = rows["timestamp"] >= cutoffs[rows["source"] - users.start]
            rows["split"] = future * np.int8(Split.WITHHELD)
        items = distinct(rows, with_moments=guard_echo and cutoffs is not None)
        tally.sums["withheld as future"] += int(np.count_nonzero(items["split"]))
        if guard_echo:
            marks = echo.given_away(pairs, items, users, self._contents()) & (items["split"] == Split.TRAIN)
            if cutoffs is not None:
                # A row dated well before the cut is no echo of a purchase made after it.
                moments = items.pop("timestamp")
                marks &= (moments == NO_MOMENT) | (moments >= cutoffs[items["source"] - users.start] - DAY)
            items["split"][marks] = Split.WITHHELD
            tally.sums["withheld as echo"] += int(marks.sum())
        return items

    def _write_both_ways(self, relation: str, part: int, edges: Arrays, rows: int, tally: Tally) -> None:
        tally.sums[f"{relation} repeats"] += rows - len(edges["source"])
        for split, count in zip(Split, np.bincount(edges["split"], minlength=len(Split)), strict=True):
            tally.sums[f"{relation} {split.name.lower()}"] += int(count)
        marks = _packed(edges)
        if "timestamp" in edges:
            marks ^= scramble(edges["timestamp"])
        tally.sums["digest"] += int(scramble(marks, RELATIONS.index(relation)).sum())
        self._write(relation, part, edges, tally)
        flipped = {"source": edges["target"], "target": edges["source"], "split": edges["split"]}
        self.shuffle(reverse(relation)).write(flipped)

    def write_reverse(self, part: int) -> Tally:
        tally = Tally()
        for relation in map(reverse, RELATIONS):
            self._write(relation, part, distinct(self.shuffle(relation).read(part)), tally)
        return tally

    def _write(self, relation: str, part: int, edges: Arrays, tally: Tally) -> None:
        columns = {name: pa.array(edges[name]) for name in ("source", "target", "split")}
        if "timestamp" in edges:
            moments = edges["timestamp"]
            columns["timestamp"] = pa.array(moments, pa.timestamp("us", "UTC"), mask=moments == NO_MOMENT)
        with edge_file(self.folder, relation, part).create() as stream:
            pq.write_table(
                pa.table(columns),
                stream,
                row_group_size=EDGES_PER_ROW_GROUP,
                compression="none",
                use_dictionary=False,
                write_statistics=["source"],
                column_encoding=dict.fromkeys(columns, "DELTA_BINARY_PACKED"),
            )
        if len(sources := edges["source"]):
            starts = np.flatnonzero(np.diff(sources, prepend=-1))
            degrees = np.diff(starts, append=len(sources))
            tally.hubs[relation] = int(degrees.max()), -int(sources[starts[degrees.argmax()]])
            tally.sums[f"{relation} sources"] += len(starts)
            tally.sums[f"{relation} cold"] += int(np.count_nonzero(np.minimum.reduceat(edges["split"], starts)))
