import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.csv
import pytest

from hclbr_dist.cli import main
from hclbr_dist.cli.arguments import settings_rows
from hclbr_dist.config import MODELS, Config
from hclbr_dist.models.base import build_model
from tests.helpers import QUICK, ROOT, as_arguments

LAYERS = ["config", "text", "ops", "distributed", "store", "models", "graph", "ranking", "evaluation", "serving"]
LAYERS += ["tracking", "training", "cluster", "cli"]


def test_the_commands_run_one_after_another(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "settings.yaml").write_text("layers: 2\nlearning_rate: 1e-2\nfanouts: [4, 2]\nmax_steps: 5")
    (tmp_path / "stock.txt").write_text("b1\nb2\nb3\nb4\n")
    for command in (
        "synth source --users 200 --bundles 100 --items 100 --user-bundle 2000 --seed 3",
        "prepare source dataset --split random --column timestamp=timestamp",
        f"train dataset run seed=1 --config settings.yaml {' '.join(as_arguments(QUICK))}",
        "recommend run out.csv --k 3 --user u1 u2 --user u3 --allow stock.txt --allow-repeats",
        "export run vectors",
        "compare run",
        "evaluate run --dataset dataset --profit-curve",
    ):
        assert main(command.split()) == 0
    assert len(pyarrow.csv.read_csv("out.csv")) == 9
    settings = json.loads((tmp_path / "run" / "run.json").read_text())["settings"]
    assert [settings[key] for key in ("layers", "learning_rate", "fanouts", "max_steps")] == [2, 0.01, [4, 2], 40]
    assert "baseline: popularity" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train d r learning_rat=1", "Did you mean learning_rate?"),
        ("train d r model=lightgnc", "Did you mean lightgcn?"),
        ("train d r layers=1.5", "whole number"),
        ("train d r dropout=nan", "from 0 to 0.95"),
        ("train d r plan=full tables=sharded", "needs plan=sampled"),
        ("train d r --config none.yaml", "none.yaml"),
        ("train d r", "hclbr prepare"),
        ("prepare nowhere d", "does not exist"),
        ("prepare . d --memory lots", "like 4GB"),
        ("recommend r out.csv", "not a run"),
        ("recommend r out.csv --k 0", "from 1 to 1000"),
        ("synth s --users 5 --bundles 4 --user-bundle 100", "at most 10 rows"),
    ],
)
def test_a_mistake_exits_2_with_one_line(command, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not list(tmp_path.iterdir())


def test_help_loads_no_large_library():
    output = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "hclbr_dist", "train", "--help"], capture_output=True, text=True
    )
    loaded = {line.split("|")[-1].strip() for line in output.stderr.splitlines()}
    assert "batch_size=2048" in output.stdout and "argparse" in loaded
    assert not loaded & {"torch", "numpy", "pyarrow", "ray", "wandb", "duckdb", "dgl", "pydantic"}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.split(".")


def test_a_part_imports_only_the_parts_before_it():
    for package, later in (("hclbr_common", {"data_prep"}), ("data_prep", set())):
        for file in (ROOT / package).rglob("*.py"):
            assert not {name[0] for name in imports(file)} & {"torch", "hclbr_dist", "ray", "dgl", *later}, file
    for file in (ROOT / "hclbr_dist").rglob("*.py"):
        part = file.relative_to(ROOT / "hclbr_dist").parts[0].removesuffix(".py")
        for package, *inner in imports(file) if part in LAYERS else ():
            assert part == {"ray": "cluster", "dgl": "graph", "wandb": "tracking"}.get(package, part), file
            if package == "hclbr_dist":
                assert LAYERS.index(inner[0] if inner else "cli") <= LAYERS.index(part), file


def source_files_with(pattern):
    files = (file for package in ("hclbr_common", "data_prep", "hclbr_dist") for file in (ROOT / package).rglob("*.py"))
    return {str(file.relative_to(ROOT)) for file in files if re.search(pattern, file.read_text())}


def test_only_ops_chooses_between_numba_and_torch():
    choosing = source_files_with(r"has_kernels|KERNEL_DEVICES|aggregate_kernels|torch_topk|isinstance\(.*Block")
    assert {str(Path(file).parent) for file in choosing} == {"hclbr_dist/ops"}
    assert not source_files_with(r"unittest|setpriority")


def test_only_models_name_a_view():
    trained = (build_model(Config.of({"model": name})) for name, entry in MODELS.items() if "class" in entry)
    views = {view for model in trained for view in model.views}
    naming = {
        file for file in source_files_with(rf"\b({'|'.join(views)})\b") if not file.startswith("hclbr_dist/models/")
    }
    assert len(views) == 5 and naming == {"hclbr_dist/config.py", "hclbr_dist/store/migrations.py"}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"features": False, "device": "GPU", "rerank": "No"}, {"features": "off", "device": "cuda", "rerank": False}),
        ({"max_steps": "1e3", "epochs": "auto", "seed": np.int8(3)}, {"max_steps": 1000, "epochs": None, "seed": 3}),
        (
            {"fanouts": "[4, 2]", "wandb_tags": [2024], "wandb_group": 7},
            {"fanouts": (4, 2), "wandb_tags": ("2024",), "wandb_group": "7"},
        ),
        (
            {"model": "MultiCBR", "ucl_weight": "auto", "layers": 1},
            {"model": "multicbr", "ucl_weight": 0.05, "layers": 1},
        ),
    ],
)
def test_settings_are_read_however_they_are_spelt(given, expected):
    config = Config.of(given)
    assert {key: getattr(config, key) for key in expected} == expected and Config.of(config.values()) == config


def test_the_manual_lists_every_setting_as_declared():
    manual = (ROOT / "docs" / "settings.md").read_text()
    assert [row for row in settings_rows() if "| `{}` | {} | {} |".format(*row) not in manual] == []
