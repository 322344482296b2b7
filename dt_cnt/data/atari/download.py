"""Downloading a sample of DQN replay: the start of each of RL Unplugged's shards."""

import hashlib
import math
import shutil
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from dt_cnt.data.atari.fetch import Fetcher
from dt_cnt.data.atari.games import canonical_game
from dt_cnt.data.formats import rlu
from dt_cnt.data.importer import Import
from dt_cnt.data.source import Entries, Request, Shard, Source
from dt_cnt.data.store import Store
from dt_cnt.data.writer import check_free
from dt_cnt.errors import UserError
from dt_cnt.progress import Progress, say

BASE_URL = "https://storage.googleapis.com/rl_unplugged/atari_episodes_ordered"
SHARDS = 50
GAMES_WITH_49_SHARDS = ("Carnival", "Gravitar", "StarGunner")


def shard_urls(base_url: str, game: str, request: Request) -> dict[int, str]:
    count = SHARDS - (game in GAMES_WITH_49_SHARDS)
    if not base_url.lower().startswith(("http://", "https://")):
        raise UserError(f"--base-url must start with http:// or https://, not {base_url!r}.")
    if request.run not in range(1, 6):
        raise UserError(f"--run must be 1 to 5, not {request.run}.")
    urls = {
        shard: f"{base_url}/{game}/run_{request.run}-{shard:05d}-of-{count:05d}"
        for shard in range(count)
        if request.wants_checkpoint(shard)
    }
    if not urls:
        raise UserError(f"--checkpoints must lie within 0-{count - 1} for {game}.")
    return urls


def _entries(fetcher: Fetcher, url: str, shard: int, share: int, request: Request) -> Entries:
    """List a remote shard. More is fetched only if other shards fell short of their share."""
    listed = 0
    while True:
        prefix = fetcher.fetch(url, share)
        with closing(rlu.entries(prefix.path, shard, request)) as entries:
            for entry in islice(entries, listed, None):
                listed += 1
                yield entry
        if prefix.whole:
            return
        share = 2 * prefix.steps


def _prefetch(fetcher: Fetcher, urls: list[str], share: int, connections: int) -> None:
    with (
        ThreadPoolExecutor(connections) as pool,
        Progress("Fetching", len(urls), "shards") as progress,
    ):
        try:
            for job in as_completed([pool.submit(fetcher.fetch, url, share) for url in urls]):
                job.result()
                progress.note = f"{fetcher.bytes_read / 1e6:.0f} MB"
                progress.advance()
        except BaseException:
            fetcher.stop.set()
            pool.shutdown(cancel_futures=True)
            raise


def download(
    request: Request,
    transitions: int,
    out: Path | None = None,
    overwrite: bool = False,
    base_url: str | None = None,
    connections: int = 8,
    timeout: float = 20,
) -> Store:
    """Write the store that `import` would make of the whole shards."""
    game = canonical_game(request.game or "")
    base_url = (BASE_URL if base_url is None else base_url).strip().rstrip("/")
    request = replace(request, run=1 if request.run is None else request.run)
    urls = shard_urls(base_url, game, request)
    source = Source("rl-unplugged", rlu.provenance(game), [])
    job = Import(source, request, f"{base_url}/{game}", transitions)
    out = out or job.default_path()
    if not overwrite:
        check_free(out, job.provenance)

    address = hashlib.sha256(job.where.encode()).hexdigest()[:8]
    fetcher = Fetcher(out.with_name(f".{out.name}.download-{address}"), timeout)
    share = math.ceil(transitions / len(urls))
    say(f"Fetching {share:,} steps from each of {len(urls)} shards at {job.where}.")
    try:
        _prefetch(fetcher, list(urls.values()), share, connections)
    finally:
        with suppress(OSError):  # it stays unless it is empty
            fetcher.folder.rmdir()
    parts = [
        Shard(Path(url.rpartition("/")[2]), partial(_entries, fetcher, url, shard, share, request))
        for shard, url in urls.items()
    ]
    store = replace(job, source=replace(source, shards=parts)).write(out)
    shutil.rmtree(fetcher.folder)
    say(f"Downloaded {fetcher.bytes_read / 1e6:.1f} MB.")
    return store
