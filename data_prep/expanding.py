"""Text cells that list several IDs become a row for each. An ID that its attribute table lists is never split."""

from collections.abc import Iterable, Iterator
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from data_prep.dataset import ends
from data_prep.options import MAX_ID_BYTES, PrepareOptions
from data_prep.reading.cells import BRACKETS, Delimited, JoinedCells, are_bracketed
from data_prep.reading.columns import NODE_TABLES
from data_prep.reading.ids import ALWAYS_MISSING, null_words_in, refuse_long_ids, without_words
from data_prep.reading.origin import Origin
from data_prep.sql import Connection
from data_prep.tables import SCAN_ROWS, Piece, Tables, present_in
from hclbr_common.errors import InputError

# JSON, and the way in which Python, NumPy, Spark and PostgreSQL print a list.
_BRACKETED_PARTS = r"""CASE
    WHEN NOT regexp_matches(cell, '(?s)^[\[({].*[\])}]$') THEN [cell]
    WHEN cell[1] = '[' AND json_valid(cell) THEN json_extract_string(cell, '$[*]')
    ELSE list_transform(
        regexp_extract_all(regexp_replace(cell[2:-2], 'np\.\w+\(([^)]*)\)', '\1', 'g'), $element),
        lambda part: regexp_replace(trim(part), '^"(.*)"$|^''(.*)''$', '\1\2'))
    END"""
# A list with a gap in it is printed as floats.
_WHOLE_PARTS = r"list_transform({}, lambda part: regexp_replace(part, '^(-?\d+)\.0*$', '\1'))"
_QUOTED = r""""[^"]*"|'[^']*'|"""


class Expander:
    def __init__(self, tables: Tables, options: PrepareOptions, connection: Connection) -> None:
        self.tables, self.options, self.connection = tables, options, connection

    def run(self) -> None:
        expanded = set()
        # Bundles' contents come first, since they are the plainest case, and then vouch for the other tables' parts.
        for (source, kind), cells in sorted(self.tables.joined.items(), key=lambda entry: entry[0][0] != "bundle_item"):
            may_split = cells.sample and source not in NODE_TABLES and not self.options.literal_ids
            if separator := may_split and self._separator(source, kind, cells):
                if source in expanded:
                    raise InputError(f"{self._origin(source)} has lists in two columns of IDs. Expand one of them.")
                expanded.add(source)
                self._expand(source, kind, separator, any("," in cell for cell in cells.sample))
            elif cells.too_long:
                raise InputError(f"{cells.too_long} is over the limit of {MAX_ID_BYTES} bytes for an ID. Shorten it.")

    def _pieces(self, kind: str) -> Iterator[Piece]:
        return (piece for pieces in self.tables.pieces.values() for piece in pieces if kind in piece.columns)

    def _origin(self, source: str) -> str:
        pieces = (piece for pieces in self.tables.pieces.values() for piece in pieces)
        return next((piece.origin for piece in pieces if piece.source == source), source)

    def _separator(self, source: str, kind: str, joined: JoinedCells) -> str | None:
        listed = present_in(self.tables.pieces[f"{kind}s"], kind, joined.sample)
        if not (cells := [cell for cell in joined.sample if cell not in listed]):
            return None
        if are_bracketed(cells, joined.are_common):
            return BRACKETS
        if forced := self.options.list_separator:
            # Users' IDs often hold such marks, as in auth0|123.
            return forced if kind != "user" and any(forced in cell for cell in cells) else None
        delimited = Delimited.of(cells)
        parts = {part for parts in delimited.lists.values() for part in parts}
        known = present_in(self._pieces(kind), kind, parts)
        known |= present_in((piece for piece in self._pieces(kind) if piece.source != source), kind, cells)
        one_row_each = (source, kind) == ("bundle_item", "item") and self._bundles_have_one_row_each()
        are_lists = delimited.are_lists(known, joined.are_common, one_row_each, kind == "item", self._origin(source))
        return delimited.separator if are_lists else None

    def _bundles_have_one_row_each(self) -> bool:
        self.connection.register("contents", self.tables.scan("bundle_item", ["bundle", "item"]))
        query = "SELECT count(DISTINCT bundle) >= 0.9 * count(DISTINCT (bundle, item)) FROM contents"
        return self.connection.sql(query).fetchall()[0][0]

    def _expand(self, source: str, kind: str, separator: str, has_commas: bool) -> None:
        tables, connection = self.tables, self.connection
        connection.register("described", tables.scan(f"{kind}s", [kind]))
        connection.execute("CREATE OR REPLACE TABLE listed AS FROM described")
        real_words = {word for batch in tables.scan(f"{kind}s", [kind]) for word in null_words_in(batch[kind])}
        parts, values = (
            "list_transform(string_split(cell, $mark), lambda part: trim(part, e' \\r'))",
            {"mark": separator},
        )
        if separator == BRACKETS:
            parts, values = (
                _WHOLE_PARTS.format(_BRACKETED_PARTS),
                {"element": _QUOTED + (r"[^,\s][^,]*" if has_commas else r"\S+")},
            )
        unnested = f"unnest(CASE WHEN cell IS NULL OR cell IN (FROM listed) THEN [cell] ELSE {parts} END)"

        def checked(rows: pa.RecordBatchReader, origin: Origin) -> Iterator[pa.RecordBatch]:
            for batch in rows:
                ids = without_words(batch[kind], null_words_in(batch[kind]) - real_words | ALWAYS_MISSING)
                refuse_long_ids(pc.greater(pc.binary_length(ids), MAX_ID_BYTES), ids, origin)
                unusable = pc.match_substring_regex(ids, r'^(\.\.\.|\{".*\}|\[.*\])$')
                origin.refuse(unusable, ids, "stands in a list of IDs, and is none. Export a row for each ID.")
                tables.dropped[source][f"no {kind}_id"] += ids.null_count
                yield batch.filter(ids.is_valid())

        def expanded(column: str, piece: Piece, staged: pa.RecordBatchReader) -> Iterable[pa.RecordBatch]:
            connection.register("staged", staged)
            query = f"""SELECT * EXCLUDE (cell), {unnested} AS "{column}"
                FROM (SELECT * RENAME ("{column}" AS cell) FROM staged)"""
            rows = connection.sql(query, params=values).to_arrow_reader(SCAN_ROWS)
            return checked(rows, Origin(piece.origin)) if column == kind else rows

        for table, pieces in list(tables.pieces.items()):
            # The lines of a bundle's sale name its items too, for matching returns.
            column = kind if table not in NODE_TABLES and kind in ends(table) else "line" if kind == "item" else ""
            listing, others = (
                [p for p in pieces if (p.source == source and column in p.columns) == lists] for lists in (True, False)
            )
            pieces[:] = others + tables.rewrite(listing, partial(expanded, column))
        way = "as bracketed lists" if separator == BRACKETS else f"at {separator!r}"
        tables.notes.append(f"{source}'s {kind}_id cells were split {way}. --literal-ids would keep them whole")
