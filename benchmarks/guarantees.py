"""The stated rates, the flag over HTTP, and what the flag costs."""

import statistics
import time
from collections.abc import Callable

import httpx
import numpy as np
import onnx
import torch
from demur.classifier import activations

from benchmarks import datasets
from benchmarks.servers import serving
from benchmarks.trials import CPU, Trial
from demur.bundle.serialisation import from_arrays
from demur.graph.editing import cut
from demur.runtime.session import Session
from demur.system.text import percent, table
from demur.uncertainty.ood.score import OODScore
from examples.simulation import RUNS, error_bounds


def show_error_bounds() -> None:
    rows = [["--max-error", "images", "overconfidence", "failed", "refused", "accepted", "best"]]
    for case in [
        (0.01, 1000, 1),
        (0.01, 7000, 1),
        (0.01, 7000, 3),
        (0.05, 300, 1),
        (0.05, 2000, 3),
    ]:
        failed, refused, accepted, best = error_bounds(*case).values()
        rows.append([*map(str, (*case, failed, refused)), percent(accepted), percent(best)])
    print(f"\nThe error bound in {RUNS} simulated runs; best is what the true risk allows")
    print(table(rows))


def show_foreign_over_http() -> None:
    rows = []
    with serving() as server, httpx.Client(base_url=server.url, trust_env=False) as http:
        for name, examples in {
            "MNIST": datasets.mnist_test(),
            **datasets.foreign_to_digits(),
        }.items():
            answers = [
                http.post("/v1/predict", content=datasets.png(example)).json()
                for example in examples
            ]
            rows.append([name, percent(np.mean(["unfamiliar" in a["reasons"] for a in answers]))])
    print(f"\nPlain `demur serve`: called unfamiliar\n{table(rows)}")


@torch.inference_mode()
def show_cost(trial: Trial) -> None:
    """The taps and the score, against the same graph with only the features left."""
    bundle, weights = trial.bundle, trial.classifier.weights
    model = onnx.load_from_string(bundle.graph)
    bare = Session(cut(model, [model.graph.node[-1].input[-1]]).SerializeToString())
    tapped, novelty = Session(bundle.graph), from_arrays(OODScore, "novelty", bundle.arrays, CPU)
    torch.set_num_threads(1)  # As in a worker.

    def seconds(work: Callable[[np.ndarray], object], batch: np.ndarray) -> float:
        start = time.perf_counter()
        work(batch)
        return time.perf_counter() - start

    def network_alone(batch: np.ndarray) -> object:
        return torch.addmm(weights[:, -1], torch.from_numpy(bare.run(batch)[0]), weights[:, :-1].T)

    def with_familiarity(batch: np.ndarray) -> object:
        return novelty.strangeness(activations(tapped.run(batch), weights))

    rows = [["batch", "network ms", "with familiarity", "added"]]
    for size in (1, 8):
        batch = np.array([bundle.manifest.input.pixels(e.source) for e in trial.test[:size]])
        pairs = [
            [seconds(f, batch) for f in (network_alone, with_familiarity)]
            for _ in range(400 // size)
        ]
        without, with_it = (1e3 * statistics.median(times) for times in zip(*pairs, strict=True))
        rows.append([str(size), f"{without:.2f}", f"{with_it:.2f}", percent(with_it / without - 1)])
    print(f"\nWhat familiarity costs\n{table(rows)}")
