"""The motion experiment of Loquercio et al.: calibrated on warps, scored on Middlebury."""

import numpy as np
import torch
from scipy import stats

import demur
from benchmarks.datasets import BUILD
from benchmarks.regressions import middlebury_tiles, motion_network, motion_photos
from benchmarks.variants import Run, Variants, likelihoods
from demur.system.text import table
from examples import motion

NOISE = (0, 0.02, 0.05, 0.1)
_BINS = np.arange(-7.25, 7.5, 0.5)


def end_point_error(run: Run) -> float:
    return run.errors.norm(dim=1).nanmean().item()


def divergence(run: Run) -> float:
    """KL from each tile's true flow vectors to the predicted ones, as histograms."""
    values = []
    for truth, mean in zip(run.truth.numpy(), run.mean.numpy(), strict=True):
        known = np.isfinite(truth).all(0)
        counts = (np.histogram2d(*flow[:, known].clip(-7, 7), _BINS)[0] for flow in (truth, mean))
        values.append(stats.entropy(*(count.ravel() + 0.01 for count in counts)))
    return float(np.mean(values))


def covered(run: Run) -> float:
    return (run.errors.abs() <= run.reach)[run.truth.isfinite()].float().mean().item()


def main() -> None:
    network, tiles, out = motion_network(), middlebury_tiles(), BUILD / "motion"
    torch.manual_seed(1)
    fitting, calibration, constants, fresh = (
        motion.as_examples(*motion.warps(motion_photos(part), count))
        for part, count in (("train", 1000), ("val", 400), ("val", 100), ("val", 200))
    )
    demur.export_bundle(network, fitting, out, calibration=calibration, task="regression")
    variants = Variants(out)
    print(variants.served.manifest.dropout)
    rows = [("", "noise", "EPE", "KL", "NLL")]
    for noise in NOISE:
        test = variants.runs(tiles, noise, 2)
        for name, nll in likelihoods(variants.runs(constants, noise, 1), test).items():
            run = test.get(name, test["both"])
            figures = end_point_error(run), divergence(run), nll
            rows.append((name, str(noise), *map("{:.3f}".format, figures)))
    print(table(rows))
    real, synthetic = (variants.runs(examples, 0, 0)["both"] for examples in (tiles, fresh))
    print(
        f"{len(tiles)} tiles; no motion at all has an EPE of {real.truth.norm(dim=1).nanmean():.3f}"
    )
    print(
        f"90% intervals cover {covered(synthetic):.1%} of new warps, {covered(real):.1%} of these."
    )


if __name__ == "__main__":
    main()
