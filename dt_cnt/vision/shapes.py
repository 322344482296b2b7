"""The shapes task: clusters of points at the corners of a triangle or a rectangle."""

import numpy as np

SIZE = 64
HEADS = ("four sides", "equal sides")
CLASSES = ("unequal triangle", "equilateral triangle", "rectangle", "square")
# The range of longest side / shortest side in an unequal shape. Nearer to 1 is harder.
UNEQUAL = {"shapes": (1.3, 2.0), "hard-shapes": (1.05, 1.35)}
MIN_ANGLE = np.radians(25)
RADIUS = (10.0, 18.0)  # root mean square distance of the corners from their centre, in pixels
POINTS, STD, REACH = 8, 0.8, 2.0  # a cluster's points, and their std and largest offset in pixels


def _triangles(count: int, rng: np.random.Generator, task: str) -> np.ndarray:
    accepted = np.empty((0, 3), complex)
    while len(accepted) < count:
        longest = rng.uniform(*UNEQUAL[task], count)
        middle = rng.uniform(1, longest)
        angle = np.arccos((longest**2 + middle**2 - 1) / (2 * longest * middle))  # the smallest
        apex = middle * np.exp(1j * angle * rng.choice([-1, 1], count))
        triangles = np.stack([0 * apex, longest, apex], 1)  # corners as complex numbers
        accepted = np.concatenate([accepted, triangles[angle >= MIN_ANGLE]])
    return accepted[:count]


def corners(kind: int, count: int, rng: np.random.Generator, task: str = "shapes") -> np.ndarray:
    """Return the corners (count, 3 or 4), as x + iy, of shapes of the class CLASSES[kind].

    Size, place and rotation are drawn in the same way for each class.
    """
    if kind == 0:
        points = _triangles(count, rng, task)
    elif kind == 1:
        points = np.tile(np.exp(2j * np.pi * np.arange(3) / 3), (count, 1))
    else:
        length = rng.uniform(*UNEQUAL[task], (count, 1)) if kind == 2 else np.ones((count, 1))
        points = length * np.array([0, 1, 1, 0]) + 1j * np.array([0, 0, 1, 1])
    points = points - points.mean(1, keepdims=True)
    radius = rng.uniform(*RADIUS, (count, 1))
    points *= radius / np.sqrt((np.abs(points) ** 2).mean(1, keepdims=True))
    points *= np.exp(2j * np.pi * rng.random((count, 1)))
    middle = (SIZE - 1) / 2
    room = middle - REACH - np.sqrt(2) * radius  # no corner of any class lies further out
    x, y = middle + room * rng.uniform(-1, 1, (2, count, 1))
    return np.asarray(points + x + 1j * y)


def generate(
    count: int, rng: np.random.Generator, task: str = "shapes"
) -> tuple[np.ndarray, np.ndarray]:
    """Return images (count, 1, 64, 64) and labels (count, 2), one for each of the HEADS."""
    kinds = rng.permutation(count) % len(CLASSES)
    images = np.zeros((count, 1, SIZE, SIZE), np.uint8)
    for kind in range(len(CLASSES)):
        chosen = np.flatnonzero(kinds == kind)
        centres = corners(kind, len(chosen), rng, task).repeat(POINTS, axis=1)
        scatter = rng.normal(0, STD, (2, *centres.shape)).clip(-REACH, REACH)
        x, y = (np.stack([centres.real, centres.imag]) + scatter).round().astype(int)
        images[chosen[:, None], 0, y, x] = 255
    return images, np.stack([kinds // 2, kinds % 2], axis=1)
