"""The account of a dataset that `prepare` prints and keeps in the manifest."""

from typing import Any

import numpy as np

from data_prep.dataset import RELATIONS, ends, id_file, reverse
from data_prep.idmap import IdMap
from data_prep.partitions import Tally
from data_prep.storage import Location

# An ID dominates when it has this share of a graph's edges, and this many times the mean degree.
DOMINANT_SHARE = 0.05
DOMINANT_FACTOR = 20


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
                hub = IdMap(id_file(folder, kind)).ids(np.array([-negated]))[0].as_py()
                dominant.append({"kind": kind, "id": hub, "graph": forward, "share": round(degree / total, 4)})
    repeats = sums["user_bundle repeats"]
    return {
        "degrees": degrees,
        "dominant": dominant,
        "cold_users": sums["user_bundle cold"],
        "cold_bundles": sums["bundle_user cold"],
        "repeat_share": round(repeats / (repeats + sum(edges["user_bundle"].values())), 4),
    }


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
    lines += [
        f"  {part} from {split[f'{part}_from']} UTC" for part in ("validation", "test") if f"{part}_from" in split
    ]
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
    lines += [f"  {count:,} user-item pairs {why}" for why, count in summary["withheld"].items()]
    for hub in summary["dominant"]:
        lines.append(f"Dominant {hub['kind']} {hub['id']!r}: {hub['share']:.0%} of {hub['graph']}")
    for table, reasons in summary["dropped"].items():
        lines.append(f"Dropped from {table}: " + ", ".join(f"{n:,} ({why})" for why, n in reasons.items()))
    return "\n".join(lines + [f"Note: {note}" for note in summary["notes"]])
