"""Importing and fingerprinting what a config names as `file.py:name` or `module:name`."""

import ast
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from skerry.errors import UserError, describe
from skerry.hashing import digest

_loaded_files: dict[tuple[Path, str], ModuleType] = {}


def source_file(reference: str) -> Path | None:
    where = reference.rpartition(":")[0]
    return Path(where) if where.endswith(".py") else None


def import_object(reference: str) -> Any:
    where, _, name = reference.rpartition(":")
    file = source_file(reference)
    try:
        module = _import_file(file) if file else importlib.import_module(where)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"{where} cannot be imported: {describe_with_line(error, file)}") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        found = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UserError(f"{where} has no {name!r}; it has: {', '.join(found) or 'nothing'}") from None


def describe_with_line(error: BaseException, file: Path | None) -> str:
    """An error with the line of the user's file that it came through."""
    lines = [
        frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)
    ]
    return describe(error) + (f" ({file.name} line {lines[-1]})" if file and lines else "")


@contextmanager
def blaming(kind: str, reference: str) -> Iterator[None]:
    """Turn what a user's code raises into one message that names it. Built-ins keep their tracebacks."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or ":" not in reference:
            raise
        problem = describe_with_line(error, source_file(reference))
        raise UserError(f"{kind} {reference.rpartition(':')[2]!r} raised {problem}") from error


def source_hash(reference: str) -> str:
    """A hash of the file that defines it and of the neighbours that it imports, wherever they lie."""
    file = source_file(reference) or _module_file(reference.rpartition(":")[0])
    return digest("source", _sources(file)) if file else ""


def _import_file(file: Path) -> ModuleType:
    # Keyed by content, so that a notebook that edits the file and trains again gets the new code.
    key = (file, digest("source", _sources(file)))
    if key not in _loaded_files:
        roots = import_roots(file)
        sys.path[:0] = [str(root) for root in roots if str(root) not in sys.path]
        package = file.parent.relative_to(roots[0]).parts
        module = ModuleType(".".join([*package, f"_skerry_{file.stem}_{key[1][:8]}"]))
        module.__package__ = ".".join(package)
        module.__file__ = str(file)
        sys.modules[module.__name__] = module
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
        _loaded_files[key] = module
    return _loaded_files[key]


def import_roots(file: Path) -> list[Path]:
    """Where its imports are found: above the package that it is in, and beside it."""
    outside = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    return list(dict.fromkeys([outside, file.parent]))


def _module_file(module: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(module)
    except Exception as error:
        raise UserError(f"{module} cannot be imported: {describe(error)}") from error
    if spec is None:
        raise UserError(f"there is no module {module!r}; for a file, write {module}.py:function")
    return Path(spec.origin) if spec.origin and spec.origin.endswith(".py") else None


def _sources(file: Path) -> list[str]:
    return list(source_files(file).values())


def source_files(file: Path) -> dict[Path, str]:
    """The text of a file and of the neighbours that it imports."""
    texts: dict[Path, str] = {}
    waiting = [file]
    # For an installed package, following imports would take in every library beside it.
    roots = [] if "site-packages" in file.parts else import_roots(file)
    while waiting:
        if (path := waiting.pop()) not in texts:
            try:
                texts[path] = importlib.util.decode_source(path.read_bytes())
                tree = ast.parse(texts[path], path.name)
                waiting += [found for root in roots for found in _imported_neighbours(tree, path, root)]
            except (OSError, SyntaxError, ValueError) as error:
                raise UserError(f"{path} cannot be read: {describe(error)}") from error
    return texts


def _imported_neighbours(tree: ast.AST, path: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                folder = path.parents[level - 1] if level else root
                for part in filter(None, f"{package}.{alias.name}".split(".")):
                    folder /= part
                    yield from filter(Path.is_file, [folder.with_suffix(".py"), folder / "__init__.py"])
