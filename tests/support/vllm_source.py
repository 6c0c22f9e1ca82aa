"""One release of vLLM as text. Reading it needs neither a GPU nor the libraries that vLLM imports."""

import ast
import collections
import functools
import inspect
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import torch

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)

# Classes from outside vLLM that its own inherit from, each with an object that has the same attributes.
_OUTSIDE = {"Module": torch.nn.Module(), "NamedTuple": collections.namedtuple("Empty", "")()}


def fetch(version, cache):
    """The Python files of the official GPU wheel. Only they are kept in `cache`, and not its 300 MB of kernels."""
    kept = Path(cache) / f"{version}.zip"
    if not kept.exists():
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            platform = ["--platform", "manylinux_2_28_x86_64", "--only-binary", ":all:"]
            download = [
                sys.executable,
                "-m",
                "pip",
                "download",
                "-q",
                "--no-deps",
                "--no-cache-dir",
                *platform,
            ]
            subprocess.run([*download, "-d", folder, f"vllm=={version}"], check=True)
            (wheel,), partial = Path(folder).glob("*.whl"), Path(folder) / "python.zip"
            with zipfile.ZipFile(wheel) as whole, zipfile.ZipFile(partial, "w") as python:
                for name in whole.namelist():
                    if name.endswith(".py"):
                        python.writestr(name, whole.read(name))
            partial.rename(kept)
    with zipfile.ZipFile(kept) as python:
        return Source({name: python.read(name).decode() for name in python.namelist()})


class Source:
    def __init__(self, files):
        self.files = files
        self._parse = functools.cache(ast.parse)

    def mentions(self, text):
        return any(text in file for file in self.files.values())

    def module(self, name):
        path = name.replace(".", "/")
        text = self.files.get(f"{path}.py", self.files.get(f"{path}/__init__.py"))
        return None if text is None else self._parse(text)

    def find(self, dotted):
        """The module that defines a name such as vllm.config.VllmConfig, and the definition. Imports are followed."""
        module, _, name = dotted.rpartition(".")
        if not (tree := self.module(module)):
            return None
        for node in ast.walk(tree):
            if isinstance(node, (ast.ClassDef, *FUNCTIONS)) and node.name == name and node.col_offset == 0:
                return module, node
        for node in ast.walk(tree):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                if (alias.asname or alias.name) == name:
                    return self.find(f"{self._imported_from(module, node)}.{alias.name}")
        return None

    def member(self, dotted, name):
        """A class's method, or True for another attribute, or None if the class and its bases have no such name."""
        if not (found := self.find(dotted)):
            return None
        module, cls = found
        methods = [node for node in cls.body if isinstance(node, FUNCTIONS) and node.name == name]
        if methods:
            return methods[-1]
        fields = [node for node in cls.body if isinstance(node, ast.Assign | ast.AnnAssign)]
        if name in _assigned(fields) or f"self.{name}" in _assigned([cls]):
            return True
        for base in map(ast.unparse, cls.bases):
            outside = _OUTSIDE.get(base.rpartition(".")[2])
            if outside is not None and hasattr(outside, name):
                return True
            if inherited := self.member(f"{module}.{base}", name):
                return inherited
        return None

    def _imported_from(self, module, node):
        if not node.level:
            return node.module
        is_package = f"{module.replace('.', '/')}/__init__.py" in self.files
        package = module.rsplit(".", node.level - is_package)[0]
        return f"{package}.{node.module}" if node.module else package


def _assigned(trees):
    nodes = (node for tree in trees for node in ast.walk(tree))
    return {ast.unparse(node) for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)}


def mismatch(call, function, *, method):
    """Why `function` would refuse the arguments of `call`. It is empty if they fit."""
    bare = ast.parse(f"def bare({ast.unparse(function.args)}): pass")
    for node in ast.walk(bare):
        if isinstance(node, ast.arg):
            node.annotation = None
        if isinstance(node, ast.arguments):
            node.defaults = [ast.Constant(None) for _ in node.defaults]
            node.kw_defaults = [default and ast.Constant(None) for default in node.kw_defaults]
    # With no annotations, defaults or body left, none of vLLM's code runs here.
    exec(ast.unparse(bare), scope := {})
    signature = inspect.signature(scope["bare"])
    # How many arguments a star stands for is not known, so only the others are checked.
    plain = [one for one in call.args if not isinstance(one, ast.Starred)]
    named = {one.arg: None for one in call.keywords if one.arg}
    starred = len(plain) + len(named) < len(call.args) + len(call.keywords)
    try:
        (signature.bind_partial if starred else signature.bind)(*[None] * method, *plain, **named)
    except TypeError as error:
        return str(error)
    return ""
