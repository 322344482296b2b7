"""Downloading, from a server on loopback that each test starts."""

import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from dt_cnt import open_store
from dt_cnt.data.atari import fetch
from dt_cnt.data.atari.download import shard_urls
from dt_cnt.data.importer import import_path
from dt_cnt.data.source import ReadOptions
from tests.data.writers import example, record, rlu_features, write_rlu
from tests.helpers import make_episodes


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """50 shards of 100 episodes of 2 steps. Noise makes them as hard to compress as real ones."""
    import gzip

    rng, root = np.random.default_rng(0), tmp_path_factory.mktemp("bucket")
    episodes = make_episodes([2] * 150)
    for episode in episodes:
        episode.frames[:, :42] = rng.integers(0, 256, (2, 42, 84))
    encoded = [record(example(rlu_features(episode))) for episode in episodes]
    for shard in range(50):
        path = write_rlu(root, [], shard)
        path.write_bytes(gzip.compress(b"".join(encoded[shard : shard + 100]), 0))
    return root


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, status, body, length=None):
        self.send_response(status)
        self.send_header("Content-Length", str(length or len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        path, server = self.server.root / self.path.lstrip("/"), self.server
        shard = int(path.name.split("-")[1])
        server.requests[shard] += 1
        fault = server.faults[shard].pop(0) if server.faults.get(shard) else None
        data = path.read_bytes() if path.exists() else None
        if isinstance(fault, int) or data is None:
            self.answer(fault or 404, b"<?xml version='1.0'?><Error>No.</Error>")
        elif fault == "page":
            self.answer(200, b"\n<!DOCTYPE html><title>Sign in</title>")
        elif fault in ("drop", "stall"):
            self.answer(200, data[:3000], len(data))
            if fault == "stall":
                self.rfile.read(1)  # until the client hangs up
        else:
            self.answer(200, data[:2000] + b"!" + data[2001:] if fault == "corrupt" else data)


@pytest.fixture
def server(shards, monkeypatch):
    monkeypatch.setattr(fetch, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    httpd = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
    httpd.request_queue_size = 64
    httpd.server_bind()
    httpd.server_activate()
    httpd.root, httpd.faults, httpd.requests = shards, {}, Counter()
    httpd.handle_error = lambda *arguments: None  # the client hangs up on purpose
    url = f"http://127.0.0.1:{httpd.server_port}/"
    httpd.command = "prepare-data", "download", "--game=breakout", "--base-url", url, "--out=got.h5"
    threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
    yield httpd
    httpd.shutdown()
    httpd.server_close()


def assert_equals_import(root, transitions, checkpoints=None):
    request = ReadOptions(checkpoints=checkpoints)
    imported, got = (
        import_path(root, request, transitions, out=Path("own.h5")),
        open_store("got.h5"),
    )
    assert (got.fingerprint, got.source) == (imported.fingerprint, "dqn-replay")
    assert got.origins.tolist() == imported.origins.tolist()


def test_one_percent_of_the_steps_costs_under_five_percent_of_the_bytes(server, shards, cli):
    code, out, _ = cli(*server.command, "--transitions", 100)
    assert code == 0
    assert [path.name for path in Path().iterdir()] == ["got.h5"]
    assert_equals_import(shards, 100)
    assert open_store("got.h5").origins.tolist() == list(range(50))
    read = float(re.search(r"Downloaded ([\d.]+) MB", out)[1]) * 1e6
    assert 0.01 < read / sum(path.stat().st_size for path in shards.rglob("run_*")) < 0.05


def test_drops_a_500_a_stall_and_a_flipped_byte_are_survived(server, shards, cli):
    server.faults = {0: ["drop", "drop"], 7: [500, 503], 20: ["stall"], 33: ["corrupt"]}
    assert cli(*server.command, "--transitions", 330, "--timeout", 1)[0] == 0
    assert not any(server.faults.values())
    assert_equals_import(shards, 330)


def test_finished_shards_are_not_fetched_again(server, shards, cli, refused):
    server.faults = {30: [500] * fetch.ATTEMPTS}
    command = *server.command, "--transitions", 100, "--connections", 1
    assert "500" in refused(*command)
    server.requests.clear()
    assert cli(*command)[0] == 0
    assert min(server.requests) == 30
    assert_equals_import(shards, 100)


def test_other_shards_make_up_for_a_short_one(server, cli):
    server.root = Path("uneven").absolute()
    for shard, count in enumerate([1, 30, 2]):
        write_rlu(server.root, make_episodes([3] * count, shard), shard)
    assert cli(*server.command, "--transitions", 60, "--checkpoints", "0-2")[0] == 0
    assert len(open_store("got.h5").actions) == 60
    assert_equals_import(server.root, 60, (0, 2))


@pytest.mark.parametrize(("fault", "cause"), [(403, "403"), (404, "404"), ("page", "a web page")])
def test_refusals_are_explained_at_once_and_never_saved(fault, cause, server, refused):
    server.faults = {shard: [fault] * 9 for shard in range(50)}
    error = refused(*server.command)
    assert cause in error
    assert "`collect` or `builtin`" in error
    assert max(server.requests.values()) == 1
    assert not list(Path().iterdir())


def test_shard_names():
    urls = shard_urls("http://127.0.0.1", "Gravitar", ReadOptions(run=3, checkpoints=(47, 60)))
    assert list(urls.values()) == [
        f"http://127.0.0.1/Gravitar/run_3-000{n}-of-00049" for n in (47, 48)
    ]
