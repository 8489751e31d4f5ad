"""Hub models with random weights, saved locally, against their libraries' own pipelines."""

import numpy as np
import pytest
import torch
from PIL import Image

import demur
from demur.datasets.example import Example
from demur.datasets.walking import image_files
from demur.errors import ModelError
from demur.export.backbone.preprocessing import check_understood, for_new_head, stated_fields
from demur.export.backbone.splitting import headless_network, split_network
from demur.export.sources.opening import open_model
from demur.images.preprocessing import Preprocessing
from demur.runtime.backbone import Backbone
from demur.uncertainty.laplace.posterior import linear

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
RANDOM = np.random.default_rng(0)
PHOTOS = [
    Image.fromarray(RANDOM.integers(0, 256, (6, 6, 3), np.uint8)).resize(size, Image.BICUBIC)
    for size in [(150, 100), (77, 131), (64, 64), (110, 80)]
]
EXAMPLES = [Example("", np.asarray(photo)) for photo in PHOTOS]


def exported_logits(source):
    network = split_network(source, EXAMPLES, {})
    backbone = network.backbone
    pixels = np.array([backbone.preprocessing.pixels(photo) for photo in PHOTOS])
    output = Backbone(backbone.graph, backbone.layout).run(pixels)
    assert len(output.tap_widths) > 1
    return linear(output.features, torch.from_numpy(network.weights[0]))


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


@pytest.mark.usefixtures("few_stand_ins")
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


def assert_same_input(source, transform, levels=1.0):
    """Compare what the network is fed, to within a mean of so many grey levels."""
    chosen = stated_fields(source.preprocessing, {})
    check_understood(source, {})
    reading = Preprocessing(**chosen)
    gain, offset = reading.affine
    for photo in PHOTOS:
        pixels = reading.pixels(photo)[..., :: -1 if reading.colour == "bgr" else 1]
        expected = (np.asarray(transform(photo)).transpose(1, 2, 0) - offset) / gain
        assert np.abs(pixels - expected).mean() < levels


def saved_timm(folder, **settings):
    timm = pytest.importorskip("timm")
    network = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=settings)
    names = {"label_names": {"2": "c", "0": "a", "1": "b"}}
    timm.models._hub.save_for_hf(network, folder, names, safe_serialization=True)
    return timm.data.create_transform(**timm.data.resolve_model_data_config(network))


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize(("size", "share"), [((48, 48), 0.875), ((32, 64), 0.9), ((48, 48), 1.15)])
def test_timm_crop_modes(mode, size, share, tmp_path):
    settings = {"input_size": (3, *size), "crop_pct": share, "mean": (0.2, 0.4, 0.6)}
    transform = saved_timm(tmp_path, crop_mode=mode, **settings)
    # Where a centre crop also pads, torchvision rounds the longer side down and demur to nearest.
    levels = 4 if mode == "center" and share > 1 else 1
    assert_same_input(open_model(f"timm:{tmp_path}"), transform, levels)


def test_timm_names_in_a_dict(tmp_path):
    saved_timm(tmp_path)
    assert open_model(f"timm:{tmp_path}").names == ["a", "b", "c"]


def saved_vit(folder, loader="ViTForImageClassification", **settings):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 32}
    config = hf.ViTConfig(image_size=32, patch_size=16, **sizes, **settings)
    options = {"add_pooling_layer": False} if loader == "ViTModel" else {}
    network = getattr(hf, loader)(config, **options).eval()
    network.save_pretrained(folder)
    hf.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder)
    return network


SQUARE = {"height": 56, "width": 56}
CROPPED = {"size": {"shortest_edge": 56}, "crop_size": SQUARE}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("EfficientNet", {"size": SQUARE, "image_std": [0.4, 0.5, 0.6]}),
        ("EfficientNet", {"size": SQUARE, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("Levit", CROPPED),
        ("PoolFormer", CROPPED),
        ("PoolFormer", {"size": SQUARE, "crop_size": SQUARE}),
        ("PPLCNet", {"resize_short": 64, "crop_size": 56}),
        ("Donut", {"size": {"height": 80, "width": 60}}),
        ("DeiT", {"size": {"height": 64, "width": 72}, "crop_size": SQUARE}),
        ("MobileViT", {"size": {"shortest_edge": 63}, "crop_size": SQUARE}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
    ],
)
def test_hugging_face_processors(family, settings, tmp_path, caplog):
    saved_vit(tmp_path)
    processor = getattr(pytest.importorskip("transformers"), f"{family}ImageProcessor")(**settings)
    processor.save_pretrained(tmp_path)
    assert_same_input(
        open_model(f"hf:{tmp_path}"),
        lambda photo: processor(photo, return_tensors="pt")["pixel_values"][0],
        # Donut resizes twice, and rounds sizes down.
        levels=4 if family == "Donut" else 1,
    )
    assert ("half a pixel" in caplog.text) == (family == "Donut")


def test_a_geometry_that_cannot_be_reproduced_is_refused_unless_it_is_replaced(tmp_path):
    saved_vit(tmp_path)
    size = {"height": 40, "width": 32}
    turning = pytest.importorskip("transformers").DonutImageProcessor(
        size=size, do_align_long_axis=True
    )
    turning.save_pretrained(tmp_path)
    source = open_model(f"hf:{tmp_path}")
    with pytest.raises(ModelError, match=r"cannot reproduce.*`fit`"):
        split_network(source, EXAMPLES, {})
    check_understood(source, {"fit": "pad"})
    check_understood(for_new_head(source, {}), {})


@pytest.mark.parametrize("problem", ["multi_label_classification", "regression"])
def test_a_network_that_does_not_choose_one_class_is_refused(problem, tmp_path):
    saved_vit(tmp_path, problem_type=problem, num_labels=3)
    source = open_model(f"hf:{tmp_path}")
    with pytest.raises(ModelError, match=rf"problem_type is {problem}.*`new_head`"):
        split_network(source, EXAMPLES, {})


def test_a_transformer_without_a_pooler_gives_its_class_token(tmp_path):
    network = saved_vit(tmp_path, "ViTModel")
    backbone = headless_network(open_model(f"hf:{tmp_path}"), EXAMPLES, {})
    pixels = np.array([backbone.preprocessing.pixels(photo) for photo in PHOTOS])
    inputs = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1
    expected = network(inputs).last_hidden_state[:, 0].detach().numpy()
    found = Backbone(backbone.graph, backbone.layout).run(pixels).features.numpy()
    assert found == pytest.approx(expected, abs=1e-4)


def test_weights_that_the_checkpoint_lacks_are_not_made_up(tmp_path):
    network = saved_vit(tmp_path)
    state = {name: x for name, x in network.state_dict().items() if "classifier" not in name}
    network.save_pretrained(tmp_path, state_dict=state)
    with pytest.raises(ModelError, match=r"lacks 2 .*classifier\.bias"):
        open_model(f"hf:{tmp_path}")


def library_logits(network):
    pictures = [np.asarray(photo.resize((32, 32), Image.BILINEAR)) for photo in PHOTOS]
    return network(torch.from_numpy(np.array(pictures)).permute(0, 3, 1, 2) / 127.5 - 1).logits


def test_a_timm_repository_opens_as_hf_too(tmp_path):
    pytest.importorskip("transformers")
    saved_timm(tmp_path)
    source = open_model(f"hf:{tmp_path}")
    assert (source.names, source.output) == (["a", "b", "c"], "logits")
    assert source.preprocessing == open_model(f"timm:{tmp_path}").preprocessing


@pytest.mark.parametrize(
    ("id2label", "names"),
    [({2: "b", 1: "a", 10: "c"}, ["a", "b", "c"]), ({1: "LABEL_1", 2: "LABEL_2"}, None)],
)
def test_id2label_may_start_at_one(id2label, names, tmp_path):
    saved_vit(tmp_path, id2label=id2label)
    assert open_model(f"hf:{tmp_path}").names == names


def test_one_logit_is_two_classes(tmp_path):
    network = saved_vit(tmp_path, id2label={0: "defect"})
    source = open_model(f"hf:{tmp_path}")
    assert source.names == ["defect"]
    assert_same(exported_logits(source).softmax(1)[:, 1:], library_logits(network).sigmoid())


@pytest.mark.parametrize("base", ["ViTForImageClassification", "ViTModel"])
@pytest.mark.parametrize("form", ["save_pretrained", "state_dict", "Lightning"])
def test_hugging_face_with_ones_own_weights(base, form, tmp_path):
    saved_vit(tmp_path / "base", base, id2label={0: "a", 1: "b"})
    tuned = saved_vit(tmp_path / "tuned", num_labels=5)
    weights = tmp_path / "tuned/model.safetensors"
    if form != "save_pretrained":
        state = tuned.state_dict(prefix="model." if form == "Lightning" else "")
        weights = tmp_path / "tuned.ckpt"
        torch.save({"state_dict": state} if form == "Lightning" else state, weights)
    source = open_model(f"hf:{tmp_path / 'base'}", weights)
    assert (source.names, source.retrained, source.output) == (None, True, "logits")
    torch.testing.assert_close(source.network.network.state_dict(), tuned.state_dict())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: state.pop("classifier.bias"), "lacks 1, such as classifier.bias"),
        (lambda state: state.update({"extra.weight": torch.ones(1)}), "such as extra.weight"),
        (lambda state: state.update({"vit.layernorm.bias": torch.ones(9)}), r"shaped \[9\]"),
    ],
)
def test_hugging_face_weights_must_fit_exactly(change, cause, tmp_path):
    state = saved_vit(tmp_path).state_dict()
    change(state)
    torch.save(state, tmp_path / "tuned.pth")
    with pytest.raises(ModelError, match=f"do not fit.*{cause}"):
        open_model(f"hf:{tmp_path}", tmp_path / "tuned.pth")


def test_a_timm_backbone_gains_the_classifier_of_its_weights(tmp_path):
    timm = pytest.importorskip("timm")
    timm.models._hub.save_for_hf(timm.create_model("test_resnet", num_classes=0), tmp_path)
    assert open_model(f"timm:{tmp_path}").output == "features"
    tuned = timm.create_model("test_resnet", num_classes=4).state_dict()
    torch.save(tuned, tmp_path / "tuned.ckpt")
    source = open_model(f"timm:{tmp_path}", tmp_path / "tuned.ckpt")
    assert source.output == "logits"
    torch.testing.assert_close(source.network.state_dict(), tuned)


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_the_image_tower_of_a_text_and_image_model_is_a_backbone(family, tmp_path):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 24}
    vision = sizes | {"image_size": 32, "patch_size": 16}
    config = getattr(hf, f"{family}Config")(text_config=sizes, vision_config=vision)
    network = hf.AutoModel.from_config(config).eval()
    network.save_pretrained(tmp_path)
    processor = hf.SiglipImageProcessorPil(size={"height": 32, "width": 32})
    processor.save_pretrained(tmp_path)

    backbone = headless_network(open_model(f"hf:{tmp_path}"), EXAMPLES, {})
    pixels = np.array([backbone.preprocessing.pixels(photo) for photo in PHOTOS])
    found = Backbone(backbone.graph, backbone.layout).run(pixels).features
    assert_same(found, network.vision_model(**processor(PHOTOS, return_tensors="pt")).pooler_output)


@pytest.mark.parametrize("hub", ["hf", "timm"])
def test_a_folder_with_a_placeholder_for_its_weights(hub, tmp_path):
    (saved_vit if hub == "hf" else saved_timm)(tmp_path)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match=r"model\.safetensors is only a Git LFS pointer"):
        open_model(f"{hub}:{tmp_path}")


@pytest.mark.parametrize("name", ["fcn_resnet50", "quantized_resnet50", "raft_small", "resnet5O"])
def test_a_torchvision_name_that_is_no_classifier(name):
    pytest.importorskip("torchvision")
    with pytest.raises(ModelError, match=r"not one of torchvision's image classifiers.*resnet50"):
        open_model(f"torchvision:{name}")
