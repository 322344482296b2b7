"""`make conformance` needs large installs and is seldom run, so check here that it still loads."""

import runpy
import sys
from unittest.mock import Mock

import pytest

from tests.helpers import ROOT

FILES = sorted(ROOT.glob("tests/conformance/test_*.py"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_the_names_that_a_conformance_test_imports_exist(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "dopamine.tf.replay_memory.circular_replay_buffer", Mock())
    assert any(name.startswith("test_") for name in runpy.run_path(str(file)))
