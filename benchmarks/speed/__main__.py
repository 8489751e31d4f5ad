"""Run demur and its peers in turn, and print medians, ranges and ratios."""

import argparse
import sys

from benchmarks.speed import agreement, cascades, images, offline, runtimes, serving, stage
from benchmarks.speed.serving import digit_case, photo_case

PARTS = {
    "mlp": lambda rounds: serving.show(digit_case("MLP"), rounds),
    "cnn": lambda rounds: serving.show(digit_case("CNN"), rounds),
    "thumbnails": lambda rounds: serving.show(
        photo_case("ResNet-18", images.thumbnails(), 5), rounds
    ),
    "photos": lambda rounds: serving.show(
        photo_case("ResNet-18", images.web_photos(), 8, routes=True), rounds
    ),
    "camera": serving.show_camera_photos,
    "vit": lambda rounds: serving.show(photo_case("ViT-B", images.web_photos(), 15), rounds),
    "default": cascades.show_new_heads,
    "trained": cascades.show_trained,
    "openvino": runtimes.show,
    "library": offline.show_library,
    "commands": offline.show_commands,
    "sharing": offline.show_sharing,
    "cache": lambda _: offline.show_second_export(),
    "fit": offline.show_fit,
    "stage": lambda _: stage.show(),
    "reduced": lambda _: agreement.show_reduced_decoding(),
    "int8": lambda _: agreement.show_int8(),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for name in options.only:
        print(f"\n== {name}")
        PARTS[name](options.rounds)
