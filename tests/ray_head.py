"""A real Ray head on the loopback interface, that takes submitted jobs."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from hclbr_dist.cluster.connection import private_environment
from tests.helpers import ROOT, free_port


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def end(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


class Head:
    def __init__(self, home, gcs_port, more_options, settings):
        port = free_port()
        self.environment = os.environ | private_environment(home) | {"HCLBR_STORAGE": str(home)} | settings
        ports = [f"--{name}={free_port()}" for name in ("ray-client-server-port", "dashboard-agent-listen-port")]
        options = [f"--dashboard-port={port}", f"--temp-dir={home}", "--num-cpus=2", "--object-store-memory=100000000"]
        command = [
            "ray",
            "start",
            "--head",
            "--block",
            "--disable-usage-stats",
            f"--port={gcs_port}",
            *ports,
            *options,
            *more_options,
        ]
        with open(log := home / "head.log", "w") as output:
            self.process = psutil.Popen(
                command, cwd=ROOT, env=self.environment | {"PYTHONUNBUFFERED": "1"}, stdout=output
            )
        self.environment["RAY_API_SERVER_ADDRESS"] = f"http://127.0.0.1:{port}"
        self.started = lambda: "Ray runtime started" in log.read_text()

    def submit(self, *arguments):
        command = ["ray", "job", "submit", *map(str, arguments)]
        return subprocess.Popen(
            command, cwd=ROOT, env=self.environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def run(self, *arguments, succeeds=True):
        job = self.submit(*arguments)
        output = job.communicate(timeout=400)[0]
        assert (job.returncode == 0) == succeeds, output
        return output

    def workers(self):
        found = []
        for process in self.process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                found += [process] * ("RayTrainWorker" in " ".join(process.cmdline()))
        return found


@contextmanager
def started_head(gcs_port=None, options=(), settings=None):
    # Socket paths must be short.
    home = Path(tempfile.mkdtemp(prefix="head-", dir="/tmp"))
    head = Head(home, gcs_port or free_port(), options, settings or {})
    try:
        wait_for(head.started)
        yield head
    finally:
        end([*head.process.children(recursive=True), head.process])
        head.process.wait()
        shutil.rmtree(home, ignore_errors=True)
