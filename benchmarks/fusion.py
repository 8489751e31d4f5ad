"""Five shifted and turned views of each MNIST test digit: one view, mean logits, and fusion."""

import numpy as np
from PIL import Image
from scipy import special

import demur
from benchmarks.datasets import mnist_test
from demur.datasets.example import Example
from demur.predictor import Predictor
from demur.system.text import percent, table


def views(image: np.ndarray, random: np.random.Generator) -> list[Image.Image]:
    moves = ((random.uniform(-20, 20), random.integers(-3, 4, 2).tolist()) for _ in range(5))
    picture = Image.fromarray(image)
    return [picture.rotate(turn, Image.BILINEAR, translate=shift) for turn, shift in moves]


def scores(predictor: Predictor, examples: list[Example]) -> dict[str, tuple[float, float]]:
    """Each way's error and NLL."""
    random = np.random.default_rng(0)
    temperature = predictor.manifest.sampling.temperature
    pmfs = []
    for example in examples:
        five = views(example.source, random)
        alone = list(predictor.predict_many(five, logits=True))
        mean = np.mean([answer["logits"]["mean"] for answer in alone], 0)
        averaged = special.softmax(mean), special.softmax(mean / temperature)
        pmfs.append([alone[0]["pmf"], *averaged, demur.fuse(predictor, five)["pmf"]])
    truth = np.array([int(example.label) for example in examples])
    names = "one view", "mean logits", "mean logits, tempered", "fusion"
    return {
        name: (np.mean(pmf.argmax(1) != truth), -np.log(pmf[range(len(pmf)), truth]).mean())
        for name, pmf in zip(names, np.swapaxes(pmfs, 0, 1), strict=True)
    }


if __name__ == "__main__":
    results = scores(demur.load(), mnist_test()).items()
    print(
        table([("", "error", "NLL"), *((k, percent(e), f"{nll:.4f}") for k, (e, nll) in results)])
    )
