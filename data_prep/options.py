"""Every option of `prepare` and `synth`, declared once. The command line is built from these fields."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from hclbr_common.errors import InputError, suggestion
from hclbr_common.options import option, validate

MAX_ID_BYTES = 1024
MAX_LINE_BYTES = 4 << 20
# Fewer validation users with a history than this can choose neither an epoch nor a method.
ENOUGH_USERS = 50
MAX_NODES, MAX_SYNTH_ROWS = 2**31 - 1, 2**40
MIN_MEMORY_BYTES = 500 * 10**6
MEANINGS = ("purchase", "view", "return", "dislike", "ignore")


@dataclass(frozen=True)
class PrepareOptions:
    table: dict[str, Any] = option({}, "read a table from another file or folder", metavar="TABLE=PATH")
    column: dict[str, str] = option({}, "read a column from another name", metavar="[TABLE.]COLUMN=NAME")
    no_header: bool = option(False, "text files without our column names start with data")
    encoding: str | dict[str, str] = option(
        "utf-8", "the encoding of one table's text files, or of all", metavar="[TABLE=]NAME", repeats=True
    )
    literal_ids: bool = option(False, "take every ID as written: NULL is an ID, and a|b is one")
    list_separator: str | None = option(None, "split bundle and item IDs at this mark", metavar="MARK")
    decimal_mark: Literal[".", ","] | None = option(None, "how to read a price of 1.200", metavar="MARK")
    event: dict[str, str] = option({}, f"what an event's word means: {', '.join(MEANINGS)}", metavar="WORD=MEANING")
    date_order: Literal["dmy", "mdy", "ymd"] | None = option(None, "how to read 01/02/2024")
    where: str | None = option(None, "keep the interactions that meet this SQL condition", metavar="SQL", repeats=True)
    since: str | None = option(None, "keep the interactions from this date on", metavar="DATE")
    sample_users: float | None = option(None, "keep this many users, or this share if below 1", 1e-12)
    k_core: int = option(0, "keep the users and bundles that have this many pairs")
    split: Literal["auto", "given", "time", "last", "random"] = option("auto", "how to hold pairs out")
    validation_share: float | None = option(None, "share of pairs for validation; 0.1 at most by default", 1e-12, 1)
    test_share: float | None = option(None, "share of pairs for the test; 0.2 at most by default")
    horizon: str | None = option(None, "how long validation and the test each last, such as 14d", metavar="TIME")
    validation_from: str | None = option(None, "where a time split starts validation", metavar="DATE")
    test_from: str | None = option(None, "where a time split starts the test", metavar="DATE")
    last: int = option(1, "pairs per user in each held-out part of --split last", 1)
    seed: int = option(0, "seed of the random split and the user sample")
    keep_echo: bool = option(False, "train on item rows that give held-out bundles away, as papers do")
    allow_unmatched: bool = option(False, "accept tables that share few or no IDs")
    memory: str = option("4GB", "memory for the whole job, or for each Ray task")
    partitions: int | None = option(None, "files per graph; by default, as --memory needs", 1, 10000)

    def __post_init__(self) -> None:
        validate(self)
        rules = {
            "--validation-share and --test-share must sum to less than 1": sum(self.shares) < 1,
            "--literal-ids and --list-separator exclude each other": not (self.literal_ids and self.list_separator),
            "--memory must be at least 500MB": self.memory_bytes >= MIN_MEMORY_BYTES,
            "--validation-from, --test-from and --horizon go with --split time": (
                self.split in ("auto", self.split_method)
            ),
            "--horizon must be a length of time, like 14d, 2w or 12h": not self.horizon or self.horizon_seconds > 0,
            "--horizon sets the windows, so leave out the shares, unless it is --test-share 0": not (
                self.horizon and (self.validation_share or self.test_share)
            ),
        }
        for rule, holds in rules.items():
            if not holds:
                raise InputError(f"{rule}.")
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
        return "time" if self.validation_from or self.test_from or self.horizon else self.split

    @property
    def shares(self) -> tuple[float, float]:
        """Of validation and the test."""
        return self.validation_share or 0.1, 0.2 if self.test_share is None else self.test_share

    @property
    def horizon_seconds(self) -> float:
        """A bare number counts in the timestamps' own unit."""
        match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(|h|hours?|d|days?|w|weeks?)", (self.horizon or "").lower())
        return float(match[1]) * {"": 1, "h": 3600, "d": 86_400, "w": 604_800}[match[2][:1]] if match else 0.0

    @property
    def memory_bytes(self) -> int:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])(I?)B?", self.memory.upper())
        if not match:
            raise InputError(f"--memory {self.memory} is not a size. Write it like 4GB or 800MB.")
        return int(float(match[1]) * (1024 if match[3] else 1000) ** (2 + "MGT".index(match[2])))


@dataclass(frozen=True)
class SynthOptions:
    users: int = option(4_000, "number of users", 1, MAX_NODES)
    bundles: int = option(2_000, "number of bundles", 1, MAX_NODES)
    items: int = option(6_000, "number of items", 1, MAX_NODES)
    user_bundle: int | None = option(None, "user-bundle rows; 12 a user by default", 1, MAX_SYNTH_ROWS)
    user_item: int | None = option(None, "user-item rows; 20 a user by default", 0, MAX_SYNTH_ROWS)
    bundle_item: int | None = option(None, "bundle-item rows; 8 a bundle by default", 1, MAX_SYNTH_ROWS)
    seed: int = option(0, "the same seed gives the same catalogue", 0, MAX_NODES)

    def __post_init__(self) -> None:
        validate(self)
