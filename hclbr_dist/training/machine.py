"""Workers on this machine: its GPUs, cores and memory."""

from pathlib import Path
from typing import NamedTuple

import psutil

from hclbr_common.errors import InputError
from hclbr_common.tasks import core_count
from hclbr_dist.config import Config


class Placement(NamedTuple):
    workers: int
    device: str
    threads: int
    host_bytes: float
    # A GPU's memory: infinite until it is known, and None on a CPU.
    device_bytes: float | None

    def applied_to(self, config: Config) -> Config:
        return Config.of(config.values() | {"workers": self.workers, "device": self.device, "threads": self.threads})


def place_on_this_machine(config: Config) -> Placement:
    import torch

    from hclbr_dist.ops.memory import gpu_problem

    problem = config.device != "cpu" and gpu_problem()
    if problem and (config.device == "cuda" or torch.cuda.device_count()):
        raise InputError(f"No GPU can be used here: {problem}. Use device=cpu to train without one.")
    gpus = 0 if problem or config.device == "cpu" else torch.cuda.device_count()
    workers = config.workers or gpus or 1
    if workers > gpus > 0:
        raise InputError(f"workers={workers} needs as many GPUs, and there are {gpus}. Use workers={gpus}.")
    memory, limit = psutil.virtual_memory().total, Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and limit.read_text().strip().isdigit():
        memory = min(memory, int(limit.read_text()))
    threads = config.threads or max(1, min(core_count(), psutil.cpu_count(logical=False) or core_count()) // workers)
    device_bytes = torch.cuda.get_device_properties(0).total_memory if gpus else None
    return Placement(workers, "cuda" if gpus else "cpu", threads, memory / workers, device_bytes)
