"""The account of a dataset that `prepare` prints and keeps in the manifest."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from data_prep.dataset import RELATIONS, ends, id_file, reverse
from data_prep.idmap import IdMap
from data_prep.parquet import StoredParquet
from data_prep.partitions import Tally
from data_prep.reading.events import MOST_WORDS_COUNTED
from data_prep.sources import Source
from data_prep.splits import SplitRule
from data_prep.staging import Staged
from data_prep.tables import Tables
from data_prep.timeline import windows_of
from hclbr_common.storage import Location

# An ID dominates when it has this share of a graph's edges, and this many times the mean degree.
DOMINANT_SHARE = 0.05
DOMINANT_FACTOR = 20
FEWEST_BUYERS = 1.1


def graph_facts(
    tally: Tally, counts: dict[str, int], edges: dict[str, dict[str, int]], folder: Location
) -> dict[str, Any]:
    sums = tally.sums
    degrees, dominant = {}, []
    for forward in RELATIONS:
        total = sum(edges[forward].values())
        for relation in (forward, reverse(forward)) if total else ():
            kind, (degree, negated) = ends(relation)[0], tally.hubs[relation]
            mean = total / sums[f"{relation} sources"]
            unconnected = counts[kind] - sums[f"{relation} sources"]
            degrees[relation] = {"mean": round(mean, 2), "max": degree, "with_none": unconnected}
            if degree >= max(DOMINANT_SHARE * total, DOMINANT_FACTOR * mean):
                hub = IdMap(StoredParquet(id_file(folder, kind)), counts[kind]).ids(np.array([-negated]))[0].as_py()
                dominant.append({"kind": kind, "id": hub, "graph": forward, "share": round(degree / total, 4)})
    repeats = sums["user_bundle repeats"]
    return {
        "degrees": degrees,
        "dominant": dominant,
        "cold_users": sums["user_bundle cold"],
        "cold_bundles": sums["bundle_user cold"],
        "repeat_share": round(repeats / (repeats + sum(edges["user_bundle"].values())), 4),
    }


def event_facts(staged: list[Staged]) -> dict[str, list[dict[str, Any]]]:
    """Each table's commonest event words, with their rows and what they were taken to mean."""
    counts: dict[str, Counter[tuple[str, str, str]]] = defaultdict(Counter)
    for file in staged:
        counts[file.table] += file.events
    return {
        table: [
            {"column": column, "word": word, "meaning": meaning, "rows": rows}
            for (column, word, meaning), rows in sorted(own.items(), key=lambda e: (-e[1], e[0]))[:MOST_WORDS_COUNTED]
        ]
        for table, own in counts.items()
        if own
    }


def notes(
    source: Source,
    staged: list[Staged],
    tables: Tables,
    rule: SplitRule,
    edges: dict[str, dict[str, int]],
    tally: Tally,
) -> list[str]:
    def listed(words: set[str]) -> str:
        return ", ".join(sorted(words)[:10])

    unread_dates = listed({name for file in staged for name in file.unread_dates})
    null_words = listed({word for file in staged for word in file.null_words})
    unusable = listed({name for file in staged for name in file.unusable_attributes})
    words = (entry for entries in event_facts(staged).values() for entry in entries)
    unknown = listed(
        {repr(e["word"]) for e in words if e["meaning"] == "unknown" and e["word"] and e["column"] != "rating"}
    )
    ignored, undated, is_cut = listed(set(source.ignored)), tally.sums["undated pairs"], rule.method in ("time", "last")
    applies = {
        f"{unread_dates} was not read. If it dates the rows, pass --column timestamp=NAME": unread_dates,
        "a random split trains on the future, so its metrics overstate what serving will achieve": (
            rule.method == "random" and (unread_dates or "user_bundle" in tables.dated)
        ),
        "most bundles have one user. If bundle_id numbers orders, name the column of kits or sets instead": (
            sum(edges["user_bundle"].values()) < FEWEST_BUYERS * tally.sums["bundle_user sources"]
        ),
        "user_item has no timestamps, so it could not be cut in time": (
            edges["user_item"] and "user_item" not in tables.dated and is_cut
        ),
        "the timestamps are small numbers, so they order the rows and are not read as dates": tables.is_counter,
        f"{undated:,} user-bundle pairs have no date, or one that stands for none": undated,
        f"{null_words} was read as no ID. List a real one in its attribute table, or pass --literal-ids": null_words,
        f"rows with the unknown events {unknown} were kept. --event WORD=MEANING says what one means": unknown,
        f"attributes that are not single values were left out: {unusable}": unusable,
        f"not read, since no table has their names: {ignored}": ignored,
    }
    return [*source.notes, *tables.notes, *(note for note, holds in applies.items() if holds)]


def describe(manifest: dict[str, Any]) -> str:
    summary, split = manifest["summary"], manifest["split"]
    lines = [", ".join(f"{count:,} {kind}s" for kind, count in manifest["counts"].items())]
    for relation, counts in manifest["edges"].items():
        parts = ", ".join(f"{count:,} {name}" for name, count in counts.items())
        lines.append(f"{relation}: {parts or 'none'}")
    for relation, degree in summary["degrees"].items():
        source, target = ends(relation)
        lines.append(
            f"  {target}s per {source}: mean {degree['mean']:,}, most {degree['max']:,}; "
            f"{degree['with_none']:,} {source}s have none"
        )
    lines.append(f"Split: {split['method']}, because {split['reason']}")
    lines += [f"  {window}" for window in windows_of(split)]
    lines.append(
        f"Held out with no training pair: {summary['cold_users']:,} users, {summary['cold_bundles']:,} bundles"
    )
    lines.append(f"Repeats: {summary['repeat_share']:.1%} of user-bundle rows")
    echo = summary["echo"]
    verdict = "none" if not echo["found"] else "found and kept, so metrics are inflated" if echo["kept"] else "found"
    lines.append(
        f"Echo: {verdict}. Users' items cover {echo['own_bundles']:.1%} of their training bundles "
        f"and {echo['other_bundles']:.1%} of others'"
    )
    if echo["found"]:
        lines.append(f"  about {echo['logged_share']:.0%} of a sale's items are logged with it")
    lines += [f"  {count:,} user-item pairs {why}" for why, count in summary["withheld"].items()]
    for hub in summary["dominant"]:
        lines.append(f"Dominant {hub['kind']} {hub['id']!r}: {hub['share']:.0%} of {hub['graph']}")
    for table, entries in summary["events"].items():
        counted = (
            f"{e['rows']:,} {'rating ' * (e['column'] == 'rating')}{e['word']!r} "
            f"({e['meaning'].replace('unknown', 'kept')})"
            for e in entries
        )
        lines.append(f"Events in {table}: {', '.join(counted)}")
    for table, reasons in summary["dropped"].items():
        lines.append(f"Dropped from {table}: " + ", ".join(f"{n:,} ({why})" for why, n in reasons.items()))
    return "\n".join(lines + [f"Note: {note}" for note in summary["notes"]])
