"""Images as files."""

import io

import numpy as np
from PIL import Image


def encoded(image, kind="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def write_folder(folder, examples, name=lambda example: example.label):
    """Write class folders, and return the files in the examples' order."""
    paths = [folder / name(example) / f"{row:05}.png" for row, example in enumerate(examples)]
    for path, example in zip(paths, examples, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded(example.source))
    return paths
