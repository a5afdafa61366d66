"""DGL, imported so that it works on current torch."""

import os
import sys
import types


def import_dgl() -> types.ModuleType:
    # Without this, DGL writes a settings file to the home folder.
    os.environ.setdefault("DGLBACKEND", "pytorch")
    # GraphBolt is built against torch 2.2 and older and fails to load on any later one. The core library
    # does not use it.
    sys.modules.setdefault("dgl.graphbolt", types.ModuleType("dgl.graphbolt"))
    import dgl

    return dgl
