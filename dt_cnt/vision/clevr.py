"""Sort-of-CLEVR: six coloured objects, and questions about one, two or three of them."""

from typing import NamedTuple

import numpy as np

from dt_cnt.errors import UserError, suggestion

SIZE, HALF = 75, 5  # an image's side, and half of an object's side, in pixels
COLOURS = {
    "red": (255, 0, 0),
    "green": (0, 255, 0),
    "blue": (0, 0, 255),
    "orange": (255, 156, 0),
    "grey": (128, 128, 128),
    "yellow": (255, 255, 0),
}
TYPES = ("unary", "binary", "ternary")
# Each type of question has three kinds. docs/vision.md says what each one asks.
KINDS = ("shape", "left", "top", "nearest", "farthest", "alike", "box", "line", "obtuse")
ANSWERS = ("yes", "no", "square", "circle", "0", "1", "2", "3", "4", "5")
YES, NO, SQUARE, CIRCLE, ZERO = range(5)
QUESTION_SIZE = 18  # one-hot: colour A (6), colour B (6), type (3), subtype (3)
PER_TYPE = 10  # questions of each type about each image
LINE_PIXELS = 12
OBJECTS = len(COLOURS)


class Scenes(NamedTuple):
    centres: np.ndarray  # (N, 6, 2) x and y, by colour
    circles: np.ndarray  # (N, 6) bool; the others are squares


def make_scenes(count: int, rng: np.random.Generator) -> Scenes:
    """Place objects that do not overlap, and that have no tie for nearest or farthest neighbour."""
    accepted = np.empty((0, OBJECTS, 2), int)
    while len(accepted) < count:
        centres = rng.integers(HALF, SIZE - HALF, (min(4 * count, 50_000), OBJECTS, 2))
        gaps = centres[:, :, None] - centres[:, None]
        apart = (np.abs(gaps).max(-1) > 2 * HALF) | np.eye(OBJECTS, dtype=bool)
        ranked = np.sort((gaps**2).sum(-1), axis=-1)
        untied = (ranked[..., 1] < ranked[..., 2]) & (ranked[..., -2] < ranked[..., -1])
        accepted = np.concatenate([accepted, centres[apart.all((1, 2)) & untied.all(1)]])
    return Scenes(accepted[:count], rng.random((count, OBJECTS)) < 0.5)


def render(scenes: Scenes) -> np.ndarray:
    images = np.full((len(scenes.centres), 3, SIZE, SIZE), 255, np.uint8)
    dy, dx = np.mgrid[-HALF : HALF + 1, -HALF : HALF + 1].reshape(2, -1)
    for index, colour in enumerate(COLOURS.values()):
        covered = ~scenes.circles[:, index, None] | (dx**2 + dy**2 <= HALF**2)
        image, pixel = covered.nonzero()
        x, y = scenes.centres[image, index].T
        images[image, :, y + dy[pixel], x + dx[pixel]] = colour
    return images


def encode(kind: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return questions (N, 18). Only ternary ones have a second colour."""
    colour, three = np.eye(OBJECTS, dtype=np.uint8), np.eye(3, dtype=np.uint8)
    other = colour[second] * (kind >= KINDS.index("box"))[:, None]
    return np.concatenate([colour[first], other, three[kind // 3], three[kind % 3]], axis=1)


def _answers(scenes: Scenes, kind: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Answer one question about each scene. Integer arithmetic keeps the answers exact."""
    rows, (centres, circles) = np.arange(len(kind)), scenes
    a, b = centres[rows, first][:, None], centres[rows, second][:, None]  # (N, 1, 2)
    not_a = np.arange(OBJECTS) != first[:, None]
    others = not_a & (np.arange(OBJECTS) != second[:, None])
    from_a, from_b, ab = centres - a, centres - b, b - a
    distances = (from_a**2).sum(-1)
    in_box = (from_a * from_b <= 0).all(-1)
    cross = from_a[..., 1] * ab[..., 0] - from_a[..., 0] * ab[..., 1]
    near_line = np.abs(cross) <= LINE_PIXELS * np.abs(ab[..., 0])
    # An angle of the triangle (a, b, other) is at least 90 degrees if its dot product is <= 0.
    dot_products = np.stack([from_a * ab, from_b * -ab, from_a * from_b]).sum(-1)
    by_kind = [
        SQUARE + circles[rows, first],
        np.where(a[:, 0, 0] < SIZE / 2, YES, NO),
        np.where(a[:, 0, 1] < SIZE / 2, YES, NO),
        SQUARE + circles[rows, distances.argsort(1)[:, 1]],
        SQUARE + circles[rows, distances.argmax(1)],
        ZERO + ((circles == circles[rows, first][:, None]) & not_a).sum(1),
        ZERO + (in_box & others).sum(1),
        np.where((near_line & others).any(1), YES, NO),
        ZERO + ((dot_products <= 0).any(0) & others).sum(1),
    ]
    return np.asarray(np.stack(by_kind)[kind, rows])


def ask(scenes: Scenes, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return 30 questions (N, 30, 18) about each scene, and their answers (N, 30)."""
    count, questions, answers = len(scenes.centres), [], []
    for question_type in np.arange(len(TYPES)).repeat(PER_TYPE):
        kind = 3 * question_type + rng.integers(3, size=count)
        first = rng.integers(OBJECTS, size=count)
        second = (first + rng.integers(1, OBJECTS, size=count)) % OBJECTS
        questions.append(encode(kind, first, second))
        answers.append(_answers(scenes, kind, first, second))
    return np.stack(questions, axis=1), np.stack(answers, axis=1)


def question_types(questions: np.ndarray) -> np.ndarray:
    return np.asarray(questions[:, 2 * OBJECTS : 2 * OBJECTS + len(TYPES)].argmax(1))


def guess(questions: np.ndarray, answers: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """Answer the questions `asked` with each one's commonest answer in the training set."""
    bits = 1 << np.arange(QUESTION_SIZE)
    counts = np.zeros((1 << QUESTION_SIZE, len(ANSWERS)), int)
    np.add.at(counts, (questions @ bits, answers), 1)
    return np.asarray(counts[asked @ bits].argmax(1))


def parse_question(text: str) -> np.ndarray:
    """Turn words such as "nearest red" or "box red blue" into a question (18,)."""
    words = text.lower().replace("gray", "grey").split()
    for word, known in zip(words, (KINDS, COLOURS, COLOURS), strict=False):
        if word not in known:
            advice = suggestion(word, known) or f" Choose from {', '.join(known)}."
            raise UserError(f"Unknown word {word!r} in the question.{advice}")
    length = 3 if words and words[0] in KINDS[6:] else 2
    if len(words) != length or len(set(words)) != length:
        raise UserError(
            f"A question is one of {', '.join(KINDS[:6])} and a colour, or one of "
            f"{', '.join(KINDS[6:])} and two different colours; not {text!r}."
        )
    numbers = KINDS.index(words[0]), *(list(COLOURS).index(words[i]) for i in (1, -1))
    return np.asarray(encode(*(np.array([number]) for number in numbers))[0])
