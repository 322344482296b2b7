"""What a command hands back for printing."""

from typing import Any, NamedTuple


class Outcome(NamedTuple):
    text: str = ""
    content: dict[str, Any] | None = None  # printed instead, with --json
    exit_code: int = 0
