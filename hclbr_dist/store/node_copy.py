"""A remote folder, downloaded once for all the workers of a machine."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from hclbr_common.storage import Location
from hclbr_dist.distributed.process_group import ProcessGroup


@contextmanager
def on_each_node(folder: Location, group: ProcessGroup) -> Iterator[Location]:
    """Files that are mapped inside the block stay readable after it."""
    if folder.is_local:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="hclbr-") as own:
        # Workers that see each other's temporary folders share a disk.
        visible = [path for path in group.all_gather(own) if os.path.isdir(path)]
        for file in folder.files()[visible.index(own) :: len(visible)]:
            file.copy_to(Location.of(visible[0]) / file.name)
        group.barrier()
        yield Location.of(visible[0])
        group.barrier()
