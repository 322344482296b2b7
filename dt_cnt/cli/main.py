"""The `dt-cnt` command, and the one place where errors become exit codes."""

import errno
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

import dt_cnt
from dt_cnt.cli import (
    benchmark,
    classify,
    estimate,
    eval_rollout,
    export_policy,
    gpu_check,
    import_policy,
    prepare_data,
    report,
    runs,
    sweep,
    train_atari,
    train_gym,
    train_vision,
)
from dt_cnt.cli.flags import Parser
from dt_cnt.errors import DivergedError, UserError
from dt_cnt.signals import Terminated, stoppable

COMMANDS = {
    "train-atari": train_atari,
    "train-gym": train_gym,
    "eval-rollout": eval_rollout,
    "estimate": estimate,
    "export-policy": export_policy,
    "import-policy": import_policy,
    "prepare-data": prepare_data,
    "train-vision": train_vision,
    "classify": classify,
    "sweep": sweep,
    "report": report,
    "runs": runs,
    "benchmark": benchmark,
    "gpu-check": gpu_check,
}
OUT_OF_SPACE = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM


def _run(arguments: Sequence[str]) -> int:
    about = "Offline RL with Decision Transformers and Conditioning on Noisy Targets (CNT)."
    parser = Parser(prog="dt-cnt", description=about, epilog="Each command has its own --help.")
    parser.add_argument("--version", action="version", version=f"dt-cnt {dt_cnt.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(command=getattr(module, "execute", None))  # prepare-data has several
        module.add_arguments(command)
    args = parser.parse_args(arguments)
    as_json = getattr(args, "json", False)
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        outcome = args.command(args)
    if text := json.dumps(outcome.content) if as_json else outcome.text:
        print(text)
    return int(outcome.exit_code)


def _fail(message: object, code: int) -> int:
    print(f"dt-cnt: {message}", file=sys.stderr)
    return code


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        with stoppable():
            return _run(sys.argv[1:] if arguments is None else arguments)
    except UserError as error:
        return _fail(error, 2)
    except DivergedError as error:
        return _fail(error, 1)
    except ModuleNotFoundError as error:
        if error.name not in ("ale_py", "gymnasium"):
            raise
        return _fail("This needs the emulator: pip install ale-py gymnasium.", 2)
    except BrokenPipeError:  # as with `| head`, which is not a mistake
        return 141
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        return _fail(f"{where}{error.strerror or error}.", 1 if error.errno in OUT_OF_SPACE else 2)
    except (MemoryError, RuntimeError) as error:
        from dt_cnt.runtime.limits import ran_out

        if not ran_out(error):
            raise
        return _fail(f"Out of memory. {' '.join(str(error).split())}", 1)
    except KeyboardInterrupt as stop:
        return _fail("Stopped.", 143 if isinstance(stop, Terminated) else 130)


def run_script(command: object) -> int:
    """Run one of the modules in COMMANDS on the process's arguments."""
    [name] = (name for name, module in COMMANDS.items() if module is command)
    return main([name, *sys.argv[1:]])
