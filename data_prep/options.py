"""Every option of `prepare` and `synth`, declared once. The command line is built from these fields."""

import os
import re
from collections.abc import Iterator
from dataclasses import MISSING, dataclass, field, fields
from datetime import date
from typing import Any

from hclbr_common.errors import InputError, suggestion

MAX_ID_BYTES = 1024
MAX_LINE_BYTES = 4 << 20
# Fewer validation users with a history than this can choose neither an epoch nor a method.
ENOUGH_USERS = 50
MAX_NODES = 2**31 - 1
MIN_MEMORY_BYTES = 500 * 10**6
MEANINGS = ("purchase", "view", "return", "dislike", "ignore")


def option(default: Any, description: str, **argument: Any) -> Any:
    metadata = {"help": description, **argument}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


def plain_value(value: Any) -> Any:
    """A path, a date or a NumPy value as the text, number or list that the command line would give."""
    if isinstance(value, dict):
        return {plain_value(key): plain_value(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [plain_value(entry) for entry in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, date):
        return value.isoformat()
    if type(value).__module__ == "numpy":
        return str(value) if value.dtype.kind == "M" else value.tolist()
    return value


def make_plain(options: Any) -> None:
    """Give each option the type that is declared for it, however Python code spelt it."""
    for declared in fields(options):
        value = getattr(options, declared.name)
        if value is None:
            value = {} if declared.default is MISSING else declared.default
        if declared.metadata.get("metavar") == "FILE" or value is None:
            # An iterator would be used up by the first call.
            object.__setattr__(options, declared.name, list(value) if isinstance(value, Iterator) else value)
            continue
        value = plain_value(value)
        if declared.default is MISSING and not isinstance(value, dict):
            raise InputError(f"{declared.name} is given as a {type(value).__name__}. Give a dict.")
        if number_type := declared.metadata.get("type"):
            try:
                if (number := number_type(value)) != value and not isinstance(value, str):
                    raise ValueError
            except (TypeError, ValueError, OverflowError) as error:
                raise InputError(
                    f"{declared.name}={value} is not a {'whole ' * (number_type is int)}number."
                ) from error
            value = number
        elif declared.type in (str, str | None):
            value = str(value)
        object.__setattr__(options, declared.name, value)


def check_options(options: Any, rules: dict[str, bool]) -> None:
    for name, declared in options.__dataclass_fields__.items():
        choices, value = declared.metadata.get("choices"), getattr(options, name)
        if choices and value is not None and value not in choices:
            raise InputError(f"{name}={value} is unknown. {suggestion(value, choices)}")
    for rule, holds in rules.items():
        if not holds:
            raise InputError(f"{rule}.")


@dataclass(frozen=True)
class PrepareOptions:
    table: dict[str, Any] = option({}, "read a table from another file or folder", metavar="TABLE=PATH")
    column: dict[str, str] = option({}, "read a column from another name", metavar="[TABLE.]COLUMN=NAME")
    no_header: bool = option(False, "text files without our column names start with data")
    encoding: str | dict[str, str] = option(
        "utf-8", "the encoding of one table's text files, or of all", metavar="[TABLE=]NAME", action="append"
    )
    literal_ids: bool = option(False, "take every ID as written: NULL is an ID, and a|b is one")
    list_separator: str | None = option(None, "split bundle and item IDs at this mark", metavar="MARK")
    decimal_mark: str | None = option(None, "how to read a price of 1.200", choices=(".", ","), metavar="MARK")
    event: dict[str, str] = option({}, f"what an event's word means: {', '.join(MEANINGS)}", metavar="WORD=MEANING")
    date_order: str | None = option(None, "how to read 01/02/2024", choices=("dmy", "mdy", "ymd"))
    where: str | None = option(
        None, "keep the interactions that meet this SQL condition", metavar="SQL", action="append"
    )
    since: str | None = option(None, "keep the interactions from this date on", metavar="DATE")
    sample_users: float | None = option(None, "keep this many users, or this share if below 1", type=float)
    k_core: int = option(0, "keep the users and bundles that have this many pairs", type=int)
    split: str = option("auto", "how to hold pairs out", choices=("auto", "given", "time", "last", "random"))
    validation_share: float = option(0.1, "share of pairs for validation", type=float)
    test_share: float = option(0.2, "share of pairs for the test", type=float)
    validation_from: str | None = option(None, "where a time split starts validation", metavar="DATE")
    test_from: str | None = option(None, "where a time split starts the test", metavar="DATE")
    last: int = option(1, "pairs per user in each held-out part of --split last", type=int)
    seed: int = option(0, "seed of the random split and the user sample", type=int)
    keep_echo: bool = option(False, "train on item rows that give held-out bundles away, as papers do")
    allow_unmatched: bool = option(False, "accept tables that share few or no IDs")
    memory: str = option("4GB", "memory for the whole job, or for each Ray task")
    partitions: int | None = option(None, "files per graph; by default, as --memory needs", type=int)

    def __post_init__(self) -> None:
        make_plain(self)
        shares = self.validation_share, self.test_share
        rules = {
            "--validation-share must be above 0, --test-share at least 0, and their sum below 1": (
                shares[0] > 0 and shares[1] >= 0 and sum(shares) < 1
            ),
            "--sample-users must be above 0": self.sample_users is None or self.sample_users > 0,
            "--literal-ids and --list-separator exclude each other": not (self.literal_ids and self.list_separator),
            "--last must be at least 1": self.last >= 1,
            "--k-core and --seed must not be negative": min(self.k_core, self.seed) >= 0,
            "--partitions must be from 1 to 10000": self.partitions is None or 1 <= self.partitions <= 10000,
            "--memory must be at least 500MB": self.memory_bytes >= MIN_MEMORY_BYTES,
            "--validation-from and --test-from go with --split time": (
                self.split in ("auto", "time") or not (self.validation_from or self.test_from)
            ),
        }
        check_options(self, rules)
        for encoding in self.encodings.values():
            try:
                "".encode(encoding)
            except LookupError as error:
                raise InputError(f"--encoding {encoding} is unknown. Try utf-16 or cp1252.") from error
        for word, meaning in self.event.items():
            if meaning not in MEANINGS:
                raise InputError(f"--event {word}={meaning} is unknown. {suggestion(meaning, MEANINGS)}")

    @property
    def encodings(self) -> dict[str, str]:
        """By table. The one under "" is for all the others."""
        return {"": "utf-8"} | ({"": self.encoding} if isinstance(self.encoding, str) else self.encoding)

    def encoding_of(self, table: str) -> str:
        names = (table, "user_bundle" if table.startswith("user_bundle") else "", "")
        return next(self.encodings[name] for name in names if name in self.encodings)

    @property
    def split_method(self) -> str:
        return "time" if self.validation_from or self.test_from else self.split

    @property
    def memory_bytes(self) -> int:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])(I?)B?", self.memory.upper())
        if not match:
            raise InputError(f"--memory {self.memory} is not a size. Write it like 4GB or 800MB.")
        return int(float(match[1]) * (1024 if match[3] else 1000) ** (2 + "MGT".index(match[2])))


@dataclass(frozen=True)
class SynthOptions:
    users: int = option(4_000, "number of users", type=int)
    bundles: int = option(2_000, "number of bundles", type=int)
    items: int = option(6_000, "number of items", type=int)
    user_bundle: int | None = option(None, "user-bundle rows; 12 a user by default", type=int)
    user_item: int | None = option(None, "user-item rows; 20 a user by default", type=int)
    bundle_item: int | None = option(None, "bundle-item rows; 8 a bundle by default", type=int)
    seed: int = option(0, "the same seed gives the same catalogue", type=int)

    def __post_init__(self) -> None:
        make_plain(self)
        for declared in fields(self):
            value, least = getattr(self, declared.name), declared.name not in ("seed", "user_item")
            if value is not None and not least <= value <= (2**40 if "_" in declared.name else MAX_NODES):
                raise InputError(f"--{declared.name.replace('_', '-')} {value} is out of range. Check it.")
