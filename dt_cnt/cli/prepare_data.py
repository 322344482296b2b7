"""Make, inspect and export stores, which are our HDF5 files of episodes."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from dt_cnt.cli import flags
from dt_cnt.errors import UserError

if TYPE_CHECKING:
    from dt_cnt.data.store import Store

BUILTIN_SIZE, SIZE = 100_000, 500_000  # transitions
VERIFY_EXIT_CODES = {"passed": 0, "failed": 1, "not verifiable": 3}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, execute: Callable[[argparse.Namespace], flags.Outcome]) -> flags.Add:
        subparser = commands.add_parser(name, help=execute.__doc__, description=execute.__doc__)
        subparser.set_defaults(command=execute)
        return flags.group(subparser, "arguments")

    add = command("builtin", _builtin)
    add("--game", "the Atari game: Breakout, Pong, Qbert or Seaquest", "GAME")
    add("--env", "in place of a game: an environment id, such as CartPole-v1", "ID")
    add("--seed", "the seed of the recording (default: 0)", type=flags.SEED, default=0)
    _add_output(add, f"{BUILTIN_SIZE:,} on Atari; each environment has its own")

    add = command("download", _download)
    add("--game", "the Atari game", "GAME", required=True)
    _add_dqn_replay(add)
    add("--base-url", "a mirror that holds the games' folders (default: RL Unplugged's)", "URL")
    parallel = "download N files at a time (default: 8)"
    add("--connections", parallel, type=flags.whole(1, 50), default=8)
    patience = "retry a connection that has been silent for this long (default: 20)"
    add("--timeout", patience, "SECONDS", type=flags.number(0.1, 3600), default=20)
    _add_output(add, f"{SIZE:,}")

    add = command("import", _import)
    add("path", "the data: a file, a folder or a Minari id", "PATH", type=flags.path)
    add("--seed", "the seed that samples the episodes (default: 0)", type=flags.SEED, default=0)
    _add_output(add, f"{SIZE:,} on Atari, otherwise all")
    add = flags.group(commands.choices["import"], "for Gymnasium data and logs")
    flags.add_env(add, "the one that the data names, if any")
    flags.add_columns(add)
    flags.add_camera_size(add)
    about = "DQN replay is the standard offline Atari data: the experience of DQNs as they learned."
    add = flags.group(commands.choices["import"], "for Atari data", about)
    add("--game", "the Atari game (default: the one that the data names)", "GAME")
    _add_dqn_replay(add)
    add("--uniform", "sample episodes throughout each replay buffer snapshot", default=False)
    source = "whether Atari data is the published DQN replay (default: as its format suggests)"
    add("--source", source, choices=["dqn-replay", "other"])
    rewards = "whether its rewards were clipped to [-1, 1] (default: as the data suggests)"
    add("--rewards", rewards, choices=["clipped", "raw"])

    add = command("collect", _collect)
    add("--game", "the Atari game", "GAME", required=True)
    length = "train the DQN for N environment steps (default: 1,000,000)"
    add("--steps", length, type=flags.COUNT, default=1_000_000)
    preset = "Dopamine's DQN, or ours, which needs far fewer steps (default: dopamine)"
    add("--preset", preset, choices=["dopamine", "quick"])
    flags.add_set(add, "change any of the DQN's settings, as in --set lr=1e-4")
    add("--seed", "the DQN's seed (default: 0, or that of the run being resumed)", type=flags.SEED)
    flags.add_device(add)
    _add_output(add, f"{SIZE:,}")

    add = command("info", _info)
    add("file", "a store, or anything that `import` reads", "FILE", type=flags.path)
    flags.add_columns(add)
    flags.add_json(add)

    add = command("verify", _verify)
    add("file", "the store", "FILE", type=flags.path)
    add("--episodes", "replay N episodes (default: 10)", type=flags.COUNT, default=10)
    add("--max-steps", "replay N steps of each (default: 3,000)", type=flags.COUNT, default=3000)
    flags.add_json(add)

    add = command("export", _export)
    add("file", "the store", "FILE", type=flags.path)
    add("--to", "the format to write", choices=["dopamine", "minari"], required=True)
    add("--out", "the folder to write (default: beside the store)", "DIR", type=flags.path)
    capacity = "write Dopamine checkpoints of N rows each (default: one, just large enough)"
    add("--capacity", capacity, type=flags.whole(16, 50_000_000))


def _add_output(add: flags.Add, default_size: str) -> None:
    size = f"put about N steps into the store (default: {default_size})"
    add("--transitions", size, type=flags.TRANSITIONS)
    add("--out", "the store to write (default: a file under ./data)", "FILE", type=flags.path)
    add("--overwrite", "replace the file even if it holds other data", default=False)


def _add_dqn_replay(add: flags.Add) -> None:
    add("--run", "which of the DQN's training runs (default: 1)", type=flags.whole(0, 10**6))
    checkpoints = "which replay buffer snapshots to sample, such as 40-49 (default: all)"
    add("--checkpoints", checkpoints, "A-B", type=flags.span)
    shift = "for RL Unplugged and TFDS, which store rewards a step early: 1 corrects that"
    add("--reward-shift", f"{shift} (default: 1)", type=int, choices=[0, 1], default=1)


def _written(store: "Store") -> flags.Outcome:
    return flags.Outcome(f"Wrote {store.path}: {store!r}.")


def _builtin(args: argparse.Namespace) -> flags.Outcome:
    """Record a scripted policy at several levels of skill. This needs no download."""
    from dt_cnt.data.atari.games import canonical_game
    from dt_cnt.data.writer import check_overwrite
    from dt_cnt.envs.atari.builtin import builtin_name, builtin_provenance, record_builtin
    from dt_cnt.files import DATA

    if (args.game is None) == (args.env is None):
        raise UserError("Pass either --game or --env.")
    if args.env is not None:
        from dt_cnt.envs.gym import builtin, make

        builtin.recording(name := make.described(args.env).id)
        out = args.out or builtin.builtin_path(name, args.transitions, args.seed)
        if not args.overwrite:
            check_overwrite(out, builtin.builtin_provenance(name, args.transitions, args.seed))
        return _written(builtin.record_builtin(out, name, args.transitions, args.seed))
    recipe = canonical_game(args.game), args.transitions or BUILTIN_SIZE, args.seed
    provenance, out = builtin_provenance(*recipe), args.out or DATA / builtin_name(*recipe)
    if not args.overwrite:
        check_overwrite(out, provenance)
    return _written(record_builtin(out, *recipe))


def _import(args: argparse.Namespace) -> flags.Outcome:
    """Make a store from data in another format, or from a sample of it."""
    from dt_cnt.data.importer import import_path
    from dt_cnt.data.source import ReadOptions
    from dt_cnt.envs.gym import datasets

    if args.env or args.env_args or args.columns or args.camera_size:
        if args.game or args.run or args.checkpoints or args.source or args.rewards:
            raise UserError("--game, --run, --checkpoints, --source and --rewards are for Atari.")
        asked = datasets.EnvOptions(args.env, flags.env_args(args.env_args), args.columns or ())
        asked = asked._replace(camera_size=args.camera_size or asked.camera_size)
        job = datasets.import_job(args.path, asked, args.transitions, args.seed)
        if args.camera_size and "camera_size" not in job.provenance.origin:
            raise UserError("--camera-size is for a LeRobot folder with cameras.")
        return _written(datasets.relabelled(job, asked).to(args.out, args.overwrite))
    request = ReadOptions(
        args.game, args.run, args.checkpoints, args.source, args.rewards, args.reward_shift
    )
    sampling = args.transitions, args.seed, args.uniform
    return _written(import_path(args.path, request, *sampling, args.out, args.overwrite))


def _download(args: argparse.Namespace) -> flags.Outcome:
    """Download a sample of DQN replay, the standard offline Atari data, from RL Unplugged."""
    from dt_cnt.data.atari.download import download
    from dt_cnt.data.source import ReadOptions

    request = ReadOptions(args.game, args.run, args.checkpoints, reward_shift=args.reward_shift)
    network = args.base_url, args.connections, args.timeout
    return _written(download(request, args.transitions or SIZE, args.out, args.overwrite, *network))


def _collect(args: argparse.Namespace) -> flags.Outcome:
    """Train a DQN on any Atari game, and make a store from a sample of its experience."""
    from dt_cnt.config import parse_assignment
    from dt_cnt.data.atari.games import canonical_game

    game = canonical_game(args.game)
    chosen = {key: value for text in args.set for key, value in parse_assignment(text).items()}
    chosen |= {} if args.seed is None else {"seed": args.seed}

    from dt_cnt.envs.atari.datasets import collected_path
    from dt_cnt.training.collector.run import collect

    out = args.out or collected_path(game)
    options = args.preset, chosen, args.device, args.overwrite
    return _written(collect(out, game, args.steps, args.transitions or SIZE, *options))


def _info(args: argparse.Namespace) -> flags.Outcome:
    """Describe a store, or any data that `import` reads."""
    from dt_cnt.data.importer import Import
    from dt_cnt.data.source import ReadOptions, parse_columns
    from dt_cnt.data.store import open_store
    from dt_cnt.data.summary import format_summary, summarise

    job = Import.of(args.file, ReadOptions(columns=parse_columns(args.columns or ())))
    is_store = job.source.format == "store" and args.file.is_file()
    summary = summarise(open_store(args.file) if is_store else job.cached())
    return flags.Outcome(format_summary(summary), summary)


def _verify(args: argparse.Namespace) -> flags.Outcome:
    """Check an Atari store, and replay its episodes in the emulator to see that they match."""
    from dt_cnt.envs.atari.verify import format_verdict, verify

    verdict = verify(args.file, args.episodes, args.max_steps)
    return flags.Outcome(format_verdict(verdict), verdict, VERIFY_EXIT_CODES[verdict["status"]])


def _export(args: argparse.Namespace) -> flags.Outcome:
    """Write a store as Dopamine replay checkpoints, or as a Minari data set."""
    from dt_cnt.data.formats.dopamine_export import export_dopamine
    from dt_cnt.data.store import open_store

    out: Path = args.out or args.file.with_name(f"{args.file.stem}-{args.to}")
    if args.to == "minari":
        from dt_cnt.data.formats.minari_export import export_minari

        if args.capacity:
            raise UserError("--capacity is for --to dopamine.")
        out = args.out or out.with_name(f"{out.name}-v0")  # Minari's ids end in a version
        export_minari(open_store(args.file), out)
        return flags.Outcome(f"Wrote a Minari data set to {out}.")
    count = export_dopamine(open_store(args.file), out, args.capacity)
    return flags.Outcome(f"Wrote {count} checkpoint{'' if count == 1 else 's'} to {out}.")
