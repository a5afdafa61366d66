"""A model folder that is still being made, and the phases of it that a restarted job need not repeat."""

import uuid
from contextlib import suppress
from typing import Any

from hclbr_common.checksums import read_checked, write_checked
from hclbr_common.errors import Damaged
from hclbr_common.storage import Location
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.store.run import Run

PHASES = "phases.json"


class UnfinishedModel:
    def __init__(self, run: Run, group: ProcessGroup) -> None:
        self._group, self._job = group, [run.record["id"], run.record["limits"]]
        name, phases = group.broadcast_object(self._find(run) if group.is_leader else ("", {}))
        self.folder = run.location / name
        # What each finished phase found.
        self.phases: dict[str, Any] = phases

    def _find(self, run: Run) -> tuple[str, dict[str, Any]]:
        """One that was left under other limits is of no use, and its best tables may since have gone."""
        found: tuple[str, dict[str, Any]] = f"model-{uuid.uuid4().hex[:12]}", {}
        for folder in run.unpublished_models():
            with suppress(Damaged):
                if (stored := read_checked(folder / PHASES))["job"] == self._job:
                    found = folder.name, stored["phases"]
                    continue
            folder.remove()
        return found

    def emptied(self, name: str) -> Location:
        """A folder in it, without what an interrupted phase left there."""
        if self._group.is_leader:
            (self.folder / name).remove()
        self._group.barrier()
        return self.folder / name

    def finish(self, phase: str, found: Any = None) -> None:
        self.phases[phase] = found
        self._group.barrier()
        if self._group.is_leader:
            write_checked(self.folder / PHASES, {"job": self._job, "phases": self.phases})
