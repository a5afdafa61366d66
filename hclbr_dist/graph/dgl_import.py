"""DGL, imported so that it works on current torch and samples repeatably."""

import sys
import types
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec

import torch

from hclbr_common.errors import InputError
from hclbr_common.tasks import environment


@cache
def planning_thread() -> ThreadPoolExecutor:
    """The one thread on which steps are planned ahead."""
    return ThreadPoolExecutor(1, "planner")


@cache
def import_dgl() -> types.ModuleType:
    # GraphBolt is built against torch 2.2 and older and fails to load on any later one. The core library
    # does not use it.
    sys.modules.setdefault("dgl.graphbolt", types.ModuleType("dgl.graphbolt"))
    # Without this, DGL writes a settings file to the home folder.
    with environment({"DGLBACKEND": "pytorch"}):
        if not find_spec("dgl"):
            raise InputError("plan=sampled needs DGL, which `pip install` leaves out. Run the project's install.sh.")
        import dgl

    # A seed repeats only on the same random stream, and DGL hands streams to threads in order of first use.
    # So the planning thread takes the first, and samples with no helpers.
    # torch sets a thread's OpenMP count when it first runs there, and would undo that if it came later.
    planning_thread().submit(torch.get_num_threads).result()
    planning_thread().submit(dgl.utils.set_num_threads, 1).result()
    planning_thread().submit(dgl.seed, 0).result()
    return dgl
