"""Videos of evaluation episodes, made by replaying their actions in a new environment."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dt_cnt.agent import Agent
from dt_cnt.errors import UserError
from dt_cnt.evaluation.eval_config import EvalConfig
from dt_cnt.evaluation.inspection import Inspector
from dt_cnt.evaluation.policy import as_reward
from dt_cnt.evaluation.rollout import Rollout
from dt_cnt.files import atomic
from dt_cnt.progress import Progress

FORMATS = (".mp4", ".gif")
MAX_PANELS = 8
CAPTION_HEIGHT, GAP = 28, 4
FPS = 15  # for an environment that has no render_fps
MAX_GIF_FPS = 50  # viewers play a faster GIF at a much lower rate
Film = Callable[[], Iterator[Image.Image]]  # each call renders the video's frames again


def check_path(path: Path, targets: int) -> None:
    """Check before the rollouts that their video can be written."""
    if path.suffix.lower() not in FORMATS or path.is_dir():
        raise UserError(f"--video takes a file that ends in .mp4 or .gif, not {path}.")
    if targets > MAX_PANELS:
        raise UserError(f"--video shows at most {MAX_PANELS} target returns side by side.")
    path.parent.mkdir(parents=True, exist_ok=True)


def replay(
    config: EvalConfig, rollout: Rollout, inspected: Agent | None = None
) -> Iterator[tuple[np.ndarray, float, float]]:
    """Yield each screen, with the score so far and the return-to-go.

    Given the agent, the screens show its decisions, and the last one, which has none, is repeated.
    """
    with config.make_env(render=True) as env:
        observation, score, reward = env.reset(seed=rollout.seed)[0], 0.0, 0.0
        inspector = inspected and Inspector(inspected, config, rollout, env)
        for step, (action, remaining) in enumerate(rollout.moves):
            screen = env.render()
            if inspector:
                screen = inspector.annotated(screen, step, observation, reward)
            yield screen, score, remaining
            observation, earned, *_ = env.step(action)
            reward = as_reward(earned, "The environment's")
            score = max(score, reward) if config.score == "max" else score + reward
        yield screen if inspector else env.render(), score, rollout.moves[-1][1]


def check_rendering(config: EvalConfig) -> None:
    try:
        with config.make_env(render=True) as env:
            env.reset(seed=0)
            shape = np.shape(env.render())
    except UserError:
        raise
    except Exception as error:  # environments raise errors of any type
        reason = " ".join(str(error).split())
        raise UserError(f"--video: the environment cannot render: {reason}") from None
    if len(shape) != 3:
        raise UserError("--video: the environment does not render in the mode rgb_array.")


def _pictures(
    config: EvalConfig, rollouts: Sequence[Rollout], inspected: Agent | None
) -> Iterator[Image.Image]:
    """Draw the episodes side by side. An episode that has ended keeps its last screen."""
    font = ImageFont.load_default_imagefont()
    latest: dict[int, tuple[np.ndarray, float, float]] = {}
    for steps in itertools.zip_longest(
        *(replay(config, rollout, inspected) for rollout in rollouts)
    ):
        latest |= {panel: step for panel, step in enumerate(steps) if step}
        height, width, _ = latest[0][0].shape
        picture = Image.new("RGB", (len(rollouts) * (width + GAP) - GAP, height + CAPTION_HEIGHT))
        for panel, (screen, score, to_go) in latest.items():
            left = panel * (width + GAP)
            picture.paste(Image.fromarray(screen), (left, CAPTION_HEIGHT))
            caption, target = f"score {score:g}", rollouts[panel].target
            caption += "" if target is None else f"\nto go {to_go:g} of {target:g}"
            ImageDraw.Draw(picture).text((left + 8, 2), caption, "white", font, spacing=1)
        yield picture


def _mp4_frames(film: Film) -> Iterator[av.VideoFrame]:
    for picture in film():  # doubled in size, because yuv420p halves the colour resolution
        pixels = np.asarray(picture).repeat(2, axis=0).repeat(2, axis=1)
        yield av.VideoFrame.from_ndarray(pixels, "rgb24")


def _gif_frames(film: Film) -> Iterator[av.VideoFrame]:
    """Use one palette throughout, so that a GIF stores only what moves. Atari has 128 colours."""

    def packed(picture: Image.Image) -> np.ndarray:
        return np.asarray(picture.convert("RGBA")).view("<u4")[..., 0]

    colours = np.zeros(0, "<u4")
    for picture in film():
        if len(colours := np.union1d(colours, packed(picture))) > 256:
            # There are too many, so round them to a fixed palette.
            yield from _gif_frames(
                lambda: (p.convert("P", dither=Image.Dither.NONE) for p in film())
            )
            return
    palette = np.zeros((256, 4), np.uint8)  # ARGB
    palette[: len(colours)] = np.roll(colours.view(np.uint8).reshape(-1, 4), 1, axis=1)
    for picture in film():
        indices = colours.searchsorted(packed(picture)).astype(np.uint8)
        yield av.VideoFrame.from_ndarray((indices, palette), "pal8")  # type: ignore[arg-type]


def write_video(
    path: Path, config: EvalConfig, rollouts: Sequence[Rollout], inspected: Agent | None = None
) -> None:
    gif, rollouts = path.suffix.lower() == ".gif", rollouts[:MAX_PANELS]
    with config.make_env() as env:
        fps = round(env.metadata.get("render_fps") or FPS)
    frames = (_gif_frames if gif else _mp4_frames)(lambda: _pictures(config, rollouts, inspected))
    length = 1 + max(rollout.steps for rollout in rollouts)
    with (
        Progress("Writing the video", length, "frames") as progress,
        atomic(path) as temporary,
        temporary.open("wb") as file,  # given a name, FFmpeg would read "a:b" as a protocol
        av.open(file, "w", format="gif" if gif else "mp4") as container,
    ):
        rate = min(fps, MAX_GIF_FPS) if gif else fps
        stream = container.add_stream("gif" if gif else "libx264", rate)
        assert isinstance(stream, av.VideoStream)
        first, codec = next(frames), stream.codec_context
        codec.width, codec.height = first.width, first.height
        codec.pix_fmt = "pal8" if gif else "yuv420p"
        for frame in itertools.chain([first], frames):
            container.mux(stream.encode(frame))
            progress.advance()
        container.mux(stream.encode(None))
