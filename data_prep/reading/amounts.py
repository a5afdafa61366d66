"""Prices, profits, quantities and ratings, from however a column spells them."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from data_prep.reading.arrays import NO_TEXT, is_number, without_placeholders
from hclbr_common.errors import InputError

_STYLES = {
    ".": re.compile(r"-?(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?([eE][-+]?\d+)?"),
    ",": re.compile(r"-?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?"),
}


def _bare(text: pa.Array) -> pa.Array:
    """Without currencies and spacing, and with any kind of minus in front."""
    text = pc.replace_substring_regex(text, r"[\s\pZ'’$€£¥₹+]|^[A-Z]{3}|[A-Z]{3}$", "")
    return pc.replace_substring_regex(pc.replace_substring(text, "−", "-"), r"^\((.*)\)$|^(.*)-$", r"-\1\2")


def _finite(numbers: pa.Array) -> pa.Array:
    numbers = numbers.cast(pa.float64(), safe=False)
    return pc.if_else(pc.is_finite(numbers), numbers, None)


def as_amounts(column: pa.Array, place: str, decimal_mark: str | None = None) -> pa.Array:
    """A whole column of money, with its decimal mark told from all its values."""
    if is_number(column.type):
        return _finite(column)
    if not pa.types.is_string(column.type):
        raise InputError(f"{place}: {column.type} is not a type for amounts. Export numbers.")
    encoded = without_placeholders(column).dictionary_encode()
    bare = _bare(encoded.dictionary).to_pylist()
    misfits = {
        mark: [at for at, text in enumerate(bare) if not (style.fullmatch(text) and re.search(r"\d", text))]
        for mark, style in _STYLES.items()
    }
    if all(misfits.values()):
        example = encoded.dictionary[min(misfits.values(), key=len)[0]].as_py()
        raise InputError(f"{place}: {example!r} is not a number like the others. Write it as 1234.5.")
    marks = [mark for mark, found in misfits.items() if not found]
    if len(marks) > 1 and not decimal_mark and (unclear := [text for text in bare if re.search("[.,]", text)]):
        raise InputError(
            f"{place}: the mark in {unclear[0]!r} may be for decimals or thousands. Pass --decimal-mark . or ,"
        )
    thousands = "." if (decimal_mark if decimal_mark in marks else marks[0]) == "," else ","
    amounts = [float(text.replace(thousands, "").replace(",", ".")) for text in bare]
    return _finite(pa.array(amounts, pa.float64())).take(encoded.indices)


def as_counts(column: pa.Array) -> pa.Array:
    """Quantities or ratings, of which only signs and ratios matter. What is no number is missing."""
    if is_number(column.type):
        return _finite(column)
    encoded = column.cast(pa.string()).dictionary_encode()
    # A unit may follow the number.
    found = pc.extract_regex(
        encoded.dictionary, r"^\s*(?P<sign>[-−(]?)[\s+]*(?P<size>[\d.,]*\d(?:[eE][-+]?\d+)?)(?P<end>-$|)"
    )
    sizes = pc.struct_field(found, "size")
    is_grouped = pc.match_substring_regex(sizes, r"^[1-9]\d{0,2}([.,]\d{3})+$")
    if pc.and_not(pc.match_substring_regex(sizes, "[.,]"), is_grouped).true_count == 0:
        sizes = pc.replace_substring_regex(sizes, "[.,]", "")
    sizes = pc.replace_substring_regex(pc.replace_substring(sizes, ",", "."), r"\.(\d{3})\.", r"\1.")
    sizes = pc.if_else(pc.match_substring_regex(sizes, r"^\d*\.?\d+([eE].*)?$"), sizes, NO_TEXT).cast(pa.float64())
    is_negative = pc.not_equal(
        pc.binary_join_element_wise(pc.struct_field(found, "sign"), pc.struct_field(found, "end"), ""), ""
    )
    return pc.if_else(is_negative, pc.negate(sizes), sizes).take(encoded.indices)
