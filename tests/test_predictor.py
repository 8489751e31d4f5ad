import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import demur
from demur.bundle.locations import artifacts_folder
from demur.errors import DemurError
from demur.schema import Options
from tests.networks import graph

SEVEN = artifacts_folder() / "samples/seven.png"


def test_every_kind_of_source_gives_one_answer(digits):
    with Image.open(SEVEN) as image:
        sources = [SEVEN, str(SEVEN), SEVEN.read_bytes(), image, np.asarray(image)]
        assert len({tuple(digits.predict(source)["pmf"]) for source in sources}) == 1


def test_a_bad_image_fails_alone(digits):
    first, bad, last = digits.predict_many([SEVEN, b"nonsense", SEVEN])
    assert (first["class"], bad.code, last["class"]) == ("7", "not_an_image", "7")


@pytest.mark.parametrize("method", ["calibrated", "votes"])
@pytest.mark.usefixtures("few_stand_ins")
def test_a_nan_from_the_network_is_never_an_answer(method, mnist, tmp_path):
    model = graph(
        """(float[N, 784] x) => (float[N, 10] y) {
            h = MatMul(x, w1)
            peak = ReduceMax<axes = [1]>(x)
            f = Div(h, peak)
            y = MatMul(f, w2)
        }""",
        w1=np.random.default_rng(0).normal(size=(784, 10)).astype(np.float32),
        w2=np.eye(10, dtype=np.float32),
    )
    onnx.save(model, tmp_path / "net.onnx")
    demur.export_bundle(
        tmp_path / "net.onnx", mnist[:400], tmp_path / "bundle", unseen=True, expect_accuracy=0
    )
    images = [np.zeros((28, 28), np.uint8), mnist[0].source]
    blank, digit = demur.load(tmp_path / "bundle").predict_many(images, method=method)
    assert blank.code == "not_finite"
    assert sum(digit["pmf"]) == pytest.approx(1)


@pytest.mark.parametrize("device", ["cuda:99", "tpu"])
def test_a_missing_device_fails_loudly(device):
    with pytest.raises(DemurError, match="not available"):
        demur.load(device=device)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("method", ["calibrated", "votes"])
def test_cuda_gives_the_cpus_answers(method, mnist, fashion):
    images = [example.source for example in mnist + fashion]
    cpu, gpu = demur.load(device="cpu"), demur.load()
    assert gpu.hardware.endswith("uncertainty on cuda:0")
    pairs = zip(*(p.predict_many(images, method=method) for p in (cpu, gpu)), strict=True)
    for expected, found in pairs:
        assert found["pmf"] == pytest.approx(
            expected["pmf"], abs=2e-3 if method == "votes" else 1e-4
        )
        assert found["reasons"] == expected["reasons"] or abs(found["confidence"] - 0.9) < 3e-3


def test_outputs_left_on_the_device_give_the_same_verdicts(digits, mnist):
    pixels = np.array([example.source for example in mnist[:50]])[..., None]
    method = digits.task.calibrated
    in_place = digits.manifest.layout.read(digits.task.session.run_on_device(pixels), digits.device)
    found = method.score(in_place, Options())
    copied = digits.manifest.layout.read(digits.task.session.run(pixels), digits.device)
    expected = method.score(copied, Options())
    assert found.pmf == pytest.approx(expected.pmf, abs=1e-6)
    assert found.ood_score == pytest.approx(expected.ood_score, abs=1e-4)


def test_importing_is_lazy():
    code = "import demur.cli, demur.client, sys; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_onnxruntime_keeps_no_telemetry(tmp_path):
    """With it on, a device id and a queue of events appear in the home folder."""
    code = "import demur, numpy; demur.load().predict(numpy.zeros((28, 28), 'uint8'))"
    subprocess.run([sys.executable, "-c", code], env={"HOME": str(tmp_path)}, check=True)
    assert not list(tmp_path.rglob("*onnxruntime*"))
