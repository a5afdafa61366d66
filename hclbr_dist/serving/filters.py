"""From a call's options to the mask of what may be recommended."""

import os
import re
import time
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_prep.reading.amounts import as_counts
from data_prep.reading.files import format_of
from data_prep.reading.id_lists import as_id_table, read_id_file, text_ids
from data_prep.reading.timestamps import MICROSECONDS, parse_timestamp
from hclbr_common.errors import InputError
from hclbr_common.storage import Location
from hclbr_dist.config import RecommendOptions
from hclbr_dist.ranking.availability import AVAILABILITY, is_available
from hclbr_dist.ranking.catalogue import Catalogue

# Columns that would make a row of a filter hold for some users only, or not at all.
_SCOPES = re.compile(
    r"(^|_)(user|customer|region|country|state|market|store|warehouse|segment|channel|locale)(id)?(_|$)"
)
_SWITCHES = {
    "allow": re.compile(r"stock|availab|active|enabled|allow|qty|quantity|inventory|status"),
    "exclude": re.compile(r"exclude"),
}
_OFF = r"(?i)^(false|f|no|n|out.of.stock|sold.out|unavailable|inactive|discontinued|disabled)$"


def listed_ids(given: Any, option: str, kind: str, catalogue: Catalogue) -> list[str]:
    """The IDs of `allow` or `exclude`: one, a collection, a frame, or paths of files."""
    entries = given if isinstance(given, list | tuple | set) else [given]
    if any(issubclass(one, os.PathLike | Location) for one in set(map(type, entries))):
        files = [one for one in entries if isinstance(one, os.PathLike | Location)]
        tables = {f"--{option} {file}": read_id_file(file, kind) for file in files}
        tables[option] = as_id_table([one for one in entries if one not in files], kind, option)
    else:
        tables = {option: as_id_table(given, kind, option)}
    for origin, table in tables.items():
        for name in set(table.column_names) - {f"{kind}_id"}:
            _check_means_nothing(table[name], name, origin, _SWITCHES[option], kind, catalogue)
    ids = [one for table in tables.values() for one in text_ids(table, kind)]
    # A text is never opened as a file, since it may have come from a request.
    if len(ids) == 1 and format_of(ids[0]) and catalogue.look_up(kind, ids)[1]:
        raise InputError(f"{option} is {ids[0]!r}, which is no {kind} ID. Give a file as a pathlib.Path.")
    return ids


def _check_means_nothing(
    column: pa.ChunkedArray, name: str, origin: str, switches: re.Pattern[str], kind: str, catalogue: Catalogue
) -> None:
    """A filter holds for every user and every row, so a column that says otherwise cannot be honoured."""
    of_users, of_products = (name in catalogue.attribute_names.get(whose, ()) for whose in ("user", kind))
    if (of_users or _SCOPES.search(name)) and not of_products:
        raise InputError(
            f"{origin} has a {name} column, but a filter holds for all users. Make a call for each {name}, "
            "or remove the column."
        )
    if switches.search(name) and not pa.types.is_nested(column.type):
        text = column.cast(pa.string()).combine_chunks()
        if pc.or_kleene(pc.match_substring_regex(text, _OFF), pc.less_equal(as_counts(text), 0)).true_count:
            raise InputError(f"{origin} has rows whose {name} is off, but every row counts. Remove those rows.")


def _check_format(unknown: list[str], kind: str, catalogue: Catalogue) -> None:
    """Stock that the model does not know is no stock, unless the IDs are plainly of another form or kind."""
    examples, some = catalogue.examples(kind), unknown[:100]
    other_form = {one.isdigit() for one in some}.isdisjoint(one.isdigit() for one in examples)
    other_case = len(catalogue.look_up(kind, [case(one) for one in some for case in (str.lower, str.upper)])[0])
    codes = [one for one in some if not one.isdigit()]
    if other_form or other_case or len(catalogue.look_up("item" if kind == "bundle" else "bundle", codes)[0]):
        raise InputError(f"None of the {kind} IDs {unknown[:3]} is known, but {examples} are. Check their format.")


def timestamp_of(options: RecommendOptions) -> float:
    return parse_timestamp(options.at, "--at") if options.at else time.time() * MICROSECONDS


class Offered(NamedTuple):
    allowed: np.ndarray
    # How many products the other filters left and availability removed.
    unavailable: int


def on_offer(catalogue: Catalogue, options: RecommendOptions) -> Offered:
    kind, unavailable = options.products, 0
    allowed = np.full(len(catalogue.groups[kind]), options.allow is None)
    if options.allow is not None:
        numbers, unknown = catalogue.look_up(kind, listed_ids(options.allow, "allow", kind, catalogue))
        if unknown and not len(numbers):
            _check_format(unknown, kind, catalogue)
        allowed[numbers] = True
    if options.exclude is not None:
        allowed[catalogue.look_up(kind, listed_ids(options.exclude, "exclude", kind, catalogue))[0]] = False
    if not options.ignore_availability:
        before = np.count_nonzero(allowed)
        allowed &= is_available(timestamp_of(options), *(catalogue.values(kind, name) for name in AVAILABILITY))
        unavailable = int(before - np.count_nonzero(allowed))
    if options.beta:
        catalogue.needed("profit", "--beta")
    if options.budget is not None:
        allowed &= catalogue.needed("price", "--budget") <= options.budget
    return Offered(allowed, unavailable)
