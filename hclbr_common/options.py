"""The one way to declare and validate a setting or an option. pydantic loads on first use, so `--help` stays quick."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import MISSING, Field, field, fields
from datetime import date
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from hclbr_common.errors import InputError, suggestion

# YAML reads `off` as false.
_SPELLINGS = {"gpu": "cuda", "false": "off"}


def option(default: Any, description: str, least: float = 0, most: float = math.inf, **more: Any) -> Any:
    """A dataclass field. Any number in it lies from `least` to `most`."""
    metadata = {"help": description, "range": (least, most), **more}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


def main_type(declared: Field[Any]) -> Any:
    return get_args(declared.type)[0] if get_origin(declared.type) in (Union, UnionType) else declared.type


def choices(declared: Field[Any]) -> tuple[str, ...]:
    return get_args(kind) if get_origin(kind := main_type(declared)) is Literal else declared.metadata.get("among", ())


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


@cache
def _adapter(kind: Any, least: float, most: float) -> Any:
    import pydantic

    if kind in (int, float):
        kind = Annotated[kind, pydantic.Field(ge=least, le=most if math.isfinite(most) else None)]
    return pydantic.TypeAdapter(kind, config={"allow_inf_nan": False, "coerce_numbers_to_str": True})


def _validated(declared: Field[Any], kind: Any, value: Any) -> Any:
    (least, most), given, words = declared.metadata["range"], value, choices(declared)
    if get_origin(kind) is tuple:
        parts = value if isinstance(value, list) else [p.strip() for p in str(value).strip("[]()").split(",") if p]
        return tuple(_validated(declared, get_args(kind)[0], part) for part in parts)
    if words:
        kind, value = Literal[words], _SPELLINGS.get(str(value).lower(), str(value).lower())
    elif kind is str:
        kind, value = (declared.type, value) if isinstance(value, dict) else (str, str(value))
    elif kind is int and isinstance(value, str) and not value.isdigit():
        with suppress(ValueError):
            value = float(value)
    try:
        return _adapter(kind, least, most).validate_python(value)
    except ValueError as error:
        bounds = f"from {least:g} to {most:g}" if math.isfinite(most) else f"of at least {least:g}"
        wanted = {int: f"a whole number {bounds}", float: f"a number {bounds}", bool: "true or false"}
        remedy = suggestion(str(given), words) if words else f"Give {wanted.get(kind, 'a dict')}."
        raise InputError(f"{declared.name}={str(given)[:80]} is not allowed. {remedy}") from error


def validate(options: Any) -> None:
    """Give each field of a frozen dataclass its declared type, however it was spelt. None stands for the default."""
    for declared in fields(options):
        if (value := getattr(options, declared.name)) is None or value is declared.default:
            value = {} if declared.default is MISSING else declared.default
        elif declared.type is Any:
            # An iterator would be used up by the first call.
            value = list(value) if isinstance(value, Iterator) else value
        elif not isinstance(value, dict) or value:
            value = _validated(declared, main_type(declared), plain_value(value))
        object.__setattr__(options, declared.name, value)
