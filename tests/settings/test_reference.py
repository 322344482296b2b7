"""docs/settings.md and --help describe everything that a user can set."""

import argparse
import re
import runpy

import pytest

from dt_cnt import config, tasks
from dt_cnt.cli import flags
from dt_cnt.cli.main import COMMANDS
from tests.helpers import ROOT

PAGE = (ROOT / "docs/settings.md").read_text(encoding="utf-8")


def test_the_page_is_up_to_date():
    generated = runpy.run_path(str(ROOT / "docs/write_settings.py"))["page"]()
    assert generated == PAGE, "Run: python docs/write_settings.py"


@pytest.mark.parametrize("task", tasks.TASKS)
def test_the_page_lists_every_setting(task):
    names = config.setting_names(tasks.TASKS[task])
    listed = re.findall(r"^\| `([\w.]+)`", PAGE, re.MULTILINE)
    assert {name for name in names if "*" not in name} <= set(listed)


def test_every_flag_has_a_help_text():
    parsers = [flags.Parser() for _ in COMMANDS]
    for parser, command in zip(parsers, COMMANDS.values(), strict=True):
        command.add_arguments(parser)
    for parser in parsers:
        assert parser.format_help()  # a stray % in a text would raise here
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                parsers.extend(action.choices.values())
            else:
                assert action.help, action.dest


def test_every_setting_has_a_description():
    assert re.findall(r"^\| (`[\w.]+`).*\|  (?:It applies[^|]*)?\|$", PAGE, re.MULTILINE) == []
