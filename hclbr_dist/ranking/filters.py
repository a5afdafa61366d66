"""From a call's options to the mask of what may be recommended."""

import os
import re
import time
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_prep.errors import InputError
from data_prep.reading.amounts import as_counts
from data_prep.reading.id_lists import as_id_table, read_id_file, text_ids
from data_prep.reading.timestamps import DAY, MICROSECONDS, parse_timestamp
from data_prep.storage import Location
from hclbr_dist.config import RecommendOptions
from hclbr_dist.ranking.catalogue import Catalogue

# Columns that would make a row of a filter hold for some users only, or not at all.
_SCOPES = re.compile(r"(user|customer|region|country|market|store|segment|channel|locale)(_?(id|code|name))?")
_SWITCHES = re.compile(r"(is_|in_)?(stock|available|active|enabled|allow(ed)?|exclude(d)?)|qty|quantity|inventory")


def listed_ids(given: Any, option: str, kind: str, catalogue: Catalogue) -> list[str]:
    """The IDs of `allow` or `exclude`: one, a collection, a frame, or paths of files."""
    places = given if isinstance(given, list | tuple) else [given]
    if places and all(isinstance(place, os.PathLike | Location) for place in places):
        tables = {f"--{option} {place}": read_id_file(place, kind) for place in places}
    else:
        tables = {option: as_id_table(given, kind, option)}
    for origin, table in tables.items():
        for name in set(table.column_names) - {f"{kind}_id"}:
            _check_means_nothing(table, name, origin, kind, catalogue)
    return [one for table in tables.values() for one in text_ids(table, kind)]


def _check_means_nothing(table: pa.Table, name: str, origin: str, kind: str, catalogue: Catalogue) -> None:
    """A filter holds for every user and every row, so a column that says otherwise cannot be honoured."""
    of_users, of_products = (name in catalogue.attribute_names.get(whose, ()) for whose in ("user", kind))
    if (of_users or _SCOPES.fullmatch(name)) and not of_products:
        raise InputError(
            f"{origin} has a {name} column, but a filter holds for all users. Make a call for each {name}, "
            "or remove the column."
        )
    if _SWITCHES.fullmatch(name):
        text = table[name].cast(pa.string()).combine_chunks()
        is_off = pc.is_in(pc.ascii_lower(text), pa.array(["false", "f", "no", "n"]))
        if pc.or_kleene(is_off, pc.less_equal(as_counts(text), 0)).true_count:
            raise InputError(f"{origin} has rows whose {name} is off, but every row counts. Remove those rows.")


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
        examples = catalogue.examples(kind) if unknown and not len(numbers) else []
        if examples and {one.isdigit() for one in unknown}.isdisjoint(one.isdigit() for one in examples):
            raise InputError(f"None of the {kind} IDs {unknown[:3]} is known, but {examples} are. Check their format.")
        allowed[numbers] = True
    if options.exclude is not None:
        allowed[catalogue.look_up(kind, listed_ids(options.exclude, "exclude", kind, catalogue))[0]] = False
    if not options.ignore_availability:
        now, before = timestamp_of(options), np.count_nonzero(allowed)
        start, end = (catalogue.values(kind, f"available_{edge}") for edge in ("from", "to"))
        if start is not None:
            allowed &= ~(now < start)
        if end is not None:
            # A date with no time of day includes that day.
            allowed &= ~(now > end) | (end == now // DAY * DAY)
        unavailable = int(before - np.count_nonzero(allowed))
    if options.beta:
        needed(catalogue, "profit", "--beta")
    if options.budget is not None:
        allowed &= needed(catalogue, "price", "--budget") <= options.budget
    return Offered(allowed, unavailable)


def needed(catalogue: Catalogue, attribute: str, by: str) -> np.ndarray:
    if (values := catalogue.values("bundle", attribute)) is None:
        raise InputError(f"{by} needs a {attribute} column in the bundles table, and this run had none.")
    return values
