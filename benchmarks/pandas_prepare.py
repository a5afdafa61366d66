"""`prepare`'s job on a synthetic catalogue, as one would write it in pandas: SOURCE OUT.

It numbers IDs, drops repeats, splits by time and writes each graph sorted both ways. It checks nothing.
"""

import sys
from pathlib import Path

import pandas as pd

RELATIONS = ("user_bundle", "user_item", "bundle_item")


def main(source: Path, out: Path) -> None:
    out.mkdir()
    tables = {name: pd.read_parquet(source / name) for name in (*RELATIONS, "users", "bundles", "items")}
    for kind in ("user", "bundle", "item"):
        column = f"{kind}_id"
        having = [table for table in tables.values() if column in table]
        numbers, ids = pd.factorize(pd.concat([table[column] for table in having]))
        ids.to_frame(name="id").to_parquet(out / f"{kind}_ids.parquet", index=False)
        for table in having:
            table[column], numbers = numbers[: len(table)].astype("int32"), numbers[len(table) :]
        tables[f"{kind}s"].drop_duplicates().sort_values(column).to_parquet(out / f"{kind}s.parquet", index=False)
    for relation in RELATIONS:
        pair, table = [f"{kind}_id" for kind in relation.split("_")], tables.pop(relation)
        if "timestamp" in table:
            table = table.groupby(pair, as_index=False)["timestamp"].min()
            if relation == "user_bundle":
                validation, test = table["timestamp"].quantile([0.7, 0.8])
            table["split"] = (table["timestamp"] >= validation).astype("int8") + (table["timestamp"] >= test)
        else:
            table = table.drop_duplicates().sort_values(pair)
        table.to_parquet(out / f"{relation}.parquet", index=False)
        flipped = table.drop(columns="timestamp", errors="ignore").sort_values(pair[::-1])
        flipped.to_parquet(out / f"{relation}_reversed.parquet", index=False)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
