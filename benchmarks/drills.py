"""Fault drills. Those on several nodes build network namespaces of their own, and so need root and iproute2."""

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
HEAD, NO_GATEWAY = "10.77.0.1", "10.77.0.254"
SUBMIT = ("ray", "job", "submit", "--address=http://127.0.0.1:8265", "--")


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


def _node_options(cores: int) -> tuple[str, ...]:
    return f"--num-cpus={cores}", "--object-store-memory=100000000", "--disable-usage-stats"


class _Host:
    """A network namespace with one link that leads nowhere else. Its name resolves to 127.0.1.1, as on Debian."""

    def __init__(self, name: str, address: str, home: Path) -> None:
        self.name, self.address = f"hclbr-{name}-{os.getpid()}", address
        private = private_environment(home) | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        s3 = {
            "AWS_ENDPOINT_URL": f"http://{HEAD}:9000",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.environment = os.environ | private | s3 | {"AWS_ACCESS_KEY_ID": "drill", "AWS_SECRET_ACCESS_KEY": "drill"}
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            del self.environment[name]
        self.environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

    def start(self, *command: object, log: Path | None = None) -> subprocess.Popen[bytes]:
        with open(log or os.devnull, "w") as output:
            inside = ["ip", "netns", "exec", self.name, *map(str, command)]
            return subprocess.Popen(inside, env=self.environment, stdout=output, stderr=output)

    def run(self, *command: object) -> str:
        inside = ["ip", "netns", "exec", self.name, *map(str, command)]
        return subprocess.run(inside, env=self.environment, check=True, stdout=subprocess.PIPE, text=True).stdout

    def join(self, cores: int) -> None:
        self.run("ray", "start", f"--address={HEAD}:6379", *_node_options(cores))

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
def _cluster(nodes: int, cores: int, s3_log: Path, failing_one_in: int = 0) -> Iterator[list[_Host]]:
    """Ray nodes on a bridge, the head first, with the bucket `drill` on an S3 server."""
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)))
        head, *others = hosts = [_Host(str(nth), f"10.77.0.{nth + 1}", home) for nth in range(nodes)]
        for host in hosts:
            subprocess.run(["ip", "netns", "add", host.name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", host.name])
            stack.callback(host.kill)
            (settings := Path("/etc/netns", host.name)).mkdir(parents=True)
            stack.callback(shutil.rmtree, settings)
            (settings / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {socket.gethostname()}\n")
            (settings / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        head.run(*["ip", "link", "add", "link0", "type", "bridge"])
        for nth, host in enumerate(others):
            head.run(*f"ip link add port{nth} up master link0 type veth peer name link0 netns {host.name}".split())
        for host in hosts:
            # Ray takes a host's address from its default route. Nothing answers at this one's gateway.
            steps = f"address add {host.address}/24 dev link0", "link set link0 up", "link set lo up"
            for step in (*steps, f"route add default via {NO_GATEWAY}"):
                host.run("ip", *step.split())
        head.start(sys.executable, "-m", "benchmarks.flaky_s3", HEAD, 9000, failing_one_in, log=s3_log)
        # A job's driver looks among the processes that it can see for its node, so the head sees only its own.
        alone = ("unshare", "--pid", "--fork", "--mount-proc", "env", "PYTHONUNBUFFERED=1")
        head.start(
            *alone,
            "ray",
            "start",
            "--head",
            "--block",
            f"--temp-dir={home}",
            *_node_options(cores),
            log=home / "head.log",
        )
        _wait_for(lambda: "Ray runtime started" in (home / "head.log").read_text())
        for host in others:
            host.join(cores)
        head.run(sys.executable, "-c", "import boto3; boto3.client('s3').create_bucket(Bucket='drill')")
        yield hosts


def _leaders(log: Path, word: str) -> int:
    """How many workers have printed a word. The hosts share a log folder, so each line comes twice."""
    return len(set(re.findall(rf"RayTrainWorker pid=(\d+)\S* .*{word} ", log.read_text())))


def two_nodes(bench: Bench) -> Figures:
    """Submitted jobs on two Ray nodes and S3, through a killed worker, a replaced node and a frozen worker."""
    api.synth(source := bench.fresh("source"), SMALL)
    with _cluster(2, 1, bench.work / "s3.log") as (head, node):
        head.run("hclbr", "prepare", source, "s3://drill/dataset")
        started = time.monotonic()
        checked = re.findall(r"^ok .*", head.run(*SUBMIT, "jobs/check.py", "s3://drill/check"), re.MULTILINE)
        yield {"preflight": checked, "seconds": time.monotonic() - started}

        def kill_worker() -> None:
            node.kill("RayTrainWorker")

        def replace_node() -> None:
            node.kill()
            node.join(1)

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
                    "env", "PYTHONUNBUFFERED=1", *SUBMIT, "jobs/train.py", "s3://drill/dataset", run, *settings, log=log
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


def four_nodes(bench: Bench) -> Figures:
    """Every job on eight workers and four nodes, with S3 that fails one request in 50, beside one worker."""
    settings, seconds = ("plan=sampled", "max_steps=150", "validate_every=50", "wandb_mode=disabled", "threads=1"), {}
    source, dataset, run, out = (f"s3://drill/{name}" for name in ("source", "dataset", "run", "out"))
    with _cluster(4, 2, log := bench.work / "s3.log", failing_one_in=50) as (head, *_):
        head.run("hclbr", "synth", source)
        for job, *arguments in (
            ("prepare", source, dataset, "--partitions=9"),
            ("check", "s3://drill/check", "workers=8"),
            ("train", dataset, run, "workers=8", "batch_size=256", *settings),
            ("recommend", run, out),
        ):
            started, output = time.monotonic(), bench.work / f"{job}.log"
            assert head.start(*SUBMIT, f"jobs/{job}.py", *arguments, log=output).wait(900) == 0, output
            seconds[job] = time.monotonic() - started
        head.run("hclbr", "train", dataset, alone := "s3://drill/alone", *settings)
        reports = [json.loads(head.run("hclbr", "evaluate", place, "--json")) for place in (alone, run)]
        difference = head.run("hclbr", "compare", alone, run).splitlines()[-1]
    requests = log.read_text()
    yield {
        "seconds": seconds,
        "s3_requests": requests.count(" HTTP/1.1"),
        "failed": requests.count("Failing"),
        "test_ndcg@20": {"one worker": reports[0]["test"]["ndcg@20"], "eight": reports[1]["test"]["ndcg@20"]},
        "paired_difference": " ".join(difference.split()[1:]),
    }


BENCHMARKS = (sigkills, two_nodes, four_nodes)
