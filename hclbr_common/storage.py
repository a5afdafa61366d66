"""Paths on any file system that pyarrow opens."""

import json
import os
import posixpath
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import pyarrow as pa
from pyarrow import fs

from hclbr_common import s3
from hclbr_common.errors import InputError
from hclbr_common.watchdog import patience, tick

# A slow disk may have many gigabytes to write.
SYNC_SECONDS, BYTES_COPIED_AT_ONCE = 1800, 1 << 22


@dataclass(frozen=True)
class Location:
    """A file or folder, local or remote. It can be sent to another process."""

    filesystem: fs.FileSystem
    path: str
    scheme: str = ""

    @classmethod
    def of(cls, where: "PathLike") -> "Location":
        if isinstance(where, Location):
            return where
        text = os.fspath(where).removeprefix("file://")
        if "://" not in text:
            return cls(fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(text)))
        try:
            filesystem, path = fs.FileSystem.from_uri(text)
        except (pa.ArrowException, OSError) as error:
            scheme = text.split("://")[0]
            raise InputError(f"A {scheme}:// address cannot be opened ({error}). Check it.") from error
        return cls(filesystem, path.rstrip("/"), text.split("://")[0] + "://")

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.filesystem, fs.S3FileSystem):
            return _on_s3, (json.dumps(s3.options_of(self.filesystem)), self.path)
        return Location, (self.filesystem, self.path, self.scheme)

    def __str__(self) -> str:
        # Never the URI as given, which may hold credentials.
        return self.scheme + self.path

    def __truediv__(self, name: str) -> "Location":
        return self._at(posixpath.join(self.path, name))

    def _at(self, path: str) -> "Location":
        return Location(self.filesystem, path, self.scheme)

    @property
    def is_local(self) -> bool:
        return not self.scheme

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        return self._at(posixpath.dirname(self.path))

    def _type(self) -> fs.FileType:
        return self.filesystem.get_file_info(self.path).type

    def exists(self) -> bool:
        return self._type() != fs.FileType.NotFound

    def is_file(self) -> bool:
        return self._type() == fs.FileType.File

    def size(self) -> int:
        """In bytes, or -1 if this is no file."""
        size = self.filesystem.get_file_info(self.path).size
        return -1 if size is None else size

    def is_empty(self) -> bool:
        return self.size() == 0

    def check_replaceable(self, what: str, is_own: Callable[[], object]) -> None:
        """Only an empty file, or an earlier `what` of our own, may be written over."""
        if self.exists() and not self.is_file():
            raise InputError(f"{self} is a folder. Choose another name.")
        if self.exists() and not self.is_empty() and not is_own():
            raise InputError(f"{self} exists and is not an earlier {what}. Choose another name, or remove it.")

    def modified(self) -> float:
        """Unix time by the store's clock, or 0 if there is no such file."""
        return (self.filesystem.get_file_info(self.path).mtime_ns or 0) / 1e9

    def _listing(self, recursive: bool) -> list[fs.FileInfo]:
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        return sorted(self.filesystem.get_file_info(selector), key=lambda entry: entry.path)

    def children(self) -> list["Location"]:
        return [self._at(entry.path) for entry in self._listing(recursive=False)]

    def files(self) -> list["Location"]:
        """Every file below this folder."""
        return [self._at(entry.path) for entry in self._listing(recursive=True) if entry.is_file]

    def open(self) -> pa.NativeFile:
        file = self.filesystem.open_input_file(self.path)
        return pa.PythonFile(s3.RetriedReads(file), "r") if isinstance(self.filesystem, fs.S3FileSystem) else file

    def create(self) -> pa.NativeFile:
        if self.is_local:
            self.filesystem.create_dir(self.parent.path)
        return self.filesystem.open_output_stream(self.path, compression=None)

    @contextmanager
    def replace(self) -> Iterator[pa.NativeFile]:
        """Write a file that appears whole or not at all."""
        draft = self.parent / f".{self.name}.{uuid.uuid4().hex[:8]}.tmp"
        try:
            with draft.create() as stream:
                yield stream
            draft.sync()
            if isinstance(self.filesystem, fs.S3FileSystem) and draft.size() > s3.LARGEST_SINGLE_COPY:
                s3.copy_in_parts(self.filesystem, draft.path, self.path)
            else:
                self.filesystem.move(draft.path, self.path)
        finally:
            draft.remove()

    def write_if_unchanged(self, content: bytes, expected: bytes) -> None:
        """Write a small remote file unless someone else has. Only S3 can tell, so read it to see who won."""
        if isinstance(self.filesystem, fs.S3FileSystem):
            s3.write_if_unchanged(self.filesystem, self.path, content, expected)
        else:
            with self.create() as stream:
                stream.write(content)

    def sync(self) -> None:
        """Put a local file on the disk, so that nothing points at it before it is there."""
        if self.is_local:
            with open(self.path, "rb") as file, patience(SYNC_SECONDS):
                os.fsync(file.fileno())

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            if self.is_file():
                self.filesystem.delete_file(self.path)
            elif self.exists():
                self.filesystem.delete_dir(self.path)

    def copy_to(self, target: "Location") -> None:
        with self.open() as source, target.create() as stream:
            while chunk := source.read_buffer(BYTES_COPIED_AT_ONCE):
                stream.write(chunk)
                tick()

    @contextmanager
    def local_copy(self) -> Iterator["Location"]:
        """The file itself, or a download that lasts as long as something has it open or mapped."""
        if self.is_local:
            yield self
            return
        with tempfile.NamedTemporaryFile(prefix="hclbr-") as file:
            self.copy_to(copy := Location.of(file.name))
            yield copy

    def read_json(self) -> Any:
        with self.open() as stream:
            return json.loads(stream.read())

    def write_json(self, value: Any) -> None:
        with self.replace() as stream:
            stream.write(json.dumps(value, indent=2).encode() + b"\n")


@lru_cache(8)
def _s3_filesystem(options: str) -> fs.S3FileSystem:
    return s3.with_retries(json.loads(options))


def _on_s3(options: str, path: str) -> Location:
    """A process's files share one client, with its connections and credentials."""
    return Location(_s3_filesystem(options), path, "s3://")


PathLike = str | os.PathLike[str] | Location
