import html.parser
import os
import shutil
import subprocess
import sys

import pytest

import hclbr_dist as api
from hclbr_dist.cli import main
from hclbr_dist.tracking import wandb_run
from tests.helpers import QUICK, free_port, random_tables, wandb_runs, write_source
from tests.wandb_server import WandbServer


def test_wandb_gets_settings_curves_and_summaries_but_no_id(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("NETRC", str(tmp_path / "no-credentials"))
    tables = {
        name: [rows[0], *([f"PLANTED{cell}" for cell in row] for row in rows[1:])]
        for name, rows in random_tables(0).items()
    }
    dataset, run = api.prepare(write_source(tmp_path / "source", **tables), tmp_path / "dataset"), tmp_path / "run"
    settings = QUICK | {"wandb_group": "g", "wandb_tags": "a,b", "wandb_artifact": True}
    api.train(dataset.location, run, **settings | {"max_steps": 20})
    metrics = api.train(dataset.location, run, **settings)

    assert "wandb sync" in capsys.readouterr().err
    first, resumed = wandb_runs(run)
    assert (first["id"], first["group"], first["tags"]) == (resumed["id"], "g", ["a", "b"])
    assert (first["config"]["batch_size"], first["config"]["dataset_fingerprint"]) == (256, dataset.fingerprint)
    curve = [row for row in first["history"] + resumed["history"] if "validation/ndcg@20" in row]
    assert [row["step"] for row in curve] == [10, 20, 30, 40]
    assert sum(name.startswith("loss/") for name in curve[0]) == 8 and curve[0]["pairs_per_second"] > 0
    assert resumed["summary"]["best/ndcg@20"] == max(row["validation/ndcg@20"] for row in curve)
    assert (resumed["summary"]["served_by"], resumed["summary"]["coverage@20"]) == (
        "embeddings",
        metrics["coverage@20"],
    )
    assert resumed["summary"]["test/ndcg@20"] == metrics["test"]["ndcg@20"]
    assert resumed["summary"]["baselines/popularity/recall@20"] == metrics["baselines"]["popularity"]["recall@20"]
    contents = {file: file.read_bytes() for file in (run / "wandb").rglob("*") if file.is_file()}
    assert any(b"NUMPY" in content for content in contents.values())
    assert [file for file, content in contents.items() if b"PLANTED" in content] == []


@pytest.fixture
def wandb_server():
    with WandbServer() as server:
        yield server
        server.shutdown()


def test_a_resumed_offline_run_syncs_whole_from_another_place(tiny, tmp_path, wandb_server):
    settings, run = QUICK | {"wandb_mode": "offline", "wandb_artifact": True}, tmp_path / "run"
    for steps in (20, 40):
        api.train(tiny.location, run, **settings | {"max_steps": steps})
    run = run.rename(tmp_path / "moved")
    elsewhere = {"HOME": str(tmp_path), "WANDB_BASE_URL": wandb_server.url, "WANDB_API_KEY": "0" * 40}
    command = ["wandb", "sync", *(folder.relative_to(run) for folder in sorted(run.glob("wandb/offline-run-*")))]
    fresh = {name: value for name, value in os.environ.items() if name not in ("WANDB_MODE", "WANDB_SERVICE")}
    subprocess.run(command, cwd=run, env=fresh | elsewhere, check=True, timeout=60)
    assert [row["step"] for row in wandb_server.history.values() if "validation/ndcg@20" in row] == [10, 20, 30, 40]
    assert wandb_server.uploads["scorer.json"] == next(run.glob("model-*/scorer.json")).read_bytes()


FRESH_LOGIN = """
import wandb
from wandb.sdk.lib.wbauth import write_netrc_auth
from hclbr_dist.tracking.wandb_run import chosen_mode

print(chosen_mode("online"))
write_netrc_auth(host=wandb.Settings().base_url, api_key="0" * 40)
print(chosen_mode("online"))
"""


def test_the_key_that_wandb_login_writes_is_found(tmp_path):
    own = os.environ | {"HOME": str(tmp_path), "NETRC": str(tmp_path / "netrc")}
    assert subprocess.check_output([sys.executable, "-c", FRESH_LOGIN], env=own).split() == [b"offline", b"online"]


def test_a_wandb_outage_does_not_stop_training(shop, tmp_path, monkeypatch):
    monkeypatch.setattr(wandb_run, "CONNECT_SECONDS", 2)
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    import wandb

    wandb.teardown()
    try:
        assert api.train(shop.location, tmp_path / "run", **QUICK, wandb_mode="online")["steps"] == 40
    finally:
        wandb.teardown()
    assert any("test/ndcg@20" in run["summary"] for run in wandb_runs(tmp_path / "run"))


def test_compare_names_what_differs_gates_and_keeps_names_as_text(shop, shop_run, tmp_path, capsys):
    weak = tmp_path / "<img src=x onerror=alert(1)>&amp;"
    api.train(shop.location, weak, model="popularity")
    comparison = api.compare([shop_run, weak])
    gap, low, high = comparison.differences[0]["ndcg@20"]
    assert comparison.settings["model"] == ["hclbr", "popularity"] and "seed" not in comparison.settings
    assert low < gap < high < 0
    assert gap == pytest.approx(api.evaluate(weak)["test"]["ndcg@20"] - api.evaluate(shop_run)["test"]["ndcg@20"])

    assert main(["compare", str(weak), str(shop_run), "--fail-if-worse"]) == 0
    assert main(["compare", str(shop_run), str(weak), "--fail-if-worse", "--html", str(tmp_path / "page.html")]) == 1
    tags, text, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), text.append
    parser.feed((tmp_path / "page.html").read_text())
    assert tags.count("svg") == 6 and not {"img", "script", "link"} & set(tags) and weak.name in text

    shutil.rmtree(weak)
    api.train(shop.location, weak, model="popularity", test_users=50)
    capsys.readouterr()
    assert main(["compare", str(shop_run), str(weak), "--fail-if-worse"]) == 2
    assert "different test set" in capsys.readouterr().out
