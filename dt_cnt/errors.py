"""The errors that the command line reports as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. The message names the file or setting, and the remedy where there is one."""


class MissingDataError(UserError):
    """The data does not exist. This is not an error for a run that has already finished."""


class NoTaskError(UserError):
    """The command names no game, environment or data, so it can only resume a saved run."""


class DivergedError(RuntimeError):
    """Training produced a loss or a weight that is not finite."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" for the known word closest to `word`, or "" if none is close."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else ""
