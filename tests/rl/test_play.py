import json
import shutil

import cv2
import numpy as np
import pytest
import torch
from ale_py import ALEInterface, roms
from gymnasium.utils.env_checker import check_env
from torch.testing import assert_close

import dt_cnt
from dt_cnt.agent import load_agent
from dt_cnt.cnt.noise import Hint
from dt_cnt.data.atari.emulation import Emulation
from dt_cnt.envs.atari.emulator import AtariEnv
from dt_cnt.envs.atari.published import human_normalised
from dt_cnt.envs.spec import AtariEnvSpec
from dt_cnt.evaluation import rollout
from dt_cnt.evaluation.eval_config import env_overrides, eval_config_for
from dt_cnt.evaluation.policy import BatchedPolicy, rollout_generator

CLIPPED = AtariEnvSpec(game="Breakout", rewards_clipped=True)


@pytest.fixture
def agent(trained):
    agent = load_agent(trained, torch.device("cpu"))
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in agent.model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return agent


def test_the_same_history_gives_the_same_logits_in_training_and_in_play(agent, store_path):
    store = dt_cnt.open_store(store_path)
    episode, windows = store[3], dt_cnt.Windows(store, 5, [3])
    histories = BatchedPolicy(
        agent,
        eval_config_for(agent.card, env_overrides("data")),
        [store.returns[3]],
        [rollout_generator(0)],
    )
    noise = []
    for step in range(len(episode)):
        reward = episode.rewards[step - 1 : step] if step else np.zeros(1)
        played = histories.observe(episode.frames[step : step + 1], reward)
        histories.last = torch.tensor([episode.actions[step].item()])
        noise.append(histories.state["noise"][0, -1].clone())
        first = max(step - 4, 0)
        y = torch.stack(noise[first:] + [torch.zeros(4)] * (4 - step + first))
        batched = agent.model(*windows.gather([first])[:4], Hint(torch.ones(1, 5), y[None]))
        assert_close(played, batched[:, step - first].softmax(-1), atol=1e-5, rtol=1e-4)


def test_frames_are_those_of_a_plain_loop_over_the_emulator():
    env, ale = AtariEnv("Qbert", Emulation(sticky=0)), ALEInterface()
    ale.setFloat("repeat_action_probability", 0)
    ale.loadROM(str(roms.get_rom_path("qbert")))
    ale.reset_game()
    frame, screens, score = env.reset(seed=0)[0], [ale.getScreenGrayscale()], 0
    for action in np.random.default_rng(0).choice([0, 3, 5], 100):
        pooled = np.max(screens[-2:], axis=0)
        np.testing.assert_array_equal(
            frame, cv2.resize(pooled, (84, 84), interpolation=cv2.INTER_AREA)
        )
        frame, reward, *_ = env.step(action)
        score += reward
        for _ in range(4):
            reward -= ale.act(ale.getMinimalActionSet()[action])
            screens.append(ale.getScreenGrayscale())
        assert reward == 0
    assert score >= 25  # raw, not clipped


def test_make_env_is_a_gymnasium_environment(trained):
    env = dt_cnt.make_env(trained)
    check_env(env, skip_render_check=True)
    assert env.action_space.n == 4


def test_the_protocols(agent):
    card = agent.card.model_copy(update={"source": "dqn-replay", "environment": CLIPPED})
    data, published = (eval_config_for(card, env_overrides(name)) for name in ("data", "published"))
    assert (data.environment.protocol.sticky, data.environment.protocol.noop_max) == (0.25, 0)
    assert data.options.clip_rewards
    assert published.environment.protocol.sticky == 0
    assert published.environment.protocol.noop_max == 29
    assert (published.default_target, published.options.clip_rewards) == (90, False)
    collected = eval_config_for(
        card.model_copy(update={"source": "collected"}), env_overrides("published")
    )
    assert collected.default_target == card.default_target
    assert collected.options.clip_rewards
    assert human_normalised("Breakout", 76.9) == pytest.approx(267.5)


@pytest.mark.parametrize(
    ("clip", "clamp", "left"), [(True, True, 9), (False, False, -15), (False, True, 0)]
)
def test_the_target_falls_in_the_protocols_unit(clip, clamp, left, agent):
    chosen = agent.card.eval.model_copy(update={"clamp_target": clamp})
    agent.card = agent.card.model_copy(update={"eval": chosen})
    game = CLIPPED if clip else agent.card.environment
    config = eval_config_for(
        agent.card.model_copy(update={"environment": game}), env_overrides("data")
    )
    histories = BatchedPolicy(agent, config, [10], [rollout_generator(0)])
    for reward in (0.0, 25.0):
        histories.act(np.zeros((1, 84, 84), np.uint8), np.array([reward]))
    assert histories.state["returns"][:, -2:].tolist() == [[10, left]]


def test_actions_are_sampled_from_the_softmax(agent):
    agent.card = agent.card.model_copy(
        update={"eval": agent.card.eval.model_copy(update={"temperature": 1})}
    )
    histories = BatchedPolicy(
        agent,
        eval_config_for(agent.card, env_overrides("data")),
        [0],
        [rollout_generator(0)] * 8000,
    )
    chances = torch.tensor([0.1, 0.6, 0.0, 0.3])
    counts = np.bincount(histories.sample(chances.expand(8000, 4)))
    assert counts / 8000 == pytest.approx(chances, abs=0.02)


def test_seeds_differ_and_a_seeds_game_is_the_same_alone_in_a_batch_and_in_ones_own_loop(
    trained, cli
):
    def games(*options):
        [row] = json.loads(cli("eval-rollout", trained, "--json", *options)[1])["targets"]
        return list(zip(row["returns"], row["steps"], strict=True))

    together = games("--seeds", 4)
    assert len(set(together)) == 4
    assert games("--seeds", 2, "--first-seed", 2, "--num-envs", 1) == together[2:]
    policy, env = dt_cnt.load_policy(trained), dt_cnt.make_env(trained)
    policy.reset(seed=1)
    frame, rewards, terminated = env.reset(seed=1)[0], [0], False
    while not terminated:
        frame, reward, terminated, _, _ = env.step(policy.act(frame, rewards[-1]))
        rewards.append(reward)
    assert (sum(rewards), len(rewards) - 1) == together[1]


def test_a_policy_that_never_serves_is_cut_at_the_step_limit(agent):
    agent.model.head.register_forward_hook(lambda *call: call[2] + torch.tensor([1e6, 0, 0, 0]))
    config = eval_config_for(agent.card, env_overrides("data", max_steps=300))
    [row] = rollout.roll_out(agent, config, [0])[0]["targets"]
    assert (row["returns"], row["steps"], row["cut"]) == ([0], [300], [True])


def test_the_report_of_the_latest_run_is_printed_and_kept(trained, cli):
    run = shutil.copytree(trained, "runs/mine", ignore=shutil.ignore_patterns("evals"))
    options = "--seeds=2", "--max-steps=9", "--target-return", 36, -2, "--protocol=published"
    report = json.loads(cli("eval-rollout", "--json", *options)[1])
    assert (report["game"], report["emulator"]["sticky"]) == ("Breakout", 0)
    assert [row["target_return"] for row in report["targets"]] == [36, -2]
    assert "human %" in cli("eval-rollout", *options)[1]
    kept = [json.loads(path.read_text()) for path in dt_cnt.runs.Run(run).evals.iterdir()]
    assert kept == [{"format_version": 10, **report}] * 2


def test_the_model_file_alone_is_enough_and_damage_is_named(trained, cli, refused, tmp_path):
    alone = tmp_path / "alone.safetensors"
    shutil.copy(trained / "model.safetensors", alone)
    assert cli("eval-rollout", alone, "--seeds=1", "--max-steps=3")[0] == 0
    alone.write_bytes(alone.read_bytes()[:-99])
    assert "alone.safetensors is damaged" in refused("eval-rollout", alone)


def test_misuse_of_a_policy_is_explained(trained):
    policy = dt_cnt.load_policy(trained)
    with pytest.raises(dt_cnt.UserError, match="reset"):
        policy.act(np.zeros((84, 84), np.uint8), 0)
    policy.reset(5)
    with pytest.raises(dt_cnt.UserError, match="84x84 uint8"):
        policy.act(np.zeros((210, 160, 3), np.uint8), 0)
