"""Reproduce Malmström et al. (2022): train their network, draw figures 2 and 3, test the claims."""

import argparse
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch

import demur
from benchmarks import datasets
from demur.evaluation import metrics
from demur.schema import Options
from demur.system.text import percent, table
from demur.uncertainty.decision import decide
from demur.uncertainty.laplace.predictive import sample_logits
from examples.mnist import tensors

GAMMA = 0.9
DROPOUT_PASSES = 100
VOTES = Options(method="votes")
DIGITS = np.arange(10)


@torch.inference_mode()
def mc_dropout(network: torch.nn.Module, images: torch.Tensor) -> np.ndarray:
    """Eq. 21, as a plain loop."""
    torch.manual_seed(0)
    network.train()
    votes = torch.zeros(len(images), 10)
    for _ in range(DROPOUT_PASSES):
        votes += torch.nn.functional.one_hot(network(images).argmax(1), 10)
    network.eval()
    return votes.double().numpy() / DROPOUT_PASSES


def figure_2(
    pixels, labels, pmfs: dict[str, np.ndarray], ensembles: np.ndarray, file: Path
) -> None:
    figure, axes = plt.subplots(3, len(pixels), figsize=(12, 6.5), layout="constrained")
    for column, (picture, bars, boxes) in enumerate(axes.T):
        picture.imshow(pixels[column, ..., 0], cmap="gray")
        picture.set(title=f"label {labels[column]}", xticks=[], yticks=[])
        for place, (name, pmf) in enumerate(pmfs.items()):
            bars.bar(DIGITS + (place - 1) * 0.28, pmf[column], 0.28, label=name)
        bars.set(xticks=DIGITS, ylim=(0, 1))
        boxes.boxplot(ensembles[column].T, positions=DIGITS, showfliers=False)
        boxes.set(ylim=(0, 1), xlabel="class")
    axes[1, 0].set_ylabel("probability")
    axes[1, 0].legend(fontsize="small")
    axes[2, 0].set_ylabel("softmax of the samples")
    figure.savefig(file, dpi=80)


def figure_3(labels: np.ndarray, pmfs: dict[str, np.ndarray], file: Path) -> None:
    figure, axes = plt.subplots(2, 2, figsize=(12, 9), layout="constrained")
    gammas = np.linspace(0, 0.999, 100)
    for name, pmf in pmfs.items():
        right, accepted = pmf.argmax(1) == labels, pmf.max(1) >= gammas[:, None]
        axes[0, 0].plot(gammas, [right[rows].mean() for rows in accepted], label=name)
        axes[0, 1].plot(gammas, 1 - accepted.mean(1))
    axes[0, 0].set(title="(a) accuracy outside the outlier class", xlabel="γ")
    axes[0, 0].legend()
    axes[0, 1].set(title="(b) share in the outlier class", xlabel="γ")
    votes = pmfs["votes"]
    decisions = {
        f"(c) votes, with the outlier class at γ = {GAMMA}": np.where(
            votes.max(1) < GAMMA, 10, votes.argmax(1)
        ),
        "(d) votes, all images": votes.argmax(1),
    }
    for axis, (title, decided) in zip(axes[1], decisions.items(), strict=True):
        counts = np.zeros((10, decided.max() + 1), int)
        np.add.at(counts, (labels, decided), 1)
        axis.imshow(counts**0.3, cmap="Blues")
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if row == column else "black"
            axis.text(column, row, count or "", ha="center", va="center", color=colour, size=9)
        axis.set(title=title, xlabel="decision", ylabel="label", yticks=DIGITS)
        axis.set_xticks(range(counts.shape[1]), [*DIGITS, "out"][: counts.shape[1]])
    figure.savefig(file, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=datasets.BUILD, help="a folder for the figures")
    out = parser.parse_args().out
    network = datasets.paper_network()
    predictor = demur.load(datasets.paper_bundle(), "cpu")
    test, fashion = datasets.mnist_test(), datasets.foreign_to_digits()["Fashion"]
    pixels = np.stack([example.source for example in test + fashion])[..., None]
    images, labels = torch.from_numpy(pixels) / 255, tensors(test)[1].numpy()

    @torch.inference_mode()
    def served(options: Options) -> tuple[np.ndarray, np.ndarray]:
        """Return each image's PMF, and whether it is unfamiliar."""
        method = predictor.task.methods[options.method]
        pmfs = []
        unfamiliar = []
        for part in np.split(pixels, 100):
            scores = method.score(method.run_network(part, options), options)
            pmfs.append(scores.pmf)
            unfamiliar.append(decide(scores, method.thresholds(options)).unfamiliar)
        return np.concatenate(pmfs), np.concatenate(unfamiliar)

    methods = {
        "softmax": lambda: (network(images).double().softmax(1).detach().numpy(), False),
        "MC dropout": lambda: (mc_dropout(network, images), False),
        "votes": lambda: served(VOTES),
        "demur's default": lambda: served(Options()),
    }
    rows = [["", "accuracy", "flagged", "right if accepted", "wrong if flagged"]]
    rows[0] += ["error AUROC", "Fashion accepted", "µs an image"]
    pmfs = {}
    for name, method in methods.items():
        start = time.perf_counter()
        pmf, unfamiliar = method()
        cost = (time.perf_counter() - start) / len(pixels) * 1e6
        flagged, foreign_flagged = np.split((pmf.max(1) < GAMMA) | unfamiliar, [len(test)])
        pmfs[name] = pmf = pmf[: len(test)]
        right, doubt = pmf.argmax(1) == labels, metrics.doubt(pmf)
        shares = (percent(x.mean()) for x in (right, flagged, right[~flagged], ~right[flagged]))
        auroc = metrics.auroc(doubt[right], doubt[~right])
        rows.append(
            [name, *shares, f"{auroc:.3f}", percent(1 - foreign_flagged.mean()), f"{cost:.0f}"]
        )
    print(table(rows))

    del pmfs["demur's default"]
    unsure = np.flatnonzero(pmfs["votes"].max(1) < 0.75)[:4]
    votes = predictor.task.methods["votes"]
    gaussian = votes.head.sampled_gaussian(votes.run_network(pixels[unsure], VOTES))
    ensembles = sample_logits(*gaussian, votes.head.noise()).softmax(1).numpy()
    chosen = {name: pmf[unsure] for name, pmf in pmfs.items()}
    out.mkdir(parents=True, exist_ok=True)
    figure_2(pixels[unsure], labels[unsure], chosen, ensembles, out / "paper-figure-2.png")
    figure_3(labels, pmfs, out / "paper-figure-3.png")
    print(f"The figures are in {out}.")


if __name__ == "__main__":
    main()
