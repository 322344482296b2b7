"""The object encoder, on drawn frames whose objects are known, and in the emulator."""

import numpy as np
import pytest
import torch
from scipy.ndimage import binary_dilation

from dt_cnt.data.atari.emulation import Emulation
from dt_cnt.envs.atari.emulator import AtariEnv
from dt_cnt.models import object_masks
from dt_cnt.models.fast import memo
from dt_cnt.models.object_encoder import ObjectEncoder
from dt_cnt.models.object_finder import OBJECTS, ObjectFinder, background

SCENERY = torch.randint(20, 60, (84, 84), generator=torch.Generator().manual_seed(0)).byte()


def frame(*boxes):
    """Each box is (top, left, height, width, contrast)."""
    drawn = SCENERY.clone()
    for top, left, height, width, contrast in boxes:
        drawn[top : top + height, left : left + width] += contrast
    return drawn


def fitted(finder):
    finder.fit(*background(torch.stack([SCENERY] * 3)))
    return finder


def scene_of(before, now):
    return fitted(ObjectFinder())(torch.stack([before, now])[None])


@pytest.mark.parametrize("seed", range(5))
def test_centres_and_velocities_are_those_that_were_drawn(seed):
    rng = np.random.default_rng(seed)
    corners = np.array([[8, 8], [8, 60], [40, 30], [66, 62]]) + rng.integers(8, size=(4, 2))
    sizes, moves = rng.integers(2, 5, (4, 2)), rng.integers(-1, 2, (4, 2))
    before, now = (
        frame(*((*at, *size, 120) for at, size in zip(places, sizes, strict=True)))
        for places in (corners - moves, corners)
    )
    scene = scene_of(before, now)
    assert scene.present[0].tolist() == [True] * 4 + [False] * (OBJECTS - 4)
    centres = corners + (sizes - 1) / 2
    nearest = torch.cdist(torch.tensor(centres).float(), scene.centres[0, :4]).argmin(1)
    np.testing.assert_allclose(scene.centres[0, nearest], centres, atol=0.02)
    np.testing.assert_allclose(scene.velocities[0, nearest], moves, atol=0.03)


@pytest.mark.parametrize("corner", [(0, 0), (0, 82), (82, 0), (82, 82)])
def test_an_object_in_a_corner_keeps_its_place(corner):
    scene = scene_of(SCENERY, frame((*corner, 2, 2, 150)))
    np.testing.assert_allclose(scene.centres[0, 0], np.add(corner, 0.5), atol=0.06)


def test_the_coarse_map_is_the_mean_difference_from_the_background():
    now = frame((10, 20, 30, 7, 90))
    expected = torch.nn.functional.avg_pool2d((now.float() - SCENERY)[None], 4)
    torch.testing.assert_close(scene_of(now, now).coarse_map, expected)


def test_it_finds_pongs_ball_where_the_consoles_memory_says():
    env, frames, balls = AtariEnv("Pong", Emulation(max_pool=False)), [], []
    env.reset(seed=0)
    for _ in range(120):
        frames.append(env.step(0)[0])
        balls.append(env.ale.getRAM()[[54, 49]].astype(float))
    frames, balls = torch.tensor(np.array(frames)), np.array(balls)[1:]
    finder = ObjectFinder()
    finder.fit(*background(frames))
    scene = finder(frames.unfold(0, 2, 1).movedim(-1, 1))
    in_midfield = (np.abs(balls - (125, 128)) < (70, 45)).all(1)
    on_screen = (balls - (12.5, 48.5)) * (84 / 210, 84 / 160) - 0.5
    gaps = (scene.centres - torch.tensor(on_screen)[:, None]).norm(dim=-1)
    assert in_midfield.sum() > 20
    assert gaps.where(scene.present, 99).amin(1)[in_midfield].max() < 1.5


def test_a_frames_features_do_not_depend_on_its_batch_and_an_empty_frame_has_some():
    torch.manual_seed(0)
    encoder = ObjectEncoder(8)
    fitted(encoder.finder)
    frames = [SCENERY, SCENERY, *(frame((i, 70 - i, 3, 5, 80)) for i in range(70))]
    stacks = torch.stack(frames).unfold(0, 2, 1).movedim(-1, 1)
    together = encoder(stacks[None])[0]
    assert together.isfinite().all()
    for i in (0, 1, 70):
        torch.testing.assert_close(together[i], encoder(stacks[i : i + 1])[0])
    assert not torch.allclose(together[1], together[70], atol=1e-3)


def test_a_ball_beside_a_moving_paddle_is_an_object_of_its_own():
    before = frame((76, 30, 2, 9, 100), (68, 36, 2, 1, 100))
    scene = scene_of(before, frame((76, 33, 2, 9, 100), (72, 38, 2, 1, 100)))
    order = scene.centres[scene.present][:, 0].argsort()
    assert scene.centres[scene.present][order].tolist() == [[72.5, 38], [76.5, 37]]
    assert scene.velocities[scene.present][order][0].tolist() == [4, 2]


@pytest.mark.parametrize("seed", range(3))
def test_the_flood_fill_equals_scipys(seed):
    rng = np.random.default_rng(seed)
    weights, seeds = (
        rng.integers(9, size=(11, 13)) * (rng.random((11, 13)) < 0.45),
        np.zeros((11, 13)),
    )
    seeds[4:7, 5:8] = 1
    expected = binary_dilation(seeds * weights, np.ones((3, 3)), object_masks.REACH, weights > 0)
    weights, seeds = torch.tensor(weights).float(), torch.tensor(seeds).float()
    piece = object_masks.connected(object_masks.packed(weights), object_masks.packed(seeds))
    np.testing.assert_array_equal(object_masks.masked(weights, piece), expected * weights.numpy())


def test_validation_finds_each_frames_objects_only_once(monkeypatch):
    monkeypatch.setattr("dt_cnt.models.object_finder._measured", memo.Memo())
    frames = torch.stack([frame((i, 70 - i, 3, 5, 80)) for i in range(70)])
    pairs, finder = frames.unfold(0, 2, 1).movedim(-1, 1), ObjectFinder().eval()
    expected = ObjectFinder(False)(pairs)
    finder(pairs)
    monkeypatch.setattr(finder, "_measure", None)
    torch.testing.assert_close(finder(pairs), expected, atol=0, rtol=0)


def test_remembered_objects_equal_new_ones_even_after_the_background_changes(monkeypatch):
    monkeypatch.setattr(memo, "CAPACITY", 5)
    monkeypatch.setattr("dt_cnt.models.object_finder._measured", memo.Memo())
    frames = torch.stack([frame((5 * i, 70 - i, 3, 5, 80)) for i in range(9)])
    pairs, fast, plain = frames.unfold(0, 2, 1).movedim(-1, 1), ObjectFinder(), ObjectFinder(False)
    for rows in [0, 1, 1], [1, 2, 0], range(8), [7, 0]:
        torch.testing.assert_close(
            fast(pairs[list(rows)]), plain(pairs[list(rows)]), atol=0, rtol=0
        )
    torch.testing.assert_close(fitted(fast)(pairs), fitted(plain)(pairs), atol=0, rtol=0)
