"""Fit a picture to a network's input size, by stretching, cropping or padding it.

Only the part of the picture that is kept gets resized, which bounds the cost of a very thin one.
"""

from typing import Literal, NamedTuple

from PIL import Image, ImageOps

from demur.images.reduction import Extent

Fit = Literal["stretch", "crop", "pad"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]


class _Size(NamedTuple):
    """A size in Pillow's order."""

    width: int
    height: int


class Geometry(NamedTuple):
    """The settings that decide where a picture's pixels land. `Preprocessing` describes each."""

    height: int
    width: int
    fit: Fit
    resize: int | None
    resize_box: tuple[int, int] | None
    crop_rounds_down: bool
    interpolation: Interpolation
    background: int
    padding: tuple[int, int, int] | None

    @property
    def shorter_side(self) -> int:
        """The greatest length to which a picture's shorter side is resized."""
        if self.resize is not None:
            return self.resize
        if self.resize_box is not None:
            return max(self.resize_box)
        return max(self.height, self.width)

    def apply(self, image: Image.Image, extent: Extent) -> Image.Image:
        """Return the picture at the network's size. Padding may turn a grey one into RGB.

        Args:
            image: The decoded pixels, upright.
            extent: Where the picture lies among them.
        """
        size = _Size(self.width, self.height)
        if self.resize_box is not None:
            return self._fit_to_box(image, extent, self.resize_box)
        if self.fit == "pad":
            return self._pad(image, extent)
        if self.fit == "crop":
            # This is what torchvision's Resize and CenterCrop keep.
            source_side = min(extent.width, extent.height)
            resized = _Size(
                width=extent.width * self.shorter_side // source_side,
                height=extent.height * self.shorter_side // source_side,
            )
            return self._resize_centre(image, extent, resized, kept=size)
        if self.resize is not None:
            return self._resize_centre(image, extent, _Size(self.resize, self.resize), kept=size)
        return self._resize_whole(image, extent, size)

    def _pad(self, image: Image.Image, extent: Extent) -> Image.Image:
        """Resize the whole picture in its own proportions, and centre it on the background."""
        zoom = min(self.width / extent.width, self.height / extent.height)
        inner_size = _rounded_size(extent.width * zoom, extent.height * zoom)
        inner = self._resize_whole(image, extent, inner_size)
        # As text, the colour suits both grey and RGB.
        fill = f"rgb({self.background}, {self.background}, {self.background})"
        return ImageOps.pad(inner, (self.width, self.height), color=fill)

    def _fit_to_box(self, image: Image.Image, extent: Extent, box: tuple[int, int]) -> Image.Image:
        """Resize the picture to a box, then crop or pad its centre along each side."""
        box_height, box_width = box
        if self.fit == "stretch":
            resized = _Size(box_width, box_height)
        else:
            ratios = (extent.height / box_height, extent.width / box_width)
            ratio = min(ratios) if self.fit == "crop" else max(ratios)
            resized = _rounded_size(extent.width / ratio, extent.height / ratio)

        size = _Size(self.width, self.height)
        kept = _Size(min(resized.width, size.width), min(resized.height, size.height))
        centre = self._resize_centre(image, extent, resized, kept)
        if kept == size:
            return centre

        fill = self.padding or (self.background,) * 3
        canvas = Image.new("RGB", size, fill)
        left = (size.width - kept.width) // 2
        top = (size.height - kept.height) // 2
        canvas.paste(centre, (left, top))
        return canvas

    def _resize_whole(self, image: Image.Image, extent: Extent, size: _Size) -> Image.Image:
        box = extent.decoded_box(0, 0, extent.width, extent.height)
        return image.resize(size, self._resampling, box)

    def _resize_centre(
        self, image: Image.Image, extent: Extent, resized: _Size, kept: _Size
    ) -> Image.Image:
        """Return the middle `kept` pixels of the picture as it would be at the size `resized`."""
        left, right = self._central_span(extent.width, resized.width, kept.width)
        top, bottom = self._central_span(extent.height, resized.height, kept.height)
        box = extent.decoded_box(left, top, right, bottom)
        return image.resize(kept, self._resampling, box)

    def _central_span(self, length: int, resized: int, kept: int) -> tuple[float, float]:
        """Return where the middle `kept` of `resized` pixels start and end, along `length`."""
        margin = resized - kept
        start = margin // 2 if self.crop_rounds_down else round(margin / 2)
        end = start + kept
        return start * length / resized, end * length / resized

    @property
    def _resampling(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]


def _rounded_size(width: float, height: float) -> _Size:
    """Round a size to whole pixels, and to at least one along each side."""
    return _Size(max(1, round(width)), max(1, round(height)))
