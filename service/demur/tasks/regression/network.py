"""A regression network under MC dropout: from images to the moments of its outputs."""

from dataclasses import dataclass
from typing import NamedTuple

from demur.images.sources import Pixels
from demur.runtime.backbone import BackboneOutput
from demur.runtime.mc_dropout import MCDropout
from demur.uncertainty.variances import ADFCorrection, PredictiveMoments


class RegressionOutput(NamedTuple):
    """What a regression network makes of a batch of images."""

    backbone: BackboneOutput
    moments: PredictiveMoments


@dataclass(frozen=True)
class DropoutNetwork:
    """A network whose graph ends in its own output."""

    dropout: MCDropout
    """With centred masks, whose own mean would otherwise bias every answer in the same way."""
    correction: ADFCorrection | None = None

    def run(
        self,
        images: Pixels,
        noise_std: float = 0,
        corrected: bool = True,
        rate: float | None = None,
    ) -> RegressionOutput:
        """Return the mean and the variances of the outputs.

        Args:
            images: A batch of preprocessed images.
            noise_std: The noise in each pixel, where black to white is 1.
            corrected: False gives ADF's variance as published.
            rate: A dropout rate to try in place of the fitted one.
        """
        masks = self.dropout.masks(rate=rate)
        samples = self.dropout.run(images, noise_std, masks)
        moments = PredictiveMoments.from_passes(samples.means, samples.variances)
        if noise_std and corrected and self.correction is not None:
            # Noise shifts a network's output. The image holds it already, and ADF would add more.
            mean = self.dropout.run(images, 0, masks).means.mean(1)
            moments = self.correction.apply(moments, noise_std)._replace(mean=mean)
        return RegressionOutput(samples.backbone, moments)
