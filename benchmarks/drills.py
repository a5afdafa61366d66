"""Fault drills. `two_nodes` builds network namespaces of its own, and so needs root and iproute2."""

import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

import hclbr_dist as api
from benchmarks.bench import Bench, Figures
from hclbr_dist.cluster.connection import private_environment

SMALL = api.SynthOptions(1500, 600, 1000)
SETTINGS = ("batch_size=256", "validate_every=20", "plateaus=999", "wandb_mode=disabled", "threads=1", "rerank=false")
HEAD, NODE = "10.77.0.1", "10.77.0.2"


def _wait_for(condition: Callable[[], object], seconds: float = 240) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("The drill got stuck.")
        time.sleep(0.01)


def sigkills(bench: Bench) -> Figures:
    """Thirty SIGKILLs at random moments of a run that spends much of its time writing checkpoints."""
    dataset = api.prepare(api.synth(bench.fresh("source"), SMALL), bench.fresh("dataset")).location
    settings = (*SETTINGS, "validate_every=2", "checkpoint_seconds=0", "max_steps=400")
    rng, torn, reports = random.Random(0), 0, []
    for name, kills in (("unbroken", 0), ("killed", 30)):
        run = bench.fresh(name)
        command = [sys.executable, "-m", "hclbr_dist", "train", str(dataset), str(run), *settings]
        for kill in range(kills):
            before = set(run.glob("checkpoints/step-*"))
            with subprocess.Popen(command, stderr=subprocess.DEVNULL) as job:
                if kill % 5:
                    _wait_for(lambda: job.poll() is not None or set(run.glob("checkpoints/step-*")) - before)
                time.sleep(rng.random() * (0.08 if kill % 5 else 2))
                job.kill()
            assert job.returncode == -9
            torn += any(not (folder / "index.json").exists() for folder in run.glob("checkpoints/*"))
        subprocess.run(command, check=True, capture_output=True)
        reports.append(api.evaluate(run)["test"])
    yield {"kills": 30, "left_a_half_written_folder": torn, "same_metrics": reports[0] == reports[1]}


class _Host:
    """A network namespace with one link and no route out."""

    def __init__(self, name: str, address: str, home: Path) -> None:
        self.name, self.address = f"hclbr-{name}-{os.getpid()}", address
        private = private_environment(home) | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "GLOO_SOCKET_IFNAME": "link0"}
        s3 = {
            "AWS_ENDPOINT_URL": f"http://{HEAD}:9000",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.environment = os.environ | private | s3 | {"AWS_ACCESS_KEY_ID": "drill", "AWS_SECRET_ACCESS_KEY": "drill"}
        self.environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

    def start(self, *command: object, log: Path | None = None) -> subprocess.Popen[bytes]:
        with open(log or os.devnull, "w") as output:
            inside = ["ip", "netns", "exec", self.name, *map(str, command)]
            return subprocess.Popen(inside, env=self.environment, stdout=output, stderr=output)

    def run(self, *command: object) -> str:
        inside = ["ip", "netns", "exec", self.name, *map(str, command)]
        return subprocess.run(inside, env=self.environment, check=True, stdout=subprocess.PIPE, text=True).stdout

    def processes(self, named: str = "") -> list[psutil.Process]:
        found = []
        for pid in subprocess.check_output(["ip", "netns", "pids", self.name]).split():
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(int(pid))
                found += [process] * (named in " ".join(process.cmdline()))
        return found

    def kill(self, named: str = "") -> None:
        for process in self.processes(named):
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def _two_hosts() -> Iterator[tuple[_Host, _Host, Path]]:
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)))
        head, node = _Host("head", HEAD, home), _Host("node", NODE, home)
        for host in (head, node):
            subprocess.run(["ip", "netns", "add", host.name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", host.name])
            stack.callback(host.kill)
            # With no route out, Ray takes a host's address from its name, which `ip netns` lets each one answer.
            (settings := Path("/etc/netns", host.name)).mkdir(parents=True)
            stack.callback(shutil.rmtree, settings)
            (settings / "hosts").write_text(f"127.0.0.1 localhost\n{host.address} {socket.gethostname()}\n")
        head.run(*f"ip link add link0 type veth peer name link0 netns {node.name}".split())
        for host in (head, node):
            for step in (f"address add {host.address}/30 dev link0", "link set link0 up", "link set lo up"):
                host.run("ip", *step.split())
        yield head, node, home


def _leaders(log: Path, word: str) -> int:
    """How many workers have printed a word. The hosts share a log folder, so each line comes twice."""
    return len(set(re.findall(rf"RayTrainWorker pid=(\d+)\S* .*{word} ", log.read_text())))


def two_nodes(bench: Bench) -> Figures:
    """Submitted jobs on two Ray nodes and S3, through a killed worker, a replaced node and a frozen worker."""
    api.synth(source := bench.fresh("source"), SMALL)
    with _two_hosts() as (head, node, home):
        head.start(sys.executable, "-m", "moto.server", "-H", HEAD, "-p", 9000)
        small = ("--num-cpus=1", "--object-store-memory=100000000", "--disable-usage-stats")
        # A job's driver looks among the processes that it can see for its node, so the head sees only its own.
        alone = ("unshare", "--pid", "--fork", "--mount-proc", "env", "PYTHONUNBUFFERED=1")
        start = ("ray", "start", "--head", "--block", f"--node-ip-address={HEAD}", f"--temp-dir={home}", *small)
        head.start(*alone, *start, log=home / "head.log")
        _wait_for(lambda: "Ray runtime started" in (home / "head.log").read_text())
        join = ("ray", "start", f"--address={HEAD}:6379", f"--node-ip-address={NODE}", *small)
        node.run(*join)
        head.run(sys.executable, "-c", "import boto3; boto3.client('s3').create_bucket(Bucket='drill')")
        head.run("hclbr", "prepare", source, "s3://drill/dataset")
        submit = ("ray", "job", "submit", "--address=http://127.0.0.1:8265", "--")
        started = time.monotonic()
        checked = re.findall(r"^ok .*", head.run(*submit, "jobs/check.py", "s3://drill/check"), re.MULTILINE)
        yield {"preflight": checked, "seconds": time.monotonic() - started}

        def kill_worker() -> None:
            node.kill("RayTrainWorker")

        def replace_node() -> None:
            node.kill()
            node.run(*join)

        def freeze() -> None:
            node.processes("RayTrainWorker")[0].suspend()

        for plan, more in (("full", [freeze]), ("sampled", [])):
            reports, recoveries = [], []
            for name, faults in (
                ("unbroken", []),
                ("broken", [kill_worker, replace_node, *more]),
            ):
                run, log = f"s3://drill/{plan}-{name}", bench.work / f"{plan}-{name}.log"
                settings = (
                    *SETTINGS,
                    f"plan={plan}",
                    "workers=2",
                    # Long enough that the job is still training when its log calls for the last fault.
                    "max_steps=1200",
                    "checkpoint_seconds=0",
                    "validate_every=25",
                )
                job = head.start(
                    "env", "PYTHONUNBUFFERED=1", *submit, "jobs/train.py", "s3://drill/dataset", run, *settings, log=log
                )
                for count, fault in enumerate(faults, 1):
                    _wait_for(lambda: _leaders(log, "Step") >= count and "Step 50," in log.read_text())
                    started = time.monotonic()
                    fault()
                    _wait_for(lambda: _leaders(log, "Resuming") >= count)
                    recoveries.append(time.monotonic() - started)
                assert job.wait(300) == 0, log.read_text()[-3000:]
                reports.append(json.loads(head.run("hclbr", "evaluate", run, "--json"))["test"])
            yield {"plan": plan, "seconds_to_resume": recoveries, "same_metrics": reports[0] == reports[1]}


BENCHMARKS = (sigkills, two_nodes)
