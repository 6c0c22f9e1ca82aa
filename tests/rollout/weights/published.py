"""Real bfloat16 versions, as the trainer writes them after AdamW steps at lr 1e-6 on random gradients."""

from pathlib import Path

import torch

from trainer.config.parse import build
from trainer.distributed.ranks import ALONE_ON_CPU
from trainer.distributed.tensor_files import read_tensors
from trainer.learner.learner_group import LearnerGroup
from trainer.publish.publisher import Publisher
from trainer.run_folder.folder import RunFolder


class Published:
    def __init__(self, model, folder, changes=None, ranks=ALONE_ON_CPU):
        settings = {"model.name": model, "model.dtype": "bfloat16", "trainer.lr": 1e-6} | (changes or {})
        self.folder, self.paths, self.learners = Path(folder), [], LearnerGroup(ranks)
        self.learners.load(config := build(settings), None)
        self._publisher = Publisher(config, RunFolder(self.folder), self.learners, None, "0" * 15)

    def add(self, count=1):
        for _ in range(count):
            if version := len(self.paths):
                for weight in self.learners._learner._trained:
                    weight.grad = torch.randn_like(weight)
                self.learners.update(version)
            path = self._publisher.write(version)
            self.learners.save_weights(self.folder / f"truth-{version}", "bfloat16")
            self.paths.append(str(path))
        return self

    def assert_is(self, version, folder):
        assert_same_weights(self.folder / f"truth-{version}", folder)


def assert_same_weights(expected, found):
    expected, found = (dict(read_tensors(Path(folder), "model")) for folder in (expected, found))
    assert expected and expected.keys() == found.keys()
    assert [name for name in expected if not torch.equal(expected[name], found[name])] == []
