"""Objects on s3:// and gs://. Credentials stay in each process's environment, and are never part of a name."""

import contextlib
import datetime
import functools
import io
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar

from streamidx.errors import InputError, OptionError
from streamidx.iteration import map_in_order
from streamidx.lazy import compile_lazily
from streamidx.options import MB
from streamidx.sources.spool import Spool

# A request of this size spends more time on its bytes than on its round trip.
REQUEST_BYTES = 8 * MB
# Small requests in flight at once.
MAX_CONCURRENT_REQUESTS = 16
# With exponential backoff, these take under 30 seconds in total.
S3_RETRIES = 9
_INITIAL_BACKOFF_SECONDS = 0.05
GCS_RETRY_SECONDS = 15
TIMEOUT_SECONDS = 30

URL = compile_lazily(r"([a-z][a-z0-9+]*)://(.*)", re.IGNORECASE | re.DOTALL)
_SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs"}
_ENDPOINTS = {"s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"), "gs": ("STORAGE_EMULATOR_HOST",)}
_SECRETS = ("AWS_SESSION_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID")
# How pyarrow reports the x-amz-bucket-region header of a refusal.
_BUCKET_REGION = compile_lazily(r"the bucket is located in '([\w-]+)'")
# Where GCS refuses a download, pyarrow drops the response and reports a closed file.
_REFUSED_DOWNLOAD = compile_lazily(r"I/O operation on closed file|Cannot read from (a )?closed (file|stream)")

Item = TypeVar("Item")
Result = TypeVar("Result")
Parameters = ParamSpec("Parameters")


def _interruptible(request: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Run `request` off the main thread, which cannot handle signals while it is blocked in pyarrow."""

    @functools.wraps(request)
    def call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        if threading.current_thread() is not threading.main_thread():
            return request(*arguments, **keywords)
        (result,) = map_concurrently(lambda _: request(*arguments, **keywords), [None])
        return result

    return call


class Store(NamedTuple):
    """A bucket's server. It is sent with each task, so that workers use the same endpoint as the driver."""

    scheme: str
    endpoint: str | None
    region: str | None
    anonymous: bool = False


class RemoteObject(NamedTuple):
    store: Store
    path: str  # the bucket and the key
    spool_version: str | None = None  # the signature of an object that is read from a local copy

    def __str__(self) -> str:
        return f"{self.store.scheme}://{self.path}"

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "RemoteObject":
        """A bucket is its own parent, as the root directory is."""
        return RemoteObject(self.store, self.path.rpartition("/")[0] or self.path)

    def __truediv__(self, name: str) -> "RemoteObject":
        return RemoteObject(self.store, f"{self.path}/{name}")

    def is_dir(self) -> bool:
        return self.locate()[1] == "Directory"

    def iterdir(self) -> Iterator["RemoteObject"]:
        return (entry for entry, _ in self.list_entries(recursive=False))

    @_interruptible
    def open(self) -> "ObjectFile":
        with _translate_errors(self):
            return ObjectFile(
                _download(self) if self.spool_version else _get_file_system(self).open_input_file(self.path)
            )

    @_interruptible
    def locate(self) -> tuple["RemoteObject", str]:
        """Return this path with its bucket's own region, and its type: File, Directory or NotFound."""
        with _translate_errors(self):
            try:
                return self, _get_file_system(self).get_file_info(self.path).type.name
            except OSError as error:
                if not (region := _BUCKET_REGION.search(str(error))):
                    raise
            moved = self._replace(store=self.store._replace(region=region[1]))
            return moved, _get_file_system(moved).get_file_info(self.path).type.name

    @_interruptible
    def is_transcoded(self) -> bool:
        """Whether GCS serves the object decompressed. It then ignores ranges, and lists the compressed size."""
        if self.store.scheme != "gs":
            return False
        with _translate_errors(self):
            metadata = _get_file_system(self).open_input_file(self.path).metadata()
        return b"gzip" in metadata.get("Content-Encoding", b"").lower()

    @_interruptible
    def stat(self) -> tuple[int, str] | None:
        """Return the size and a signature that changes with the content, or None if the object does not exist."""
        with _translate_errors(self), contextlib.suppress(FileNotFoundError):
            if self.store.scheme == "gs":
                info = _get_file_system(self).get_file_info(self.path)
                return (info.size, f"{info.size}:{info.mtime_ns}:{self}") if info.is_file else None
            # S3 keeps times to the second only, and pyarrow leaves the ETag out of listings.
            with _get_file_system(self).open_input_file(self.path) as file:
                tag, modified = (file.metadata().get(key, b"").decode() for key in ("ETag", "Last-Modified"))
                return file.size(), f"{file.size()}:{modified}:{tag}:{self}"
        return None

    @_interruptible
    def list_entries(self, recursive: bool = True) -> Iterator[tuple["RemoteObject", bool]]:
        """List the entries under this prefix, each with whether it is an object rather than a longer prefix."""
        from pyarrow import fs

        with _translate_errors(self):
            selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
            listed = _get_file_system(self / "").get_file_info(selector)
        return ((self._replace(path=info.path.rstrip("/")), info.is_file) for info in listed)


# Hashing and indexing open an object several times. More copies than this could fill the temporary directory.
@functools.lru_cache(maxsize=4)
def _download(remote: RemoteObject) -> Spool:
    return Spool(_get_file_system(remote).open_input_stream(remote.path, compression=None))


class ObjectFile(io.RawIOBase):
    """Each read is one request for just its bytes."""

    def __init__(self, file: Any) -> None:
        self._file, self._size, self._position = file, file.size(), 0

    def size(self) -> int:
        return self._size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self.read_at(self._size if size < 0 else size, self._position)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    @_interruptible
    def read_at(self, size: int, offset: int) -> bytes:
        if (size := min(size, self._size - offset)) <= 0:
            return b""
        # pyarrow retries by itself, but not where S3's "slow down" is longer than the bytes that were asked for.
        for attempt in range(S3_RETRIES):
            try:
                return self._file.read_at(size, offset)
            except OSError as error:
                if "Failed to flush response stream" not in str(error) and not isinstance(error, ConnectionResetError):
                    raise
            time.sleep(_INITIAL_BACKOFF_SECONDS * 2**attempt)
        return self._file.read_at(size, offset)


def parse_url(url: str, anonymous: bool) -> RemoteObject:
    """Errors never include a rejected `url`, since it may contain a secret."""
    url_scheme, path = url.split("://", 1)
    if (scheme := _SCHEMES.get(url_scheme.lower())) is None:
        raise InputError(f"{url_scheme}:// sources cannot be read. Pass a path, s3://BUCKET/KEY or gs://BUCKET/KEY.")
    if not re.match(r"[\w.-]+(/|$)", path) or re.search(r"\?[\w-]+=", path):
        raise InputError(
            f"A source on {scheme}:// must be {scheme}://BUCKET/KEY, with no credentials or parameters in it. "
            "Set those in the environment."
        )
    variable = next(filter(os.environ.get, _ENDPOINTS[scheme]), "")
    if "@" in (endpoint := os.environ.get(variable, "").rstrip("/")):
        raise OptionError(f"{variable} must be an address such as https://HOST:PORT, with no credentials in it.")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    remote = RemoteObject(Store(scheme, endpoint or None, region, anonymous), path.rstrip("/"))
    if scheme == "gs" or region:
        return remote
    with _translate_errors(remote):
        region = "us-east-1" if endpoint else _interruptible(_import_s3().resolve_s3_region)(path.partition("/")[0])
    return remote._replace(store=remote.store._replace(region=region))


def map_concurrently(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, with up to MAX_CONCURRENT_REQUESTS calls running in threads."""
    pool = ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS, "streamidx-requests")
    try:
        yield from map_in_order(pool, function, items, MAX_CONCURRENT_REQUESTS)
    finally:
        # Neither an error nor Ctrl-C waits for the retries of the other calls.
        pool.shutdown(wait=False)


def is_store_error(error: BaseException) -> bool:
    """pyarrow raises the same OSError for a failed request as for a damaged file."""
    return bool(re.search("AWS Error|google::cloud", str(error)) or _REFUSED_DOWNLOAD.search(str(error)))


def make_store_error(remote: RemoteObject, error: BaseException) -> InputError:
    cause = _REFUSED_DOWNLOAD.sub("the server refused the download", " ".join(str(error).split()).rstrip("."))
    for secret in filter(None, map(os.environ.get, _SECRETS)):
        cause = cause.replace(secret, "***")
    alternative = (
        "pass --no-anonymous to send credentials" if remote.store.anonymous else "for a public bucket, pass --anonymous"
    )
    advice = f"Check the name, the credentials and the network; {alternative}. Finished work is kept for the next run."
    return InputError(f"{remote} cannot be read: {cause}. {advice}")


@contextlib.contextmanager
def _translate_errors(remote: RemoteObject) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        raise make_store_error(remote, error) from None


def _get_file_system(remote: RemoteObject) -> Any:
    connect = _connect_botocore if remote.store.scheme == "s3" and "//" in remote.path else _connect
    # A forked worker must not share its parent's connections, and credentials may be replaced between two calls.
    return connect(remote.store, os.getpid(), hash(tuple(map(os.environ.get, (*_SECRETS, "AWS_PROFILE")))))


@functools.lru_cache(maxsize=8)
def _connect_botocore(store: Store, *_cache_key: int) -> Any:
    from streamidx.sources.botocore_s3 import BotocoreFileSystem

    endpoint = store.endpoint if not store.endpoint or "://" in store.endpoint else f"https://{store.endpoint}"
    return BotocoreFileSystem(endpoint, store.region, store.anonymous, S3_RETRIES, TIMEOUT_SECONDS)


@functools.lru_cache(maxsize=8)
def _connect(store: Store, *_cache_key: int) -> Any:
    protocol, _, host = (store.endpoint or "").rpartition("://")
    if store.scheme == "gs":
        from pyarrow.fs import GcsFileSystem

        emulator = {"scheme": protocol or "http", "endpoint_override": host} if host else {}
        return GcsFileSystem(
            anonymous=store.anonymous or bool(host),
            retry_time_limit=datetime.timedelta(seconds=GCS_RETRY_SECONDS),
            **emulator,
        )
    fs = _import_s3()
    return fs.S3FileSystem(
        anonymous=store.anonymous,
        region=store.region,
        scheme=protocol or "https",
        endpoint_override=host or None,
        connect_timeout=TIMEOUT_SECONDS,
        request_timeout=TIMEOUT_SECONDS,
        retry_strategy=fs.AwsDefaultS3RetryStrategy(S3_RETRIES),
    )


def _import_s3() -> Any:
    # Unless it is told not to, the SDK may ask the instance metadata service even when it has all that it needs.
    if _has_keys():
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    from pyarrow import fs

    return fs


def _has_keys() -> bool:
    if os.environ.get("AWS_ACCESS_KEY_ID"):
        return True
    import configparser

    profiles = configparser.RawConfigParser(strict=False)
    # Parser errors quote the line, which may hold a key.
    with contextlib.suppress(configparser.Error, UnicodeError):
        profiles.read(Path(os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")).expanduser())
    return profiles.has_option(os.environ.get("AWS_PROFILE", "default"), "aws_access_key_id")
