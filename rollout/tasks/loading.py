"""Finds the user's code by name: `module:attr` or `file.py:attr`."""

import difflib
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from buffer.errors import ConfigError
from rollout.tasks.code_files import code_files, code_hash
from rollout.tasks.tracebacks import format_error

_imported: dict[Path, str] = {}  # the hash that each of the user's files had when it was last loaded


def load_object(setting: str, name: str, workdir: str, *, watch_edits: bool = True) -> Any:
    """Look in the trainer's `workdir` first, then in the current folder. `setting` is named in errors.

    With `watch_edits`, modules that have changed since an earlier call are imported again. That reads the source of
    the object's whole package, which takes too long for a library such as torch.
    """
    source, _, attribute = name.rpartition(":")
    if not source or not attribute:
        raise ConfigError(f"{setting} = {name!r} must have the form module:attr or file.py:attr.")
    folders = [Path(workdir), Path.cwd()]
    file = next((folder / source for folder in folders if (folder / source).is_file()), None)
    if source.endswith(".py") and file is None:
        raise ConfigError(f"{setting} names the file {source}, which is not in {workdir}. Correct the path.")
    for folder in [file.parent] if file else folders:
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    if watch_edits:
        _forget_if_edited(code_files(name, workdir))
    try:
        module = _run_file(file) if file and source.endswith(".py") else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{setting}: cannot import {source}. {format_error(error)}") from None
    if not hasattr(module, attribute):
        names = {other.lower(): other for other in dir(module)}
        near = difflib.get_close_matches(attribute.lower(), names, 1)
        hint = f" Did you mean {names[near[0]]}?" if near else ""
        raise ConfigError(f"{setting}: {source} defines no {attribute}.{hint}")
    return getattr(module, attribute)


def _forget_if_edited(files: list[Path]) -> None:
    """A worker can outlive its trainer, and must not go on scoring with the modules that it imported earlier."""
    hashes = {file.resolve(): code_hash([file]) for file in files}
    if any(_imported.get(file, now) != now for file, now in hashes.items()):
        for name, module in list(sys.modules.items()):
            file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
            if isinstance(file, str) and name != "__main__" and Path(file).resolve() in hashes:
                del sys.modules[name]
        importlib.invalidate_caches()
    _imported.update(hashes)


def _run_file(file: Path) -> ModuleType:
    name = f"saltstream_user_{file.stem}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
