"""The `vector` attribute, which the content encoder reads: a list of numbers, or text that spells one."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_prep.reading.arrays import is_list, is_number, without_placeholders
from hclbr_common.errors import InputError

VECTOR = "vector"
_SEVERAL_NUMBERS = r"^[\[({]\s*([-+.\d\])}]|nan|np\.)|^[-+.\d][-+.\deE]*[\s,;|]+[-+.\d]"


def as_vectors(column: pa.Array, origin: object) -> pa.Array | None:
    """Lists of float32, missing where one is empty or all NaN. None if the column holds something else."""
    if pa.types.is_string(column.type):
        text = without_placeholders(pc.utf8_trim_whitespace(column))
        if 0 < len(given := text.drop_null()) >= 2 * pc.match_substring_regex(given, _SEVERAL_NUMBERS).true_count:
            return None
        # Where semicolons part the numbers, commas are decimal marks.
        text = pc.if_else(pc.match_substring(text, ";"), pc.replace_substring(text, ",", "."), text)
        text = pc.utf8_trim_whitespace(pc.replace_substring_regex(text, r"np\.float\d+|[\[\](){},;|]", " "))
        column = pc.utf8_split_whitespace(pc.if_else(pc.equal(text, ""), None, text))
    elif not is_list(column.type) or not is_number(column.type.value_type):
        return pa.nulls(len(column), pa.list_(pa.float32())) if column.null_count == len(column) else None
    try:
        numbers = pc.list_flatten(column).cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowException as error:
        raise InputError(
            f"{origin}: a {VECTOR} is not a list of numbers ({error}). Export it in full, or rename the column."
        ) from error
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    if len(widths := np.unique(lengths[present := lengths > 0])) > 1:
        raise InputError(
            f"{origin}: {VECTOR}s have {widths[0]} numbers and {widths[1]}. Mend them, or rename the column."
        )
    matrix = numbers.reshape(present.sum(), widths.max(initial=0))
    present[present.copy()] = is_given = ~np.isnan(matrix).all(1)
    if not np.isfinite(matrix := matrix if is_given.all() else matrix[is_given]).all():
        raise InputError(f"{origin}: a {VECTOR} has a gap or an infinite number. Mend it, or leave its cell empty.")
    offsets = np.append(0, np.cumsum(lengths * present)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, matrix.ravel(), mask=pa.array(~present))
