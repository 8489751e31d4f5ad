"""Run a network's T dropout passes, with or without input noise carried through it by ADF."""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from demur.bundle.serialisation import optional
from demur.bundle.store import ADF, DROPOUT, Bundle
from demur.images.preprocessing import Pixels
from demur.runtime.session import Outputs, Session
from demur.schema import Options
from demur.uncertainty.variances import Correction, Spread

_VALUES_A_RUN = 2**22
_MOST_VALUES = 2**25
"""Beyond this an image's passes are split, at the cost of running the first layers again."""


class DropoutSamples(NamedTuple):
    outputs: Outputs
    """The feature graph's own."""
    means: Tensor  # [B, T, C, P]
    variances: Tensor | None
    """Of the same shape, as ADF gives them; None without noise."""


class MCDropout:
    def __init__(self, bundle: Bundle, device: torch.device, threads: int | None = None) -> None:
        assert bundle.manifest.dropout is not None
        self.settings = bundle.manifest.dropout
        self._graph, self._additions = bundle.graph, bundle.additions
        self._device, self._threads = device, threads
        self._correction = optional(Correction, "correction", bundle.arrays, device)
        self._centred = bundle.manifest.task == "regression"
        self._rows = max(1, _VALUES_A_RUN // self.settings.largest)

    @property
    def batch_size(self) -> int:
        """How many images one run can hold."""
        return max(1, self._rows // self.settings.passes)

    @cached_property
    def plain(self) -> Session:
        return Session(self._graph + self._additions[DROPOUT], self._device.index, self._threads)

    @cached_property
    def _filtering(self) -> Session:
        return Session(self._graph + self._additions[ADF], self._device.index, self._threads)

    def masks(self, passes: int | None = None, rate: float | None = None) -> NDArray[np.float32]:
        settings = self.settings
        rate = settings.rate if rate is None else rate
        masks = dropout_masks(passes or settings.passes, settings.channels, rate, settings.seed)
        if self._centred:  # Or the masks' own mean would bias every answer in the same way.
            masks = masks / masks.mean(0).clip(min=1e-6)
        return masks

    def run(
        self, images: Pixels, noise_std: float, passes: int | None = None, rate: float | None = None
    ) -> DropoutSamples:
        settings, masks = self.settings, self.masks(passes, rate)
        shares = np.array_split(masks, -(-len(masks) // max(1, _MOST_VALUES // settings.largest)))
        size, ends = max(1, self._rows // len(masks)), 2 if noise_std else 1
        columns = []
        for start in range(0, len(images), size):
            runs = [self._run(images[start : start + size], share, noise_std) for share in shares]
            moments = zip(*(run[-ends:] for run in runs), strict=True)
            columns.append([*runs[0][:-ends], *(np.concatenate(part, 1) for part in moments)])
        results = [np.concatenate(column) for column in zip(*columns, strict=True)]
        means, *variances = (torch.from_numpy(x).to(self._device) for x in results[-ends:])
        return DropoutSamples(results[:-ends], means, variances[0] if variances else None)

    @torch.inference_mode()
    def spread(
        self, images: Pixels, noise_std: float, options: Options, rate: float | None = None
    ) -> tuple[Outputs, Spread]:
        """Of a graph that ends in the network's output."""
        outputs, means, variances = self.run(images, noise_std, options.passes, rate)
        spread = Spread.of(means, variances)
        if noise_std and options.corrected and self._correction:
            # Noise shifts a network's output. The image holds it already, and ADF would add more.
            mean = self.run(images, 0, options.passes, rate).means.mean(1)
            spread = self._correction.apply(spread, noise_std)._replace(mean=mean)
        return outputs, spread

    def _run(self, images: Pixels, masks: NDArray[np.float32], noise_std: float) -> Outputs:
        runner, count = self._filtering if noise_std else self.plain, len(images)
        if runner.fixed_batch:  # The graph cannot multiply its rows, so each pass is a whole run.
            images = np.tile(images, (len(masks), 1, 1, 1))
        noise = [np.full(len(images), (255 * noise_std) ** 2, np.float32)] if noise_std else []
        results = runner.run(images, masks.repeat(count, 0), *noise)
        own = len(results) - 1 - len(noise)
        by_pass = (x.reshape(len(masks), count, x.shape[1], -1) for x in results[own:])
        return [*(x[:count] for x in results[:own]), *(x.swapaxes(0, 1) for x in by_pass)]


@lru_cache(maxsize=8)
def dropout_masks(passes: int, channels: int, rate: float, seed: int) -> NDArray[np.float32]:
    """A pass has one mask for all images, so that no answer depends on its batch."""
    kept = np.random.RandomState(seed).random_sample((passes, channels)) >= rate
    return (kept / (1 - rate)).astype(np.float32)
