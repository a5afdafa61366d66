"""Where a column came from, so that a refusal can say."""

import pyarrow as pa
import pyarrow.compute as pc

from hclbr_common.errors import InputError


class Origin:
    """On its own, an option or an argument. Files and frames also know each row's place."""

    format = "python"

    def __init__(self, name: str) -> None:
        self.name = name

    def __str__(self) -> str:
        return self.name

    def place(self, row: int) -> str:
        return self.name

    def first(self, marked: pa.Array, values: pa.Array) -> str | None:
        """The first marked row of the latest batch, with its place."""
        row = pc.index(marked, True).as_py()
        return f"{self.place(row)}: {str(values[row].as_py())[:60]!r}" if row >= 0 else None

    def refuse(self, bad: pa.Array, values: pa.Array, problem: str) -> None:
        if example := self.first(bad, values):
            raise InputError(f"{example} {problem}")
