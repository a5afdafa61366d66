"""Views, dislikes and returns."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

import hclbr_dist as api
from data_prep.dataset import SERVING, TRAINING, Split
from data_prep.summary import describe
from hclbr_dist import InputError
from hclbr_dist.store.run import Run
from tests.helpers import QUICK, edges, grid_shop, pairs, popularity_model, prepared

SHOP = grid_shop()
HEADER, *BOUGHT = SHOP["user_bundle"]
START, DAY = 1_700_000_000, 86_400


def with_words(column, words, table="user_bundle"):
    """Each user's six pairs get these six words."""
    header = HEADER if table == "user_bundle" else ["user_id", "item_id"]
    rows = [[user, table[5] + bundle[1:], words[at % 6]] for at, (user, bundle) in enumerate(BOUGHT)]
    return SHOP | {table: [[*header, column], *rows]}


def nth_pairs(*places):
    return {tuple(row) for at, row in enumerate(BOUGHT) if at % 6 in places}


@pytest.mark.parametrize(
    ("column", "words"),
    [
        ("event_type", ["purchase", "purchase", "purchase", "view", "remove_from_cart", "dislike"]),
        ("Action", ["BUY", "Order Completed", "transaction", "addToCart", "impression", "Thumbs Down"]),
        ("rating", ["5", "1", "", "-1", "-0.5", "-1"]),
    ],
)
def test_only_purchases_are_purchases_and_a_dislike_is_never_recommended(column, words, tmp_path):
    dataset = prepared(tmp_path, with_words(column, words))
    assert edges(dataset, "user_bundle").keys() == nth_pairs(0, 1, 2)
    counted = {entry["word"]: entry["rows"] for entry in dataset.manifest["summary"]["events"]["user_bundle"]}
    assert counted == {word: 60 * count for word, count in Counter(words).items()}
    model, users = popularity_model(dataset, tmp_path), [f"u{user}" for user in range(60)]
    for rows in (model.recommend(users, 30), model.recommend(users, 30, allow_repeats=True)):
        assert not nth_pairs(5) & set(pairs(rows)) and (column == "rating" or nth_pairs(3) <= set(pairs(rows)))
    assert "b15" not in model.recommend_new(user_id="u0", items=["i15"], k=30)["bundle_id"].to_pylist()


def test_views_and_plays_stay_where_nothing_is_bought_and_among_items(tmp_path):
    plays = with_words("event", ["play", "view", "like", "played", "save", "skip"])
    assert edges(prepared(tmp_path, plays), "user_bundle").keys() == nth_pairs(0, 1, 2, 3, 4)
    dataset = prepared(
        tmp_path, with_words("event", ["purchase", "view", "play", "cart", "view", "dislike"], "user_item")
    )
    assert dataset.edge_count("user_item") == 300
    assert "i15" not in popularity_model(dataset, tmp_path).recommend("u0", 32, products="item")["item_id"].to_pylist()


def test_an_unknown_word_keeps_its_rows_and_is_named_until_it_is_mapped(tmp_path):
    tables = with_words("event_type", ["purchase", "purchase", "purchase", "gifted", "Peek", "1"])
    dataset = prepared(tmp_path, tables)
    assert dataset.edge_count("user_bundle") == 360 and "'1', 'Peek', 'gifted' were kept" in describe(dataset.manifest)
    dataset = prepared(tmp_path, tables, event={"peek": "view", "gifted": "purchase", 1: "dislike"})
    assert edges(dataset, "user_bundle").keys() == nth_pairs(0, 1, 2, 3) and not dataset.manifest["summary"]["notes"]
    assert edges(dataset, "disliked_user_bundle").keys() == nth_pairs(5)
    with pytest.raises(InputError, match="Did you mean purchase"):
        prepared(tmp_path, tables, event={"gifted": "purchased"})


@pytest.mark.parametrize(
    ("status", "is_purchase"),
    [
        *(
            (word, False)
            for word in ("Fully Refunded", "order_cancelled", "wc-refunded", "Chargeback", "payment failed")
        ),
        *(
            (word, True)
            for word in ("partially_refunded", "Not Returned", "refund denied", "non-refundable", "Shipped")
        ),
    ],
)
def test_a_status_says_whether_its_line_is_a_purchase(status, is_purchase, tmp_path):
    dataset = prepared(tmp_path, with_words("status", ["paid"] * 5 + [status]))
    assert dataset.edge_count("user_bundle") == 300 + 60 * is_purchase


def order_lines(*more):
    lines = [
        [user, bundle, item, 1, "paid"] for user, bundle in BOUGHT for b, item in SHOP["bundle_item"] if b == bundle
    ]
    return {"orders": [["user_id", "bundle_id", "item_id", "quantity", "status"], *lines, *more]}


@pytest.mark.parametrize(
    ("lines", "is_kept"),
    [
        ([(item, -1, "Fully Refunded") for item in ("i0", "i1", "i2")], False),
        ([(item, 1, "refunded") for item in ("i0", "i1", "i2")], False),
        ([("", "(1)", "")], False),
        ([("i0", -1, "")], True),
        ([(item, quantity, "") for item in ("i0", "i1", "i2") for quantity in (1, -1)], True),
    ],
)
def test_a_bundle_is_no_purchase_once_all_of_it_is_returned(lines, is_kept, tmp_path):
    found = edges(prepared(tmp_path, order_lines(*(["u0", "b0", *line] for line in lines))), "user_bundle")
    assert (("u0", "b0") in found) == is_kept and len(found) == 359 + is_kept


def test_a_cancelled_second_order_does_not_undo_the_first(tmp_path):
    cancelled = [["u0", "b0", "", 1, "cancelled"], *([f"u{user}", "b99", "i1", 1, "cancelled"] for user in range(5))]
    assert edges(prepared(tmp_path, order_lines(*cancelled)), "user_bundle").keys() == set(map(tuple, BOUGHT))


@pytest.mark.parametrize(("kind", "partitions"), [("bundle", 1), ("bundle", 3), ("item", 2)])
def test_training_knows_the_returns_before_its_cut_and_serving_knows_all(kind, partitions, tmp_path):
    rng, cut, relation = np.random.default_rng(0), START + 20 * DAY, f"user_{kind}"
    ledger = [
        [
            f"u{rng.integers(60)}",
            f"{kind[0]}{rng.integers(12)}",
            START + int(rng.integers(30)) * DAY,
            rng.choice([2, 1, 1, -1, -2]),
        ]
        for _ in range(3000)
    ]

    def owned(before):
        balances = Counter()
        for user, product, timestamp, quantity in sorted(ledger, key=lambda row: (row[2], -row[3])):
            balances[user, product] = max(0, balances[user, product] + quantity * (timestamp < before))
        return set(+balances)

    tables = grid_shop([START + 5 * nth * DAY for nth in range(6)])
    tables[relation] = [["user_id", f"{kind}_id", "timestamp", "quantity"], *ledger]
    dataset = prepared(tmp_path, tables, validation_from=str(cut), partitions=partitions, keep_echo=True)
    assert edges(dataset, relation, TRAINING).keys() == owned(cut)
    assert edges(dataset, relation, SERVING).keys() == owned(2 * START)
    assert {pair[::-1]: split for pair, split in edges(dataset, f"{kind}_user").items()} == edges(dataset, relation)
    returned = edges(dataset, relation, [Split.RETURNED])
    assert len(returned) > 20
    if (kind, partitions) == ("bundle", 1):
        api.train(dataset.location, tmp_path / "run", **QUICK)
        offered = api.Recommender.load(tmp_path / "run").recommend(sorted({user for user, _ in returned}), 30)
        assert returned.keys() <= set(pairs(offered))


def test_a_dislike_after_the_cut_is_known_to_serving_alone(tmp_path):
    tables = grid_shop([START + nth * DAY for nth in range(6)])
    header, *rows = tables["user_bundle"]
    dislikes = [["u0", "b1", START, "dislike"], ["u0", "b2", START + 5 * DAY, "dislike"]]
    tables["user_bundle"] = [[*header, "event"], *([*row, "purchase"] for row in rows), *dislikes]
    serving = popularity_model(prepared(tmp_path, tables), tmp_path)
    for model, offered in ((api.Recommender(Run.open(tmp_path / "run"), "evaluation"), {"b2"}), (serving, set())):
        assert {"b1", "b2"} & set(model.recommend("u0", 30)["bundle_id"].to_pylist()) == offered


@pytest.mark.parametrize("status", ["Cancelled: declined", "Cancelled - no refund", "Returned, not refunded"])
def test_a_reason_does_not_undo_a_cancellation(status, tmp_path):
    assert prepared(tmp_path, with_words("status", ["paid"] * 5 + [status])).edge_count("user_bundle") == 300


@pytest.mark.parametrize(
    ("column", "word"), [("feedback", "thumbs_up"), ("feedback", "I will return for more"), ("type", "Watch")]
)
def test_praise_prose_and_a_products_type_leave_a_paid_line_alone(column, word, tmp_path):
    rows = [[*row, "paid", word * (at % 2)] for at, row in enumerate(BOUGHT)]
    dataset = prepared(tmp_path, SHOP | {"user_bundle": [[*HEADER, "status", column], *rows]})
    assert dataset.edge_count("user_bundle") == 360


@pytest.mark.parametrize(
    ("columns", "usual", "rows", "is_kept"),
    [
        (["event"], ["paid"], [["order_placed"], ["paid"], ["shipped"], ["refund"]], False),
        (["event"], ["paid"], [["paid"], ["paid"], ["refund"]], True),
        (["order_id", "status"], [1, "paid"], [[2, "paid"], [3, "cancelled"]], True),
        (["order_id", "status"], [1, "paid"], [[2, "paid"], [2, "cancelled"]], False),
        (["order_status", "payment_status"], ["closed", "paid"], [["closed", "refunded"]], False),
        (["quantity"], ["1"], [["1,000"], ["-5"]], True),
        (["quantity"], ["1"], [["2 pcs."], ["-1.0E+00"], ["(1) ea"]], False),
        (["refunded"], ["0"], [["19.99"]], False),
        (["returned"], [""], [["2024-07-01"]], False),
    ],
)
def test_a_sale_is_undone_however_the_shop_logs_it(columns, usual, rows, is_kept, tmp_path):
    table = [[*HEADER, *columns], *([*row, *usual] for row in BOUGHT), *(["u0", "b1", *row] for row in rows)]
    assert (("u0", "b1") in edges(prepared(tmp_path, SHOP | {"user_bundle": table}), "user_bundle")) == is_kept


def test_a_condition_does_not_hide_a_return_and_a_list_is_returned_item_by_item(tmp_path):
    lines = [[user, bundle, "|".join(i for b, i in SHOP["bundle_item"] if b == bundle), 1] for user, bundle in BOUGHT]
    lines += [["u0", "b0", item, -1] for item in ("i2", "i1", "i0")]
    tables = {"orders": [["user_id", "bundle_id", "item_id", "quantity"], *lines]}
    dataset = prepared(tmp_path, tables, where="quantity > 0", list_separator="|")
    assert edges(dataset, "user_bundle").keys() == set(map(tuple, BOUGHT[1:]))


def test_a_nested_column_is_no_event(tmp_path):
    rows = pa.table({"user_id": [u for u, _ in BOUGHT], "bundle_id": [b for _, b in BOUGHT], "event": [{"a": 1}] * 360})
    contents = pa.table({"bundle_id": [f"b{n}" for n in range(30)], "item_id": range(30)})
    assert api.prepare({"user_bundle": rows, "bundle_item": contents}, tmp_path).edge_count("user_bundle") == 360
