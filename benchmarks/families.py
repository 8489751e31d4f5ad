"""Compare demur with timm and transformers on one untrained classifier of each of their families.

Each network is saved to a folder, opened and split as export does it, and run on image files.
Results are kept in build/families, so a sweep that was stopped goes on where it was.

    python benchmarks/families.py [--again] [--table] [FAMILY ...]
"""

import argparse
import fnmatch
import functools
import gc
import itertools
import json
import logging
import multiprocessing
import resource
import signal
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

from demur.datasets.example import Example
from demur.errors import DemurError
from demur.export.backbone.splitting import split_network
from demur.export.sources.conversion import convert_module
from demur.export.sources.opening import open_model
from demur.runtime.backbone import Backbone
from demur.uncertainty.laplace.posterior import linear

RESULTS = Path("build/families")
CLASSES = 7
PICTURE_SIZES = [(400, 300), (320, 320), (333, 257), (281, 350)]
TRIAL_PICTURES = 2
"""How many of them export is given. It runs the network on those a dozen times."""
SMALL_INPUT = (3, 128, 128)
"""What a timm network is given if its size is free, and it states no least size."""
LARGEST_SIDE = 384
"""A timm network of a fixed size is given a smaller one if it is published for more than this."""
TOLERANCE = 0.02
"""The largest difference of two probabilities that counts as agreement."""
ROUNDING_LEVELS = 2
TIME_LIMIT = 300
"""In seconds of processor time, so that a busy computer gives the same results."""
OUTCOMES = ("agrees", "rounding", "warned", "refused", "wrong", "crashed", "timed out", "not built")

# Ways to give a timm network fewer blocks. One stage keeps two, for those that alternate.
FEWER_BLOCKS = [
    {"depth": 2},
    {"depths": (1, 1, 2, 1)},
    {"depths": (1, 2, 1)},
    {"depth": (1, 1, 2, 1)},
    {"layers": (1, 1, 2, 1)},
    {"stages": (1, 1, 2, 1)},
]
# The smallest published networks of these families have over 100 million parameters.
NARROWED: dict[str, tuple[str, dict[str, Any]]] = {
    "mobilenetv5": ("mobilenetv5_base", {"channel_multiplier": 0.25}),
    "vgg": ("vgg11", {"mlp_ratio": 0.0625}),
}
# The smallest of their families has one head, and these have two.
DISTILLED = ["deit_tiny_distilled_patch16_224", "pit_ti_distilled_224"]

SMALL_TRANSFORMER = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
SETTINGS: dict[str, dict[str, Any]] = {
    "cvt": {"depth": [1, 2, 3]},
    "efficientnet": {"width_coefficient": 1.0, "depth_coefficient": 0.3, "hidden_dim": 1280},
    "hgnet_v2": {"stage_num_blocks": [1, 1, 1, 1], "stage_numb_of_layers": [2, 2, 2, 2]},
    "imagegpt": {"n_embd": 32, "n_layer": 1, "n_head": 2},
    "perceiver": {"num_self_attends_per_block": 1, "num_latents": 16, "d_latents": 64},
    "timm_wrapper": {"architecture": "test_resnet"},
}
OWN_ARCHITECTURE_SETTINGS: dict[str, dict[str, Any]] = {
    "PerceiverForImageClassificationLearned": {"d_model": 512, "image_size": 56},
    "PerceiverForImageClassificationFourier": {
        "d_model": 261,
        "num_cross_attention_heads": 1,
    },
    "PerceiverForImageClassificationConvProcessing": {
        "d_model": 322,
        "num_cross_attention_heads": 1,
    },
}
# Their inputs are colour indices, a prompt, patches, and pictures of any shape.
WITHOUT_IMAGE_BATCHES = ("imagegpt", "shieldgemma2", "siglip2", "textnet")
# What the published checkpoints use, where the library's list gives none or one of another size.
SQUARE = {"height": 224, "width": 224}
PROCESSORS: dict[str, tuple[str, dict[str, Any]]] = {
    "dinov2_with_registers": ("BitImageProcessor", {}),
    "donut-swin": ("DonutImageProcessor", {"size": SQUARE}),
    "hgnet_v2": ("ConvNextImageProcessor", {"size": {"shortest_edge": 224}}),
    "perceiver": (
        "PerceiverImageProcessor",
        {"size": {"height": 56, "width": 56}, "crop_size": {"height": 64, "width": 64}},
    ),
    "imagegpt": (
        "ImageGPTImageProcessor",
        {"clusters": np.linspace(-1, 1, 1536).reshape(-1, 3).tolist()},
    ),
}


class Saved(NamedTuple):
    """A network in a folder, and what its own library makes of the pictures."""

    reference: str
    variant: str
    classify: Callable[[Tensor], Tensor] | None = None
    """From the network's inputs to its logits. None if the pictures make no batch of images."""
    inputs: Tensor | None = None


class TooLargeError(Exception):
    """A variant has more parameters than the smallest so far."""


def families() -> list[str]:
    """Return transformers' architectures, and then timm's modules."""
    found = []
    for names in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES.values():
        found += [f"hf:{name}" for name in np.ravel(names)]
    return found + [f"timm:{name}" for name in DISTILLED + timm.list_modules()]


def write_pictures(folder: Path) -> list[Path]:
    """Write JPEG files of several shapes, with patches of colour of several sizes."""
    random = np.random.default_rng(0)
    files = []
    for number, size in enumerate(PICTURE_SIZES):
        patches = random.integers(0, 160, (2 + number, 2 + number, 3), np.uint8)
        patches += random.integers(0, 96, 3, np.uint8)  # A cast of its own.
        files.append(folder / f"{number}.jpg")
        Image.fromarray(patches).resize(size, Image.Resampling.BICUBIC).save(files[-1])
    return files


@torch.no_grad()
def enliven(network: nn.Module, run: Callable[[], Tensor]) -> None:
    """Make every layer matter and every picture get its own answer.

    As it is built, a network has branches that are multiplied by zero, and gives all pictures
    nearly the same probabilities, so that almost any mistake would pass.
    """
    for parameter in network.parameters():
        if parameter.min() == parameter.max():
            parameter += 0.1 * torch.randn_like(parameter)
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        elif isinstance(layer, nn.BatchNorm2d | nn.GroupNorm) and layer.affine:
            # Centred on each ReLU's bend, a deep network is chaotic: one grey level sways it.
            layer.weight.uniform_(0.5, 1)
            if layer.bias is not None:
                layer.bias.uniform_(0.5, 1.5)

    def learn_statistics(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        by_channel = inputs[0].transpose(0, 1).flatten(1)
        variance = by_channel.var(1)
        layer.running_mean.copy_(by_channel.mean(1))
        layer.running_var.copy_(variance + variance.mean())

    def standardise(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        by_class = output.movedim(1 if isinstance(layer, nn.Conv2d) else -1, 0).flatten(1)
        spread = by_class.std(1).mean()
        layer.weight /= spread
        if layer.bias is not None:
            layer.bias.copy_((layer.bias - by_class.mean(1)) / spread)
        return layer.forward(*inputs)

    hooks = []
    for layer in network.modules():
        if getattr(layer, "running_var", None) is not None:
            hooks.append(layer.register_forward_pre_hook(learn_statistics))
        elif isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == CLASSES:
            hooks.append(layer.register_forward_hook(standardise))
    network.eval()
    run()
    for hook in hooks:
        hook.remove()


def parameter_count(name: str, most: float, **settings: Any) -> float:
    """Count a timm network's parameters without allocating them, and give up beyond `most`."""
    total = 0

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal total
        total += parameter.numel()
        if total >= most:
            raise TooLargeError

    with nn.modules.module.register_module_parameter_registration_hook(count), torch.device("meta"):
        try:
            network = timm.create_model(name, num_classes=CLASSES, **settings)
        except Exception:  # It is too large, or has no such settings.
            return np.inf
    return total if network.num_classes == CLASSES else np.inf  # Or else it is only an encoder.


def smallest_variant(family: str) -> tuple[str, dict[str, Any]]:
    """Return the name of a family's smallest published network, and settings that shorten it."""
    published = {name.split(".")[0] for name in timm.list_models(module=family, pretrained=True)}
    names = sorted(published) or timm.list_models(module=family) or [family]
    names = [name for name in names if not name.startswith("test_")]
    smallest = names[0]
    fewest = np.inf
    for name in names:
        count = parameter_count(name, fewest)
        if count < fewest:
            smallest = name
            fewest = count
    for settings in FEWER_BLOCKS:
        if parameter_count(smallest, fewest, **settings) < fewest:
            return smallest, settings
    return smallest, {}


def skip_repeated_blocks(name: str) -> None:
    """Make timm build a network that runs only the first of each run of blocks that look alike.

    Conversion takes its time by the node, and a repeat has no kind of node that the first lacks.
    """
    build = timm.models.model_entrypoint(name)

    @functools.wraps(build)
    def build_short(**settings: Any) -> nn.Module:
        network = build(**settings)
        for stage in network.modules():
            if isinstance(stage, nn.Sequential):
                for earlier, block in itertools.pairwise(stage):
                    if repr(block) == repr(earlier) and "stride=(2" not in repr(block):
                        block.forward = lambda x, *_, **__: x
        return network

    timm.models.register_model(build_short)


def save_timm(family: str, folder: Path, pictures: list[Image.Image]) -> Saved:
    name, settings = NARROWED.get(family) or smallest_variant(family)
    if settings not in FEWER_BLOCKS:
        skip_repeated_blocks(name)
    overlay = {}
    published = timm.get_pretrained_cfg(name)
    if not published.fixed_input_size:
        overlay["input_size"] = published.min_input_size or SMALL_INPUT
    elif published.input_size[-1] > LARGEST_SIDE:
        overlay["input_size"] = published.min_input_size or (3, 256, 256)
    network = timm.create_model(
        name, num_classes=CLASSES, pretrained_cfg_overlay=overlay, **settings
    )
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    batch = torch.stack([transform(picture) for picture in pictures])
    enliven(network, lambda: network(batch))
    timm.models._hub.save_for_hf(network, folder, model_args=settings, safe_serialization=True)
    return Saved(f"timm:{folder}", name, network, batch)


def small_config(architecture: str) -> Any:
    """Return an architecture's default configuration, with few and narrow blocks."""
    config_class = getattr(transformers, architecture).config_class
    settings = SETTINGS.get(config_class.model_type)
    if settings is None:
        defaults = config_class().to_dict()
        settings = {}
        if "vision_config" in defaults:
            settings = {"vision_config": SMALL_TRANSFORMER, "text_config": SMALL_TRANSFORMER}
        elif "depths" in defaults and config_class.model_type not in ("textnet", "pp_lcnet"):
            depths = [1] * len(defaults["depths"])
            depths[-2] = 2
            settings = {"depths": depths}
        elif "num_hidden_layers" in defaults:
            settings = SMALL_TRANSFORMER
    own = OWN_ARCHITECTURE_SETTINGS.get(architecture, {})
    return config_class(num_labels=CLASSES, **settings, **own)


def default_processor(config: Any) -> Any:
    if config.model_type == "timm_wrapper":
        return transformers.TimmWrapperImageProcessor(pretrained_cfg=config.pretrained_cfg)
    if config.model_type in PROCESSORS:
        name, settings = PROCESSORS[config.model_type]
        return getattr(transformers, name)(**settings)
    return getattr(transformers, IMAGE_PROCESSOR_MAPPING_NAMES[config.model_type]["torchvision"])()


def save_transformers(architecture: str, folder: Path, pictures: list[Image.Image]) -> Saved:
    config = small_config(architecture)
    if config.model_type == "timm_wrapper":
        config.pretrained_cfg = timm.get_pretrained_cfg(config.architecture).to_dict()
    network = getattr(transformers, architecture)(config)
    processor = default_processor(config)
    saved = Saved(f"hf:{folder}", architecture)

    def classify(batch: Tensor) -> Tensor:
        return network(batch)[0]

    if config.model_type not in WITHOUT_IMAGE_BATCHES:
        batch = processor(pictures, return_tensors="pt")["pixel_values"]
        enliven(network, lambda: classify(batch))
        saved = saved._replace(classify=classify, inputs=batch)
    network.save_pretrained(folder)
    processor.save_pretrained(folder)
    return saved


def demurs_answers(reference: str, files: list[Path]) -> tuple[Tensor, Tensor, float]:
    """Return demur's probabilities, what it feeds the network, and one grey level in that."""
    examples = [Example(file.name, file) for file in files[:TRIAL_PICTURES]]
    network = split_network(open_model(reference), examples, {})
    backbone = network.backbone
    pixels = np.array([backbone.preprocessing.pixels(file) for file in files])
    features = Backbone(backbone.graph, backbone.layout).run(pixels).features
    probabilities = linear(features, torch.from_numpy(network.weights[0])).softmax(1)

    if backbone.preprocessing.colour == "bgr":
        pixels = pixels[..., ::-1]
    gain, offset = backbone.preprocessing.affine
    inputs = torch.from_numpy(pixels * gain + offset).float().permute(0, 3, 1, 2)
    return probabilities, inputs, float(gain.max())


@torch.no_grad()
def compare(saved: Saved, found: Tensor, inputs: Tensor, grey_level: float) -> dict[str, Any]:
    if saved.classify is None:
        return {"outcome": "wrong", "detail": "It does not take plain images, yet was accepted."}
    expected = saved.classify(saved.inputs).softmax(1)
    if not (expected - expected.mean(0)).abs().max() > 5 * TOLERANCE:
        return {"outcome": "not built", "detail": "Its answers are too alike to show a mistake."}
    gap = float((found - expected).abs().max())
    detail = f"differs by {gap:.2g}"
    if gap <= TOLERANCE:
        return {"outcome": "agrees", "detail": detail, "gap": gap}

    # Tell a network that is swayed by how a resize rounds from one that demur gets wrong.
    own_gap = float((found - saved.classify(inputs).softmax(1)).abs().max())
    levels = float((inputs - saved.inputs).abs().max()) / grey_level
    is_rounding = own_gap <= TOLERANCE / 10 and round(levels) <= ROUNDING_LEVELS
    detail += f", and by {own_gap:.2g} on demur's pixels, which differ by up to {levels:.0f} levels"
    return {"outcome": "rounding" if is_rounding else "wrong", "detail": detail, "gap": gap}


def try_family(family: str, folder: Path) -> dict[str, Any]:
    """Return one of OUTCOMES, with its details."""
    torch.manual_seed(0)
    files = write_pictures(folder)
    library, _, name = family.partition(":")
    save = save_timm if library == "timm" else save_transformers
    try:
        saved = save(name, folder / "model", [Image.open(file) for file in files])
    except Exception as error:
        return {"outcome": "not built", "detail": repr(error), "trace": traceback.format_exc()}

    result: dict[str, Any] = {"variant": saved.variant}
    try:
        answers = demurs_answers(saved.reference, files)
    except Exception as error:
        outcome = "refused" if isinstance(error, DemurError) else "crashed"
        return result | {"outcome": outcome, "detail": str(error), "trace": traceback.format_exc()}
    result |= compare(saved, *answers)
    if result["outcome"] == "wrong" and not open_model(saved.reference).geometry_exact:
        result["outcome"] = "warned"  # Export says that it resizes a little differently.
    return result


def result_file(family: str) -> Path:
    return RESULTS / f"{family.replace(':', '-')}.json"


def result_of(family: str) -> dict[str, Any] | None:
    file = result_file(family)
    return json.loads(file.read_text()) if file.exists() else None


def record(family: str, folder: Path) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (TIME_LIMIT, TIME_LIMIT))
    gc.disable()  # The process is short-lived, and collecting would slow the converter.
    result = try_family(family, folder) | {"seconds": round(time.process_time(), 1)}
    result_file(family).write_text(json.dumps(result))


def run_apart(family: str) -> None:
    """Try a family in a process of its own. A fork starts with the libraries already loaded."""
    result_file(family).unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        process = context.Process(target=record, args=(family, Path(folder)))
        process.start()
        process.join()
    if result_of(family) is None:
        outcome = "timed out" if process.exitcode == -signal.SIGKILL else "crashed"
        failure = {"outcome": outcome, "detail": f"exit status {process.exitcode}"}
        result_file(family).write_text(json.dumps(failure))


def print_table(names: list[str]) -> None:
    print("| Library | Families | " + " | ".join(OUTCOMES) + " | not tried |")
    print("|---" * (len(OUTCOMES) + 3) + "|")
    for library in ("timm", "hf"):
        results = [result_of(name) for name in names if name.startswith(library)]
        counts = Counter(result["outcome"] if result else "not tried" for result in results)
        cells = [library, len(results), *(counts[name] for name in (*OUTCOMES, "not tried"))]
        print("| " + " | ".join(map(str, cells)) + " |")
    for name in names:
        result = result_of(name)
        if result and result["outcome"] != "agrees":
            print(f"{name}: {result['outcome']}: {result['detail'][:400]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'timm:*' or 'hf:ViT*'")
    parser.add_argument("--again", action="store_true", help="repeat those that did not agree")
    parser.add_argument("--table", action="store_true", help="only show the results so far")
    arguments = parser.parse_args()
    known = families()
    matches = [name for pattern in arguments.patterns for name in fnmatch.filter(known, pattern)]
    names = list(dict.fromkeys(matches))

    if not arguments.table:
        RESULTS.mkdir(parents=True, exist_ok=True)
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        transformers.logging.disable_progress_bar()
        convert_module(nn.Conv2d(3, 3, 1), (2, 2), [3], 1)  # The converter is slow to load.
        _ = transformers.AutoImageProcessor, transformers.ViTModel  # So are these.
        for name in names:
            earlier = result_of(name)
            if earlier is None or (arguments.again and earlier["outcome"] != "agrees"):
                run_apart(name)
                result = result_of(name)
                print(f"{name}: {result['outcome']}: {result['detail'][:200]}", flush=True)
    print_table(names)


if __name__ == "__main__":
    main()
