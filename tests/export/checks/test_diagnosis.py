import copy
import shlex
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

import demur
from demur.cli import main
from demur.datasets.classes import Classes
from demur.errors import ModelError
from demur.export.backbone.splitting import split_network
from demur.export.checks.classes import trained_classes
from demur.export.fitting.sets import Sets
from demur.export.sources.source import Source
from demur.system.spelling import command_line_spelling
from tests import networks
from tests.files import write_folder

pytestmark = pytest.mark.usefixtures("few_stand_ins")


@pytest.fixture
def export(mnist, tmp_path):
    def export(network, examples=mnist[1000:1600], **options):
        onnx.save(networks.mlp_graph(network), tmp_path / "net.onnx")
        return demur.export_bundle(
            tmp_path / "net.onnx", examples, tmp_path / "b", unseen=True, **options
        )

    return export


def expecting(network, gain, offset):
    """The same network, as if trained on gain × pixel + offset for pixels from 0 to 1."""
    network = copy.deepcopy(network)
    with torch.no_grad():
        network[1].weight /= gain
        network[1].bias -= offset * network[1].weight.sum(1)
    return network


@pytest.mark.parametrize(
    ("gain", "offset", "options"), [(255, 0, "--scale 1.0"), (2, -1, "--mean 0.5 --std 0.5")]
)
def test_forgotten_scaling_stops_export_with_options_that_work(
    gain, offset, options, mlp, mnist, tmp_path, capsys
):
    onnx.save(networks.mlp_graph(expecting(mlp, gain, offset)), tmp_path / "net.onnx")
    write_folder(tmp_path / "data", mnist[1000:1600])
    command = shlex.split(
        f"export {tmp_path}/net.onnx --data {tmp_path}/data --unseen --out {tmp_path}/b"
    )
    assert main(command) == 1
    assert f"\n  {options}\n" in capsys.readouterr().err
    assert main(command + options.split()) == 0
    assert demur.read_bundle(tmp_path / "b").manifest.calibration.accuracy > 0.85


def test_a_forgotten_crop_stops_export(export, mlp, mnist):
    wide = [replace(e, source=np.pad(e.source, ((0, 0), (14, 14)))) for e in mnist[1000:1600]]
    with pytest.raises(ModelError, match="\n  fit='crop'\n"):
        export(mlp, wide)


def test_an_untrained_network_stops_export_unless_that_is_expected(export):
    torch.manual_seed(0)
    untrained = networks.mlp()
    with pytest.raises(ModelError, match=r"near chance.*`weights`"):
        export(untrained)
    assert export(untrained, expect_accuracy=0).manifest.calibration.accuracy < 0.3


def test_two_swapped_classes_stop_export(export, mlp):
    with pytest.raises(ModelError, match=r"'0' comes out as '1'.*`labels`"):
        export(mlp, labels=list("1023456789"))


def test_expected_accuracy(export, mlp, tmp_path):
    with pytest.raises(ModelError, match=r"below expect_accuracy=0\.99"):
        export(mlp, expect_accuracy=0.99)
    assert not (tmp_path / "b").exists()
    assert export(mlp, expect_accuracy=0.8).manifest.calibration.accuracy >= 0.8


def test_a_hubs_preprocessing_is_not_trusted_for_the_users_weights(mlp, mnist):
    published = {"mean": (0.5,), "std": (0.5,), "fit": "crop", "resize": 36}
    source = Source(networks.mlp_graph(mlp), published, retrained=True)
    sets = Sets(mnist[1000:1600], None)
    network = split_network(source, sets.data, {})
    flags = r"\n  --fit stretch --mean 0\.0 --std 1\.0 --size 28x28\n"
    with command_line_spelling(), pytest.raises(ModelError, match=flags):
        trained_classes(network, sets, None, check_accuracy=True)
    keywords = r"\n  fit='stretch', mean=\(0\.0,\), std=\(1\.0,\), size=\(28, 28\)\n"
    with pytest.raises(ModelError, match=keywords):
        trained_classes(network, sets, None, check_accuracy=True)


def test_wrong_calibration_labels_stop_export_and_recalibration(
    mlp_onnx, mlp_bundle, mnist, tmp_path
):
    shifted = [replace(e, label=str((int(e.label) + 1) % 10)) for e in mnist[2000:2500]]
    with pytest.raises(ModelError, match="another order"):
        demur.export_bundle(mlp_onnx, mnist[:300], tmp_path / "b", calibration=shifted)
    with pytest.raises(demur.DemurError, match="check their labels"):
        demur.calibrate_bundle(mlp_bundle, shifted, tmp_path / "b")
    assert not (tmp_path / "b").exists()


def diagnosed(network, examples, names, **options):
    split = split_network(Source(networks.mlp_graph(network)), examples, options)
    return trained_classes(
        split, Sets(examples, None), names and Classes(names), check_accuracy=True
    )


@pytest.mark.parametrize("order", ["1234567890", "1023456789"])
def test_a_wrong_order_and_a_wrong_scaling_are_found_together(order, mlp, mnist):
    network = expecting(mlp, 2, -1)
    right_order = ", ".join(map(repr, "0123456789"))
    both = rf"\n  mean=\(0\.5,\), std=\(0\.5,\)\n.*another order.*suggest {right_order}\."
    with pytest.raises(ModelError, match=both):
        diagnosed(network, mnist[1000:1600], list(order))


def test_a_scaling_that_only_reaches_chance_is_not_recommended(mlp, mnist):
    examples = [example for example in mnist[1000:2000] if example.label in "01"]
    network = copy.deepcopy(mlp)
    network[3] = torch.nn.Linear(32, 2)
    network[3].load_state_dict({name: x[:2] for name, x in mlp[3].state_dict().items()})
    with pytest.raises(ModelError, match=r"another order.*suggest '0', '1'") as refusal:
        diagnosed(network, examples, ["1", "0"])
    assert "preprocessing" not in str(refusal.value)


def test_a_lone_logit_is_named_after_the_class_that_it_rises_with(mlp, mnist):
    examples = [example for example in mnist[1000:1400] if example.label in "01"]
    network = copy.deepcopy(mlp)
    network[3] = torch.nn.Linear(32, 1)
    network[3].load_state_dict({name: x[:1] - x[1:2] for name, x in mlp[3].state_dict().items()})
    assert diagnosed(network, examples, ["0"]).names == ["1", "0"]
    unlabelled = [replace(example, label=None) for example in examples]
    assert diagnosed(network, unlabelled, ["0"]).names == ["not 0", "0"]
