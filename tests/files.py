"""Images as files."""

import io
import struct
import zlib

import numpy as np
from PIL import ExifTags, Image, ImageCms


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


def png_chunk(kind, content, checksum=None):
    checksum = zlib.crc32(kind + content) if checksum is None else checksum
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", checksum)


def handmade_png(levels, depth, interlaced=False, extra=b""):
    """The kinds that Pillow cannot write. `levels` is HW, or HWC with 2 to 4 channels."""
    levels = np.atleast_3d(levels)
    height, width, channels = levels.shape
    adam7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2)]
    passes = [*adam7, (1, 0, 2, 1)] if interlaced else [(0, 0, 1, 1)]
    rows = (row for y, x, down, across in passes for row in levels[y::down, x::across] if row.size)
    bits = (row.reshape(-1, 1).astype(int) >> np.arange(depth)[::-1] & 1 for row in rows)
    content = b"".join(b"\0" + np.packbits(row).tobytes() for row in bits)
    kind = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    header = struct.pack(">IIBBBBB", width, height, depth, kind, 0, 0, interlaced)
    chunks = png_chunk(b"IHDR", header), extra, png_chunk(b"IDAT", zlib.compress(content))
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks) + png_chunk(b"IEND", b"")


def png_claiming(width, height):
    file = handmade_png(np.zeros((1, 1)), 8)
    return (
        file[:8] + png_chunk(b"IHDR", struct.pack(">II", width, height) + file[24:29]) + file[33:]
    )


def lossless_forms(grey):
    """One grey picture, stored in every way that keeps its pixels."""
    image, deep = Image.fromarray(grey), grey.astype(np.uint16) * 257
    colour, other = image.convert("RGB"), Image.fromarray(255 - grey)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    sideways = colour.transpose(Image.Transpose.ROTATE_90)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    forms = {
        f"{kind} {mode}": encoded(image.convert(mode), kind, lossless=True)
        for kind, modes in {
            "PNG": ("L", "LA", "P", "RGB", "RGBA"),
            "TIFF": ("L", "LA", "P", "RGB", "RGBA", "CMYK"),
            "WEBP": ("RGB", "RGBA"),
            "BMP": ("L", "P", "RGB", "RGBA"),
            "GIF": ("L",),
        }.items()
        for mode in modes
    }
    for kind in ("PNG", "TIFF", "WEBP"):
        forms[f"{kind} sideways"] = encoded(sideways, kind, exif=exif.tobytes(), lossless=True)
        forms[f"{kind} sRGB"] = encoded(colour, kind, icc_profile=profile, lossless=True)
    for kind in ("PNG", "TIFF", "WEBP", "GIF"):
        frames = {"save_all": True, "append_images": [other]}
        forms[f"{kind} frames"] = encoded(image, kind, lossless=True, **frames)
    return forms | {
        "PNG 16": encoded(deep),
        "PNG 16 RGB": handmade_png(np.dstack([deep] * 3), 16),
        "PNG 16 alpha": handmade_png(np.dstack([deep, np.full_like(deep, 65535)]), 16),
        "PNG interlaced": handmade_png(grey, 8, interlaced=True),
        "TIFF 16": encoded(deep, "TIFF", compression="tiff_lzw"),
        "TIFF 16 big-endian": encoded(deep.astype(">u2"), "TIFF"),
        "TIFF 16 white is zero": encoded(~deep, "TIFF", tiffinfo={262: 0}),
        "TIFF float": encoded(grey / np.float32(255), "TIFF"),
        "AVIF": encoded(colour, "AVIF", quality=100, subsampling="4:4:4"),
        "HEIF": encoded(colour, "HEIF", quality=-1, chroma=444),
        "HEIF sideways": encoded(sideways, "HEIF", quality=-1, chroma=444, exif=exif.tobytes()),
    }
