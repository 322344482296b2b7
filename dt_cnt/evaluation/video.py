"""Films of games that were played, made by repeating their actions in the environment."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dt_cnt.errors import UserError
from dt_cnt.evaluation.eval_config import EvalConfig
from dt_cnt.evaluation.policy import as_reward
from dt_cnt.evaluation.rollout import Game
from dt_cnt.files import atomic
from dt_cnt.progress import Progress

FORMATS = (".mp4", ".gif")
MAX_PANELS = 8
CAPTION_HEIGHT, GAP = 28, 4
FPS = 15  # a frame a step, for an environment that does not say its own speed
MAX_GIF_FPS = 50  # viewers slow a faster one down
Film = Callable[[], Iterator[Image.Image]]


def check_path(path: Path, targets: int) -> None:
    """Refuse before the games are played what could not be written after them."""
    if path.suffix.lower() not in FORMATS or path.is_dir():
        raise UserError(f"--video takes a file that ends in .mp4 or .gif, not {path}.")
    if targets > MAX_PANELS:
        raise UserError(f"--video shows at most {MAX_PANELS} target returns side by side.")
    path.parent.mkdir(parents=True, exist_ok=True)


def replay(rules: EvalConfig, game: Game) -> Iterator[tuple[np.ndarray, float, float]]:
    """Yield each screen, with the score and the remaining target."""
    with rules.make_env(render=True) as env:
        env.reset(seed=game.seed)
        score = 0.0
        for action, remaining in game.moves:
            yield env.render(), score, remaining
            reward = as_reward(env.step(action)[1], "The environment's")
            score = max(score, reward) if rules.score == "max" else score + reward
        yield env.render(), score, game.moves[-1][1]


def check_rendering(rules: EvalConfig) -> None:
    try:
        with rules.make_env(render=True) as env:
            env.reset(seed=0)
            shape = np.shape(env.render())
    except UserError:
        raise
    except Exception as error:  # each environment has its own
        raise UserError(
            f"--video: the environment cannot draw: {' '.join(str(error).split())}"
        ) from None
    if len(shape) != 3:
        raise UserError("--video: the environment does not draw in the mode rgb_array.")


def _pictures(rules: EvalConfig, games: Sequence[Game]) -> Iterator[Image.Image]:
    """Put the games side by side. One that has ended keeps its last screen."""
    font = ImageFont.load_default_imagefont()
    shown: dict[int, tuple[np.ndarray, float, float]] = {}
    for steps in itertools.zip_longest(*(replay(rules, game) for game in games)):
        shown |= {place: step for place, step in enumerate(steps) if step}
        height, width, _ = shown[0][0].shape
        picture = Image.new("RGB", (len(games) * (width + GAP) - GAP, height + CAPTION_HEIGHT))
        for place, (screen, score, target) in shown.items():
            left = place * (width + GAP)
            picture.paste(Image.fromarray(screen), (left, CAPTION_HEIGHT))
            asked = games[place].target
            caption = f"score {score:g}" + (
                "" if asked is None else f"\nto go {target:g} of {asked:g}"
            )
            ImageDraw.Draw(picture).text((left + 8, 2), caption, "white", font, spacing=1)
        yield picture


def _doubled(film: Film) -> Iterator[av.VideoFrame]:
    for picture in film():  # so that the codec's halved colour resolution loses nothing
        pixels = np.asarray(picture).repeat(2, axis=0).repeat(2, axis=1)
        yield av.VideoFrame.from_ndarray(pixels, "rgb24")


def _indexed(film: Film) -> Iterator[av.VideoFrame]:
    """Use one palette throughout, so that a GIF stores only what moves. Atari has 128 colours."""

    def packed(picture: Image.Image) -> np.ndarray:
        return np.asarray(picture.convert("RGBA")).view("<u4")[..., 0]

    colours = np.unique(np.concatenate([np.unique(packed(picture)) for picture in film()]))
    if len(colours) > 256:  # too many, so round them to a fixed palette
        return (
            yield from _indexed(lambda: (p.convert("P", dither=Image.Dither.NONE) for p in film()))
        )
    palette = np.zeros((256, 4), np.uint8)  # ARGB
    palette[: len(colours)] = np.roll(colours.view(np.uint8).reshape(-1, 4), 1, axis=1)
    for picture in film():
        indices = colours.searchsorted(packed(picture)).astype(np.uint8)
        yield av.VideoFrame.from_ndarray((indices, palette), "pal8")  # type: ignore[arg-type]


def write_video(path: Path, rules: EvalConfig, games: Sequence[Game]) -> None:
    gif, games = path.suffix.lower() == ".gif", games[:MAX_PANELS]
    with rules.make_env() as env:
        fps = round(env.metadata.get("render_fps") or FPS)
    frames = (_indexed if gif else _doubled)(lambda: _pictures(rules, games))
    with (
        Progress("Filming", 1 + max(game.steps for game in games), "frames") as progress,
        atomic(path) as temporary,
        temporary.open("wb") as file,  # given a name, FFmpeg would read "a:b" as a protocol
        av.open(file, "w", format="gif" if gif else "mp4") as container,
    ):
        stream = container.add_stream(
            "gif" if gif else "libx264", min(fps, MAX_GIF_FPS) if gif else fps
        )
        assert isinstance(stream, av.VideoStream)
        first, codec = next(frames), stream.codec_context
        codec.width, codec.height = first.width, first.height
        codec.pix_fmt = "pal8" if gif else "yuv420p"
        for frame in itertools.chain([first], frames):
            container.mux(stream.encode(frame))
            progress.advance()
        container.mux(stream.encode(None))
