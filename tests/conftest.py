import os
import sys
from pathlib import Path

# Tests run side by side, and sums depend on the number of threads.
os.environ["OMP_NUM_THREADS"] = "1"
# wandb must reach for no server: not its own, its error reports' or a cloud's metadata service.
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_META="true",
    WANDB_X_DISABLE_MACHINE_INFO="true",
)

import pytest
from hypothesis import settings

from tests.helpers import TINY, make_episodes

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="let the tests see CUDA devices")


def pytest_configure(config):
    # The Hub's client stays offline, whatever the user has set. tests/sharing gives it a server.
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        del os.environ[name]
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    # `--device auto` would take a GPU, where the many tests of exact results do not hold.
    if not config.getoption("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """Keep ./data, ./runs and Minari's data sets out of the checkout."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


@pytest.fixture(scope="session")
def real_sample():
    path = Path(__file__).parents[2] / "shared/samples/rl_unplugged"
    if not path.exists():
        pytest.skip("the real samples of data are not part of the project, and are absent here")
    return path


@pytest.fixture(scope="session")
def store_path(tmp_path_factory):
    import dt_cnt

    path = tmp_path_factory.mktemp("store") / "made-up.h5"
    dt_cnt.write_store(path, make_episodes([30, 2, 17, 41, 9, 25]), game="Breakout")
    return path


@pytest.fixture(scope="session")
def trained(store_path, tmp_path_factory):
    """The folder of a finished CNT run."""
    import dt_cnt

    out = tmp_path_factory.mktemp("trained") / "run"
    dt_cnt.train_atari(TINY | {"data": store_path, "out": out, "cnt": True})
    return out


@pytest.fixture
def cli(capsys):
    """Run a command line in this process. Return its exit code, output and error output."""
    from dt_cnt.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def refused(cli):
    """Run a command that must exit 2 with one line, and leave no store behind. Return the line."""

    def run(*arguments):
        def stores():
            return {*Path().rglob("*.h5"), *Path().rglob("*.part")}

        before = stores()
        code, _, error = cli(*arguments)
        assert code == 2, error
        assert len(error.splitlines()) == 1
        assert stores() == before
        return error

    return run


@pytest.fixture
def own_code(monkeypatch):
    """Write modules of the user's own, as if each call were followed by a new process."""
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    written = set()

    def forget():
        for name in written:
            sys.modules.pop(name, None)

    def write(**modules):
        for name, text in modules.items():
            Path(f"{name}.py").write_text(text)
        written.update(modules)
        forget()

    yield write
    forget()
