"""pytorch-ood's Gram detector, on statistics that are computed once for each image.

It reads whole feature maps, which demur's graph does not give, so the network runs again in torch.
"""

from functools import cache
from types import SimpleNamespace

import timm
import torch
from pytorch_ood.detector import Gram
from torch import Tensor, nn

from benchmarks.flag.networks import BACKBONES, pretrained
from demur.images.sources import Pixels
from demur.runtime.backbone import BackboneOutput, Layout
from demur.runtime.features import FeatureExtractor

BACKBONE = "mobilenet"
"""The only one that Gram is measured on, for its cost."""
_ORDERS = (1, 2, 3, 4, 5)
"""pytorch-ood's default for five layers."""


class GramBackbone:
    """Gives, as its taps, the row sums of each stage's Gram matrices, order after order."""

    def __init__(self) -> None:
        name = BACKBONES[BACKBONE].removeprefix("timm:")
        self._stages = timm.create_model(name, pretrained=True, features_only=True).eval()
        self._gain, self._offset = pretrained(BACKBONE).backbone.preprocessing.affine
        channels = self._stages.feature_info.channels()
        self.tap_widths = tuple(len(_ORDERS) * count for count in channels)
        # The cache of features reads these.
        self.graph = f"Gram {name} {_ORDERS}".encode()
        self.layout = Layout(self.tap_widths)
        self.session = SimpleNamespace(provider="torch")

    @torch.inference_mode()
    def run(self, images: Pixels) -> BackboneOutput:
        """Return the statistics of a batch, with a thumbnail that nothing reads."""
        inputs = torch.from_numpy(images * self._gain + self._offset).float().permute(0, 3, 1, 2)
        sums = []
        for maps in self._stages(inputs):
            sums += [Gram._gram_vector(maps, order) for order in _ORDERS]
        return BackboneOutput(
            torch.zeros(len(images), 3, 1), torch.cat(sums, 1), self.tap_widths, []
        )


class PrecomputedGram(Gram):
    """The detector, fed with `GramBackbone`'s taps in place of images."""

    def __init__(self, tap_widths: tuple[int, ...], classes: int) -> None:
        super().__init__(nn.Identity(), [nn.Identity()] * len(tap_widths), classes, list(_ORDERS))
        self._tap_widths = list(tap_widths)

    def layers(self, taps: Tensor) -> list[Tensor]:
        """Return each stage's statistics, [B, orders, channels]."""
        return [tap.unflatten(1, (len(_ORDERS), -1)) for tap in taps.split(self._tap_widths, 1)]

    def _create_feature_list(self, data: Tensor) -> tuple[None, list[Tensor]]:
        return None, self.layers(data)

    @staticmethod
    def _gram_vector(feature: Tensor, p: int) -> Tensor:
        return feature[:, _ORDERS.index(p)]


@cache
def gram_extractor() -> FeatureExtractor:
    """Return the extractor of the statistics."""
    return FeatureExtractor(pretrained(BACKBONE).backbone.preprocessing, GramBackbone())
