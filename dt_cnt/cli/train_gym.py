"""Train an offline RL algorithm on a Gymnasium task, on demonstrations, or on a table of logs."""

import argparse

from dt_cnt.cli import flags, training_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flags.group(parser, "data")
    flags.add_env(add, "the one that the data names, if any")
    data = (
        "one or more data sets: CSV or Parquet tables, Minari ids, our own HDF5 stores, or files "
        "from D4RL, d3rlpy, Zarr, LeRobot, robomimic or NumPy (default: `builtin`, which records "
        "a scripted policy for CartPole-v1, Pendulum-v1, dt_cnt/Obstacle-v0 and "
        "dt_cnt/Maze2D-umaze-v0, -medium-v0 and -large-v0)"
    )
    add("--data", data, "PATH", nargs="+")
    flags.add_columns(add)
    flags.add_camera_size(add)
    training_flags.add_rl_data_flags(add, "all, or as many as the built-in data has")
    policy = (
        "chunked-bc with the demos preset, chunked-dt with --chunk or --model mlp, fqi for a table "
        "of logs with no environment unless you give a setting that it lacks, such as --cnt, "
        "and otherwise dt"
    )
    add = training_flags.add_rl_flags(parser, policy)
    add("--sample-steps", f"{flags.DENOISE} (default: the preset's)", type=flags.SAMPLE_STEPS)
    preset = "demos for data with cameras or without rewards, otherwise quick"
    training_flags.add_training_flags(parser, preset, ("quick", "paper", "demos"))


def execute(args: argparse.Namespace) -> flags.Outcome:
    from dt_cnt.envs.gym.settings import GymSettings

    user_settings = training_flags.user_settings(args, GymSettings)

    from dt_cnt.engine.life_cycle import train
    from dt_cnt.training.task import GYM_TASK

    train(GYM_TASK, user_settings)
    return flags.Outcome()
