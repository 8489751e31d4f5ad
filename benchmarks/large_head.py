"""The uncertainty stage for 1,000 classes, on ResNet-50 and real photos, beside laplace-torch."""

import logging
import resource
import statistics
import time

import numpy as np
import torch
from laplace import Laplace

import demur
from benchmarks.datasets import BUILD, data_folder
from demur.datasets.sets import open_set
from demur.export.backbone.feature_graph import FeatureGraph
from demur.runtime.backbone import BackboneOutput
from demur.runtime.devices import CPU
from demur.system.text import table
from demur.tasks.classification.head import LaplaceHead
from demur.uncertainty.laplace.predictive import sample_logits, standard_noise


def sampling_errors(head: LaplaceHead, output: BackboneOutput) -> dict[str, float]:
    """Mean total variation from the PMF that sampling every class 20,000 times gives."""
    mean, std = head.sampled_gaussian(output)

    def every_class(seed: int) -> np.ndarray:
        noise = standard_noise(mean.shape[1], 1000, seed)
        rows = zip(mean.split(1), std.split(1), strict=True)
        return torch.cat([sample_logits(*row, noise).softmax(1).mean(2) for row in rows]).numpy()

    truth = np.mean([every_class(seed) for seed in range(1, 21)], axis=0)
    pmfs = {
        "as served": head.pmf(output).numpy(),
        "every class": every_class(0),
    }
    return {name: np.abs(pmf - truth).sum(1).mean() / 2 for name, pmf in pmfs.items()}


def laplace_seconds(features: torch.Tensor, weights: torch.Tensor) -> float:
    """One image through its Kronecker form. Given only 512 features, it still takes gigabytes."""
    head = torch.nn.Linear(512, len(weights))
    head.load_state_dict({"weight": weights[:, :512], "bias": weights[:, -1]})
    features = features[:, :512].contiguous()
    posterior = Laplace(torch.nn.Sequential(torch.nn.Identity(), head), "classification")
    data = torch.utils.data.TensorDataset(features, head(features).argmax(1))
    posterior.fit(torch.utils.data.DataLoader(data, batch_size=len(features)))
    start = time.perf_counter()
    posterior(features[:1], link_approx="mc", n_samples=1000)
    return time.perf_counter() - start


def main() -> None:
    logging.getLogger("demur").setLevel(logging.ERROR)
    training, photos = (open_set(data_folder() / "imagenette" / part) for part in ("train", "val"))
    # Flowers and dogs bring the stored features and classes up to a realistic number.
    others = [*open_set(data_folder() / "flowers"), *open_set(data_folder() / "imagewoof/val")]
    fitting = training[::2] + [type(e)(e.name, e.source) for e in others]
    out = BUILD / "resnet50"
    bundle = demur.export_bundle("timm:resnet50.a1_in1k", fitting, out, calibration=training[1::6])
    rows = [["head.npz, MB", f"{(out / 'head.npz').stat().st_size / 1e6:.1f}"]]
    predictor = demur.load(out)
    torch.set_num_threads(1)  # As in a worker.
    stage = [predictor.predict(photo.source)["latency_ms"]["uncertainty"] for photo in photos[::2]]
    rows.append(["uncertainty for one image, median ms", f"{statistics.median(stage):.2f}"])
    torch.set_num_threads(2)
    head = LaplaceHead(bundle.state.posterior, bundle.manifest.sampling, CPU)
    output = FeatureGraph.of(bundle).extractor(CPU).extract(photos[::10], "").output
    for name, error in sampling_errors(head, output).items():
        rows.append([f"PMF error, {name}", f"{error:.5f}"])
    seconds = laplace_seconds(output.features, head.posterior.weights[0])
    rows.append(["laplace-torch at 1,000 × 512, s", f"{seconds:.1f}"])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(table([*rows, ["peak memory with it, GB", f"{peak:.1f}"]]))


if __name__ == "__main__":
    main()
