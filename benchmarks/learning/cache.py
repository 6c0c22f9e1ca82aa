"""Whether stale KV harms learning, on the task of staleness.py. It takes about half an hour, and can be resumed.

Workers run ahead to a bound of 8, under each cache policy. The gap in logprob is the audit's, so it shows stale KV and
not how far the policy has moved. To save time, only the first episode of each group in every fifth step is audited.
"""

import sys
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from benchmarks.common import in_new_process, report
from benchmarks.learning import staleness
from benchmarks.learning.runs import Record, mean_of, remembered, table
from buffer.messages import pack_groups, unpack_groups
from tests.support.runs import ASYNC
from trainer.audit import audit
from trainer.run_folder.layout import AUDIT

LEAST_CARRIED = 1 / 3
STALE = {
    staleness.BOUND: 8,
    f"{ASYNC}.pace": False,
    "generator.max_groups": 12,  # or the first 9 batches would all be played before the first sync
    "trainer.loss": "ppo",
    "run.audit": True,
}
ARMS: dict[str, dict[str, Any]] = {
    "salt": {},
    "flush": {"generator.use_cache_salt": False, f"{ASYNC}.clear_kv_cache_on_weight_sync": True},
    "neither": {"generator.use_cache_salt": False},
}


def audit_a_sample(run: Path) -> dict[str, Any]:
    for path in (run / AUDIT).glob("step-*.msgpack"):
        kept = int(path.stem.removeprefix("step-")) % 5 == 0
        groups = unpack_groups(path.read_bytes())
        path.write_bytes(pack_groups([replace(one, trajectories=one.trajectories[:kept]) for one in groups]))
    return audit(run)


def measure(settings: dict[str, Any], folder: Path) -> Record:
    return staleness.measure(settings, folder) | {"audit": in_new_process(audit_a_sample, folder / "run")}


def check_stale(run: Record) -> None:
    """On a machine of another speed, the task may not bring out what is being studied."""
    if (carried := mean_of(run["steps"], "carried_fraction", "sampled_tokens")) < LEAST_CARRIED:
        sys.exit(f"Only {carried:.0%} of the tokens came after a sync. Raise --pause above a step's time.")
    if (reached := max(step["staleness_max"] for step in run["steps"])) < 7:
        sys.exit(f"At bound 8, staleness reached only {reached}. Lower --pause to under two steps' time.")


def main() -> None:
    options = staleness.parser(__doc__, "cache", steps=20, seeds=3).parse_args()
    runs: dict[str, list[Record]] = {name: [] for name in ARMS}
    for seed in range(options.seeds):
        for name, changes in ARMS.items():
            settings = staleness.task(options) | STALE | changes | {"run.seed": seed}
            path = options.dir / f"{name}-{seed}.json"
            runs[name].append(remembered(path, settings, partial(measure, settings)))
            check_stale(runs[name][-1])
    columns = {
        "Final reward": itemgetter("final"),
        "Cache hits": lambda run: mean_of(run["steps"], "cache_hit_rate", "prompt_tokens"),
        "Gap, fresh tokens": lambda run: run["audit"]["fresh"]["mean_gap"],
        "Gap, after a sync": lambda run: run["audit"]["carried"]["mean_gap"],
    }
    report("cache", table(columns, runs), runs)


if __name__ == "__main__":
    main()
