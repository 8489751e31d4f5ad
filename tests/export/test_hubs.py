"""Hub models with random weights, saved locally, against their libraries' own pipelines."""

import numpy as np
import pytest
import torch
from PIL import Image

import demur
from demur.classifier import activations
from demur.export.extractor import make_extractor
from demur.export.sources import open_model
from demur.graph.runner import Runner
from demur.images.example import Example
from demur.images.folders import image_files

pytestmark = pytest.mark.filterwarnings("ignore")
RANDOM = np.random.default_rng(0)
PHOTOS = [
    Image.fromarray(RANDOM.integers(0, 256, (6, 6, 3), np.uint8)).resize(size, Image.BICUBIC)
    for size in [(150, 100), (77, 131), (64, 64), (110, 80)]
]


def exported_logits(source):
    extractor = make_extractor(source, [Example("", np.asarray(photo)) for photo in PHOTOS], {})
    outputs = Runner(extractor.graph).run(
        np.array([extractor.preprocessing.pixels(p) for p in PHOTOS])
    )
    assert extractor.hidden_widths
    return activations(outputs, torch.from_numpy(extractor.weights[0])).logits


def assert_same(found, expected):
    assert (found - expected).abs().max() < 0.02 * (expected - expected.mean(0)).abs().max()


def test_timm(tmp_path):
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    network = timm.create_model("test_resnet", num_classes=3).eval()
    config = {"label_names": ["a", "b", "c"]}
    timm.models._hub.save_for_hf(network, tmp_path, config, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    source = open_model(f"timm:{tmp_path}")
    assert source.names == ["a", "b", "c"]
    assert_same(exported_logits(source), network(torch.stack(list(map(transform, PHOTOS)))))


@pytest.mark.parametrize("kind", ["ViT", "ResNet"])
def test_hugging_face(kind, tmp_path):
    hf = pytest.importorskip("transformers")
    torch.manual_seed(0)
    names = {"id2label": {0: "a", 1: "b", 2: "c"}}
    if kind == "ViT":
        sizes = {"hidden_size": 24, "num_hidden_layers": 2, "intermediate_size": 32}
        config = hf.ViTConfig(image_size=32, patch_size=8, **sizes, **names)
        processor = hf.ViTImageProcessorPil(size={"height": 32, "width": 32})
    else:
        config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], **names)
        processor = hf.ConvNextImageProcessorPil(size={"shortest_edge": 32}, crop_pct=0.8)
    network = hf.AutoModelForImageClassification.from_config(config).eval()
    network.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    source = open_model(f"hf:{tmp_path}")
    assert source.names == ["a", "b", "c"]
    assert_same(exported_logits(source), network(**processor(PHOTOS, return_tensors="pt")).logits)


@pytest.mark.parametrize("name", ["squeezenet1_1", "mobilenet_v3_small"])
def test_torchvision_with_a_fine_tuned_checkpoint(name, tmp_path):
    models = pytest.importorskip("torchvision").models
    torch.manual_seed(0)
    network = models.get_model(name, num_classes=3)
    transform = models.get_model_weights(name).DEFAULT.transforms()
    images = torch.stack(list(map(transform, PHOTOS)))
    torch.optim.swa_utils.update_bn([images], network)  # Untrained, it would ignore its input.
    torch.save(network.state_dict(), tmp_path / "tuned.pth")
    source = open_model(f"torchvision:{name}", tmp_path / "tuned.pth")
    assert_same(exported_logits(source), network.eval()(images))


def test_a_folder_of_photos_becomes_a_service_that_refuses_dogs(large_data, tmp_path):
    pytest.importorskip("timm")
    bundle = demur.export_bundle(
        "timm:resnet18.a1_in1k", large_data / "flowers", tmp_path / "flowers", new_head=True
    )
    assert bundle.manifest.calibration.accuracy > 0.85
    dogs = demur.load(tmp_path / "flowers").predict_many(image_files(large_data / "imagewoof")[::4])
    assert np.mean(["unfamiliar" in answer["reasons"] for answer in dogs]) > 0.85


def test_a_vision_transformer_converts_to_adf_and_runs(mnist, tmp_path):
    shape = {"img_size": 28, "patch_size": 7, "in_chans": 1, "num_classes": 10}
    vit = pytest.importorskip("timm").models.VisionTransformer(
        embed_dim=24, depth=2, num_heads=2, **shape
    )
    options = {"calibration": mnist[60:130], "expect_accuracy": 0, "dropout_layers": 6}
    demur.export_bundle(vit, mnist[:60], tmp_path, adf=True, dropout_rate=0.1, **options)
    variance = demur.load(tmp_path).predict(mnist[200].source, method="adf")["variance"]
    assert min(variance["data"]) > 0
    assert min(variance["model"]) > 0
