"""The steering experiment of Loquercio et al.: errors, likelihoods and the intervals' coverage."""

import numpy as np
import torch

from benchmarks.regressions import driving, steering_bundle
from benchmarks.variants import Run, Variants, likelihoods
from demur.system.text import table
from demur.uncertainty.intervals import conformal_rank, sorted_scores

NOISE = (0, 0.02, 0.05, 0.1, 0.2)
SPLITS = 200


def halves(count: int) -> list[tuple[torch.Tensor, ...]]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randperm(count, generator=generator).chunk(2) for _ in range(SPLITS)]


def coverage(calibration: Run, test: Run) -> float:
    scores = sorted_scores(calibration.errors, calibration.calibrated)
    reach = scores[conformal_rank(0.9, len(scores))] * test.calibrated.sqrt()
    return (test.errors.abs() <= reach).float().mean().item()


def main() -> None:
    _, earlier, later = driving()
    variants = Variants(steering_bundle(earlier))
    print(variants.served.manifest.dropout)
    by_time, at_random, errors = [], [], []
    for noise in NOISE:
        calibration, test = variants.runs(earlier, noise, 1), variants.runs(later, noise, 2)
        by_time.append(likelihoods(calibration, test))
        errors.append(
            {name: run.errors.square().mean().sqrt().item() for name, run in test.items()}
        )
        # The bundle has seen none of the later frames, so they can be split again.
        results = [
            likelihoods(*({name: run.rows(half) for name, run in test.items()} for half in split))
            for split in halves(len(later))
        ]
        at_random.append({name: np.mean([row[name] for row in results]) for name in test})
        if not noise:
            served = test["both"]
    print(f"Always steering straight: RMSE {served.truth.square().mean().sqrt():.3f}")
    for title, rows in {
        "RMSE": errors,
        "NLL, by time": by_time,
        "NLL, at random": at_random,
    }.items():
        lines = [
            (str(n), *map("{:.3f}".format, r.values())) for n, r in zip(NOISE, rows, strict=True)
        ]
        print(table([(title, *rows[0]), *lines]), end="\n\n")
    shares = [coverage(*map(served.rows, split)) for split in halves(len(later))]
    print(f"90% intervals cover {np.mean(shares):.1%} over {SPLITS} random splits, and ", end="")
    print(f"{(served.errors.abs() <= served.reach).float().mean():.1%} as served, split by time.")


if __name__ == "__main__":
    main()
