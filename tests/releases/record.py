"""Records what a release offers and stores, for test_releases.py to hold later code to.

Run it with the release's code on the path, not this checkout's:

    PYTHONPATH=CHECKOUT python tests/releases/record.py CHECKOUT tests/releases/COMMIT
"""

import importlib
import inspect
import json
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

COMMANDS = ("trainer.main", "trainer.evaluate", "trainer.episodes", "trainer.audit", "trainer.report")
COMMANDS += ("rollout.worker", "buffer.status")
MODULES = ("buffer", "rollout", "trainer", "buffer.messages", "trainer.losses")
# Programs are handed these objects and never make one, so their constructors are not promised.
ONLY_RECEIVED = ("Run", "LossInputs")
TASK = """import time


def reward(completion, row):
    return sum(map(str.isalpha, completion)) / (len(completion) + 1)


def slowly(inputs):
    time.sleep(1)  # so that groups pile up in Redis
    return -inputs.advantages * inputs.log_ratio.exp()
"""
CONFIG = """model.name = "model"
run = {dir = "run", audit = true}
data.train = "rows.jsonl"
env.name = "task.py:reward"
generator = {n_samples_per_prompt = 4, max_new_tokens = 6}
trainer = {steps = 8, batch_size = 2, lr = 3e-3, fully_async.max_staleness_steps = 2}
"""


def parameters(code):
    """Each one's name, and whether it is required."""
    try:
        return {name: p.default is p.empty for name, p in inspect.signature(code).parameters.items()}
    except (TypeError, ValueError):
        return {}


def offered(module_name):
    module = importlib.import_module(module_name)
    imported = re.findall(r"\w+", " ".join(re.findall(r"(?m)^(?:from|import) .*", inspect.getsource(module))))
    for name in getattr(module, "__all__", [n for n in vars(module) if n[0] != "_" and n not in imported]):
        value = getattr(module, name)
        yield f"{module_name}:{name}", {} if name in ONLY_RECEIVED else parameters(value)
        for member in vars(value) if inspect.isclass(value) else ():
            if member[0] != "_":
                yield f"{module_name}:{name}.{member}", parameters(getattr(value, member))


def shown_only(imports, checkout):
    """Only what the user's manual and the examples show is promised. The page on the code's layout promises nothing."""
    pages = [
        page for page in [checkout / "README.md", *checkout.glob("docs/*.md")] if page.stem != "contributing"
    ]
    code = [span for page in pages for span in re.findall(r"(?s)```.*?```|`[^`]*`", page.read_text())]
    code += [file.read_text() for file in checkout.glob("examples/*.py")]
    words = set(re.findall(r"\w+", " ".join(code).lower()))  # `run.publish` shows Run.publish
    return {
        name: value
        for name, value in imports.items()
        if words.issuperset(name.partition(":")[2].lower().split("."))
    }


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, check=True, **options
    ).stdout


def interface(checkout):
    helps = {command: python("-m", command, "--help", cwd=checkout) for command in COMMANDS}
    manual = "\n".join(page.read_text() for page in [checkout / "README.md", *checkout.glob("docs/*.md")])
    return {
        "imports": shown_only(dict(pair for module in MODULES for pair in offered(module)), checkout),
        "flags": {
            command: sorted(set(re.findall(r"(?<![\w-])--[a-z-]+", text))) for command, text in helps.items()
        },
        "settings": dict(re.findall(r"(?m)^  ([a-z_.]+) = (.*)$", helps["trainer.main"])),
        "command_lines": sorted(
            set(re.findall(r"-m trainer\.main ([^`\n&#[][^`\n&#]*)", manual.replace("\\\n", "")))
        ),
    }


def stop_a_run_half_way(folder):
    from tests.support import tiny

    tiny.save_model(folder / "model", hidden_size=16, intermediate_size=16, head_dim=8, num_hidden_layers=1)
    (folder / "task.py").write_text(TASK)
    (folder / "config.toml").write_text(CONFIG)
    (folder / "rows.jsonl").write_text("".join(f'{{"prompt": "Question {n}?"}}\n' for n in range(10)))
    command = [sys.executable, "-B", "-m", "trainer.main", "config.toml", "trainer.loss=task.py:slowly"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as trainer:
        next(line for line in trainer.stdout if line.startswith("step 3/8"))
        time.sleep(0.2)
        trainer.send_signal(signal.SIGINT)
    for name in ("logs", ".staging"):
        shutil.rmtree(folder / "run" / name)
    for name in ("report.html", "redis.url", "redis/redis.conf"):  # the last two hold a port and a password
        (folder / "run" / name).unlink()


def main():
    checkout, target = (Path(argument).resolve() for argument in sys.argv[1:])
    target.mkdir(exist_ok=True)
    sections = (f' "{name}": {json.dumps(part)}' for name, part in interface(checkout).items())
    (target / "interface.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")
    with tempfile.TemporaryDirectory() as folder, tarfile.open(target / "files.tar.xz", "w:xz") as archive:
        stop_a_run_half_way(Path(folder))
        archive.add(folder, ".")
        for name in ("examples", "recipes"):
            archive.add(
                checkout / name, name, filter=lambda entry: None if "__pycache__" in entry.name else entry
            )


if __name__ == "__main__":
    main()
