"""The files that make up the user's code, so that we can tell when it has been edited."""

import ast
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from importlib.machinery import PathFinder
from pathlib import Path

from rollout.variables import PACKAGES


def code_files(name: str, workdir: str) -> list[Path]:
    """The file that `module:attr` or `file.py:attr` names, and the user's modules that it imports, however deeply.

    The user's modules are those beside that file or in its package, in the working directory, or on $PYTHONPATH.
    Nothing is run: imports are read from the source, so those inside functions count too.
    """
    source, _, attribute = name.rpartition(":")
    if source == "verifiers":  # the user's code is the task set's module
        source = attribute.replace("-", "_").lower()
    on_path = map(Path, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    # A folder into which pip has installed packages holds libraries, which would take minutes to read.
    own = [folder for folder in on_path if not any(folder.glob("*.dist-info"))]
    folders = [folder.absolute() for folder in (Path(workdir), Path(), *own)]
    # If the task is in an installed package, this maps that package's name to the folder that holds it.
    packages: dict[str, Path] = {}
    if source.endswith(".py"):
        found = [folder / source for folder in folders if (folder / source).is_file()][:1]
        folders[:0] = [file.parent for file in found]
    elif not source or (top := source.partition(".")[0]) in PACKAGES:
        return []
    else:
        if spec := PathFinder.find_spec(top, [*map(str, sys.path)]):
            packages[top] = Path(next(iter(spec.submodule_search_locations or [spec.origin or ""]))).parent
        found = _module_files(source, [*folders, *packages.values()])
    for file in found:  # the list grows as it is read
        for level, module in _imports(_read(file)):
            top = module.partition(".")[0]
            if level:
                places = list(file.parents[level - 1 : level])
            else:
                places = [] if top in PACKAGES else [packages[top]] if top in packages else folders
            found += [other for other in _module_files(module, places) if other not in found]
    return found


def code_hash(files: Iterable[Path]) -> str:
    """The hash covers their contents alone, so that the files may move."""
    return hashlib.sha256(b"".join(hashlib.sha256(_read(file)).digest() for file in files)).hexdigest()


def _module_files(module: str, folders: list[Path]) -> list[Path]:
    """The files that importing it runs. For `a.b`, those are `a/__init__.py` and `a/b.py`."""
    parts = module.split(".")
    for folder in folders:
        paths = [os.path.join(folder, *parts[:count]) for count in range(1, len(parts) + 1)]
        files = [path + ending for path in paths for ending in ("/__init__.py", ".py")]
        if found := [Path(file) for file in files if os.path.isfile(file)]:
            return found
    return []


@lru_cache(256)
def _imports(source: bytes) -> list[tuple[int, str]]:
    """Each import's number of leading dots, and its name. In `from a import b`, `b` may be a module too."""

    def names(tree: ast.AST) -> Iterator[tuple[int, str]]:
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from ((0, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                package = f"{node.module}." if node.module else ""
                yield from ((node.level, package + alias.name) for alias in node.names)

    try:
        return list(names(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):  # importing the file says what is wrong with it
        return []


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError:
        return b""
