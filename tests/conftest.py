import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import hclbr_dist as api
from hclbr_dist.graph import steps
from hclbr_dist.ops import memory
from tests.helpers import QUICK, random_tables, s3_server, write_source

# Nothing in the tests may reach, or look for, a service outside this machine.
for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "RAY_ADDRESS", "AWS_PROFILE"):
    os.environ.pop(name, None)
os.environ |= {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "GLOO_SOCKET_IFNAME": "lo",
    # Several processes share the cores, so an idle thread must not spin.
    "OMP_WAIT_POLICY": "passive",
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
}
settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


WARM_UP = """
import sys, tempfile, hclbr_dist as api
with tempfile.TemporaryDirectory() as folder:
    dataset = api.prepare(api.synth(f"{folder}/source", api.SynthOptions(200, 100, 100)), f"{folder}/dataset")
    for plan in ("full", "sampled"):
        settings = dict(one.split("=") for one in sys.argv[1:])
        api.train(dataset.location, f"{folder}/{plan}", plan=plan, max_steps=2, threads=1, **settings)
"""


def pytest_sessionstart(session):
    """Compile the usual kernels once, and not in each process that starts before any has cached them."""
    if session.config.getoption("numprocesses") and not hasattr(session.config, "workerinput"):
        jobs = (["model=popularity", "rerank=true"], ["rerank=false"])
        for job in [subprocess.Popen([sys.executable, "-c", WARM_UP, *own], stderr=subprocess.DEVNULL) for own in jobs]:
            job.wait()


def pytest_collection_modifyitems(items):
    """The longest files go first. Those with many processes slow each other down, so they start apart."""
    longest = (
        "test_ray.py",
        "test_backtest.py",
        "test_devices.py",
        "test_training.py",
        "test_workers.py",
        "test_recipes.py",
    )
    items.sort(key=lambda item: (*longest, item.path.name).index(item.path.name))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """A GPU, or the CPU with its kernels turned off, so that it runs the code that a GPU does."""
    if request.param == "cpu":
        monkeypatch.setattr(memory, "KERNEL_DEVICES", ())
        monkeypatch.setattr(steps, "WHOLE_GRAPH_DEVICES", ("cpu",))
    return torch.device(request.param)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return api.prepare(write_source(folder / "source", **random_tables(0)), folder / "dataset")


@pytest.fixture(scope="session")
def shop_source(tmp_path_factory):
    return Path(api.synth(tmp_path_factory.mktemp("shop-source"), api.SynthOptions(600, 400, 600)).path)


@pytest.fixture(scope="session")
def shop(shop_source, tmp_path_factory):
    return api.prepare(shop_source, tmp_path_factory.mktemp("shop"))


@pytest.fixture(scope="session")
def shop_run(shop, tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "shop"
    api.train(shop.location, run, **QUICK | {"max_steps": 150, "rerank": True})
    return run


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("HCLBR_DATASETS"):
        pytest.skip("HCLBR_DATASETS does not name a folder of the public datasets")
    return Path(os.environ["HCLBR_DATASETS"])


@pytest.fixture(scope="session")
def s3():
    with s3_server() as uri_of:
        yield uri_of
