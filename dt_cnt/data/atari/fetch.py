"""Fetching the start of one shard over HTTP."""

import gzip
import io
import threading
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import requests
import tenacity
import urllib3

from dt_cnt.data.formats.rlu import parse_episode
from dt_cnt.data.formats.tfrecord import BadRecordError, framed, records
from dt_cnt.errors import UserError
from dt_cnt.files import atomic
from dt_cnt.progress import say

ATTEMPTS = 6
FIRST_PAUSE_SECONDS = 0.5
READ_BYTES = 8192  # how far we read past the last episode wanted
OTHER_SOURCES = (
    "Other sources: --base-url for a mirror, `import` for a copy on disk, `collect` or `builtin` "
    "for data that needs no download."
)


class Prefix(NamedTuple):
    """The first episodes of a shard, saved as an uncompressed shard."""

    path: Path
    steps: int
    whole: bool  # true if the shard has no further episodes


class _TemporaryError(Exception):
    """A failure that is worth retrying."""


_NETWORK_ERRORS = requests.ConnectionError, requests.Timeout, urllib3.exceptions.HTTPError
_CORRUPTION_ERRORS = BadRecordError, EOFError, gzip.BadGzipFile, zlib.error
_RETRIED = _TemporaryError, *_NETWORK_ERRORS, *_CORRUPTION_ERRORS


class _Body(io.BufferedReader):
    """Caps each read, since gzip in Python 3.12 asks for 128 KB, which may be more than we need."""

    def __init__(self, stream: Any, stop: threading.Event) -> None:
        stream.auto_close = False  # or else reading at its end would be an error
        super().__init__(stream, READ_BYTES)
        self._stop = stop

    def read(self, size: int | None = -1, /) -> bytes:
        if self._stop.is_set():
            raise InterruptedError
        return super().read(size and min(size, READ_BYTES))


def _check_status(response: requests.Response, url: str) -> None:
    status = f"{response.status_code} {response.reason}".strip()
    if response.status_code in (408, 429) or response.status_code >= 500:
        raise _TemporaryError(f"the server answered {status}")
    if response.status_code == 404:
        raise UserError(
            f"{url} was not found (404). Check --game, --run and --checkpoints, and that "
            f"--base-url is the folder that holds the game folders. {OTHER_SOURCES}"
        )
    if response.status_code != 200:
        raise UserError(f"The server refused {url} ({status}). {OTHER_SOURCES}")


class Fetcher:
    """Downloads the starts of shards, and keeps them in `folder` so that none is fetched twice."""

    def __init__(self, folder: Path, timeout: float) -> None:
        self.folder, self.timeout = folder, timeout
        self.stop = threading.Event()
        self._streams: list[Any] = []  # the body of every response so far

    @property
    def bytes_read(self) -> int:
        return sum(stream.tell() for stream in self._streams)

    def _pause(self, seconds: float) -> None:
        if self.stop.wait(seconds):
            raise InterruptedError

    def _saved(self, name: str, steps: int) -> Prefix | None:
        for path in self.folder.glob(f"{name}.*.*"):
            _, count, rest = path.name.split(".")
            if rest == "whole" or int(count) >= steps:
                return Prefix(path, int(count), rest == "whole")
        return None

    def _attempt(self, url: str, name: str, wanted: int) -> Prefix:
        headers = {"Accept-Encoding": "gzip"}  # otherwise the bucket may send it decompressed
        with requests.get(url, headers=headers, stream=True, timeout=self.timeout) as response:
            _check_status(response, url)
            self._streams.append(response.raw)
            body = _Body(response.raw, self.stop)
            start = body.peek(1)
            if not start:
                raise _TemporaryError("the server sent nothing")
            if not start.startswith(b"\x1f\x8b"):
                what = "a web page" if start.lstrip()[:1] in b"<{" else "something else"
                raise UserError(f"{url} gave {what} instead of a gzipped shard. {OTHER_SOURCES}")
            steps, scratch = 0, self.folder / f"unnamed-{name}"
            with atomic(scratch) as temporary, temporary.open("wb") as file:
                for payload in records(gzip.GzipFile(fileobj=body)):
                    steps += len(parse_episode(payload, url).pngs)
                    file.write(framed(payload))
                    if steps >= wanted:
                        break
                if not steps:
                    raise UserError(f"{url} holds no episode. Leave it out with --checkpoints.")
        whole = steps < wanted
        path = scratch.replace(self.folder / f"{name}.{steps}.{'whole' if whole else 'start'}")
        return Prefix(path, steps, whole)

    def fetch(self, url: str, steps: int) -> Prefix:
        """Fetch whole episodes until they total `steps` steps, or until the shard ends."""
        name = url.rpartition("/")[2]
        if saved := self._saved(name, steps):
            return saved
        retrying = tenacity.Retrying(
            sleep=self._pause,
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            wait=tenacity.wait_exponential(FIRST_PAUSE_SECONDS),
            retry=tenacity.retry_if_exception_type(_RETRIED),
            before_sleep=lambda _: say(f"{name} did not arrive. Trying again."),
            reraise=True,
        )
        try:
            return retrying(self._attempt, url, name, steps)
        except _RETRIED as error:
            raise UserError(
                f"Gave up on {url} after {ATTEMPTS} attempts: {_innermost(error)}. The same "
                f"command resumes from the shards that are finished. {OTHER_SOURCES}"
            ) from None
        except requests.RequestException as error:
            raise UserError(f"Cannot fetch {url}: {error}") from None


def _innermost(error: BaseException) -> str:
    inner = error.__cause__ or error.__context__
    return _innermost(inner) if inner else str(error) or type(error).__name__
