"""Policies that see through a camera: in training, in `act`, in rollouts and in the export."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_equal
from torch import nn

import dt_cnt
from dt_cnt.data.cameras import shrink
from dt_cnt.models.keypoints import POSITION_STD, KeypointEncoder, take_redrawing_loss
from examples.play_onnx import TYPES
from tests.data.filmed import CAMERA, TASKS, filmed, picture
from tests.data.logs import trained
from tests.gym import SHORT, TRAIN, trained_on


class Filmed(gymnasium.Env):
    """Shows the frames of `filmed`, and pays the first value of the action."""

    action_space = spaces.Box(-9, 9, (2,))

    def __init__(self, height=64):
        camera = spaces.Box(0, 255, picture(0, height).shape, np.uint8)
        self.observation_space = spaces.Dict(
            {"images.top": camera, "agent_pos": spaces.Box(0, 99, (2,))}
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = -1
        return self.step([0])[0], {}

    def step(self, action):
        self.steps += 1
        seen = {"images.top": picture(self.steps), "agent_pos": np.float32([self.steps, 1])}
        return seen, float(action[0]), self.steps == 4, False, {}


gymnasium.register("Filmed-v0", Filmed)
LIVELY = {
    "model.guess": False,
    "optim.lr": 0.02,
    "optim.warmup_targets": 0,
    "camera_size": 40,
    "execute": 1,
}
QUICK_TO_EXPORT = {"policy": "bc", "model.context": 1, "model.layers": 1}


def test_act_and_the_export_see_what_training_saw(cli):
    policy = trained(filmed(2, None, tasks=(0, 1)), **LIVELY, **QUICK_TO_EXPORT)
    stored = trained_on()[2].observations

    def act(seen, **changes):
        policy.reset(seed=0)
        return policy.act(seen | changes)

    row = {CAMERA: picture(8), "observation.state": [8, 1], "task": TASKS[0]}
    action = act(row)
    assert_equal(act({key: steps[0] for key, steps in stored.items()}), action)
    numbered = {CAMERA: picture(8), "observation.state": [8, 1], "task_index": 0}
    assert_equal(act(numbered), action)
    assert_equal(act(numbered, task_index=1), act(row, task=TASKS[1]))
    for change in {"task": TASKS[1]}, {CAMERA: picture(200)}:
        assert np.abs(act(row | change) - action).max() > 2e-4
    for change, said in [
        ({CAMERA: picture(8, 32)}, r"should be image \(64, 128, 3\)"),
        ({CAMERA: picture(8) / 255}, "should be uint8"),
        ({"task_index": 2}, "no task_index 2"),
    ]:
        with pytest.raises(dt_cnt.UserError, match=said):
            act(numbered | change)

    assert cli("export-policy", "run", "--out=a.onnx")[0] == 0
    session = onnxruntime.InferenceSession("a.onnx")
    about = json.loads(session.get_modelmeta().custom_metadata_map["dt_cnt"])
    given = {i.name: np.zeros(i.shape, TYPES[i.type[7:-1]]) for i in session.get_inputs()}
    frame = np.random.default_rng(0).integers(256, size=(64, 128, 3), dtype=np.uint8)
    given["observation/images.top"][...], given["observation/state"][...] = frame, [8, 1]
    given["observation/task"][...] = about["categories"]["observation/task"].index(TASKS[0])
    assert_allclose(session.run(None, given)[0], act(row | {CAMERA: frame}), atol=2e-5)


def test_an_environments_frames_are_shrunk_as_the_datas_are(cli, refused):
    data = filmed(3, None)
    result = dt_cnt.train_gym(
        SHORT | LIVELY | {"data": data, "env": "Filmed-v0", "out": "run", "data.holdout": 0}
    )
    policy, env, score = dt_cnt.load_policy("run"), dt_cnt.make_env("run"), 0
    policy.reset(seed=0)
    seen, done = env.reset(seed=0)[0], False
    while not done:
        seen["images.top"] = shrink(seen["images.top"][None], (20, 40))[0]
        seen, reward, done, _, _ = env.step(policy.act(seen))
        score += reward
    assert result["targets"][0]["returns"] == [pytest.approx(score)]
    message = refused(*TRAIN, "--data", data, "--env=Filmed-v0", "--env-args", "height=32")
    assert "is image (64, 128, 3), but the environment gives image (32, 128, 3)" in message
    assert "would ignore data.camera_size" in refused(
        "train-gym", "--data", trained_on().path, "--camera-size=20"
    )


def test_the_real_gr00t_sample_trains_from_its_one_camera(real_sample, cli, refused):
    data = "--data", real_sample.parent / "others/gr00t", "--out=run", "--transitions=300"
    line = refused(*TRAIN, *data).rpartition("pass: ")[2].split()
    assert line == ["--columns", "ignore=observation.images.egoview"]
    assert cli(*TRAIN, *data, *line, "--camera-size=32")[0] == 0
    observation = trained_on().spaces.observation
    assert str(observation.parts["images.ego_view"]) == "image (256, 256, 3)"
    assert observation.parts["task"].n == 5
    assert json.loads(Path("run/config.json").read_text())["settings"]["preset"] == "demos"


def spots(count, height, width, radius):
    """Return grey pictures with one bright spot each, and the spots' (x, y) in keypoints' units."""
    places = (2 * torch.rand(count, 2, generator=torch.Generator().manual_seed(0)) - 1) * 0.3
    xs, ys = ((torch.arange(n) + 0.5 - n / 2) / (width / 2) for n in (width, height))
    squares = (xs - places[:, :1, None]) ** 2 + (ys[:, None] - places[:, 1:, None]) ** 2
    return (250 * (1 - squares / radius**2)).clamp(min=0).byte(), places


@pytest.mark.parametrize("training", [False, True])
def test_a_keypoint_is_where_its_spot_is_however_the_picture_was_moved(training):
    pictures, places = spots(20, 64, 96, 0.7)  # the softmax of a parabola is a Gaussian
    encoder = KeypointEncoder((64, 96), (1, 1, 1), 1, 2, None, 0).train(training)
    encoder.convs = nn.Sequential(nn.AvgPool2d(4), nn.Conv2d(1, 1, 1))  # the heat is the brightness
    nn.init.constant_(encoder.convs[1].weight, 4)
    encoder.linear = nn.Identity()
    torch.manual_seed(0)
    assert_allclose(encoder(pictures).detach() * POSITION_STD, places, atol=0.01)


def test_redrawing_alone_teaches_the_keypoints_to_follow_what_moves():
    pictures, places = spots(32, 32, 48, 0.2)
    torch.manual_seed(0)
    moments = pictures.float().mean(0), pictures.float().std(0)
    encoder = KeypointEncoder((32, 48), (4, 4, 4), 2, 2, moments, 0)
    optimiser = torch.optim.Adam(encoder.parameters(), 0.03)
    for _ in range(60):
        encoder(pictures)
        optimiser.zero_grad()
        take_redrawing_loss(encoder).mean().backward()
        optimiser.step()
    assert take_redrawing_loss(encoder) is None
    points = encoder.eval().keypoints(floats := pictures.float().requires_grad_())
    assert (points - places[:, None]).norm(dim=-1).mean(0).min() < 0.06  # the centre is 0.23 away
    assert torch.autograd.grad(points.sum(), floats)[0].any()
    program = torch.onnx.export(encoder, (pictures,), input_names=["x"], verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    [features] = session.run(None, {"x": pictures.numpy()})
    assert_allclose(features, encoder(pictures).detach(), atol=1e-4)


@pytest.mark.parametrize("shape", [(9, 30), (20, 12, 1), (3, 20, 12)])
def test_any_image_may_be_read_as_keypoints(shape):
    images = np.random.default_rng(0).integers(256, size=(6, *shape), dtype=np.uint8)
    dt_cnt.write_store("x.h5", [(images, np.linspace(0, 1, 6)[:, None])])
    policy = trained("x.h5", **{"model.keypoints": 3})
    assert 0 <= policy.act(images[0]) <= 1
    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])["redrawing_loss"] > 0
