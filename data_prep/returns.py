"""Returns undo sales. What stays bought stays a purchase, and what was given back is kept with when that was."""

from data_prep.dataset import ends
from data_prep.reading.events import Event
from data_prep.sql import Connection
from data_prep.tables import Tables

# Without order numbers, such a status is the fate of its own line, unless this share of those lines follow a sale.
LEDGER_SHARES = {Event.CANCELLED: 0.75, Event.REFUNDED: 0.5}
_FIRST, _LAST = -(2**62), 2**62

# `line` is the item, where a bundle is sold as a line for each. The bundle is returned when all its lines are.
_EMPTIED = """
WITH units AS (
    -- One sale may be logged as placed, paid and shipped, so only the commonest word's rows count. A quantity
    -- with no order number always does.
    FROM (SELECT *, count(*) OVER (PARTITION BY "user", product, line, order_id, word) AS alike FROM sales)
    QUALIFY rank() OVER (PARTITION BY "user", product, line, order_id ORDER BY alike DESC, word) = 1
        OR (quantity IS NOT NULL AND order_id IS NULL)
), lines AS (
    SELECT "user", product, line, CASE WHEN line IS NULL THEN 1 ELSE min(coalesce(quantity, 1)) END AS per_bundle,
        max(coalesce(quantity, 1)) AS largest_sale
    FROM sales GROUP BY "user", product, line
    QUALIFY line IS NOT NULL OR count(*) OVER (PARTITION BY "user", product) = 1
), changes AS (
    SELECT s."user", s.product, s.line, s.since AS instant, false AS is_return, coalesce(s.quantity, 1) AS change
    FROM units s JOIN lines l ON s."user" = l."user" AND s.product = l.product AND s.line IS NOT DISTINCT FROM l.line
    UNION ALL
    SELECT r."user", r.product, l.line, r.until, true,
        -coalesce(r.quantity * CASE WHEN r.line IS NULL THEN per_bundle ELSE 1 END, largest_sale)
    FROM returns r JOIN lines l ON r."user" = l."user" AND r.product = l.product
    WHERE r.line IS NULL OR r.line = l.line
), totals AS (
    SELECT "user", product, line, instant, is_return, sum(sum(change)) OVER line_history AS total
    FROM changes GROUP BY "user", product, line, instant, is_return
    WINDOW line_history AS (PARTITION BY "user", product, line ORDER BY instant, is_return)
), holdings AS (
    -- A return of more than is held belongs to a sale from before the log began, so the balance stops at zero.
    SELECT *, (total - least(0, min(total) OVER line_history) > 1e-9)::INTEGER AS held
    FROM totals WINDOW line_history AS (PARTITION BY "user", product, line ORDER BY instant, is_return)
), turns AS (
    SELECT *, held - lag(held, 1, 0) OVER (PARTITION BY "user", product, line ORDER BY instant, is_return) AS turn
    FROM holdings
)
SELECT "user", product, instant FROM turns GROUP BY "user", product, instant, is_return
QUALIFY sum(sum(turn)) OVER (PARTITION BY "user", product ORDER BY instant, is_return) = 0
"""


def apply_returns(relation: str, tables: Tables, connection: Connection) -> None:
    """Moves sales that were returned in full from `relation` to returned_`relation`, or drops them if undated."""
    if not tables.pieces[relation] or not tables.pieces[f"returns_{relation}"]:
        return
    product, origin = ends(relation)[1], tables.origin(relation)
    columns = ["user", product, "line", "word", "order_id", "quantity", "timestamp"]
    connection.register("staged", tables.scan(f"returns_{relation}", [*columns, "event"]))
    connection.execute(f"""CREATE OR REPLACE TABLE returns AS
        SELECT * RENAME ({product} AS product), coalesce(timestamp, {_LAST}) AS until FROM staged""")
    same_pair = f'staged."user" = other."user" AND staged.{product} = other.product'
    connection.register("staged", tables.scan(relation, [*columns, "split"]))
    connection.execute(f"""CREATE OR REPLACE TABLE sales AS
        SELECT * RENAME ({product} AS product), coalesce(timestamp, {_FIRST}) AS since
        FROM staged SEMI JOIN returns other ON {same_pair}""")
    _drop_own_fates(relation, tables, connection)
    connection.execute(f"CREATE OR REPLACE TABLE emptied AS {_EMPTIED}")
    connection.execute("""CREATE OR REPLACE TABLE fates AS
        SELECT sales.*, instant AS returned_at FROM sales ASOF LEFT JOIN emptied
        ON sales."user" = emptied."user" AND sales.product = emptied.product AND since <= instant""")
    if not (returned := connection.sql("SELECT count(returned_at) FROM fates").fetchall()[0][0]):
        return
    tables.dropped[relation]["returned later"] += returned
    connection.register("staged", tables.scan(relation, ["user", product, "timestamp", "split"]))
    kept = f"""FROM staged ANTI JOIN fates other ON {same_pair}
        UNION ALL SELECT "user", product, timestamp, split FROM fates WHERE returned_at IS NULL"""
    tables.pieces[relation] = tables.write_query(connection, kept, origin)
    dated = f"""SELECT DISTINCT "user", product AS {product}, timestamp, returned_at, 0::TINYINT AS split
        FROM fates WHERE returned_at < {_LAST}"""
    tables.pieces[f"returned_{relation}"] = tables.write_query(connection, dated, origin)
    tables.dated.add(f"returned_{relation}")


def _drop_own_fates(relation: str, tables: Tables, connection: Connection) -> None:
    """Take from `returns` the lines whose status undoes only themselves."""
    connection.execute(f"""DELETE FROM returns r WHERE event <> {Event.RETURN} AND order_id IS NOT NULL AND NOT EXISTS (
        FROM sales s WHERE s."user" = r."user" AND s.product = r.product AND s.order_id = r.order_id)""")
    shares = connection.sql(f"""
        SELECT event, avg(coalesce(since <= until, false)::INTEGER)
        FROM returns LEFT JOIN (SELECT "user", product, min(since) AS since FROM sales GROUP BY ALL)
            USING ("user", product)
        WHERE event <> {Event.RETURN} AND order_id IS NULL GROUP BY event ORDER BY event""").fetchall()
    for event, share in shares:
        if not (undoes := share >= LEDGER_SHARES[event]):
            connection.execute("DELETE FROM returns WHERE event = ? AND order_id IS NULL", [event])
        if share:
            reading, other = ("undo a sale", "ignore") if undoes else ("drop only themselves", "return")
            tables.notes.append(
                f"{share:.0%} of the {Event(event).name.lower()} lines in {relation} follow a sale, so they {reading}. "
                f"An order_id column, or --event WORD={other}, settles it"
            )
