"""How the emulator ran, from Gymnasium's description of an environment. Nothing is imported."""

from typing import Any, NamedTuple

from dt_cnt.data.atari.emulation import STEP_LIMIT, Emulation
from dt_cnt.errors import UserError

# Arguments and wrappers whose effect is known, or is checked on the data itself.
ARGUMENTS = {
    *("game", "mode", "difficulty", "obs_type", "frameskip", "repeat_action_probability"),
    *("full_action_space", "continuous", "continuous_action_threshold", "sound_obs"),
    *("max_num_frames_per_episode", "render_mode"),
}
PREPROCESSING = {
    *("noop_max", "frame_skip", "screen_size", "terminal_on_life_loss"),
    *("grayscale_obs", "grayscale_newaxis", "scale_obs"),
}
SKIPPING = ("MaxAndSkipObservation", "MaxAndSkipEnv")
OF_REWARDS = ("ClipReward", "ClipRewardEnv", "TransformReward")
WRAPPERS = {
    *("AtariPreprocessing", "TimeLimit", *SKIPPING, *OF_REWARDS),
    *("GrayscaleObservation", "GrayScaleObservation", "ResizeObservation"),
    *("FrameStackObservation", "FrameStack", "OrderEnforcing", "PassiveEnvChecker"),
    *("RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "HumanRendering"),
    "DataCollector",
}


class Reading(NamedTuple):
    protocol: Emulation
    frame_skip: Any  # a number, or the range that it is drawn from
    rewards_may_differ: bool  # from the game's own
    unknown: list[str]


def _refuse_other_games(options: dict[str, Any], wrappers: dict[str, Any], where: object) -> None:
    if changed := [f"{key}={options[key]}" for key in ("mode", "difficulty") if options.get(key)]:
        raise UserError(
            f"{where} was recorded with {', '.join(changed)}, but agents play a game's default "
            "mode and difficulty. Record it with those."
        )
    by_argument = [name for name, given in wrappers.items() if given.get("terminal_on_life_loss")]
    if by_argument or "EpisodicLifeEnv" in wrappers:
        cause = "terminal_on_life_loss=True" if by_argument else "EpisodicLifeEnv"
        raise UserError(
            f"{where} was recorded with {cause}, so its episodes are lives, and their returns are "
            "not a game's. Record whole games."
        )


def read_spec(spec: dict[str, Any], where: object) -> Reading:
    options = spec.get("kwargs") or {}
    listed = [(w["name"], w.get("kwargs") or {}) for w in spec.get("additional_wrappers") or ()]
    wrappers = dict(listed)
    _refuse_other_games(options, wrappers, where)
    preprocessing = wrappers.get("AtariPreprocessing")
    skips = [given.get("skip", 4) for name, given in listed if name in SKIPPING]
    if preprocessing is not None:
        skips.append(preprocessing.get("frame_skip", 4))
    skip = options.get("frameskip", 4)
    limits = [STEP_LIMIT, wrappers.get("TimeLimit", {}).get("max_episode_steps")]
    if isinstance(skip, int):
        inner = skip
        for factor in skips:
            skip *= factor
        # gymnasium.make puts its own limit inside the wrappers, where steps are shorter.
        limits.append((spec.get("max_episode_steps") or 0) * inner // skip)
        limits.append((options.get("max_num_frames_per_episode") or 0) // skip)
    protocol = Emulation(
        sticky=options.get("repeat_action_probability", Emulation().sticky),
        noop_max=0 if preprocessing is None else preprocessing.get("noop_max", 30),
        max_steps=min(filter(None, limits)),
        max_pool=any(factor > 1 for factor in skips),
    )
    strangers = sorted(set(wrappers) - WRAPPERS)
    arguments = sorted(set(options) - ARGUMENTS | set(preprocessing or ()) - PREPROCESSING)
    unknown = [f"the wrapper {name}" for name in strangers]
    unknown += [f"the argument {name}" for name in arguments]
    return Reading(protocol, skip, bool(strangers or set(wrappers) & set(OF_REWARDS)), unknown)
