"""cluster.yaml under Ray's real autoscaler, whose stand-in provider starts nodes with make-believe GPUs."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
import yaml

import hclbr_dist as api
from hclbr_dist import Config, InputError
from hclbr_dist.cli.arguments import parse
from hclbr_dist.cluster import capacity
from hclbr_dist.cluster.capacity import NodeType, place_on
from hclbr_dist.training.machine import place_on_this_machine
from tests.helpers import ROOT, free_port
from tests.ray_head import started_head

CLUSTER = yaml.safe_load((ROOT / "cluster.yaml").read_text())


@contextmanager
def autoscaling(folder, provider):
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID as HEAD_ID
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_TYPE as HEAD_TYPE

    port, types = free_port(), CLUSTER["available_node_types"]
    worker = types["gpu_worker"] | {"resources": types["gpu_worker"]["resources"] | {"object_store_memory": 10**8}}
    stand_in = {"gcs_address": f"127.0.0.1:{port}", "use_node_id_as_ip": True, "launch_multiple": True}
    stand_in |= dict.fromkeys(("disable_node_updaters", "disable_launch_config_check"), True)
    commands = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    config = CLUSTER | {f"{name}_commands": [] for name in commands} | {"docker": {}, "file_mounts": {}}
    config |= {
        "cluster_synced_files": [],
        "provider": {"type": "external", "module": f"tests.providers.{provider}"} | stand_in,
        "head_node_type": HEAD_TYPE,
        "available_node_types": {HEAD_TYPE: types["head"], "gpu_worker": worker},
    }
    (file := folder / "autoscaling.yaml").write_text(json.dumps(config))
    settings = dict.fromkeys(("RAY_FAKE_CLUSTER", "RAY_enable_autoscaler_v2", "AUTOSCALER_UPDATE_INTERVAL_S"), "1")
    settings |= dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), HEAD_ID)
    # A node would otherwise start an idle process for each of its 48 cores.
    settings |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0", "PYTHONPATH": str(ROOT)}
    with started_head(port, [f"--autoscaling-config={file}"], settings) as head:
        yield head


def documented_training(dataset, run):
    (line,) = re.findall(r"^ray job submit (.*jobs/train.py s3.*)", (ROOT / "docs/cluster.md").read_text(), re.M)
    places = iter([dataset, run])
    return [next(places) if word.startswith("s3://") else word for word in shlex.split(line)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in nodes would share the real GPUs")
def test_the_documented_job_starts_two_gpu_nodes_and_places_eight_workers(shop, tmp_path):
    with autoscaling(tmp_path, "Working") as head:
        output = head.run(*documented_training(shop.location, tmp_path / "run"), succeeds=False)
        nodes = [process for process in head.process.children(recursive=True) if process.name() == "raylet"]
    assert "workers=8 device=cuda" in output and len(nodes) == 3
    assert "8 GPU workers started on 2 nodes, but 8 cannot use their GPU" in output, output


def test_a_job_whose_nodes_cannot_start_gives_up_and_says_why(shop, tmp_path):
    with autoscaling(tmp_path, "NoQuota") as head:
        output = head.run(*documented_training(shop.location, tmp_path / "run"), "wait_seconds=8", succeeds=False)
    assert re.search(r"Waiting up to \d more seconds for 8 × \(8 cores and a GPU\)", output), output
    assert re.search(r"^hclbr: The cluster had no room .* within 8 seconds: .*the GPU quota is 0", output, re.M), output


def test_a_cluster_that_hides_its_node_types_is_never_taken_for_one_of_cpus(monkeypatch):
    monkeypatch.setattr(capacity, "autoscaling_config", lambda: None)
    monkeypatch.setattr(capacity, "_live_nodes", lambda: [NodeType(1, {"memory": 1e9})])
    with pytest.raises(InputError, match="device=cuda or device=cpu"):
        capacity.node_types(Config(workers=8))
    for device in ("cuda", "cpu"):
        config = Config(workers=16, device=device, threads=4)
        assert place_on(capacity.node_types(config), config)[:3] == (16, device, 4)


def test_gpu_nodes_that_have_yet_to_start_are_used_with_cores_for_sampling():
    nodes = [NodeType(1, {"CPU": 8, "memory": 2e10}), NodeType(2, {"CPU": 24, "GPU": 4})]
    assert place_on(nodes, Config())[:3] == (4, "cuda", 6)
    assert place_on(nodes, Config.of({"device": "cpu", "workers": 4}))[:3] == (4, "cpu", 12)
    with pytest.raises(InputError, match="Use workers=8"):
        place_on(nodes, Config.of({"workers": 9}))


def test_cluster_yaml_is_valid_and_private():
    from ray.autoscaler._private.util import validate_config

    # `ray up` fills in this default before it validates.
    config = {"cluster_synced_files": []} | yaml.safe_load((ROOT / "cluster.yaml").read_text())
    validate_config(config)
    assert config["auth_mode"] == "token" and "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    with pytest.raises(Exception, match="auth_mod"):
        validate_config(config | {"auth_mod": "token"})


def test_the_files_that_nodes_get_make_the_whole_package_and_nothing_else(tmp_path):
    in_image = {line[1:].rstrip("/") for line in (ROOT / ".dockerignore").read_text().splitlines() if line[0] == "!"}
    assert in_image == set(CLUSTER["file_mounts"].values())
    for name in in_image:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    # Without site-packages, only the copies can be imported.
    subprocess.run([sys.executable, "-S", "-m", "hclbr_dist", "--help"], cwd=tmp_path, check=True, capture_output=True)


def test_the_rayjob_asks_for_the_gpus_that_it_has():
    job = yaml.safe_load((ROOT / "rayjob.yaml").read_text())["spec"]
    (workers,) = job["rayClusterSpec"]["workerGroupSpecs"]
    limits = workers["template"]["spec"]["containers"][0]["resources"]["limits"]
    pods = NodeType(workers["replicas"], {"CPU": int(limits["cpu"]), "GPU": int(limits["nvidia.com/gpu"])})
    config = Config.of(dict(pair.split("=") for pair in parse(["train", *job["entrypoint"].split()[2:]]).settings))
    assert place_on([pods], config)[:3] == (8, "cuda", 8)
    assert (
        f"ray:{job['rayClusterSpec']['rayVersion']}-" in CLUSTER["docker"]["image"] in (ROOT / "Dockerfile").read_text()
    )


@pytest.mark.parametrize(("gpus", "driver_works"), [(0, False), (1, True), (4, True), (1, False)])
def test_the_demo_s_settings_suit_any_machine(monkeypatch, gpus, driver_works):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: driver_works)
    (line,) = re.findall(r"hclbr (demo .*)", (ROOT / "Makefile").read_text())
    config = Config.of(dict(pair.split("=") for pair in parse(line.split()).settings))
    assert place_on_this_machine(config)[:2] == (2, "cpu")


def test_a_driver_that_is_too_old_is_named(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match=r"driver cannot run torch's CUDA.*device=cpu"):
        api.train(tiny.location, tmp_path / "run")
