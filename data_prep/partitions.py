"""One partition's work: drop repeats, split, guard against echo, and write each graph both ways."""

import io
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse

from data_prep import echo
from data_prep.dataset import DISLIKES, EDGES_PER_ROW_GROUP, RELATIONS, Split, edge_file, ends, reverse, share
from data_prep.numbering import NO_TIMESTAMP
from data_prep.reading.timestamps import DAY
from data_prep.scratch import Arrays, Shuffle
from data_prep.splits import SplitRule
from hclbr_common.compiling import kernel
from hclbr_common.hashing import scramble
from hclbr_common.sets import among, pair_keys, sorted_set
from hclbr_common.storage import Location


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
    # RETURNED needs a third bit, and is packed as TRAIN.
    keys |= edges["split"].astype(np.uint8) & np.uint8(3)
    return keys


@kernel
def _first_of_each_pair(keys: np.ndarray) -> tuple[np.ndarray, ...]:
    """Among sorted keys: where it stands, and its source, target and split."""
    sources, targets = np.empty(len(keys), np.int32), np.empty(len(keys), np.int32)
    starts, splits, count = np.empty(len(keys), np.int64), np.empty(len(keys), np.int8), 0
    for at, key in enumerate(keys.view(np.int64)):
        if at == 0 or keys[at] ^ keys[at - 1] > 3:
            starts[count], sources[count], targets[count] = at, key >> 33 & 0x7FFFFFFF, key >> 2 & 0x7FFFFFFF
            splits[count], count = key & 3, count + 1
    return starts[:count], sources[:count], targets[:count], splits[:count]


def distinct(edges: Arrays, with_timestamps: bool = False) -> Arrays:
    """Each pair once, sorted, in the earliest split and at the earliest timestamp that it has."""
    keys = _packed(edges)
    if is_dated := with_timestamps and "timestamp" in edges:
        keys = keys[order := np.argsort(keys)]
    else:
        keys.sort()
    starts, *columns = _first_of_each_pair(keys)
    pairs = dict(zip(("source", "target", "split"), columns, strict=True))
    if is_dated:
        # An undated repeat must not hide a date: shifted by one, NO_TIMESTAMP wraps round to the latest.
        pairs["timestamp"] = np.minimum.reduceat(edges["timestamp"][order] - 1, starts) + 1
    return pairs


@kernel
def _source_facts(sources: np.ndarray, splits: np.ndarray, returned: int) -> tuple[int, int, int, int]:
    """Of sorted sources: how many there are, how many have no edge to train on, the highest degree, and whose it is."""
    count = cold = most = hub = start = trained = 0
    for at, source in enumerate(sources):
        trained += (splits[at] == 0) | (splits[at] == returned)
        if at + 1 == len(sources) or sources[at + 1] != source:
            if at + 1 - start > most:
                most, hub = at + 1 - start, source
            count, cold, start, trained = count + 1, cold + (trained == 0), at + 1, 0
    return count, cold, most, hub


def _future_withheld(rows: Arrays, cutoffs: np.ndarray | int | None) -> Arrays:
    if cutoffs is not None and "timestamp" in rows:
        rows["split"] = np.maximum(rows["split"], (rows["timestamp"] >= cutoffs) * np.int8(Split.WITHHELD))
    return rows


@dataclass(frozen=True)
class Partitions:
    folder: Location
    scratch: Location
    counts: dict[str, int]
    parts: int
    from_orders: bool
    # The tables of edges that have been numbered.
    tables: tuple[str, ...]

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

    def gather_contents(self, cutoff: int) -> tuple[sparse.csr_array, bool]:
        """Every bundle's items, and whether any was there before `cutoff`."""
        parts, any_earlier = [], False
        for part in range(self.parts):
            rows = self.shuffle("bundle_item").read(part)
            any_earlier |= "timestamp" in rows and bool((rows["timestamp"] < cutoff).any())
            parts.append(distinct(rows))
        bundles, items = (np.concatenate([part[name] for part in parts]) for name in ("source", "target"))
        return echo.as_matrix(bundles, items, (self.counts["bundle"], self.counts["item"])), any_earlier

    def keep_contents(self, contents: sparse.csr_array) -> None:
        """Each partition's echo guard needs every bundle's items."""
        sparse.save_npz(saved := io.BytesIO(), contents, compressed=False)
        with (self.scratch / "contents").create() as stream:
            stream.write(saved.getbuffer())

    def _contents(self) -> sparse.csr_array:
        with (self.scratch / "contents").open() as stream:
            return sparse.load_npz(stream)

    def write_forward(self, part: int, rule: SplitRule, guard: echo.Guard | None, contents_cutoff: int | None) -> Tally:
        tally = Tally()
        users = share(self.counts["user"], part, self.parts)
        rows = self.shuffle("user_bundle").read(part)
        pairs = distinct(rows, with_timestamps=True)
        pairs["split"] = rule.assign(pairs)
        purchases = len(rows["source"])
        if self.from_orders:
            # A bundle's lines at one timestamp are one purchase.
            purchases = len(sorted_set(_packed(rows) ^ scramble(rows.get("timestamp", np.zeros(1, np.int64)))))
            tally.sums["further lines"] += len(rows["source"]) - purchases
        tally.sums["user_bundle repeats"] += purchases - len(pairs["source"])
        tally.sums["undated pairs"] += int(np.count_nonzero(pairs.get("timestamp", 0) == NO_TIMESTAMP))
        user_cutoffs = rule.cutoffs(pairs, users)

        def cutoffs(edges: Arrays) -> np.ndarray | None:
            return None if user_cutoffs is None else user_cutoffs[edges["source"] - users.start]

        pairs = self._with_returned("user_bundle", part, pairs, cutoffs)
        self._write_both_ways("user_bundle", part, pairs, tally)

        rows = self.shuffle("user_item").read(part)
        is_cut = "timestamp" in rows and user_cutoffs is not None
        items = distinct(_future_withheld(rows, cutoffs(rows) if is_cut else None), is_cut and guard is not None)
        tally.sums["user_item repeats"] += len(rows["source"]) - len(items["source"])
        tally.sums["withheld as future"] += int(np.count_nonzero(items["split"]))
        if guard:
            explained, is_echo = guard.given_away(pairs, items, users, self._contents())
            if is_cut:
                # A dated row is an echo of a purchase after the cut only if it was logged just ahead of it.
                timestamps = items.pop("timestamp")
                is_late = explained & (timestamps + DAY >= cutoffs(items))
                is_echo = np.where(timestamps == NO_TIMESTAMP, is_echo, is_late)
            is_echo &= items["split"] == Split.TRAIN
            items["split"][is_echo] = Split.WITHHELD
            tally.sums["withheld as echo"] += int(is_echo.sum())
        self._write_both_ways("user_item", part, self._with_returned("user_item", part, items, cutoffs), tally)

        rows = self.shuffle("bundle_item").read(part)
        contents = distinct(_future_withheld(rows, contents_cutoff))
        tally.sums["bundle_item repeats"] += len(rows["source"]) - len(contents["source"])
        self._write_both_ways("bundle_item", part, contents, tally)

        for relation in set(DISLIKES) & set(self.tables):
            rows = self.shuffle(relation).read(part)
            rows["split"] = np.zeros_like(rows["split"])
            self._count_and_write(relation, part, distinct(_future_withheld(rows, cutoffs(rows))), tally)
        return tally

    def _with_returned(
        self, relation: str, part: int, edges: Arrays, cutoffs: Callable[[Arrays], np.ndarray | None]
    ) -> Arrays:
        """Add what was still owned at the cut. If it was bought again later, it is simply a training edge."""
        if f"returned_{relation}" not in self.tables:
            return edges
        rows = self.shuffle(f"returned_{relation}").read(part)
        if (cuts := cutoffs(rows)) is None:
            return edges
        owned = (rows["timestamp"] < cuts) & (rows["returned_at"] >= cuts)
        both = distinct(
            {name: np.concatenate([edges[name], rows[name][owned]]) for name in edges}, with_timestamps=True
        )
        both["split"][~among(pair_keys(both), pair_keys(edges))] = Split.RETURNED
        return both

    def _count_and_write(self, relation: str, part: int, edges: Arrays, tally: Tally) -> None:
        for split, count in zip(Split, np.bincount(edges["split"], minlength=len(Split)), strict=True):
            tally.sums[f"{relation} {split.name.lower()}"] += int(count)
        marks = _packed(edges)
        if "timestamp" in edges:
            marks ^= scramble(edges["timestamp"])
        marks[edges["split"] == Split.RETURNED] ^= np.uint64(1 << 63)
        tally.sums["digest"] += int(scramble(marks, (*RELATIONS, *DISLIKES).index(relation)).sum())
        self._write(relation, part, edges, tally)

    def _write_both_ways(self, relation: str, part: int, edges: Arrays, tally: Tally) -> None:
        self._count_and_write(relation, part, edges, tally)
        flipped = {"source": edges["target"], "target": edges["source"], "split": edges["split"]}
        self.shuffle(reverse(relation)).write(str(part), flipped)

    def write_reverse(self, part: int) -> Tally:
        tally = Tally()
        for relation in map(reverse, RELATIONS):
            edges = distinct(rows := self.shuffle(relation).read(part))
            if (returned := rows["split"] == Split.RETURNED).any():
                edges["split"][among(pair_keys(edges), np.sort(pair_keys(rows)[returned]))] = Split.RETURNED
            self._write(relation, part, edges, tally)
        return tally

    def _write(self, relation: str, part: int, edges: Arrays, tally: Tally) -> None:
        columns = {name: pa.array(edges[name]) for name in ("source", "target", "split")}
        if "timestamp" in edges:
            timestamps = edges["timestamp"]
            columns["timestamp"] = pa.array(timestamps, pa.timestamp("us", "UTC"), mask=timestamps == NO_TIMESTAMP)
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
        if len(edges["source"]):
            count, cold, degree, hub = _source_facts(edges["source"], edges["split"], int(Split.RETURNED))
            tally.hubs[relation] = degree, -hub
            tally.sums[f"{relation} sources"] += count
            tally.sums[f"{relation} cold"] += cold
