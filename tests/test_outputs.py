"""What `recommend` and `compare` write, what they may replace, and the lists that they read."""

import gzip
from datetime import UTC, datetime

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import hclbr_dist as api
from hclbr_common.lock import locked
from hclbr_common.storage import Location
from hclbr_dist import InputError
from hclbr_dist.cli import main
from hclbr_dist.serving import bulk
from tests.helpers import flip_bit, grid_shop, prepared


@pytest.fixture
def recommend(shop_run, tmp_path, monkeypatch):
    """Runs the command in a scratch folder, after writing some files there."""
    monkeypatch.chdir(tmp_path)

    def run(arguments, **files):
        for name, content in files.items():
            (tmp_path / f"{name}.csv").write_text(content)
        return main(["recommend", str(shop_run), *arguments.split()])

    return run


def listed(column="bundle_id"):
    return set(pd.read_csv("out.csv")[column])


@pytest.mark.parametrize("name", ["top.csv", "top.TSV", "top.csv.gz", "top.tsv.zst", "top.csv.bz2", "top.pq"])
def test_out_is_written_in_the_format_that_it_names_and_may_be_written_again(recommend, name, tmp_path):
    (tmp_path / name).touch()
    assert recommend(f"{name} --user u1 --k 2 --explain --beta 0.1") == recommend(f"{name} --user u1 --k 3") == 0
    options = pyarrow.csv.ParseOptions(delimiter="\t" if "tsv" in name.lower() else ",")
    table = pq.read_table(name) if name.endswith("pq") else pyarrow.csv.read_csv(name, parse_options=options)
    assert table["rank"].to_pylist() == [1, 2, 3]


@pytest.mark.parametrize("name", ["top.xlsx", "top.json", "top.parquet.gz", "top.txt"])
def test_another_format_is_refused(recommend, name, tmp_path, capsys):
    assert recommend(name) == 2 and "format" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_only_an_earlier_output_is_replaced(recommend, shop_run, tmp_path):
    pq.write_table(pa.table({"user_id": ["u1"], "bundle_id": ["b1"]}), "user_bundle.parquet")
    precious = {
        "users.csv": b"user_id\nu1\n",
        "log.csv.gz": gzip.compress(b"user_id,bundle_id,rank\n"),
        "edited.csv": b"user_id,bundle_id,rank,score,source,verdict\n",
        "users.parquet": b"no Parquet",
        "user_bundle.parquet": (tmp_path / "user_bundle.parquet").read_bytes(),
    }
    for name, content in precious.items():
        (tmp_path / name).write_bytes(content)
        assert recommend(f"{name} --users users.csv") == main(["compare", str(shop_run), "--html", name]) == 2
    assert main(["export", str(shop_run), "."]) == 2
    assert {name: (tmp_path / name).read_bytes() for name in precious} == precious
    assert [main(["compare", str(shop_run), "--html", "page.html"]) for _ in range(2)] == [0, 0]


def test_two_jobs_cannot_write_one_folder(shop_run, tmp_path):
    with locked(Location.of(tmp_path)), pytest.raises(InputError, match="Another job"):
        api.recommend(shop_run, tmp_path)


@pytest.mark.parametrize("moves", ["between attempts", "within one"])
def test_all_parts_have_one_offer(moves, tmp_path, monkeypatch):
    ends = [["bundle_id", "available_to"], *([f"b{n}", "2030-01-01" if n < 10 else ""] for n in range(30))]
    api.train(prepared(tmp_path, grid_shop() | {"bundles": ends}).location, tmp_path / "run", model="popularity")
    years = iter([2029, 2031])

    class Clock(datetime):
        @classmethod
        def now(cls, zone):
            return datetime(next(years), 1, 1, tzinfo=UTC)

    monkeypatch.setattr(bulk, "datetime", Clock)
    monkeypatch.setattr(bulk, "ROWS_PER_PART", 400)
    # Any later look at the clock would find the bundles gone.
    monkeypatch.setattr("hclbr_dist.serving.filters.time.time", lambda: 2e9)
    api.recommend(tmp_path / "run", out := tmp_path / "out")
    if moves == "between attempts":
        (out / "_SUCCESS").unlink()
        (out / "part-00001.parquet").unlink()
        api.recommend(tmp_path / "run", out)
    has_expired = [
        bool({"b0", "b5"} & set(pq.read_table(part)["bundle_id"].to_pylist())) for part in out.glob("part-*")
    ]
    assert has_expired == [moves == "within one"] * 3


def test_a_repeated_option_counts_each_time(recommend):
    lists = {
        "a": "b1\nb2\nb3\n",
        "b": "b4\n",
        "c": "b1\n",
        "d": "bundle_id,title\nb4,x\n",
        "e": "u1\n",
        "f": "user_id\nu2\nNULL\n",
    }
    arguments = (
        "--allow a.csv --allow b.csv --exclude c.csv --exclude d.csv --users e.csv --users f.csv --allow-repeats"
    )
    assert recommend(f"out.csv {arguments}", **lists) == 0
    assert listed() == {"b2", "b3"} and listed("user_id") == {"u1", "u2"}


def test_repeated_conditions_all_hold(tmp_path, capsys):
    prepared(tmp_path, grid_shop())
    command = ["prepare", str(tmp_path / "source"), str(tmp_path / "dataset")]
    assert main([*command, "--where", "user_id <> 'u1'", "--where", "user_id <> 'u2'"]) == 0
    assert "58 users" in capsys.readouterr().out
    assert main([*command, "--table", "users=a.csv", "--table", "users=b.csv"]) == 2
    assert "two values" in capsys.readouterr().err


@pytest.mark.parametrize("content", ["b9,b15", "b9; b15;\n", "b9 b15\n", '["b9", "b15"]', "bundle_id\nb9|b15\n"])
def test_ids_on_one_line_all_count(recommend, content):
    assert recommend("out.csv --user u1 --allow-repeats --allow stock.csv", stock=content) == 0
    assert listed() == {"b9", "b15"}


@pytest.mark.parametrize(
    ("option", "content", "cause"),
    [
        ("allow", "region,bundle_id\nnorth,b1\nsouth,b2\n", "holds for all users"),
        ("exclude", "user_id,bundle_id\nu1,b1\n", "holds for all users"),
        ("allow", "bundle_id,in_stock\nb1,true\nb2,false\n", "every row counts"),
        ("allow", "bundle_id,qty\nb1,3\nb2,0\n", "every row counts"),
        ("allow", "bundle_id,status\nb1,Out of stock\n", "every row counts"),
        ("allow", "5,12\n", "several columns"),
        ("users", "u1,31,north\n", "several columns"),
        ("allow", "north,b1\nsouth,b2\n", "several columns"),
        ("exclude", "b1\nb2,b3\n", "fields where"),
    ],
)
def test_a_list_that_cannot_be_honoured_whole_is_refused(recommend, option, content, cause, capsys):
    assert recommend(f"out.csv --{option} ids.csv", ids=content) == 2
    assert cause in capsys.readouterr().err


def test_several_users_as_one_are_refused(recommend, capsys):
    assert recommend("out.csv --user u1,u2") == 2 and "several" in capsys.readouterr().err


@pytest.mark.parametrize("content", ["", "bundle_id\n", "\n\n"])
def test_an_empty_list_excludes_nothing_and_allows_nothing(recommend, content):
    assert recommend("out.csv --user u1 --exclude none.csv", none=content) == 0 and len(listed()) == 20
    assert recommend("out.csv --user u1 --allow none.csv") == 0 and not listed()


@pytest.mark.parametrize("name", ["_plan.json", "part-00001.parquet"])
def test_a_resumed_folder_keeps_nothing_damaged(name, shop_run, tmp_path, monkeypatch):
    monkeypatch.setattr(bulk, "ROWS_PER_PART", 4000)
    api.recommend(shop_run, tmp_path)
    expected = pq.read_table(tmp_path)
    (tmp_path / "_SUCCESS").unlink()
    flip_bit(tmp_path / name, 4 * (tmp_path / name).stat().st_size)
    api.recommend(shop_run, tmp_path)
    assert pq.read_table(tmp_path).equals(expected)
