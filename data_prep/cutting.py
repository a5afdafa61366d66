"""From the staged tables to the rows that the dataset keeps: events are settled, and then the options cut."""

import pyarrow as pa

from data_prep.dataset import INTERACTIONS, Split, ends
from data_prep.expanding import Expander
from data_prep.options import PrepareOptions
from data_prep.reading.columns import NODE_TABLES
from data_prep.reading.timestamps import parse_timestamp
from data_prep.returns import apply_returns
from data_prep.sql import Connection, database
from data_prep.staging import GIVEN_PAIRS, ORDERED_CONTENTS
from data_prep.tables import SCAN_ROWS, Tables
from hclbr_common.errors import InputError
from hclbr_common.hashing import ID_KEY_SQL


class Cutter:
    """Each step writes the tables that it changes again."""

    connection: Connection

    def __init__(self, tables: Tables, options: PrepareOptions) -> None:
        self.tables, self.options = tables, options

    def run(self) -> Tables:
        tables, options = self.tables, self.options
        with database(options.memory_bytes // 2) as self.connection:
            self._drop_decimal_points()
            Expander(tables, options, self.connection).run()
            for relation in ("user_bundle", GIVEN_PAIRS, "user_item"):
                self._settle_events(relation)
            if tables.pieces[GIVEN_PAIRS]:
                self._take_given_split()
            if options.since:
                self._since(options.since)
            if options.sample_users and tables.pieces["user_bundle"]:
                self._sample_users(options.sample_users)
            if options.k_core > 1 and tables.pieces["user_bundle"]:
                self._k_core(options.k_core)
            if tables.pieces[ORDERED_CONTENTS]:
                self._merge_ordered_contents()
        return tables

    def _drop_decimal_points(self) -> None:
        """Other files may share these pieces' dictionaries, so 7.0 becomes 7 in pieces of their own."""
        for pieces in self.tables.pieces.values():
            changed = self.tables.rewrite([piece for piece in pieces if piece.float_text_kinds], lambda _, rows: rows)
            pieces[:] = [piece for piece in pieces if not piece.float_text_kinds] + changed

    def _move(self, table: str, into: str) -> None:
        self.tables.pieces[into] += self.tables.pieces.pop(table, [])
        if table in self.tables.dated:
            self.tables.dated.add(into)

    def _settle_events(self, relation: str) -> None:
        tables, views = self.tables, f"viewed_{relation}"
        apply_returns(relation, tables, self.connection)
        tables.pieces.pop(f"returns_{relation}", None)
        if relation != "user_item" and relation in tables.with_purchases:
            # They stay events, and make no pairs.
            tables.dropped["user_bundle"]["view beside purchases"] += tables.count(views)
        else:
            if relation != "user_item" and tables.pieces[views] and tables.pieces[relation]:
                tables.notes.append("views were kept as user-bundle pairs, since no event is known to be a purchase")
            self._move(views, relation)

    def _take_given_split(self) -> None:
        tables = self.tables
        if tables.pieces["user_bundle"] and self.options.split != "given":
            for name, table in (("given", GIVEN_PAIRS), ("unsplit", "user_bundle")):
                self.connection.register(name, tables.scan(table, ["user", "bundle"]))
            ((only_given, only_unsplit),) = self.connection.sql("""
                SELECT count_if(sides = 1), count_if(sides = 2) FROM (SELECT bit_or(side) AS sides
                FROM (SELECT *, 1 AS side FROM given UNION ALL SELECT *, 2 FROM unsplit) GROUP BY "user", bundle)
            """).fetchall()
            if only_given or only_unsplit:
                raise InputError(
                    f"{tables.origin('user_bundle')} has {only_unsplit:,} pairs that the given split lacks, and lacks "
                    f"{only_given:,} that it has. Pass --split given to use the split, or --split time or random "
                    "to use the unsplit table."
                )
        tables.dropped["user_bundle"]["beside a given split"] += tables.count("user_bundle")
        tables.pieces["user_bundle"], tables.pieces["viewed_user_bundle"] = [], []
        tables.dated.discard("user_bundle")
        for role in ("", "returned_", "disliked_", "viewed_"):
            self._move(role + GIVEN_PAIRS, f"{role}user_bundle")

    def _keep(self, table: str, condition: str, reason: str) -> None:
        tables, before = self.tables, self.tables.count(table)

        def kept(_: object, rows: pa.RecordBatchReader) -> pa.RecordBatchReader:
            self.connection.register("staged", rows)
            return self.connection.sql(f"FROM staged WHERE {condition}").to_arrow_reader(SCAN_ROWS)

        if table in NODE_TABLES:
            tables.pieces[table] = tables.rewrite(tables.pieces[table], kept)
        elif before:
            tables.pieces[table] = tables.write(kept(None, tables.scan(table)), tables.origin(table))
        if table in NODE_TABLES or table.count("_") == 1:
            tables.dropped[table][reason] += before - tables.count(table)

    def _keep_nodes(self, kind: str, reason: str) -> None:
        for table in list(self.tables.pieces):
            if table == f"{kind}s" or (table not in NODE_TABLES and kind in ends(table)):
                self._keep(table, f'"{kind}" IN (FROM kept_{kind})', reason)

    def _since(self, text: str) -> None:
        if "user_bundle" not in self.tables.dated:
            raise InputError("--since needs timestamps. Name them with --column timestamp=NAME.")
        since = parse_timestamp(text, "--since", self.tables.is_counter)
        # A dislike holds however old it is.
        for table in self.tables.dated & {
            role + name for role in ("", "returned_", "viewed_") for name in INTERACTIONS
        }:
            self._keep(table, f"coalesce(timestamp >= {since}, true)", "--since")

    def _sample_users(self, size: float) -> None:
        self.connection.register("pairs", self.tables.scan("user_bundle", ["user"]))
        self.connection.execute('CREATE TABLE buyers AS SELECT DISTINCT "user" FROM pairs')
        buyers = self.connection.sql("SELECT count(*) FROM buyers").fetchall()[0][0]
        count = int(size) if size >= 1 else max(1, round(size * buyers))
        order = ID_KEY_SQL.format(f"'{self.options.seed}:' || \"user\"")
        self.connection.execute(f"CREATE OR REPLACE TABLE kept_user AS FROM buyers ORDER BY {order} LIMIT {count}")
        self._keep_nodes("user", "--sample-users")

    def _k_core(self, least: int) -> None:
        self.connection.register("pairs", self.tables.scan("user_bundle", ["user", "bundle"]))
        self.connection.execute("CREATE TABLE core AS SELECT DISTINCT * FROM pairs")
        thin = " OR ".join(
            f'"{kind}" IN (SELECT "{kind}" FROM core GROUP BY 1 HAVING count(*) < {least})'
            for kind in ("user", "bundle")
        )
        while self.connection.execute(f"DELETE FROM core WHERE {thin}").fetchall()[0][0]:
            pass
        for kind in ("user", "bundle"):
            self.connection.execute(f'CREATE OR REPLACE TABLE kept_{kind} AS SELECT DISTINCT "{kind}" FROM core')
            self._keep_nodes(kind, "--k-core")

    def _merge_ordered_contents(self) -> None:
        """An item is in a bundle from the first line that shows it there."""
        tables, connection = self.tables, self.connection
        connection.register("lines", tables.scan(ORDERED_CONTENTS, ["bundle", "item", "timestamp", "user"]))
        connection.register("given", tables.scan("bundle_item", ["bundle"]))
        first_shown = """SELECT bundle, item, 0::TINYINT AS split,
            CASE WHEN count(timestamp) = count(*) THEN min(timestamp) END AS timestamp
            FROM lines GROUP BY bundle, item"""
        if self.options.split == "last":
            # Each user has a cut of their own, at the earliest of the pairs that the split will hold out.
            connection.register("pairs", tables.scan("user_bundle", ["user", "bundle", "timestamp"]))
            first_shown = f"""
                WITH held_out AS (
                    SELECT "user", min(timestamp) AS bought FROM pairs GROUP BY "user", bundle
                    QUALIFY row_number() OVER (PARTITION BY "user" ORDER BY bought DESC NULLS LAST)
                        <= least({2 * self.options.last}, count(*) OVER (PARTITION BY "user") - 1))
                SELECT bundle, item, min(CASE WHEN timestamp >= cut THEN {Split.WITHHELD} ELSE 0 END)::TINYINT AS split
                FROM lines LEFT JOIN (SELECT "user", min(bought) AS cut FROM held_out GROUP BY "user") USING ("user")
                GROUP BY bundle, item"""
        connection.execute(f"CREATE TABLE ordered AS {first_shown}")
        overruled = connection.execute("DELETE FROM ordered WHERE bundle IN (FROM given)").fetchall()[0][0]
        origin = tables.origin(ORDERED_CONTENTS)
        tables.pieces[ORDERED_CONTENTS] = tables.write_query(connection, "FROM ordered", origin)
        shares_no_bundle = tables.pieces["bundle_item"] and tables.pieces[ORDERED_CONTENTS] and not overruled
        if shares_no_bundle and not self.options.allow_unmatched:
            raise InputError(
                f"{tables.origin('bundle_item')} and {origin} share no bundle ID. Export both with the same "
                "IDs, or pass --allow-unmatched if that is right."
            )
        self._move(ORDERED_CONTENTS, "bundle_item")
