"""The generated tasks, against solvers that see only the pixels."""

import itertools
import math
from collections import Counter
from fractions import Fraction

import cv2
import numpy as np
import pytest

from dt_cnt import UserError
from dt_cnt.vision import clevr, shapes


def read_scene(image):
    """Return each colour's centre and shape."""
    objects = []
    for colour in clevr.COLOURS.values():
        ys, xs = (image.transpose(1, 2, 0) == colour).all(-1).nonzero()
        shape = {121: "square", 81: "circle"}[len(xs)]  # any overlap would hide pixels
        objects.append(((int(xs.mean()), int(ys.mean())), shape))
    return objects


def largest_angle(*corners):
    short, middle, long = sorted(math.dist(*pair) for pair in itertools.combinations(corners, 2))
    cosine = (short**2 + middle**2 - long**2) / (2 * short * middle)
    return round(math.degrees(math.acos(max(cosine, -1))), 6)


def solve(objects, question):
    first, kind, subtype = (question[a:b].argmax() for a, b in ((0, 6), (12, 15), (15, 18)))
    (a, shape), yes = objects[first], {True: "yes", False: "no"}
    others = [one for one in objects if one[0] != a]
    if kind == 0:
        return [shape, yes[a[0] <= 37], yes[a[1] <= 37]][subtype]
    if kind == 1:
        others.sort(key=lambda one: math.dist(one[0], a))
        return [others[0][1], others[-1][1], str([s for _, s in others].count(shape))][subtype]
    b = objects[question[6:12].argmax()][0]
    points = [p for p, _ in others if p != b]
    assert len(points) == 4
    if subtype == 0:
        spans = [range(min(pair), max(pair) + 1) for pair in zip(a, b, strict=True)]
        return str(sum(x in spans[0] and y in spans[1] for x, y in points))
    if subtype == 2:
        return str(sum(largest_angle(a, b, p) >= 90 for p in points))
    if a[0] == b[0]:
        return yes[any(x == a[0] for x, _ in points)]
    slope = Fraction(b[1] - a[1], b[0] - a[0])
    return yes[any(abs(a[1] + slope * (x - a[0]) - y) <= 12 for x, y in points)]


def test_sort_of_clevrs_answers_are_those_of_a_brute_force_solver():
    rng = np.random.default_rng(0)
    scenes = clevr.make_scenes(300, rng)
    questions, answers = clevr.ask(scenes, rng)
    assert (questions[..., 12:15].sum(1) == 10).all()
    assert set(answers.ravel()) == set(range(10))
    for image, asked, answered in zip(clevr.render(scenes), questions, answers, strict=True):
        objects = read_scene(image)
        assert [solve(objects, q) for q in asked] == [clevr.ANSWERS[a] for a in answered]


def test_the_guess_from_the_question_alone_is_its_commonest_answer():
    left, box = clevr.parse_question("left red"), clevr.parse_question(" Box RED gray")
    assert box.nonzero()[0].tolist() == [0, 10, 14, 15]
    known = np.stack([left, box, left, left, box, box]), np.array([0, 5, 1, 1, 5, 4])
    assert clevr.guess(*known, np.stack([box, left])).tolist() == [5, 1]


@pytest.mark.parametrize("text", ["", "box red", "left red blue", "box red red", "nerest red"])
def test_bad_questions(text):
    with pytest.raises(UserError, match="question"):
        clevr.parse_question(text)


def test_the_shapes_labels_can_be_read_back_from_the_pixels():
    images, labels = shapes.generate(400, np.random.default_rng(0))
    assert set(Counter(map(tuple, labels)).values()) == {100}
    right = 0
    for [image], (four_sides, equal) in zip(images, labels, strict=True):
        centres = cv2.connectedComponentsWithStats(cv2.dilate(image, np.ones((3, 3))))[3][1:]
        gaps = sorted(math.dist(*pair) for pair in itertools.combinations(centres, 2))
        sides = gaps[: len(centres)]
        right += (len(centres), sides[-1] / sides[0] < 1.2) == (3 + four_sides, equal)
    assert right >= 0.96 * len(images)


@pytest.mark.parametrize("kind", range(4))
def test_the_margin_holds_and_size_and_place_are_the_same_in_each_class(kind):
    points = shapes.corners(kind, 20_000, np.random.default_rng(kind))
    sides = np.abs(points - np.roll(points, 1, axis=1))
    ratio = sides.max(1) / sides.min(1)
    assert [ratio.min(), ratio.max()] == pytest.approx([1, 1] if kind % 2 else [1.3, 2], abs=0.01)
    if kind >= 2:
        np.testing.assert_allclose(
            abs(points[:, 0] - points[:, 2]), abs(points[:, 1] - points[:, 3])
        )
    size, centre = points.std(1), points.mean(1)
    assert np.quantile(size, [0, 0.25, 0.5, 1]) == pytest.approx([10, 12, 14, 18], abs=0.1)
    assert [centre.real.mean(), centre.imag.std()] == pytest.approx([31.5, 5.9], abs=0.15)


@pytest.mark.parametrize("kind", [0, 2])
def test_hard_shapes_have_the_narrow_margin(kind):
    points = shapes.corners(kind, 500, np.random.default_rng(0), "hard-shapes")
    sides = np.abs(points - np.roll(points, 1, axis=1))
    ratios = sides.max(1) / sides.min(1)
    assert [ratios.min(), ratios.max()] == pytest.approx([1.05, 1.35], abs=0.01)
