"""How strange an image looks beside those that a bundle was fitted on.

No one signal serves every network, so the score adds up four, each standardised on unseen images:

- the distance to the nearest stored features, which finds a change of subject;
- at each tap, the distance to the nearest class over that to the average class, which finds
  things that lie between the classes;
- at each tap, the distance to the nearest class, which finds a change of texture;
- the logits' energy.

A tap counts as far as it tells the classes apart: for digits even the pixels do, for photographs
only the deep layers. A distance far out in any one tap counts whatever the others say.
"""

from dataclasses import dataclass, replace
from typing import Protocol, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from demur.uncertainty.laplace.posterior import linear
from demur.uncertainty.ood.gaussians import ClassGaussians
from demur.uncertainty.ood.strays import contrast

_NEIGHBOURS = 5
_STORED_IMAGES, _STORED_VALUES = 2048, 2**21  # Each answer reads them all.
_MOST_CLASSES = 128
_DISTANCE_WEIGHT, _RATIO_WEIGHT, _NEIGHBOUR_WEIGHT, _ENERGY_WEIGHT = 0.05, 0.5, 0.3, 0.15
_SKILL_POWER = 4
# In standard deviations. Hidden layers have heavy tails: one odd familiar photo must not set the
# threshold for all.
_FAR_OUT_IN_PIXELS, _FAR_OUT_IN_LAYERS, _FURTHER_IF_UNSKILLED = 2.25, 4.75, 5.0
BLANK_SCORE = 1000.0


class Activations(Protocol):
    """What the score reads of B images."""

    @property
    def thumbnail(self) -> Tensor: ...

    @property
    def taps(self) -> Tensor: ...

    @property
    def tap_widths(self) -> tuple[int, ...]: ...

    @property
    def features(self) -> Tensor: ...


@dataclass(frozen=True)
class OODScore:
    gaussians: ClassGaussians
    stored: Tensor  # [D − 1, N]: unit feature vectors
    energy_head: Tensor  # [M, D]
    least_contrast: Tensor  # []
    # For the 2T + 2 signals: T distances, T ratios, neighbours, energy.
    mean: Tensor
    std: Tensor
    weights: Tensor
    far_out: Tensor  # [T]

    @classmethod
    def fit(
        cls,
        seen: Activations,
        altered: tuple[Activations, Activations],
        unseen: Activations,
        head: Tensor,
        energy_head: Tensor,
    ) -> Self:
        """`altered` is some images before and after a harmless change. No labels are needed."""
        values, (originals, copies) = _tap_values(seen), altered
        shifts = _tap_values(copies) - _tap_values(originals)
        # Of many classes only the commonest are kept, and the others' images join the likeliest.
        seen_logits = linear(seen.features, head)
        present, counts = torch.unique(seen_logits.argmax(1), return_counts=True)
        present = present[counts.argsort(descending=True, stable=True)[:_MOST_CLASSES]]
        classes = seen_logits[:, present].argmax(1)
        widths = [2 * seen.thumbnail[0].numel(), *seen.tap_widths]
        gaussians = ClassGaussians.fit(values, classes, shifts, widths)

        room = min(_STORED_IMAGES, _STORED_VALUES // widths[-1])
        some_copies = copies.features[: min(room, len(values)) // 4]
        stored = torch.cat([some_copies, seen.features[: room - len(some_copies)]])
        nearest = gaussians.squared_distances(_tap_values(unseen)).argmin(2)
        agreement = (nearest == linear(unseen.features, head)[:, present].argmax(1)).float().mean(1)
        skill = (agreement - 1 / len(present)).clamp(min=1e-3)
        skill = skill / skill.max()
        shares = normalize(skill**_SKILL_POWER, p=1, dim=0)
        last = shares.new_tensor([_NEIGHBOUR_WEIGHT, _ENERGY_WEIGHT])
        weights = torch.cat([_DISTANCE_WEIGHT * shares, _RATIO_WEIGHT * shares, last])
        far_out = skill.new_tensor([_FAR_OUT_IN_PIXELS] + [_FAR_OUT_IN_LAYERS] * (len(widths) - 1))
        unscaled = cls(
            gaussians,
            stored=normalize(stored).T.contiguous().half(),
            energy_head=energy_head,
            least_contrast=contrast(seen.thumbnail).quantile(0.005) / 2,
            mean=torch.zeros_like(weights),
            std=torch.ones_like(weights),
            weights=weights,
            far_out=far_out + _FURTHER_IF_UNSKILLED * (1 - skill),
        )
        signals = unscaled._signals(unseen)
        return replace(unscaled, mean=signals.mean(1), std=signals.std(1).clamp(min=1e-3))

    def __call__(self, images: Activations) -> Tensor:
        """[B]; larger is stranger."""
        z = (self._signals(images).T - self.mean) / self.std
        excess = (z[:, : len(self.far_out)] - self.far_out).relu()
        # A blank frame is close to the average of everything, so no distance finds it.
        blank = contrast(images.thumbnail) < self.least_contrast
        return (z @ self.weights).add(excess.square().sum(1), alpha=2).add(blank, alpha=BLANK_SCORE)

    def _signals(self, images: Activations) -> Tensor:
        distances = self.gaussians.squared_distances(_tap_values(images))
        nearest = distances.amin(2)
        products = images.features @ self.stored.float()
        closest = products.topk(min(_NEIGHBOURS, self.stored.shape[1]), sorted=False).values
        cosine = closest.mean(1) * (images.features.square().sum(1) + 1e-24).rsqrt()
        others = -torch.stack([cosine, linear(images.features, self.energy_head).logsumexp(1)])
        return torch.cat([torch.cat([nearest, nearest / distances.mean(2)]).log(), others])


def _tap_values(images: Activations) -> Tensor:
    # Stretching each thumbnail to the full range cancels brightness and black level.
    cells = images.thumbnail.flatten(1)
    cells = cells - cells.amin(1, keepdim=True)
    cells = cells / (cells.amax(1, keepdim=True) + 1e-3)
    # Activations are skewed; their signed square roots are nearer to Gaussian.
    values = torch.cat([cells, images.taps], 1)
    return torch.cat([cells, values * (values.abs() + 1e-4).rsqrt()], 1)
