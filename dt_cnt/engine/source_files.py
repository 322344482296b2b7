"""Fingerprints of the user's own code: the syntax of its source files, and the files it reads."""

import ast
import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib import invalidate_caches
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

import torch

from dt_cnt.files import file_hash
from dt_cnt.settings.common import PLUGIN_NAME

NEVER_OWN = "dt_cnt", "torch", "gymnasium"  # whose upgrade must strand no run
SYSTEM = "/proc/", "/sys/", "/dev/", "/etc/", "/usr/"
DOCUMENTED = ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef

_first_seen: dict[str, tuple[ModuleSpec, str]] = {}
_read: dict[str, set[str]] = {}  # by the name that was being imported or built
_watched: ContextVar[set[str] | None] = ContextVar("watched", default=None)


def library_folders() -> tuple[str, ...]:
    """Python's own, each one that pip installs into, and torch's, which may be a source build."""
    installs = [path for path in sys.path if path and any(Path(path).glob("*.dist-info"))]
    folders = sysconfig.get_path("stdlib"), os.path.dirname(torch.__file__), *installs
    return tuple(os.path.join(folder, "") for folder in folders if folder != os.getcwd())


def look_here() -> None:
    """Put the working folder on the import path."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    invalidate_caches()


def _spec(name: str) -> ModuleSpec | None:
    """Find a module without importing it."""
    if (module := sys.modules.get(name)) is not None:
        return module.__spec__ or ModuleSpec(name, None, origin=getattr(module, "__file__", None))
    parent, _, last = name.rpartition(".")
    if not parent:
        return find_spec(name) if name else None
    folders = getattr(_spec(parent), "submodule_search_locations", None)
    found = folders and PathFinder.find_spec(last, list(folders))
    return found or None


def _imported(tree: ast.Module, package: str, file: Path) -> Iterator[str]:
    """Yield every name that may be a module which the file imports, at any depth."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Constant) and PLUGIN_NAME.fullmatch(str(node.value)):
            yield str(node.value).partition(":")[0]  # as `gymnasium.register` takes a class
        elif getattr(node, "attr", getattr(node, "id", "")) in ("import_module", "__import__"):
            yield from (f"{package}.{one.stem}".lstrip(".") for one in file.parent.glob("*.py"))


def _parsed(file: Path) -> ast.Module:
    """Comments, layout and docstrings are left out."""
    try:
        tree = ast.parse(source := file.read_bytes())
    except (SyntaxError, ValueError):  # compiled, or broken: its bytes must do
        return ast.parse(repr(hashlib.sha256(source).digest()))
    for node in ast.walk(tree):
        if isinstance(node, DOCUMENTED) and ast.get_docstring(node) is not None:
            del node.body[0]
    return tree


def _reached(modules: Iterable[str], named: bool) -> dict[str, tuple[Path, str]]:
    """Return the file and syntax of each own module that these import, directly or not.

    Own is what pip has not installed. With `named`, so is all of these modules' own packages.
    """
    waiting, libraries, seen, found = list(modules), library_folders(), set(), {}
    packages = {name.partition(".")[0] for name in waiting if named}
    while waiting:
        name = waiting.pop()
        top, parent = name.partition(".")[0], name.rpartition(".")[0]
        if name in seen or top in NEVER_OWN or not (spec := _spec(name)):
            continue
        seen.add(name)
        waiting.append(parent)
        file = Path(spec.origin or "")
        if file.is_file() and (top in packages or not str(file).startswith(libraries)):
            tree = _parsed(file)
            syntax = ast.unparse(tree)
            if _first_seen.get(name, (None,))[0] is not spec:
                _first_seen[name] = spec, syntax
            # A module that was edited and not reloaded runs as it was, and may import more.
            found[name] = file, "\n".join(dict.fromkeys([_first_seen[name][1], syntax]))
            waiting += _imported(tree, name if spec.submodule_search_locations else parent, file)
    return found


def fingerprint(modules: Iterable[str], named: bool = True) -> str | None:
    texts = [(name, syntax) for name, (_, syntax) in sorted(_reached(modules, named).items())]
    return hashlib.sha256(repr(texts).encode()).hexdigest() if texts else None


def last_edit(modules: Iterable[str]) -> float:
    return max((file.stat().st_mtime for file, _ in _reached(modules, True).values()), default=0)


def _note_read(event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and (files := _watched.get()) is not None:
        path, _, flags = args
        if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_RDWR):
            files.add(os.path.abspath(os.fsdecode(path)))


@cache
def _listen() -> None:
    sys.addaudithook(_note_read)


@contextmanager
def watching(name: str) -> Iterator[None]:
    """Note the files that are read while a part or an environment is imported or built."""
    _listen()
    token = _watched.set(_read.setdefault(name, set()))
    try:
        yield
    finally:
        _watched.reset(token)


def reads(names: Iterable[str]) -> dict[str, str]:
    """Return a hash of each file of the user's that those have read, such as weights or a map."""
    others, here = (*library_folders(), *SYSTEM), os.path.join(os.getcwd(), "")
    files = sorted({path for name in names for path in _read.get(name, ())})
    return {
        path.removeprefix(here): file_hash(path)
        for path in files
        if os.path.isfile(path) and ".py" not in Path(path).suffix and "/.cache/" not in path
        if path.startswith(here) or not path.startswith(others)
        if not path.startswith(library_folders())
    }
