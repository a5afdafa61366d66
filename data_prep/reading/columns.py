"""Which columns each table has, and the names that they go by."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from hclbr_common.errors import InputError, suggestion

_EVENTS = ("order", "purchase", "invoice", "transaction", "sale", "event", "interaction")
ALIASES = {
    "user_id": ("user", "customer_id"),
    "bundle_id": ("bundle", "bundle_ids"),
    "item_id": ("item", "product_id", "sku", "item_ids", "product_ids", "skus"),
    "timestamp": (
        *("time_stamp", "datetime", "event_time", "created_at", "order_date", "date", "time", "ts"),
        *(f"{event}_{unit}" for unit in ("timestamp", "datetime", "date", "time", "ts") for event in _EVENTS),
        *("ordered_at", "purchased_at", "sold_at", "occurred_at"),
    ),
    "quantity": ("qty",),
    "returned": ("is_return", "is_returned", "return", "refunded"),
    "status": ("order_status",),
    "payment_status": ("financial_status",),
    "order_id": ("order_number", "order_no"),
    "line_type": (
        *("transaction_type", "event_type", "event_name", "interaction_type", "action_type", "behavior_type"),
        *("feedback_type", "event", "action", "interaction", "behavior", "behaviour", "type"),
    ),
    "rating": ("feedback", "vote"),
    "price": (),
    "profit": (),
    "available_from": (),
    "available_to": (),
    "title": ("titles", "name"),
}
GIVEN_SPLITS = ("user_bundle_train", "user_bundle_valid", "user_bundle_test")
_PRODUCT = ("price", "profit", "available_from", "available_to", "title")
_INTERACTION = ("timestamp", "quantity", "returned", "status", "payment_status", "line_type", "rating", "order_id")
# Required columns, then optional ones.
TABLES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    **dict.fromkeys(("user_bundle", *GIVEN_SPLITS), (("user_id", "bundle_id"), _INTERACTION)),
    "user_item": (("user_id", "item_id"), _INTERACTION),
    "bundle_item": (("bundle_id", "item_id"), ("timestamp",)),
    "orders": (("user_id", "item_id"), ("bundle_id", *_INTERACTION)),
    "users": (("user_id",), ()),
    "bundles": (("bundle_id",), _PRODUCT),
    "items": (("item_id",), _PRODUCT),
}
NODE_TABLES = ("users", "bundles", "items")
_SEPARATING = re.compile(r"[\W_]+")


def squeeze(name: str) -> str:
    """A name without its case, spacing and punctuation."""
    return _SEPARATING.sub("", name.casefold())


def tidy(name: str) -> str:
    return _SEPARATING.sub("_", name.casefold()).strip("_")


@dataclass(frozen=True)
class Columns:
    """Finds one table's columns among a file's."""

    table: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    renamed: dict[str, str]

    @classmethod
    def of(cls, table: str, mapping: dict[str, str]) -> "Columns":
        renamed = {}
        # A table's own mapping comes last, so that it wins.
        for key, name in sorted(mapping.items(), key=lambda entry: "." in entry[0]):
            scope, _, column = key.rpartition(".")
            for word, choices in ((scope or table, TABLES), (column, ALIASES)):
                if word not in choices:
                    raise InputError(f"--column {key}: {word} is unknown. {suggestion(word, choices)}")
            if scope in ("", table) or (scope == "user_bundle" and table in GIVEN_SPLITS):
                renamed[column] = name
        return cls(table, *TABLES[table], renamed)

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        """The squeezed names that each of our columns may have, best first."""
        spellings = {}
        for column in self.required + self.optional:
            names = [self.renamed[column]] if column in self.renamed else []
            # Other dates in a table of contents are seldom when the item was added.
            is_addition = (self.table, column) == ("bundle_item", "timestamp")
            names += [column, *(("added_at", "date_added") if is_addition else ALIASES[column])]
            if self.table in NODE_TABLES and column in self.required:
                names.append("id")
            taken = {squeeze(name) for other, name in self.renamed.items() if other != column}
            spellings[column] = [name for name in map(squeeze, names) if name not in taken]
        return spellings

    def find(self, names: Iterable[str]) -> dict[str, int]:
        """The position of each of our columns that is among `names`."""
        squeezed = [squeeze(name) for name in names]
        found: dict[str, int] = {}
        for column, spellings in self._spellings.items():
            if spelling := next((spelling for spelling in spellings if spelling in squeezed), None):
                found[column] = squeezed.index(spelling)
        return found

    def missing(self, names: Iterable[str]) -> list[str]:
        squeezed = set(map(squeeze, names))
        return [column for column in self.required if squeezed.isdisjoint(self._spellings[column])]

    def require(self, names: list[str], file: object) -> dict[str, int]:
        if missing := self.missing(names):
            raise InputError(
                f"{file} has no {missing[0]} column among {names[:20]}. Name it with --column {missing[0]}=NAME."
            )
        found = self.find(names)
        for column, position in found.items():
            if sum(squeeze(name) == squeeze(names[position]) for name in names) > 1:
                raise InputError(f"{file} has two columns that could be {column}. Rename or remove one.")
        return found
