"""Fingerprints of the user's source files, which tell whether a saved run had the same code."""

import ast
import glob
import hashlib
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import invalidate_caches
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

import torch

from dt_cnt.files import file_hash
from dt_cnt.settings.common import PLUGIN_NAME

LIBRARIES = "dt_cnt", "torch", "gymnasium"  # left out, so that runs can resume after an upgrade
READERS = re.compile(
    r"\b(open|(torch|np|numpy)\.load|load_file|loadtxt|imread|read_(text|bytes|csv|parquet))$"
)
WRITERS = re.compile(r"\b(write|save|dump|to_csv)\w*$")
DOCUMENTED = ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef

_first_seen: dict[str, tuple[ModuleSpec, str]] = {}  # each module's source when it was imported


def library_folders() -> tuple[str, ...]:
    """Return the folders of the standard library, of pip's packages and of torch."""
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
    """Return a file's syntax tree, so that comments, layout and docstrings do not count."""
    try:
        tree = ast.parse(source := file.read_bytes())
    except (SyntaxError, ValueError):  # a compiled or broken file is known by its bytes
        return ast.parse(repr(hashlib.sha256(source).digest()))
    for node in ast.walk(tree):
        if isinstance(node, DOCUMENTED) and ast.get_docstring(node) is not None:
            del node.body[0]
    return tree


def _user_modules(modules: Iterable[str], named: bool) -> dict[str, tuple[Path, str]]:
    """Return the file and source of each user's module that `modules` import, directly or not.

    A module is the user's if pip did not install it. With `named`, the packages of `modules` count
    as the user's even if pip did.
    """
    waiting, libraries, seen, found = list(modules), library_folders(), set(), {}
    packages = {name.partition(".")[0] for name in waiting if named}
    while waiting:
        name = waiting.pop()
        top, parent = name.partition(".")[0], name.rpartition(".")[0]
        if name in seen or top in LIBRARIES or not (spec := _spec(name)):
            continue
        seen.add(name)
        waiting.append(parent)
        file = Path(spec.origin or "")
        if file.is_file() and (top in packages or not str(file).startswith(libraries)):
            tree = _parsed(file)
            syntax = ast.unparse(tree)
            if _first_seen.get(name, (None,))[0] is not spec:
                _first_seen[name] = spec, syntax
            # A module that was edited but not reloaded still runs its old code, so both count.
            found[name] = file, "\n".join(dict.fromkeys([_first_seen[name][1], syntax]))
            waiting += _imported(tree, name if spec.submodule_search_locations else parent, file)
    return found


def fingerprint(modules: Iterable[str], named: bool = True) -> str | None:
    texts = [(name, syntax) for name, (_, syntax) in sorted(_user_modules(modules, named).items())]
    return hashlib.sha256(repr(texts).encode()).hexdigest() if texts else None


def last_edit(modules: Iterable[str]) -> float:
    return max(
        (file.stat().st_mtime for file, _ in _user_modules(modules, True).values()), default=0
    )


def _named_paths(node: ast.AST) -> Iterator[str]:
    """Yield the string literals that may name an input file, with `*` for an f-string's fields."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(str(x.value) if isinstance(x, ast.Constant) else "*" for x in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not _writes(node):
        for child in ast.iter_child_nodes(node):
            yield from _named_paths(child)


def _called(node: ast.AST) -> str:
    """Return the dotted name that a node calls, or "" if it is no call."""
    return ast.unparse(node.func) if isinstance(node, ast.Call) else ""


def _writes(node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and _called(node).endswith("open"):
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        return any(re.fullmatch("[wax]b?", str(getattr(x, "value", ""))) for x in arguments)
    return bool(WRITERS.search(_called(node)))


def _matching_files(names: Iterable[str], folders: set[Path]) -> set[Path]:
    """Find the names in the folders, and in any folder that is itself named, as by a join."""
    names = {os.path.expanduser(name) for name in names if name.isprintable()}
    folders = folders | {f / name for f in folders for name in names if os.path.isdir(f / name)}
    files = {folder / name for folder in folders for name in names}
    for pattern in (name for name in names if re.search(r"\*.*\.\w+$", name)):
        files |= {f / match for f in folders for match in glob.glob(pattern, root_dir=f)}
    return {path for path in files if os.path.isfile(path) and ".py" not in path.suffix}


def input_files(modules: Iterable[str], arguments: Iterable[str]) -> dict[str, Any]:
    """Return what config.json records of the files that the user's code reads, such as a map.

    "reads" has a hash of each file that the source or its arguments name. "unnamed_reads" lists the
    source files that read something although no such file was found.
    """
    sources = {file: _parsed(file) for file, _ in _user_modules(modules, True).values()}
    names = [*arguments, *(name for tree in sources.values() for name in _named_paths(tree))]
    folders = {Path.cwd(), *(file.parent for file in sources)}
    files = sorted(map(os.path.abspath, _matching_files(names, folders))) if sources else []
    here = os.path.join(os.getcwd(), "")
    if files:
        return {"reads": {path.removeprefix(here): file_hash(path) for path in files}}
    readers = [
        file.name
        for file, tree in sources.items()
        if any(READERS.search(_called(node)) and not _writes(node) for node in ast.walk(tree))
    ]
    return {"unnamed_reads": readers} if readers else {}
