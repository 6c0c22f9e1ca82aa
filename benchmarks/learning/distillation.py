"""The demo's trained model teaches its initial model, with no reward in the loss. All three are then evaluated."""

from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common import report
from benchmarks.learning.runs import Record, evaluate, mean_of, parser_for, remembered, shared_settings, train


def measure(settings: dict[str, Any], folder: Path) -> Record:
    (demo := folder / "demo").mkdir()
    train(demo, settings)
    teacher = demo / "run/final"
    steps = train(folder, settings | {"teacher.name": str(teacher), "trainer.advantage": "none"})
    models = {"initial": None, "teacher": teacher, "student": folder / "run/final"}
    return {
        "steps": steps,
        "scores": {name: evaluate(folder, model, 2, settings) for name, model in models.items()},
    }


def main() -> None:
    options = parser_for(__doc__, "distillation", steps=20).parse_args()
    settings = shared_settings(options)
    run = remembered(options.dir / "distillation.json", settings, partial(measure, settings))
    scores, steps = run["scores"], run["steps"]
    rows = [
        *(
            f"{name}: {one['reward_mean']:.2f} +- {one['stderr/reward_mean']:.2f}"
            for name, one in scores.items()
        ),
        f"the student gained {scores['student']['reward_mean'] - scores['initial']['reward_mean']:.2f}",
        f"teacher_kl went from {steps[0]['teacher_kl']:.2f} to {mean_of(steps[-5:], 'teacher_kl'):.2f}",
    ]
    report("distillation", rows, run)


if __name__ == "__main__":
    main()
