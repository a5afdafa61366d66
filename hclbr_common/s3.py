"""What Arrow's S3 client cannot do: retry every request, in any process, write on a condition, and copy over 5 GiB."""

import io
import time
from contextlib import suppress
from functools import cache
from typing import Any

import pyarrow as pa
from pyarrow import fs

ATTEMPTS, FIRST_PAUSE = 10, 0.025
LARGEST_SINGLE_COPY = 5 << 30


def options_of(filesystem: fs.S3FileSystem) -> dict[str, Any]:
    return filesystem.__reduce__()[1][0]


def with_retries(options: dict[str, Any]) -> fs.S3FileSystem:
    """Arrow's own pickle would try each request only three times."""
    return fs.S3FileSystem._reconstruct(options | {"retry_strategy": fs.AwsDefaultS3RetryStrategy(ATTEMPTS)})


class RetriedReads(io.RawIOBase):
    """Arrow reads S3's error into the buffer that was meant for the data. Where it does not fit, Arrow gives up."""

    def __init__(self, file: pa.NativeFile) -> None:
        self._file = file
        self.seek, self.tell = file.seek, file.tell  # type: ignore[method-assign]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        for attempt in range(ATTEMPTS - 1):
            try:
                return self._file.read(None if size < 0 else size)
            except OSError as error:
                if "Failed to flush response stream" not in str(error):
                    raise
                time.sleep(FIRST_PAUSE * 2**attempt)
        return self._file.read(None if size < 0 else size)


@cache
def _client(region: str, scheme: str, endpoint_override: str, access_key: str, secret_key: str, token: str) -> Any:
    import boto3
    from botocore.config import Config

    endpoint = endpoint_override if "://" in endpoint_override else f"{scheme}://{endpoint_override}"
    # Stores other than Amazon's often refuse the newer checksums.
    config = Config(retries={"max_attempts": ATTEMPTS}, request_checksum_calculation="when_required")
    session = boto3.Session(access_key or None, secret_key or None, token or None, region or None)
    return session.client("s3", endpoint_url=endpoint if endpoint_override else None, config=config)


def _call(filesystem: fs.S3FileSystem, method: str, path: str, **arguments: Any) -> Any:
    """Its errors are raised as Arrow's are, with the HTTP status as their number."""
    from botocore.exceptions import BotoCoreError, ClientError

    names = ("region", "scheme", "endpoint_override", "access_key", "secret_key", "session_token")
    options = options_of(filesystem)
    try:
        return getattr(_client(*(options[name] or "" for name in names)), method)(**_named(path), **arguments)
    except (BotoCoreError, ClientError) as error:
        status = error.response["ResponseMetadata"].get("HTTPStatusCode") if isinstance(error, ClientError) else None
        raise OSError(status, f"s3://{path}: {error}") from error


def _named(path: str) -> dict[str, str]:
    return dict(zip(("Bucket", "Key"), path.split("/", 1), strict=True))


def copy_in_parts(filesystem: fs.S3FileSystem, source: str, target: str) -> None:
    _call(filesystem, "copy", target, CopySource=_named(source))


def write_if_unchanged(filesystem: fs.S3FileSystem, path: str, content: bytes, expected: bytes) -> None:
    """Write an object only if it still holds `expected`, or is absent. Of several who try, one succeeds."""
    try:
        condition = {"IfNoneMatch": "*"}
        with suppress(FileNotFoundError):
            filesystem.open_input_file(path).close()
            current = _call(filesystem, "get_object", path)
            if current["Body"].read() != expected:
                return
            condition = {"IfMatch": current["ETag"]}
        _call(filesystem, "put_object", path, Body=content, **condition)
    except OSError as error:
        if error.errno == 501:
            # The store has no conditional writes.
            _call(filesystem, "put_object", path, Body=content)
        elif error.errno not in (404, 409, 412):
            raise
