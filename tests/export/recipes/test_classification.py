import copy
import json
import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

import demur
from demur.errors import BundleError, DataError, ModelError
from demur.server.metrics import Metrics, ModelMetrics
from examples.mnist import tensors
from tests import networks
from tests.files import write_folder

pytestmark = pytest.mark.usefixtures("few_stand_ins")

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


@pytest.fixture(scope="module")
def small_bundle(mlp_onnx, mnist, tmp_path_factory):
    """For tests that two exports agree, which a few images show as well as many."""
    path = tmp_path_factory.mktemp("bundles") / "small"
    demur.export_bundle(mlp_onnx, mnist[:200], path, calibration=mnist[1000:1200])
    return path


def answers(bundle, examples, **options):
    return list(demur.load(bundle).predict_many([e.source for e in examples], **options))


def pmfs(bundle, examples, **options):
    return np.array([answer["pmf"] for answer in answers(bundle, examples, **options)])


def accuracy(bundle, examples):
    return np.mean(pmfs(bundle, examples).argmax(1) == [int(e.label) for e in examples])


def test_a_bundle_is_plain_files_without_pickles(mlp_bundle):
    assert {"features.onnx", "head.npz", "manifest.json"} <= {p.name for p in mlp_bundle.iterdir()}
    assert json.loads((mlp_bundle / "manifest.json").read_text())["format"] == 2
    with np.load(mlp_bundle / "head.npz", allow_pickle=False) as arrays:
        assert arrays["weights"].shape == (10, 33)


def test_reduced_decoding_is_the_default_unless_it_would_smooth(
    mlp_bundle, mlp_onnx, mnist, tmp_path
):
    assert demur.read_bundle(mlp_bundle).manifest.input.reduced_decoding
    for options in ({"interpolation": "nearest"}, {"reduced_decoding": False}):
        bundle = demur.export_bundle(mlp_onnx, mnist[1000:1300], tmp_path, unseen=True, **options)
        assert not bundle.manifest.input.reduced_decoding


def test_served_votes_are_the_papers(mlp, mlp_bundle, mnist):
    """Eq. 12, 15 and 17 written out, with noise of their own."""
    torch.manual_seed(1)
    with torch.no_grad():
        training, test = tensors(mnist[:1000])[0], tensors(mnist[2000:2200])[0]
        phi, new = (torch.cat([mlp[:-1](x), torch.ones(len(x), 1)], 1) for x in (training, test))
        p = mlp(training).softmax(1)
        blocks = torch.einsum("nm,ni,nj->mij", (p * (1 - p)).double(), phi.double(), phi.double())
        covariance = (blocks + torch.eye(33)).inverse().float()
        std = torch.einsum("ni,mij,nj->nm", new, covariance, new).sqrt()
        winners = (mlp(test) + std * torch.randn(10_000, 200, 10)).argmax(2)
    expected = torch.nn.functional.one_hot(winners, 10).float().mean(0).numpy()
    served = answers(mlp_bundle, mnist[2000:2200], method="votes", samples=20_000)
    assert np.array([answer["pmf"] for answer in served]) == pytest.approx(expected, abs=0.025)
    assert [a["outlier"] for a in served] == [max(a["pmf"]) < 0.9 for a in served]


def test_calibration_is_no_worse_than_the_networks_softmax(mlp, mlp_bundle, mnist):
    images, labels = tensors(mnist[2000:])
    calibrated = -np.log(pmfs(mlp_bundle, mnist[2000:])[range(1000), labels]).mean()
    assert calibrated <= 1.01 * torch.nn.functional.cross_entropy(mlp(images), labels).item()


@pytest.mark.parametrize("form", ["module", "callable", "pt2"])
def test_pytorch_forms_equal_the_onnx_file(form, mlp, small_bundle, mnist, tmp_path):
    model, options = mlp, {}
    if form == "callable":
        model, options = "tests.networks:mlp", {"weights": tmp_path / "weights.pt"}
        torch.save(mlp.state_dict(), options["weights"])
    elif form == "pt2":
        model = tmp_path / "mlp.pt2"
        torch.export.save(torch.export.export(mlp, (torch.zeros(1, 1, 28, 28),)), model)
    out = tmp_path / "bundle"
    demur.export_bundle(model, mnist[:200], out, calibration=mnist[1000:1200], **options)
    assert pmfs(out, mnist[2000:2100]) == pytest.approx(
        pmfs(small_bundle, mnist[2000:2100]), abs=0.01
    )


@pytest.mark.parametrize("form", ["folders", "flat", "csv", "npz"])
def test_every_data_form_fits_the_same_covariance(form, mlp_onnx, small_bundle, mnist, tmp_path):
    data, training = tmp_path / "data", mnist[:200]
    if form == "npz":
        data = tmp_path / "data.npz"
        np.savez(data, images=np.stack([example.source for example in training]))
    else:
        paths = write_folder(data, training, lambda e: e.label if form == "folders" else "")
    if form == "csv":
        data /= "set.csv"
        data.write_text(
            "\n".join(f"{p.name},{e.label}" for p, e in zip(paths, training, strict=True))
        )
    bundle = demur.export_bundle(mlp_onnx, data, tmp_path / "bundle", calibration=mnist[1000:1200])
    expected = demur.read_bundle(small_bundle).state.posterior.last.eigenvalues.numpy()
    assert bundle.state.posterior.last.eigenvalues.numpy() == pytest.approx(
        expected, rel=1e-5, abs=1e-6
    )


def test_without_unseen_images_it_stops_and_asks(mlp_onnx, mnist, tmp_path):
    with pytest.raises(DataError, match=r"`calibration`.*val/.*`unseen`"):
        demur.export_bundle(mlp_onnx, mnist[:1000], tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()


def test_training_images_never_calibrate(mlp_onnx, mnist, tmp_path):
    with pytest.raises(DataError, match="also in `data`"):
        demur.export_bundle(mlp_onnx, mnist[:300], tmp_path / "bundle", calibration=mnist[100:300])


@pytest.mark.parametrize("given", ["", "train"])
def test_val_beside_train_calibrates(given, mlp_onnx, mnist, tmp_path):
    write_folder(tmp_path / "set/train", mnist[:200])
    write_folder(tmp_path / "set/val", mnist[1000:1150])
    bundle = demur.export_bundle(mlp_onnx, tmp_path / "set" / given, tmp_path / "bundle")
    assert bundle.manifest.fitting.images == 200


def test_unseen_data_is_split(mlp_onnx, mnist, tmp_path):
    bundle = demur.export_bundle(mlp_onnx, mnist[1000:2000], tmp_path / "bundle", unseen=True)
    assert bundle.manifest.fitting.images == 500


def test_an_unreadable_image_is_named_and_passed_over(mlp_onnx, mnist, tmp_path, caplog):
    paths = write_folder(tmp_path / "data", mnist[:200])
    paths[5].write_bytes(b"nonsense")
    bundle = demur.export_bundle(
        mlp_onnx, tmp_path / "data", tmp_path / "bundle", calibration=mnist[1000:1200]
    )
    assert bundle.manifest.fitting.images == 199
    assert str(paths[5]) in caplog.text


def test_labels_name_the_outputs(mlp_onnx, mnist, tmp_path):
    named = [replace(example, label=NAMES[int(example.label)]) for example in mnist[1000:1500]]
    (tmp_path / "labels.txt").write_text("\r\n".join(NAMES) + "\r\n", encoding="utf-8-sig")
    out = tmp_path / "bundle"
    demur.export_bundle(mlp_onnx, named, out, unseen=True, labels=tmp_path / "labels.txt")
    assert demur.read_bundle(out).manifest.labels == NAMES
    assert accuracy(out, mnist[2000:]) > 0.8


@pytest.mark.parametrize("order", [sorted(map(str, range(3, 13))), list(map(str, range(3, 13)))])
def test_numbered_folders_take_the_order_that_the_network_learnt(order, mlp_onnx, mnist, tmp_path):
    renamed = [replace(example, label=order[int(example.label)]) for example in mnist[1000:1500]]
    assert (
        demur.export_bundle(mlp_onnx, renamed, tmp_path / "b", unseen=True).manifest.labels == order
    )


def test_classes_that_cannot_be_matched_are_explained(mlp_onnx, mnist, tmp_path):
    pets = [replace(e, label=["cat", "dog"][row % 2]) for row, e in enumerate(mnist[:100])]
    with pytest.raises(DataError, match=r"2 classes .* 10 outputs.*`labels`"):
        demur.export_bundle(mlp_onnx, pets, tmp_path / "bundle", unseen=True)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("missing.onnx", "does not exist"),
        ("junk.onnx", "not a readable ONNX file"),
        ("junk.pt2", "torch.export.save"),
        ("junk.pth", "module:callable, with weights="),
        ("nowhere:network", "No module named 'nowhere'"),
    ],
)
def test_a_wrong_model_is_explained(model, cause, mnist, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if model.startswith("junk"):
        (tmp_path / model).write_bytes(b"not a network")
    with pytest.raises(ModelError, match=cause):
        demur.export_bundle(model, mnist[:100], "bundle", unseen=True)


def test_export_never_deletes_other_files(mlp_onnx, mnist, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(BundleError, match=r"thesis\.tex"):
        demur.export_bundle(mlp_onnx, mnist[:100], tmp_path, unseen=True)
    assert (tmp_path / "thesis.tex").read_text() == "mine"


def test_the_full_covariance_serves_and_leaves_the_votes_as_published(
    mlp_onnx, mlp_bundle, mnist, tmp_path
):
    out, test = tmp_path / "full", mnist[2000:]
    demur.export_bundle(
        mlp_onnx, mnist[:1000], out, calibration=mnist[1000:2000], covariance="full"
    )
    assert (pmfs(out, test, method="votes") == pmfs(mlp_bundle, test, method="votes")).all()
    assert 0 < np.abs(pmfs(out, test) - pmfs(mlp_bundle, test)).mean() < 0.01


@pytest.mark.parametrize("headless", [False, True])
def test_a_new_head_learns_the_users_classes(headless, mlp, mnist, tmp_path):
    backbone = networks.mlp_graph(mlp)
    if headless:
        backbone.graph.output[0].name = "h"
    onnx.save(backbone, tmp_path / "backbone.onnx")
    kinds = {"0": "ring", "1": "stroke", "7": "hook"}
    shapes = [replace(e, label=kinds[e.label]) for e in mnist[1000:] if e.label in kinds]
    demur.export_bundle(tmp_path / "backbone.onnx", shapes[:400], tmp_path / "b", new_head=True)
    first = demur.read_bundle(tmp_path / "b").manifest
    again = demur.calibrate_bundle(tmp_path / "b", shapes[:400], tmp_path / "b").manifest
    assert again.version == first.version
    found = [answer["class"] for answer in answers(tmp_path / "b", shapes[400:])]
    assert np.mean(np.array(found) == [example.label for example in shapes[400:]]) > 0.96


def test_a_new_head_needs_classes(mlp_onnx, mnist, tmp_path):
    flat = [replace(example, label=None) for example in mnist[:100]]
    with pytest.raises(DataError, match="at least two classes"):
        demur.export_bundle(mlp_onnx, flat, tmp_path / "bundle", new_head=True)


def test_data_may_cover_only_some_classes(mlp_onnx, mnist, tmp_path):
    chosen = [example for example in mnist[1000:2000] if example.label in "37"]
    bundle = demur.export_bundle(mlp_onnx, chosen, tmp_path / "bundle", unseen=True)
    assert bundle.manifest.labels == list("0123456789")
    assert bundle.manifest.calibration.accuracy > 0.8


def test_ten_thousand_classes(mlp, mnist, tmp_path):
    wide = copy.deepcopy(mlp)
    torch.manual_seed(0)
    wide[3] = torch.nn.Linear(32, 10_000)
    with torch.no_grad():
        wide[3].bias -= 8
        wide[3].weight[:10], wide[3].bias[:10] = mlp[3].weight, mlp[3].bias
    onnx.save(networks.mlp_graph(wide), tmp_path / "wide.onnx")
    out = tmp_path / "bundle"
    bundle = demur.export_bundle(tmp_path / "wide.onnx", mnist[1000:1600], out, unseen=True)
    assert bundle.manifest.fitting.covariance == "kronecker"
    found = pmfs(out, mnist[2000:2200])
    assert found.min() > 0
    assert found.sum(1) == pytest.approx(1, abs=1e-4)
    assert accuracy(out, mnist[2000:2200]) > 0.85

    metrics = Metrics()
    ModelMetrics(metrics, demur.load(out))
    named = re.findall(rb'demur_classes_total{class="(.*?)"', metrics.exposition())
    assert {b"7", b"(other)"} <= set(named)
    assert len(named) <= 51


def test_more_uncertain_layers_widen_the_votes(mlp_onnx, mlp_bundle, mnist, tmp_path):
    out, test = tmp_path / "deep", mnist[2000:2300]
    demur.export_bundle(mlp_onnx, mnist[:1000], out, calibration=mnist[1000:2000], layers=2)
    deep, shallow = (pmfs(bundle, test, method="votes").max(1) for bundle in (out, mlp_bundle))
    assert deep.mean() < shallow.mean() - 0.02
    assert accuracy(out, test) > 0.85


@pytest.mark.parametrize("options", [{"max_eror": 0.1}, {"fit": "centre"}, {"covariance": "diag"}])
def test_a_wrong_option_is_named(options, mlp_onnx, mnist, tmp_path):
    with pytest.raises(demur.DemurError, match=next(iter(options))):
        demur.export_bundle(mlp_onnx, mnist[:100], tmp_path / "bundle", unseen=True, **options)
