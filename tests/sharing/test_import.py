"""An imported model is compared with `transformers` itself, in its published evaluation loop."""

import json
import os
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import dt_cnt
from dt_cnt.studies.report.records import read_runs
from tests.gym import flat, play, save

transformers = pytest.importorskip("transformers")
MEAN, STD = np.array([0.2, -0.1, 0.5]), np.array([0.6, 0.7, 2.5])
ENV = "--env=Pendulum-v1", "--env-args", "max_episode_steps=26"
UNTARGETED = "import-policy", "theirs", *ENV, "--state-stats=stats.npz", "--out=ours"
IMPORT = *UNTARGETED, "--target-return=-150"


def published(seed=0, **changes):
    """Save a model whose every weight matters: `transformers` would start the biases at zero."""
    sizes = {"state_dim": 3, "act_dim": 1, "hidden_size": 8, "n_layer": 2, "max_ep_len": 30}
    config = transformers.DecisionTransformerConfig(**sizes | {"n_positions": 64} | changes)
    model = transformers.DecisionTransformerModel(config).eval()
    torch.manual_seed(seed)
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    model.save_pretrained("theirs")
    np.savez("stats.npz", mean=MEAN, std=STD)
    return model


def edit_config(**changes):
    path = Path("theirs/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def as_old_pickle(**extra):
    weights = load_file("theirs/model.safetensors") | extra
    Path("theirs/model.safetensors").unlink()
    torch.save(weights, "theirs/pytorch_model.bin")


@torch.no_grad()
def their_episode(model, context, scale, target):
    """The window is padded on the left and masked, and the newest action is zero."""
    env, steps, actions, done = gymnasium.make("Pendulum-v1", max_episode_steps=26), [], [], False
    state = env.reset(seed=1)[0]
    while not done:
        steps.append([*(state - MEAN) / STD, 0, target / scale, len(steps), 1])
        window = torch.tensor([[[0] * 7] * context + steps], dtype=torch.float32)[:, -context:]
        action = model(
            states=window[..., :3],
            actions=window[..., 3:4],
            returns_to_go=window[..., 4:5],
            timesteps=window[..., 5].long(),
            attention_mask=window[..., 6].long(),
        ).action_preds[0, -1]
        steps[-1][3] = action.item()
        actions.append(action.numpy())
        state, reward, _, done, _ = env.step(actions[-1])
        target -= reward
    return np.array(actions)


def our_episode(run, target):
    policy, env = dt_cnt.load_policy(run), dt_cnt.make_env(run)
    policy.reset(target)
    state, reward, actions, done = env.reset(seed=1)[0], 0, [], False
    while not done:
        actions.append(policy.act(state, reward))
        state, reward, _, done, _ = env.step(actions[-1])
    return np.array(actions)


def test_the_defaults_act_as_transformers_does(cli):
    expected = their_episode(published(), 20, 1000, -900)
    assert cli(*IMPORT)[0] == 0
    assert expected.std() > 0.01
    np.testing.assert_allclose(our_episode("ours", -900), expected, atol=1e-5)


def test_other_options_and_an_old_pickle_act_as_transformers_does(cli):
    scaling = {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}
    model = published(n_head=2, action_tanh=False, activation_function="gelu", **scaling)
    model.predict_action[0].weight.data *= 4
    model.save_pretrained("theirs")
    as_old_pickle(**{f"encoder.h.0.attn.{name}": torch.ones(1) for name in ("bias", "masked_bias")})
    edit_config(max_length=5)
    assert cli(*IMPORT, "--return-scale=50", "--target-return=-70")[0] == 0
    expected = their_episode(model, 5, 50, -70)
    assert np.abs(expected).max() > 2  # beyond the task's bounds, and still fed back unclipped
    np.testing.assert_allclose(our_episode("ours", None), expected, atol=1e-4)


def test_it_is_a_run_and_fine_tunes_with_cnt(cli, refused):
    logs = flat(list(play(gymnasium.make("Pendulum-v1", max_episode_steps=26))))
    save("logs.npz", logs | {"actions": logs["actions"] / 2})
    barely = {"data": "logs.npz", "env": "Pendulum-v1", "env_args.max_episode_steps": 26}
    barely |= {"steps": 1, "batch_size": 2, "optim.lr": 1e-12, "eval_episodes": 0, "cnt": True}
    labels = set()
    for seed in (0, 1):
        published(seed)
        np.savez("stats.npz", mean=logs["observations"].mean(0), std=logs["observations"].std(0))
        cli(*IMPORT, f"--out=runs/{seed}")
        dt_cnt.train_gym(barely | {"init_from": f"runs/{seed}", "out": f"tuned/{seed}"})
        labels.add(json.loads(Path(f"tuned/{seed}/config.json").read_text())["init_from"]["label"])
    assert len(labels) == 2  # or a report would pool runs that began from different models
    assert any("modulation" in name for name in load_file("tuned/1/model.safetensors"))
    np.testing.assert_allclose(our_episode("tuned/1", 99), our_episode("runs/1", 99), atol=1e-5)

    played = json.loads(cli("eval-rollout", "--seeds=2", "--json")[1])
    assert [row["score"] for row in json.loads(cli("runs", "--json")[1])["runs"]] == [
        None,
        played["targets"][0]["mean"],
    ]
    assert read_runs([Path("runs")]).records[0].score == played["targets"][0]["mean"]
    assert "Choose another --out" in refused("train-gym", "--env=Pendulum-v1", "--out=runs/1")
    assert "Choose another --out" in refused(*IMPORT, "--out=runs/1")
    assert "import-policy" in refused("eval-rollout", "theirs")


def test_a_task_with_no_published_target_return_needs_one(cli, refused):
    published()
    assert "Pass --target-return" in refused(*UNTARGETED)
    assert not Path("ours").exists()
    cli(*IMPORT)
    assert dt_cnt.load_policy("ours").default_target == -150


def test_from_the_hub(hub, cli, refused):
    expected = their_episode(published(), 3, 1000, 0)
    as_old_pickle()
    files = {path.name: path.read_bytes() for path in Path("theirs").iterdir()}
    hub.repos["someone/dt"] = files | {"modeling.py": b"never downloaded"}
    assert cli("import-policy", "someone/dt", *IMPORT[2:], "--context=3")[0] == 0
    np.testing.assert_allclose(our_episode("ours", 0), expected, atol=1e-5)
    assert not list(Path().rglob("*.py"))
    assert "import-policy" in refused("eval-rollout", "hf://someone/dt")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def edit_weights(**changes):
    weights = load_file("theirs/model.safetensors") | changes
    save_file({k: x for k, x in weights.items() if x is not None}, "theirs/model.safetensors")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: as_old_pickle(extra=MakesAFolder()), "holds more than tensors"),
        (lambda: edit_config(auto_map={"AutoModel": "own.Model"}), "code of its own"),
        (lambda: edit_config(model_type="gpt2"), "is no DecisionTransformerModel"),
        (lambda: edit_config(activation_function="gelu_new"), "activation_function is 'gelu_new'"),
        (lambda: edit_config(n_inner=16), "n_inner is 16"),
        (lambda: edit_config(layer_norm_epsilon=1e-3), "layer_norm_epsilon"),
        (lambda: edit_config(n_layer=1), "it has 'encoder.h.1."),
        (lambda: edit_config(hidden_size=16), "do not fit"),
        (lambda: edit_config(state_dim=11), "vectors of size 11"),
        (lambda: edit_weights(**{"embed_ln.bias": None}), "lacks 'embed_ln.bias'"),
        (lambda: edit_weights(**{"embed_ln.bias": torch.full((8,), torch.nan)}), "NaN"),
        (lambda: Path("theirs/model.safetensors").write_text("version https"), "git lfs pull"),
        (lambda: Path("theirs/model.safetensors").unlink(), "has no model.safetensors or"),
        (lambda: np.savez("stats.npz", MEAN, STD), "`mean` and `std`"),
        (lambda: np.savez("stats.npz", mean=MEAN[:2], std=STD[:2]), "a state has 3"),
        (lambda: np.savez("stats.npz", mean=MEAN, std=0 * STD), "above 0"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(spoil, message, refused):
    published()
    spoil()
    assert message in refused(*IMPORT)
    assert not Path("ours").exists()
    assert not Path("ran").exists()
