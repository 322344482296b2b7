import threading

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from tests.sharing.server import TOKEN, Hub


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A server on loopback, and a client that uses no proxy and refuses any other address."""
    server = Hub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def only_our_server(request):
        assert str(request.url).startswith(f"{server.url}/")

    def client():
        hooks = {"request": [only_our_server, _http.hf_request_event_hook]}
        return httpx2.Client(event_hooks=hooks, trust_env=False, verify=False)

    redirected = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
        "HF_TOKEN_PATH": str(tmp_path / "no-token"),
        "HF_HUB_DISABLE_XET": True,  # Xet has an HTTP client of its own
        "HF_HUB_OFFLINE": False,
    }
    huggingface_hub.set_client_factory(client)
    for name, value in redirected.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    yield server
    huggingface_hub.set_client_factory(_http.default_client_factory)
    server.shutdown()
    server.server_close()
