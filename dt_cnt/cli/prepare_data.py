"""Get data, convert it, look at it and check it."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from dt_cnt.cli import flags
from dt_cnt.cli.outcome import Outcome
from dt_cnt.errors import UserError

if TYPE_CHECKING:
    from dt_cnt.data.store import Store

BUILTIN_SIZE, SIZE = 100_000, 500_000  # transitions
VERIFY_EXIT_CODES = {"passed": 0, "failed": 1, "not verifiable": 3}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, execute: Callable[[argparse.Namespace], Outcome]
    ) -> argparse.ArgumentParser:
        made = commands.add_parser(name, help=execute.__doc__, description=execute.__doc__)
        made.set_defaults(command=execute)
        return made

    builtin, download = command("builtin", _builtin), command("download", _download)
    importing, collect = command("import", _import), command("collect", _collect)
    importing.add_argument(
        "path", type=flags.path, metavar="PATH", help="a file, a folder or a Minari id"
    )
    for maker in (builtin, download, importing, collect):
        add, size = maker.add_argument, BUILTIN_SIZE if maker is builtin else SIZE
        subject = maker.add_mutually_exclusive_group(required=maker is not importing)
        subject.add_argument("--game")
        if maker in (builtin, importing):
            subject.add_argument("--env", metavar="ID", help="for a task other than Atari")
        add(
            "--transitions",
            type=flags.TRANSITIONS,
            metavar="N",
            help=f"on Atari, {size:,} by default",
        )
        add("--out", type=flags.path, metavar="FILE", help="default: under ./data")
        add("--overwrite", action="store_true", help="replace other data at --out")
    for maker in (builtin, importing, collect):
        default = None if maker is collect else 0  # a resumed collector keeps its own
        maker.add_argument("--seed", type=flags.SEED, default=default, metavar="N")
    for maker in (download, importing):
        add = maker.add_argument
        add("--run", type=flags.whole(0, 10**6), metavar="N", help="which DQN run (default: 1)")
        add("--checkpoints", type=flags.span, metavar="A-B", help="0-49 is novice to trained")
        add(
            "--reward-shift",
            type=int,
            choices=[0, 1],
            default=1,
            help="steps by which RL Unplugged and TFDS store rewards early (default: 1)",
        )

    flags.add_env_args(importing)
    flags.add_columns(importing)
    add = importing.add_argument
    add("--uniform", action="store_true", help="draw from all of each checkpoint, not its start")
    add("--source", choices=["dqn-replay", "other"], help="say whether this is the published data")
    add("--rewards", choices=["clipped", "raw"], help="say which, where the format does not")

    add = download.add_argument
    add("--base-url", metavar="URL", help="the folder that holds the game folders")
    add("--connections", type=flags.whole(1, 50), default=8, metavar="N", help="default: 8")
    add(
        "--timeout", type=flags.number(0.1, 3600), default=20, metavar="SECONDS", help="default: 20"
    )

    add = collect.add_argument
    add("--steps", type=flags.COUNT, default=1_000_000, metavar="N", help="default: 1,000,000")
    add("--preset", choices=["dopamine", "quick"], help="default: dopamine")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    flags.add_set_flag(collect, "key=value")

    info, verify, export = (
        command("info", _info),
        command("verify", _verify),
        command("export", _export),
    )
    for reader in (info, verify, export):
        reader.add_argument("file", type=flags.path, metavar="FILE", help="a store")
    flags.add_columns(info)
    for reader in (info, verify):
        reader.add_argument("--json", action="store_true")
    add = verify.add_argument
    add("--episodes", type=flags.COUNT, default=10, metavar="N", help="to replay (default: 10)")
    add("--max-steps", type=flags.COUNT, default=3000, metavar="N", help="of each (default: 3,000)")
    add = export.add_argument
    add("--to", choices=["dopamine", "minari"], required=True)
    add("--out", type=flags.path, metavar="DIR", help="default: beside the store")
    add("--capacity", type=flags.whole(16, 50_000_000), metavar="N", help="rows in each checkpoint")


def _written(store: "Store") -> Outcome:
    return Outcome(f"Wrote {store.path}: {store!r}.")


def _builtin(args: argparse.Namespace) -> Outcome:
    """Record scripted play, from novice to good, with no download."""
    from dt_cnt.data.atari.games import canonical_game
    from dt_cnt.data.writer import check_free
    from dt_cnt.envs.atari.builtin import builtin_name, builtin_provenance, record_builtin
    from dt_cnt.files import DATA

    if args.env:
        from dt_cnt.envs.gym import builtin, make

        builtin.recording(name := make.described(args.env).id)
        out = args.out or builtin.builtin_path(name, args.transitions, args.seed)
        if not args.overwrite:
            check_free(out, builtin.builtin_provenance(name, args.transitions, args.seed))
        return _written(builtin.record_builtin(out, name, args.transitions, args.seed))
    recipe = canonical_game(args.game), args.transitions or BUILTIN_SIZE, args.seed
    provenance, out = builtin_provenance(*recipe), args.out or DATA / builtin_name(*recipe)
    if not args.overwrite:
        check_free(out, provenance)
    return _written(record_builtin(out, *recipe))


def _import(args: argparse.Namespace) -> Outcome:
    """Make a store from data in another format, or from a sample of it."""
    from dt_cnt.data.importer import import_path
    from dt_cnt.data.source import Request
    from dt_cnt.envs.gym import datasets

    if args.env or args.env_args or args.columns:
        if args.game or args.run or args.checkpoints or args.source or args.rewards:
            raise UserError("--game, --run, --checkpoints, --source and --rewards are for Atari.")
        asked = datasets.Asked(args.env, flags.env_args(args.env_args), args.columns or ())
        job = datasets.importer(args.path, asked, args.transitions, args.seed)
        return _written(datasets.labelled(job, asked).to(args.out, args.overwrite))
    request = Request(
        args.game, args.run, args.checkpoints, args.source, args.rewards, args.reward_shift
    )
    sampling = args.transitions, args.seed, args.uniform
    return _written(import_path(args.path, request, *sampling, args.out, args.overwrite))


def _download(args: argparse.Namespace) -> Outcome:
    """Fetch a sample of DQN replay from RL Unplugged."""
    from dt_cnt.data.atari.download import download
    from dt_cnt.data.source import Request

    request = Request(args.game, args.run, args.checkpoints, reward_shift=args.reward_shift)
    network = args.base_url, args.connections, args.timeout
    return _written(download(request, args.transitions or SIZE, args.out, args.overwrite, *network))


def _collect(args: argparse.Namespace) -> Outcome:
    """Train a DQN on any game, and sample a store from its replay."""
    from dt_cnt.config import parse_assignment
    from dt_cnt.data.atari.games import canonical_game
    from dt_cnt.files import DATA

    game = canonical_game(args.game)
    chosen = {key: value for text in args.set for key, value in parse_assignment(text).items()}
    chosen |= {} if args.seed is None else {"seed": args.seed}

    from dt_cnt.training.collector.run import collect

    out = args.out or DATA / f"{game}-collected.h5"
    options = args.preset, chosen, args.device, args.overwrite
    return _written(collect(out, game, args.steps, args.transitions or SIZE, *options))


def _info(args: argparse.Namespace) -> Outcome:
    """Describe a store, or any data that `import` reads."""
    from dt_cnt.data.importer import Import
    from dt_cnt.data.source import Request, parse_columns
    from dt_cnt.data.store import open_store
    from dt_cnt.data.summary import format_summary, summarise

    job = Import.of(args.file, Request(columns=parse_columns(args.columns or ())))
    summary = summarise(
        open_store(args.file)
        if job.source.format == "store" and args.file.is_file()
        else job.cached()
    )
    return Outcome(format_summary(summary), summary)


def _verify(args: argparse.Namespace) -> Outcome:
    """Check a store, and replay its episodes in the emulator."""
    from dt_cnt.envs.atari.verify import format_verdict, verify

    verdict = verify(args.file, args.episodes, args.max_steps)
    return Outcome(format_verdict(verdict), verdict, VERIFY_EXIT_CODES[verdict["status"]])


def _export(args: argparse.Namespace) -> Outcome:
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
        return Outcome(f"Wrote a Minari data set to {out}.")
    count = export_dopamine(open_store(args.file), out, args.capacity)
    return Outcome(f"Wrote {count} checkpoint{'' if count == 1 else 's'} to {out}.")
