"""A file that lists IDs: one on each line, or in a column beside others."""

import pyarrow as pa

from data_prep.errors import InputError
from data_prep.options import PrepareOptions
from data_prep.reading.columns import Columns, tidy
from data_prep.reading.files import SourceFile
from data_prep.reading.values import as_ids, plain
from data_prep.storage import Location, PathLike


def read_id_list(where: PathLike, kind: str) -> pa.Table:
    """The IDs, as text in a column such as user_id, and any other named columns."""
    location, column = Location.of(where), f"{kind}_id"
    if not location.is_file():
        raise InputError(f"{location} is not a file. Give one with a {column} column, or one ID on each line.")
    file = SourceFile(location, Columns.of(f"{kind}s", {}), PrepareOptions(no_header=True))

    def wanted(names: list[str]) -> list[str]:
        file.columns.require(names, location)
        return [name for name in names if tidy(name)]

    tables = [pa.table({column: pa.array([], pa.string())})]
    for batch in file.batches(wanted):
        ids = as_ids(plain(batch.column(file.columns.find(batch.schema.names)[column])), file)
        others = {tidy(name): plain(batch[name]) for name in batch.schema.names}
        tables.append(pa.table(others | {column: ids}).filter(ids.is_valid()))
    return pa.concat_tables(tables, promote_options="default")
