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
from dt_cnt.data.source import Entries, ReadOptions, Shard, Source
from dt_cnt.data.store import Store
from dt_cnt.data.writer import check_overwrite
from dt_cnt.errors import UserError
from dt_cnt.progress import Progress, say

BASE_URL = "https://storage.googleapis.com/rl_unplugged/atari_episodes_ordered"
SHARDS = 50
GAMES_WITH_49_SHARDS = ("Carnival", "Gravitar", "StarGunner")


def shard_urls(base_url: str, game: str, request: ReadOptions) -> dict[int, str]:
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


def _entries(fetcher: Fetcher, url: str, shard: int, quota: int, request: ReadOptions) -> Entries:
    """Yield a remote shard's episodes. Fetch past `quota` steps only if the sampler wants more."""
    listed = 0
    while True:
        prefix = fetcher.fetch(url, quota)
        with closing(rlu.entries(prefix.path, shard, request)) as entries:
            for entry in islice(entries, listed, None):
                listed += 1
                yield entry
        if prefix.whole:
            return
        quota = 2 * prefix.steps


def _prefetch(fetcher: Fetcher, urls: list[str], quota: int, connections: int) -> None:
    with (
        ThreadPoolExecutor(connections) as pool,
        Progress("Fetching", len(urls), "shards") as progress,
    ):
        try:
            for job in as_completed([pool.submit(fetcher.fetch, url, quota) for url in urls]):
                job.result()
                progress.note = f"{fetcher.bytes_read / 1e6:.0f} MB"
                progress.advance()
        except BaseException:
            fetcher.stop.set()
            pool.shutdown(cancel_futures=True)
            raise


def download(
    request: ReadOptions,
    transitions: int,
    out: Path | None = None,
    overwrite: bool = False,
    base_url: str | None = None,
    connections: int = 8,
    timeout: float = 20,
) -> Store:
    """Write the store that `import` would make from the shards, but fetch only what it reads."""
    game = canonical_game(request.game or "")
    base_url = (BASE_URL if base_url is None else base_url).strip().rstrip("/")
    request = replace(request, run=1 if request.run is None else request.run)
    urls = shard_urls(base_url, game, request)
    source = Source("rl-unplugged", rlu.provenance(game), [])
    job = Import(source, request, f"{base_url}/{game}", transitions)
    out = out or job.default_path()
    earlier = None if overwrite else check_overwrite(out, job.provenance)

    address = hashlib.sha256(job.where.encode()).hexdigest()[:8]
    fetcher = Fetcher(out.with_name(f".{out.name}.download-{address}"), timeout)
    quota = math.ceil(transitions / len(urls))
    say(f"Fetching {quota:,} steps from each of {len(urls)} shards at {job.where}.")
    try:
        _prefetch(fetcher, list(urls.values()), quota, connections)
    finally:
        with suppress(OSError):  # a folder that holds fetched shards stays, for the next attempt
            fetcher.folder.rmdir()
    shards = [
        Shard(Path(url.rpartition("/")[2]), partial(_entries, fetcher, url, shard, quota, request))
        for shard, url in urls.items()
    ]
    store = replace(job, source=replace(source, shards=shards)).write(out, same_as=earlier)
    shutil.rmtree(fetcher.folder)
    say(f"Downloaded {fetcher.bytes_read / 1e6:.1f} MB.")
    return store
