"""One partition's work: drop repeats, split, guard against echo, and write each graph both ways."""

import io
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse

from data_prep import echo
from data_prep.dataset import (
    DISLIKES,
    EDGE_COLUMNS,
    EDGES_PER_ROW_GROUP,
    NO_TIMESTAMP,
    RELATIONS,
    TRAINING,
    Split,
    edge_file,
    ends,
    events_of,
    is_among,
    periods,
    reverse,
    share,
)
from data_prep.event_log import Log, distinct, held_at_cuts, merged, packed, with_returned
from data_prep.reading.events import Event
from data_prep.reading.timestamps import DAY, MICROSECONDS
from data_prep.scratch import Arrays, Shuffle
from data_prep.splits import Cuts, SplitRule
from hclbr_common.compiling import kernel
from hclbr_common.hashing import scramble
from hclbr_common.sets import marks, pair_keys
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


@kernel
def _source_facts(sources: np.ndarray, in_training: np.ndarray) -> tuple[int, int, int, int]:
    """Of sorted sources: how many there are, how many have no edge to train on, the highest degree, and whose it is."""
    count = cold = most = hub = start = trained = 0
    for at, source in enumerate(sources):
        trained += in_training[at]
        if at + 1 == len(sources) or sources[at + 1] != source:
            if at + 1 - start > most:
                most, hub = at + 1 - start, source
            count, cold, start, trained = count + 1, cold + (trained == 0), at + 1, 0
    return count, cold, most, hub


def _not_before(rows: Arrays, splits: np.ndarray) -> Arrays:
    return rows | {"split": np.maximum(rows["split"], splits)}


def _digest(rows: Arrays, relation: str) -> int:
    """The same in any order, and in any number of parts."""
    keys = packed(rows)
    if "timestamp" in rows:
        keys ^= scramble(rows["timestamp"])
    keys[(rows["split"] >= Split.RETURNED) | (rows.get("event", 0) == Event.VIEW)] ^= np.uint64(1 << 63)
    return int(scramble(keys, (*RELATIONS, *DISLIKES).index(relation)).sum())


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

    def write_forward(self, part: int, rule: SplitRule, guard: echo.Guard | None, cuts_contents: bool) -> Tally:
        tally, rows = Tally(), self.shuffle("user_bundle").read(part)
        if rule.method != "given":
            rows["split"] = np.zeros_like(rows["split"])
        log = Log.of(rows, self.from_orders)
        log.pairs["split"] = rule.assign(log.pairs)
        purchases = len((log.events if self.from_orders else rows)["source"])
        tally.sums["further lines"] += len(rows["source"]) - purchases
        tally.sums["user_bundle repeats"] += purchases - len(log.starts)
        tally.sums["undated pairs"] += int(np.count_nonzero(log.pairs.get("timestamp", 0) == NO_TIMESTAMP))
        cuts = rule.cuts(log.pairs, share(self.counts["user"], part, self.parts))
        later = rule.assign(log.events) if rule.method == "time" else cuts.periods(log.events)
        pairs = self._write_interactions("user_bundle", part, log.pairs, log.split_events(later), cuts, tally)

        rows = self.shuffle("user_item").read(part)
        items = (log := Log.of(rows)).pairs
        items["split"] = cuts.periods(items)
        tally.sums["user_item repeats"] += len(rows["source"]) - len(log.starts)
        tally.sums["withheld as future"] += int(np.count_nonzero(items["split"]))
        if guard:
            in_training = np.count_nonzero(items["split"] == Split.TRAIN)
            items["split"] = self._without_echo(guard, pairs, items, rule, cuts)
            tally.sums["withheld as echo"] += int(in_training - np.count_nonzero(items["split"] == Split.TRAIN))
        events = log.split_events(cuts.periods(log.events))
        if guard:
            # A repeat that no cut in time can place may be the echo of a held-out sale, though its pair stays.
            kept = marks(log.starts, len(events["source"]))
            if cuts.are_in_time and "timestamp" in events:
                kept |= events["timestamp"] != NO_TIMESTAMP
            events = {name: values[kept] for name, values in events.items()}
        items.pop("timestamp", None)
        self._write_interactions("user_item", part, items, events, cuts, tally)

        rows = self.shuffle("bundle_item").read(part)
        if cuts_contents:
            rows = _not_before(rows, periods(rows["timestamp"], rule.validation_from, *[rule.test_from] * 2))
        tally.sums["bundle_item repeats"] += len(rows["source"]) - len((contents := distinct(rows))["source"])
        self._write_both_ways("bundle_item", part, contents, tally)

        for relation in set(DISLIKES) & set(self.tables):
            rows = self.shuffle(relation).read(part)
            self._count_and_write(relation, part, distinct(rows | {"split": cuts.periods(rows)}), tally)
        return tally

    def _without_echo(self, guard: echo.Guard, pairs: Arrays, items: Arrays, rule: SplitRule, cuts: Cuts) -> np.ndarray:
        """The item pairs' splits, once those that give held-out bundles away wait with them."""
        contents, splits = self._contents(), items["split"].copy()
        explained, is_echo = guard.given_away(pairs, items, cuts.users, contents)
        if "timestamp" in items and cuts.are_in_time:
            # A dated row is an echo of a purchase after a cut only if the two lie just either side of it.
            timestamps = items["timestamp"]
            is_echo &= timestamps == NO_TIMESTAMP
            if rule.method == "last":
                is_echo |= explained & (timestamps + DAY >= cuts.at_validation(items))
            for cut, split in ((rule.validation_from, Split.VALIDATION), (rule.test_from, Split.WITHHELD)):
                if (is_near := (timestamps >= cut - DAY) & (timestamps < cut)).any():
                    until = {name: values[pairs["timestamp"] < cut + DAY] for name, values in pairs.items()}
                    until["split"] = periods(until["timestamp"], cut)
                    splits[is_near & guard.given_away(until, items, cuts.users, contents)[0]] = split
        splits[is_echo] = Split.WITHHELD
        return splits

    def _write_interactions(
        self, relation: str, part: int, pairs: Arrays, events: Arrays, cuts: Cuts, tally: Tally
    ) -> Arrays:
        """Returns the pairs, with those that were returned after a cut."""
        if f"returned_{relation}" in self.tables:
            rows = self.shuffle(f"returned_{relation}").read(part)
            at = cuts.at_validation(rows), NO_TIMESTAMP if cuts.test_from is None else cuts.test_from
            returned = held_at_cuts(rows, *((rows["timestamp"] < cut) & (rows["returned_at"] >= cut) for cut in at))
            pairs, events = with_returned(pairs, returned), merged(events, returned)
        repeats = len(events["source"]) - len(pairs["source"])
        if f"viewed_{relation}" in self.tables and cuts.are_in_time:
            # A view that no cut can place would give away the purchase that it led to.
            views = Log.of(self.shuffle(f"viewed_{relation}").read(part)).events
            dated = views.get("timestamp", np.full(len(views["source"]), NO_TIMESTAMP)) != NO_TIMESTAMP
            views = {name: values[dated] for name, values in views.items()}
            events = merged(events, _not_before(views, cuts.periods(views)))
        self._write_both_ways(relation, part, pairs, tally)
        seconds = events.get("timestamp", np.full(len(events["source"]), NO_TIMESTAMP))
        is_dated, viewed = seconds != NO_TIMESTAMP, events.get("event", np.zeros(len(seconds), np.int8)) == Event.VIEW
        facts = {"dated": int(is_dated.sum()), "views": int(viewed.sum()), "repeats": repeats}
        if any(facts.values()):
            tally.sums.update({f"{relation} events {name}": count for name, count in facts.items()})
            tally.sums["digest"] += _digest(events, relation) - _digest(pairs, relation)
            columns = {name: events[name] for name in EDGE_COLUMNS}
            columns |= {"second": pa.array(seconds // MICROSECONDS, mask=~is_dated), "viewed": viewed}
            self._write_table(events_of(relation), part, pa.table(columns), pair_keys(events))
        return pairs

    def _count_and_write(self, relation: str, part: int, edges: Arrays, tally: Tally) -> None:
        for split, count in zip(Split, np.bincount(edges["split"], minlength=len(Split)), strict=True):
            tally.sums[f"{relation} {split.name.lower()}"] += int(count)
        tally.sums["digest"] += _digest(edges, relation)
        self._write(relation, part, edges, tally)

    def _write_both_ways(self, relation: str, part: int, edges: Arrays, tally: Tally) -> None:
        self._count_and_write(relation, part, edges, tally)
        flipped = {"source": edges["target"], "target": edges["source"], "split": edges["split"]}
        self.shuffle(reverse(relation)).write(str(part), flipped)

    def write_reverse(self, part: int) -> Tally:
        tally = Tally()
        for relation in map(reverse, RELATIONS):
            edges = distinct(rows := self.shuffle(relation).read(part))
            if (returned := rows["split"] >= Split.RETURNED).any():
                edges["split"][np.searchsorted(pair_keys(edges), pair_keys(rows)[returned])] = rows["split"][returned]
            self._write(relation, part, edges, tally)
        return tally

    def _write(self, relation: str, part: int, edges: Arrays, tally: Tally) -> None:
        columns = {name: pa.array(edges[name]) for name in EDGE_COLUMNS}
        if "timestamp" in edges:
            timestamps = edges["timestamp"]
            columns["timestamp"] = pa.array(timestamps, pa.timestamp("us", "UTC"), mask=timestamps == NO_TIMESTAMP)
        self._write_table(relation, part, pa.table(columns))
        if len(edges["source"]):
            count, cold, degree, hub = _source_facts(edges["source"], is_among(edges["split"], TRAINING))
            tally.hubs[relation] = degree, -hub
            tally.sums[f"{relation} sources"] += count
            tally.sums[f"{relation} cold"] += cold

    def _write_table(self, name: str, part: int, table: pa.Table, keys: np.ndarray | None = None) -> None:
        """Rows with the same one of the sorted `keys` stay in one row group."""
        starts = np.arange(0, max(len(table), 1), EDGES_PER_ROW_GROUP)
        starts = starts if keys is None else np.unique(np.searchsorted(keys, keys[starts]))
        encodings = dict.fromkeys(set(table.column_names) - {"viewed"}, "DELTA_BINARY_PACKED")
        settings = {"compression": "none", "use_dictionary": False, "write_statistics": ["source"]}
        with (
            edge_file(self.folder, name, part).create() as stream,
            pq.ParquetWriter(stream, table.schema, column_encoding=encodings, **settings) as writer,
        ):
            for start, stop in zip(starts, [*starts[1:], len(table)], strict=True):
                writer.write_table(table[start:stop], max(stop - start, 1))
