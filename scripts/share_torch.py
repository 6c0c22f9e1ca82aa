"""Gives another virtual environment the torch of this Python: `python scripts/share_torch.py VENV`.

Hard links take no time and no space, and pip can later remove either copy without harming the other.
"""

import os
import shutil
import sys
from importlib import metadata
from pathlib import Path

# torch and the largest of its dependencies. pip installs the others.
PACKAGES = ("torch", "sympy", "networkx")


def share_torch(venv):
    """The environment must be new, and of the same version of Python."""
    target = Path(venv, "lib", f"python{sys.version_info.major}.{sys.version_info.minor}", "site-packages")
    target.mkdir(parents=True, exist_ok=True)
    for package in map(metadata.distribution, PACKAGES):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            source = package.locate_file(name)
            if source.is_dir():
                shutil.copytree(source, target / name, copy_function=_link_or_copy)
            else:
                _link_or_copy(source, target / name)


def _link_or_copy(source, target):
    try:
        os.link(source, target)
    except OSError:
        # A hard link cannot lead to another file system.
        shutil.copy2(source, target)


if __name__ == "__main__":
    share_torch(sys.argv[1])
