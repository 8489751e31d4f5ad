"""Each refusal of a model names a remedy. Each story here meets one, and does what it says."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from demur.datasets.class_names import read_names
from demur.datasets.example import Example
from demur.errors import ModelError
from demur.export.backbone.dropout_graphs import DropoutConfig, add_dropout
from demur.export.backbone.feature_graph import HEAD_INPUT
from demur.export.backbone.preparation import prepare_network
from demur.export.backbone.regression import regression_network
from demur.export.backbone.splitting import headless_network, split_network
from demur.export.checks.classes import trained_classes
from demur.export.fitting.posterior import choose_covariance
from demur.export.fitting.sets import Sets
from demur.export.sources.opening import open_model
from demur.graph.editing import copied
from demur.runtime.backbone import OUTPUT
from tests.networks import graph, quantised

pytestmark = pytest.mark.filterwarnings("ignore")
COLOURS = ["red", "green", "blue"]
RANDOM = np.random.default_rng(0)
EXAMPLES = [
    Example("", (RANDOM.integers(0, 60, (8, 8, 3)) + 150 * np.eye(3)[kind]).astype(np.uint8), name)
    for kind, name in [*enumerate(COLOURS)] * 12
]
WEIGHTS = {
    "w": np.eye(3, dtype=np.float32),
    "six": np.ones((6, 3), np.float32),
    "one": np.float32(1),
    "yes": np.bool_(True),
    "wide": np.ones((3, 3000), np.float32),
}
POOL = "p = GlobalAveragePool(x) f = Flatten(p)"
PLAIN = f"{POOL} y = MatMul(f, w)"
CPU = torch.device("cpu")
STORIES = []


def story(function):
    STORIES.append(function)
    return function


def onnx_file(body=PLAIN, inputs="float[N, 3, 8, 8] x", opset=17, **saving):
    used = {name: values for name, values in WEIGHTS.items() if re.search(rf"\b{name}\b", body)}
    model = graph(f"({inputs}) => (float[N, M] y) {{ {body} }}", opset, **used)
    onnx.save(model, "net.onnx", **saving)
    return "net.onnx"


def module():
    return nn.Sequential(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(3, 3))


def export(model, weights=None, new_head=False, task=None, labels=None, layers=1, **options):
    """The part of an export that looks at the model. With `labels`, it tries the answers too."""
    examples = options.pop("examples", EXAMPLES)
    source = open_model(model, weights)
    if task == "regression":
        backbone = regression_network(prepare_network(source, examples, options, True)).backbone
        add_dropout(backbone, OUTPUT, DropoutConfig(adf=False), CPU)
        return backbone
    if new_head:
        return headless_network(source, examples, options)
    check_accuracy = options.pop("expect_accuracy", None) is None
    covariance = options.pop("covariance", None)
    dropout = DropoutConfig(options.pop("adf", False), options.pop("dropout_layers", None))
    passes = options.pop("dropout", False) or dropout.adf
    network = split_network(source, examples, options, layers, passes)
    choose_covariance(network.backbone.layout, len(network.weights[0]), covariance)
    if passes:
        add_dropout(network.backbone, HEAD_INPUT, dropout, CPU)
    if labels:
        trained_classes(network, Sets(examples, None), read_names(labels), check_accuracy)
    return network.backbone


def refused(pattern, model, **options):
    """Return the match of a pattern in the refusal."""
    with pytest.raises(ModelError, match=pattern) as refusal:
        export(model, **options)
    return re.search(pattern, str(refusal.value))


def keywords(text):
    return eval(f"dict({text})")


def saved_vit(folder, architecture="ViTForImageClassification", processor=None, **settings):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 12, "num_hidden_layers": 0, "image_size": 8, "patch_size": 4}
    network = getattr(hf, architecture)(hf.ViTConfig(**sizes, **settings))
    network.save_pretrained(folder)
    processor = processor or hf.ViTImageProcessorPil(size={"height": 8, "width": 8})
    processor.save_pretrained(folder)
    return network


@story
def a_placeholder_is_fetched():
    Path("net.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    refused("Fetch the file itself", "net.onnx")
    return export(onnx_file())


@story
def a_failed_download_is_made_again():
    refused("net.onnx does not exist", "net.onnx")
    Path("net.onnx").symlink_to("blob")
    refused("is a link to blob.*Download the file again", "net.onnx")
    Path("blob").write_text("<!DOCTYPE html>")
    refused("Download the raw file", "net.onnx")
    Path("blob").write_text("")
    refused("is empty. Download", "net.onnx")
    return export(onnx_file())


@story
def a_network_that_is_too_large_is_given_in_int8():
    large = {"v": RANDOM.random((3, 300), np.float32), "w": RANDOM.random((300, 3), np.float32)}
    body = f"{POOL} h = MatMul(f, v) r = Relu(h) y = MatMul(r, w)"
    model = graph(f"(float[N, 3, 8, 8] x) => (float[N, 3] y) {{ {body} }}", **large)
    small = quantised(copied(model), "QDQ", RANDOM.random((4, 3, 8, 8), np.float32), Path())
    for name, network in (("large", model), ("small", small)):
        saving = {"location": f"{name}.data", "size_threshold": 500}
        onnx.save(network, f"{name}.onnx", save_as_external_data=True, **saving)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnx.checker, "MAXIMUM_PROTOBUF", 5000)
        refused("under 2 GB.*an ONNX file of this one in int8", "large.onnx")
        return export("small.onnx")


@story
def a_graph_that_is_miswired_is_exported_again():
    circle = onnx_file(f"{POOL} a = Add(f, y) y = MatMul(a, w)")
    refused("in a circle: export it again", circle)
    refused("depends on the image: export it again", onnx_file("y = Relu(w)"))
    return export(onnx_file())


@story
def a_cut_off_file_is_fetched_again():
    Path("net.onnx").write_bytes(Path(onnx_file()).read_bytes()[:50])
    refused("Download or export it again", "net.onnx")
    return export(onnx_file())


@story
def missing_external_weights_are_copied_too():
    onnx_file(save_as_external_data=True, location="net.data", size_threshold=0)
    Path("copy").mkdir()
    shutil.copy("net.onnx", "copy")
    wanted = refused(r"weights in (\S+), which does not exist.*copy that", "copy/net.onnx")[1]
    shutil.copy("net.data", wanted)
    return export("copy/net.onnx")


@story
def weights_linked_from_afar_are_copied():
    onnx_file(save_as_external_data=True, location="net.data", size_threshold=0)
    Path("model").mkdir()
    shutil.move("net.onnx", "model")
    Path("model/net.data").symlink_to("../net.data")
    command = refused("cp -L .* FOLDER", "model/net.onnx")[0]
    Path("FOLDER").mkdir()
    subprocess.run(shlex.split(command), check=True)
    return export("FOLDER/net.onnx")


@story
def an_old_opset_is_exported_again():
    body = "p = GlobalLpPool(x) f = Flatten(p) y = MatMul(f, w)"
    opset = refused(r"too old.*again with opset (\d+)", onnx_file(body, opset=1))[1]
    return export(onnx_file(body, opset=int(opset)))


@story
def a_folder_gives_its_file():
    onnx_file()
    return export(refused(r"name the file in it, as in (\S+)", ".")[1])


@story
def an_archive_is_unpacked():
    with zipfile.ZipFile("model.zip", "w") as archive:
        archive.write(onnx_file())
    refused("unpack it", "model.zip")
    shutil.unpack_archive("model.zip", "unpacked")
    return export("unpacked/net.onnx")


@story
def torchscript_is_converted():
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
    torch.jit.script(network).save("net.pt")
    Path("convert.py").write_text(refused('python -c "(.*)"', "net.pt")[1])
    runpy.run_path("convert.py")
    return export("net.onnx")


@story
def a_program_is_saved_by_torch_export():
    torch.save(module().state_dict(), "net.pt2")
    refused("Save it with torch.export.save", "net.pt2")
    torch.export.save(torch.export.export(module(), (torch.zeros(2, 3, 8, 8),)), "net.pt2")
    return export("net.pt2")


@story
def bare_weights_get_their_network():
    torch.save(nn.Linear(192, 3).state_dict(), "net.pth")
    named = refused(r"module:callable, with (weights=\S+)\.", "net.pth")[1]
    code = "from torch import nn\ndef pair(): return nn.Linear(192, 9), 0\n"
    Path("own_layers.py").write_text(f"{code}def alone(): return pair()[0]")
    refused("function that returns the network alone", "own_layers.py:pair", **keywords(named))
    return export("own_layers.py:alone", **keywords(named))


@story
def a_pickled_model_is_saved_as_weights_and_given_its_own_layers():
    changed = nn.Sequential(*module(), nn.ReLU(), nn.Linear(3, 3))
    refused("net.pth does not exist", module(), weights="net.pth")
    torch.save(changed, "net.pth")
    Path("cut.pth").write_bytes(Path("net.pth").read_bytes()[:500])
    refused("Download or save it again", module(), weights="cut.pth")
    refused(r"torch.save\(model.state_dict\(\), path\)", module(), weights="net.pth")
    torch.save({"model": changed.state_dict(), "ema": changed.state_dict()}, "net.pth")
    refused("save the one to serve in a file of its own", module(), weights="net.pth")
    torch.save(changed.state_dict(), "net.pth")
    refused("name the weights file in it", module(), weights=".")
    refused("If you changed its layers, build it", module(), weights="net.pth")
    return export(changed, weights="net.pth")


@story
def weights_are_left_out_for_a_file_that_has_its_own():
    refused("leave out `weights`", onnx_file(), weights="net.pth")
    return export("net.onnx")


@story
def a_branch_on_values_is_written_out():
    class Branching(nn.Sequential):
        def forward(self, images):
            return super().forward(images if images.max() <= 1 else images / 255)

    refused("without a branch on their values", Branching(*module()))
    return export(module())


@story
def a_module_is_given_its_size():
    small = [Example("", example.source[:4, :4]) for example in EXAMPLES]
    refused("size that it was trained at with `size`", module(), examples=small)
    return export(module(), examples=small, size=8)


@story
def a_free_size_is_given():
    mixed = [Example("", EXAMPLES[0].source[:side]) for side in (4, 6, 8)]
    model = onnx_file(inputs="float[N, 3, H, W] x")
    refused("size that it was trained at with `size`", model, examples=mixed)
    return export(model, examples=mixed, size=8)


@story
def a_size_that_does_not_fit_is_left_out():
    refused("Leave out `size`", onnx_file(), size=16)
    return export("net.onnx")


@story
def a_second_input_is_left_out():
    both = "float[N, 3, 8, 8] x, int64[N, 7] text"
    refused("part that reads only the image", onnx_file(inputs=both))
    return export(onnx_file())


@story
def an_input_gains_a_batch_axis():
    refused("with a batch axis first", onnx_file("y = Relu(x)", "float[192] x"))
    return export(onnx_file())


@story
def two_frames_are_a_regression():
    model = onnx_file(f"{POOL} h = MatMul(f, six) y = MatMul(h, w)", "float[N, 6, 8, 8] x")
    named = refused(r"two frames use (task='\w+')", model)[1]
    pairs = [Example("", (example.source, example.source)) for example in EXAMPLES]
    return export(model, examples=pairs, frames=2, **keywords(named))


@story
def a_label_is_no_regression():
    body = f"{POOL} z = MatMul(f, w) y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1, 2]>(z)"
    model = onnx.load(onnx_file(body))
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    model.graph.output[0].ClearField("type")
    onnx.save(model, "net.onnx")
    refused("leave out `task`", "net.onnx", task="regression")
    return export("net.onnx")


@story
def an_ending_that_is_not_linear_becomes_a_backbone():
    model = onnx_file(f"{POOL} z = MatMul(f, w) y = Tanh(z)")
    return export(model, **keywords(refused(r"backbone with (\S+)\.", model)[1]))


@story
def a_multi_label_network_becomes_a_backbone():
    model = onnx_file(f"{POOL} z = MatMul(f, w) y = Sigmoid(z)")
    refused("multi-label.*`new_head`", model)
    return export(model, new_head=True)


@story
def a_map_is_pooled():
    model = onnx_file("y = Relu(x)")
    refused("up to its pooled features and use new_head=True", model)
    refused("an average over the positions", model, new_head=True)
    return export(onnx_file(f"{POOL} y = Relu(f)"), new_head=True)


@story
def scores_without_a_layer_are_cut_back_to_features():
    trunk = "p = GlobalMaxPool(x) f = Flatten(p)"
    refused("up to its pooled features", onnx_file(f"{trunk} y = Softmax(f)"), new_head=True)
    return export(onnx_file(f"{trunk} y = Identity(f)"), new_head=True)


@story
def fewer_layers_are_uncertain():
    most = refused(r"`layers` can be at most (\d)", onnx_file(), layers=3)[1]
    return export("net.onnx", layers=int(most))


@story
def joined_branches_have_one_uncertain_layer():
    model = onnx_file(f"{POOL} r = Relu(f) a = MatMul(f, w) b = MatMul(r, w) y = Add(a, b)")
    most = refused(r"2 branches, so `layers` can be at most (\d)", model, layers=2)[1]
    return export(model, layers=int(most))


@story
def a_covariance_that_is_too_costly_is_left_out():
    model = onnx_file(f"{POOL} h = MatMul(f, w) r = Relu(h) y = MatMul(r, wide)")
    refused("GB: leave the option out", model, covariance="full", layers=2)
    refused("couple the logits.*leave them out", model, layers=2)
    return export(model)


@story
def adf_gives_way_to_dropout():
    model = onnx_file(f"{POOL} h = MatMul(f, w) r = Floor(h) y = MatMul(r, w)")
    named = refused(r"export with (\S+) in place of adf", model, adf=True)[1]
    return export(model, **keywords(named))


@story
def dropout_keeps_to_the_layers_after_a_branch():
    branches = "then_branch = a () => (float[N, 3] t) { t = Relu(g) }, "
    branches += "else_branch = b () => (float[N, 3] e) { e = Abs(g) }"
    body = f"{POOL} h = MatMul(f, w) r = Relu(h) g = MatMul(r, w) i = If<{branches}>(yes)"
    model = onnx_file(f"{body} y = MatMul(i, w)")
    refused("cannot repeat the If.*a smaller `dropout_layers`", model, dropout=True)
    return export(model, dropout=True, dropout_layers=1)


@story
def a_regression_network_gains_layers():
    refused("has no layer.*[Gg]ive", onnx_file(f"{POOL} y = Relu(f)"), task="regression")
    refused("give one that has a hidden layer", onnx_file(), task="regression")
    refused("one row of outputs an image", onnx_file(f"{POOL} y = Transpose(f)"), task="regression")
    return export(onnx_file(f"{POOL} h = MatMul(f, w) y = MatMul(h, w)"), task="regression")


@story
def a_network_that_takes_a_prompt_is_wrapped():
    class Prompted(nn.Sequential):
        def forward(self, images, prompt):
            return super().forward(images) + prompt

    class Wrapped(nn.Sequential):
        def forward(self, images):
            return self[0](images, 1.0)

    refused("wrap it in a module that supplies the rest", Prompted(*module()))
    return export(Wrapped(Prompted(*module())))


@story
def a_network_in_training_mode_is_exported_again():
    body = "m = ReduceMean<axes = [0]>(x) d = Sub(x, m) p = GlobalAveragePool(d) f = Flatten(p)"
    refused("in evaluation mode", onnx_file(f"{body} y = MatMul(f, w)"))
    return export(onnx_file())


@story
def scaling_that_gives_no_number_is_mended():
    model = onnx_file(f"{POOL} r = Sqrt(f) y = MatMul(r, w)")
    refused("not a number: check `scale`, `mean`", model, mean=0.5)
    return export(model, mean=0)


@story
def the_classes_are_put_in_the_suggested_order():
    order = refused(r"The answers suggest (.*?)\.", onnx_file(), labels=["green", "blue", "red"])[1]
    return export("net.onnx", labels=list(eval(order)))


@story
def the_suggested_scaling_and_order_are_both_given():
    # It reads only what lies above 1, so it was trained on levels from 0 to 255.
    model = onnx_file(f"{POOL} d = Sub(f, one) r = Relu(d) y = MatMul(r, w)")
    found = refused(r"with\n  (.*)\n.*suggest (.*?)\.", model, labels=["green", "blue", "red"])
    return export(model, labels=list(eval(found[2])), **keywords(found[1]))


@story
def the_default_scaling_is_insisted_on():
    model = onnx_file(f"{POOL} d = Sub(f, one) r = Relu(d) y = MatMul(r, w)")
    default = keywords(refused(r"insist on the default, give (.*)\.", model, labels=COLOURS)[1])
    anyway = refused(r"near chance.*regardless, give (.*)\.", model, labels=COLOURS, **default)[1]
    return export(model, labels=COLOURS, **default, **keywords(anyway))


@story
def a_hugging_face_folder_is_mended_step_by_step():
    network = saved_vit("vit", problem_type="regression", num_labels=3)
    Path("vit/preprocessor_config.json").rename("base.json")
    state = {name: x for name, x in network.state_dict().items() if "classifier" not in name}
    network.save_pretrained("vit", state_dict=state)
    torch.save(network.state_dict(), "trained.pth")

    reference = refused(r"as in (hf:\S+) or", "vit")[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        refused("pip install transformers torchvision", reference)
    refused("Copy that file from the model that it was trained from", reference)
    Path("base.json").rename("vit/preprocessor_config.json")
    refused("give the trained weights with `weights`", reference)
    task = refused(r"Export it with (task='\w+')", reference, weights="trained.pth")[1]
    return export(reference, weights="trained.pth", **keywords(task))


@story
def a_backbone_under_the_wrong_library_gets_its_own_and_a_head():
    pytest.importorskip("timm")
    saved_vit("vit", "ViTModel")
    reference = refused(r"give it as (hf:\S+)\.", "timm:vit")[1]
    named = refused(r"is a backbone.* with (\S+)\.", reference)[1]
    return export(reference, **keywords(named))


@story
def a_resizing_that_cannot_be_reproduced_is_chosen():
    hf = pytest.importorskip("transformers")
    size = {"height": 40, "width": 32}
    saved_vit("vit", processor=hf.DonutImageProcessor(size=size, do_align_long_axis=True))
    refused("Choose the nearest way with `fit`", "hf:vit")
    return export("hf:vit", fit="pad", size=8)


@story
def a_scaling_that_cannot_be_reproduced_is_given():
    hf = pytest.importorskip("transformers")
    inverting = hf.ViTImageProcessorPil(size={"height": 8, "width": 8}, image_std=[-0.5] * 3)
    saved_vit("vit", processor=inverting)
    refused("Give the nearest scaling with `scale`, `mean` and `std`", "hf:vit")
    scaling = {"scale": 1 / 255, "mean": 0.5, "std": 0.5}
    refused("Choose the nearest way with `fit`", "hf:vit", **scaling)
    return export("hf:vit", fit="stretch", **scaling)


@story
def a_processor_that_makes_patches_is_wrapped():
    network = saved_vit(
        "vit", processor=pytest.importorskip("transformers").Siglip2ImageProcessor()
    )
    refused("Wrap the network in a module that takes a batch of images", "hf:vit")

    class Wrapped(nn.Sequential):
        def forward(self, images):
            return self[0](pixel_values=images).logits

    return export(Wrapped(network))


@story
def a_torchvision_name_gives_way_to_a_classifiers():
    models = pytest.importorskip("torchvision").models
    name = refused(r"such as torchvision:(\w+)", "torchvision:squeezenet11")[1]
    torch.save(models.get_model(name).state_dict(), "tuned.pth")
    return export(f"torchvision:{name}", weights="tuned.pth", size=32)


@pytest.mark.parametrize("follow", STORIES, ids=lambda function: function.__name__)
def test_the_remedy_works(follow, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    backbone = follow()
    frames = (EXAMPLES[0].source,) * backbone.preprocessing.frames
    images = backbone.extractor(CPU).extract([Example("", frames)], "Trying")
    assert images.output.features.isfinite().all()
    assert len(images.examples) == 1
