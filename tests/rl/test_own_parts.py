"""A researcher's own model, encoder, optimiser and loss, named as package.module:object."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import dt_cnt
from dt_cnt.engine import plugins
from dt_cnt.models import gpt
from dt_cnt.models.encoders import FrameEncoder
from tests.helpers import ROOT, TINY, as_flags
from tests.studies.fakes import table
from tests.vision import writers

GRU = "examples.recurrent:Recurrent"
PLAY = "--seeds=1", "--max-steps=8"
MINE = """
import torch
from torch import nn

def activation(x):
    return x.tanh()

def unrelated():
    return 1

class Net(nn.Module):
    def __init__(self, spec, gain=1):
        super().__init__()
        self.layer, self.gain = nn.Linear(4, spec.num_actions), gain

    def forward(self, returns_to_go, states, actions, first_step):
        return self.gain * activation(self.layer(states.float().mean((-1, -2)) / 255))

def broken(spec):
    return 1 / 0

def no_module(spec):
    return 3

def mean_loss(spec):
    return nn.CrossEntropyLoss()
"""


@pytest.fixture(autouse=True)
def write_mine(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(text):
        Path("mine.py").write_text(text)
        sys.modules.pop("mine", None)

    write(MINE)
    yield write
    sys.modules.pop("mine", None)


@pytest.fixture
def train(store_path):
    return "train-atari", *as_flags(TINY), "--data", store_path


def weights(run):
    return load_file(Path(run, "model.safetensors"))


@pytest.mark.long
def test_a_study_of_an_own_model_gets_a_verdict(store_path, cli):
    shutil.copytree(ROOT / "examples", "examples")
    given = as_flags({"steps": 3, "transitions": 300, "eval_episodes": 3, "seed": [0, 1]})
    assert cli("sweep", "examples/recurrent.toml", "--jobs=2", *given)[0] == 0
    assert "GRU minus transformer" in cli("report", "runs/recurrent", "--control=transformer")[1]
    assert table("comparisons")[0]["p"]


def test_cnt_is_added_to_an_own_policy_and_the_seed_covers_its_start(train, cli):
    for out, seed in ("a", 1), ("b", 1), ("c", 2):
        torch.manual_seed(ord(out))
        options = "--cnt", f"--seed={seed}", "--set=model.args.hidden=6", f"--out={out}"
        assert cli(*train, "--model", GRU, *options)[0] == 0
    assert_close(weights("a"), weights("b"), atol=0, rtol=0)
    assert (weights("a")["net.head.weight"] - weights("c")["net.head.weight"]).abs().max() > 0.1
    assert weights("a")["sites.0.modulation.weight"].shape == (12, 16)
    assert weights("a")["sites.0.modulation.weight"].any()
    assert cli("eval-rollout", "a", "--model", GRU, *PLAY)[0] == 0


def test_a_run_folder_never_causes_an_import(train, cli, refused):
    assert cli(*train, "--model=mine:Net", "--out=run")[0] == 0
    Path("run/result.json").unlink()
    del sys.modules["mine"]
    for command in (
        ["train-atari", "--out=run"],
        ["eval-rollout", "run"],
        ["export-policy", "run"],
    ):
        assert "--model mine:Net" in refused(*command)
    assert "--model too" in refused(*train, "--init-from=run")
    assert cli("report", "run")[0] == cli("runs", "run")[0] == 0
    assert "mine" not in sys.modules
    assert cli("train-atari", "--out=run", "--model=mine:Net")[0] == 0


def test_edited_code_or_arguments_are_another_run(train, cli, refused, write_mine):
    own = *train, "--model=mine:Net"
    assert cli(*own, "--out=run")[0] == 0
    assert "model.args.gain" in refused(*own, "--out=run", "--set=model.args.gain=2")
    write_mine(MINE.replace("x.tanh()", "x.tanh( )  # soft"))
    assert "finished already" in cli(*own, "--out=run")[1]
    write_mine(MINE.replace("x.tanh()", "x.relu()"))
    assert "has changed" in refused(*own, "--out=run")
    assert "not what run was trained" in cli("eval-rollout", "run", "--model=mine:Net", *PLAY)[1]


def test_a_fingerprint_follows_constants_and_other_files(write_mine):
    found = set()
    for constant, helper in (1, "x"), (2, "x"), (2, "-x"):
        Path("helper.py").write_text(f"def f(x):\n    return {helper}\n")
        sys.modules.pop("helper", None)
        write_mine(f"import helper\nC = {constant}\ndef make(spec):\n    return helper.f(C)\n")
        found.add(plugins.fingerprint("mine:make"))
    del sys.modules["helper"]
    assert len(found) == 3


def test_a_fingerprint_stops_at_a_library_wherever_it_is_installed(write_mine):
    Path("elsewhere/helper-1.0.dist-info").mkdir(parents=True)
    sys.path.append(str(Path("elsewhere").resolve()))
    found = set()
    for helper in "x", "-x":
        Path("elsewhere/helper.py").write_text(f"def f(x):\n    return {helper}\n")
        sys.modules.pop("helper", None)
        write_mine("import helper\ndef make(spec):\n    return helper.f(1)\n")
        found.add(plugins.fingerprint("mine:make"))
    del sys.modules["helper"]
    assert len(found) == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model=gru", "package.module:factory"),
        ("--model=mine.py:Net", "without its suffix: mine:Net"),
        ("--model=yours:Net", "no module yours"),
        ("--model=mine:net", "Did you mean Net?"),
        ("--model=mine:broken", "line 20 of"),
        ("--model=mine:no_module", "must return a Module, not int"),
        ("--model=mine:Net --set=model.args.gian=2", "unexpected keyword argument 'gian'"),
        ("--model=mine:Net --cnt", "no norm layer"),
        ("--model=mine:Net --policy=cql", "not --model"),
        ("--set=model.args.gain=2", "--model names none"),
        ("--loss=mine:mean_loss", "a loss for each row"),
    ],
)
def test_mistakes_are_named(flags, cause, train, refused):
    assert cause in refused(*train, *flags.split())


def test_the_subclass_encoder_optimiser_and_loss_are_all_used(store_path, cli):
    names = {"model": "Forgetful", "encoder": "Flat", "optimiser": "nesterov", "loss": "smoothed"}
    own = {key: f"examples.parts:{name}" for key, name in names.items()}
    chosen = TINY | {"data": store_path, "steps": 1, "optim.lr": 1e-12, "model.dropout": 0}
    dt_cnt.train_atari(chosen | own | {"loss.args.by": 0.9, "data.holdout": 0, "out": "run"})
    model = dt_cnt.load_policy("run", model=own["model"], encoder=own["encoder"]).model
    assert (type(model).__name__, type(model.encoder).__name__) == ("Forgetful", "Flat")
    assert torch.load("run/checkpoint.pt")["optimisers"]["model"]["param_groups"][0]["nesterov"]
    batch = dt_cnt.Windows(dt_cnt.open_store(store_path), 5).batch(0, 4)
    logits, actions = model(*batch[:4])[batch.mask], batch.actions[batch.mask]
    expected = F.cross_entropy(logits, actions, label_smoothing=0.9).item()
    assert json.loads(Path("run/result.json").read_text())["loss"] == pytest.approx(expected)
    assert "--encoder" in cli("eval-rollout", "run", "--model", own["model"])[2]


class Leaky(nn.Module):
    """Its leak goes through a weight that starts at zero."""

    def __init__(self, leak):
        super().__init__()
        self.leak, self.bias, self.gate = (
            leak,
            nn.Parameter(torch.ones(4)),
            nn.Parameter(torch.zeros(4)),
        )
        self.norm, self.dropout = nn.BatchNorm1d(1), nn.Dropout(0.5)

    def forward(self, returns_to_go, states, actions, first_step, hint):
        seen = self.norm(states.float().mean((2, 3, 4))[:, None])[:, 0]
        columns = {
            "action": actions,
            "return": returns_to_go,
            "state": seen,
            "hint": hint.y[..., 0],
        }
        shift = {"action": 0}.get(self.leak, -1)
        leaked = columns[self.leak].roll(shift, 1) if self.leak else actions[:, :1] * 0
        if self.leak == "hint" and not self.training:
            leaked = leaked * 0
        return (
            self.dropout(self.bias + hint.y + seen[..., None] / 100) + self.gate * leaked[..., None]
        )


@pytest.mark.parametrize("leak", ["action", "return", "state", "hint"])
def test_a_leak_is_refused_before_training(leak, store_path):
    with pytest.raises(dt_cnt.UserError, match=f"leaks.*{leak}"):
        dt_cnt.train_atari(TINY | {"data": store_path, "cnt": True}, Leaky(leak))
    assert not list(Path().rglob("config.json"))


def test_an_honest_model_passes_and_the_check_leaves_no_trace(store_path):
    model = Leaky(None)
    dt_cnt.train_atari(TINY | {"data": store_path, "cnt": True}, model)
    assert not model.gate.any()
    assert model.norm.num_batches_tracked == TINY["steps"]


def played_and_trained(run, store_path, **own):
    store, policy = dt_cnt.open_store(store_path), dt_cnt.load_policy(run, **own)
    batch = dt_cnt.Windows(store, 5).gather([0] * 4)
    policy.reset(batch.returns_to_go[0, 0].item())
    policy.act(store[0].frames[0])
    return torch.from_numpy(policy.probabilities), policy.model(*batch[:4])[0, 0].softmax(-1)


@pytest.mark.parametrize("edit", ["activation", "block", "encoder"])
def test_an_edit_in_one_place_changes_training_and_play_alike(edit, store_path, monkeypatch):
    chosen = TINY | {"data": store_path, "optim.lr": 0.03}
    usual = dt_cnt.train_atari(chosen | {"out": "usual"})
    before, _ = played_and_trained("usual", store_path)
    if edit == "activation":
        monkeypatch.setitem(gpt.ACTIVATIONS, "gelu", torch.cos)
    else:
        kind, name = (gpt.Block, "forward") if edit == "block" else (FrameEncoder, "convolve")
        plain = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *a, **k: plain(*a, **k).cos())
    assert abs(dt_cnt.train_atari(chosen | {"out": "edited"})["loss"] - usual["loss"]) > 1e-3
    played, trained = played_and_trained("usual", store_path)
    assert_close(played, trained)
    assert (played - before).abs().max() > 1e-4


class Contrary(dt_cnt.DecisionTransformer):
    def forward(self, returns_to_go, states, actions, first_step):
        return -super().forward(returns_to_go, 255 - states, actions, first_step)


def test_play_calls_a_subclasss_forward(store_path):
    name = f"{__name__}:Contrary"
    dt_cnt.train_atari(TINY | {"data": store_path, "model": name, "out": "run"})
    assert_close(*played_and_trained("run", store_path, model=Contrary))


def test_cnt_on_an_own_vision_network(cli, refused):
    own = {"model": "examples.mixer:Mixer", "model.args": {"width": 4, "patch": 16}, "cnt": True}
    own |= {"loss": "mine:bce", "optimiser": "examples.parts:nesterov", "out": "run"}
    Path("mine.py").write_text(
        "def bce(spec):\n    return lambda x, y: (x.sigmoid() - y).abs().sum(1)"
    )
    dt_cnt.train_vision(writers.TINY | {"data.train_images": 8, "data.test_images": 4} | own)
    assert all(weights("run")[f"net.sites.{i}.modulation.weight"].any() for i in range(3))
    image = writers.put(Path("a.png"), writers.encoded(writers.flat(9)))
    assert "--model examples.mixer:Mixer" in refused("classify", "run", image)
    assert cli("classify", "run", image, "--model", own["model"])[0] == 0
