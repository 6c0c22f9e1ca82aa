"""Datasets for tests."""

import json

from rollout.tasks.registry import Tasks
from trainer.config.parse import build
from trainer.config.sources import routed_env
from trainer.data.dataset import Data, Dataset
from trainer.data.source import Entry, SourceRows


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def load_datasets(config, tasks):
    data = Data(config, tasks)
    return data.training(data.new_split()), data.evaluation()


def datasets(settings):
    """The training set and the evaluation set, as a run loads them."""
    config = build({"model.name": "m"} | settings)
    return load_datasets(config, Tasks(routed_env(config), "."))


def rows_of(dataset):
    return [json.loads(dataset.evaluation_prompt(index).row) for index in range(len(dataset))]


def one_row(row, origin="rows.csv", place="line 2"):
    return Dataset([SourceRows(origin, [Entry("0", place, "task", json.dumps(row).encode())])])
