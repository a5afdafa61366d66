"""Checksums of stored files. A JSON file carries its own, and those of the files that it describes."""

import json
import zlib
from typing import Any

from hclbr_common.errors import Damaged
from hclbr_common.storage import Location

CHECKSUM = "checksum"
BYTES_AT_ONCE = 1 << 20


def file_checksum(file: Location) -> int:
    checksum = 0
    with file.open() as stream:
        while chunk := stream.read_buffer(BYTES_AT_ONCE):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _json_checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())


def write_checked(file: Location, content: dict[str, Any]) -> None:
    file.write_json(content | {CHECKSUM: _json_checksum(content)})


def checked(content: Any, file: Location) -> dict[str, Any]:
    """What a JSON file holds, once it matches its checksum. Files of format 1 have none."""
    if not isinstance(content, dict) or (CHECKSUM in content and content.pop(CHECKSUM) != _json_checksum(content)):
        raise Damaged(file)
    return content


def read_checked(file: Location) -> dict[str, Any]:
    try:
        return checked(file.read_json(), file)
    except (FileNotFoundError, ValueError) as error:
        raise Damaged(file) from error
