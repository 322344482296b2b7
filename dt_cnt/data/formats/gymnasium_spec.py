"""Inferring the emulator's protocol from the Gymnasium EnvSpec that a Minari data set stores."""

from typing import Any, NamedTuple

from dt_cnt.data.atari.emulation import STEP_LIMIT, Emulation
from dt_cnt.data.environment import PASSIVE_WRAPPERS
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
SKIP_WRAPPERS = ("MaxAndSkipObservation", "MaxAndSkipEnv")
REWARD_WRAPPERS = ("ClipReward", "ClipRewardEnv", "TransformReward")
WRAPPERS = {
    *("AtariPreprocessing", "TimeLimit", *SKIP_WRAPPERS, *REWARD_WRAPPERS),
    *("GrayscaleObservation", "GrayScaleObservation", "ResizeObservation"),
    *("FrameStackObservation", "FrameStack", *PASSIVE_WRAPPERS),
}


class AtariSpec(NamedTuple):
    protocol: Emulation
    frame_skip: Any  # a number, or the range that it is drawn from
    rewards_may_differ: bool  # whether a wrapper may have changed the game's rewards
    unknown: list[str]  # descriptions of the wrappers and arguments that are not understood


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


def read_spec(spec: dict[str, Any], where: object) -> AtariSpec:
    options = spec.get("kwargs") or {}
    listed = [(w["name"], w.get("kwargs") or {}) for w in spec.get("additional_wrappers") or ()]
    wrappers = dict(listed)
    _refuse_other_games(options, wrappers, where)
    preprocessing = wrappers.get("AtariPreprocessing")
    skips = [given.get("skip", 4) for name, given in listed if name in SKIP_WRAPPERS]
    if preprocessing is not None:
        skips.append(preprocessing.get("frame_skip", 4))
    skip = options.get("frameskip", 4)
    limits = [STEP_LIMIT, wrappers.get("TimeLimit", {}).get("max_episode_steps")]
    if isinstance(skip, int):
        inner = skip
        for factor in skips:
            skip *= factor
        # gymnasium.make applies its limit inside the wrappers, so it counts steps before skipping.
        limits.append((spec.get("max_episode_steps") or 0) * inner // skip)
        limits.append((options.get("max_num_frames_per_episode") or 0) // skip)
    protocol = Emulation(
        sticky=options.get("repeat_action_probability", Emulation().sticky),
        noop_max=0 if preprocessing is None else preprocessing.get("noop_max", 30),
        max_steps=min(filter(None, limits)),
        max_pool=any(factor > 1 for factor in skips),
    )
    unknown_wrappers = sorted(set(wrappers) - WRAPPERS)
    arguments = sorted(set(options) - ARGUMENTS | set(preprocessing or ()) - PREPROCESSING)
    unknown = [f"the wrapper {name}" for name in unknown_wrappers]
    unknown += [f"the argument {name}" for name in arguments]
    rewards_may_differ = bool(unknown_wrappers or set(wrappers) & set(REWARD_WRAPPERS))
    return AtariSpec(protocol, skip, rewards_may_differ, unknown)
