"""How often `--max-error` fails, in a simulation where the truth is known."""

from benchmarks.flag.plan import Plan
from demur.system.text import percent, table
from examples.simulation import RUNS, error_bounds

_CASES = [(0.01, 1000, 1), (0.01, 7000, 1), (0.01, 7000, 3), (0.05, 300, 1), (0.05, 2000, 3)]
"""The rate, the number of images and the overconfidence."""


def run(plan: Plan) -> None:
    """Print the table, which needs no image and so is the same under every plan."""
    rows = [["--max-error", "images", "overconfidence", "failed", "refused", "accepted", "best"]]
    for case in _CASES:
        outcome = error_bounds(*case)
        counts = [*case, outcome["failed"], outcome["refused"]]
        rows.append([*map(str, counts), percent(outcome["accepted"]), percent(outcome["best"])])
    print(f"\nThe error bound in {RUNS} simulated runs; best is what the true risk allows")
    print(table(rows), flush=True)
