import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import demur
from demur.errors import DemurError, ModelError
from demur.runtime.backbone import TAPS
from demur.runtime.openvino import OpenVINOSession


@pytest.fixture(scope="module")
def on_openvino():
    return demur.load(runtime="openvino")


def test_it_gives_onnxruntimes_verdicts(on_openvino, digits, mnist, fashion):
    assert "OpenVINO" in on_openvino.hardware
    images = [example.source for example in mnist[:400] + fashion[:100]]
    pairs = zip(digits.predict_many(images), on_openvino.predict_many(images), strict=True)
    same = [expected["decision"] == found["decision"] for expected, found in pairs]
    assert sum(same) >= 0.99 * len(images)


def test_threads_can_share_it(on_openvino, mnist):
    images = [example.source for example in mnist[:60]]
    alone = [on_openvino.predict(image)["pmf"] for image in images]
    with ThreadPoolExecutor(4) as pool:
        together = [answer["pmf"] for answer in pool.map(on_openvino.predict, images)]
    assert together == alone


@pytest.mark.parametrize("factor", [1.2, float("nan")])
def test_it_is_refused_if_it_computes_something_else(factor, monkeypatch):
    run = OpenVINOSession.run

    def miscompute(self, images):
        outputs = run(self, images)
        outputs[TAPS] *= factor
        return outputs

    monkeypatch.setattr(OpenVINOSession, "run", miscompute)
    with pytest.raises(ModelError, match=r"away from onnxruntime's: leave out .*runtime"):
        demur.load(runtime="openvino")


def test_it_is_for_cpus():
    with pytest.raises(DemurError, match="is for CPUs"):
        demur.load(device="cuda", runtime="openvino")
    with pytest.raises(DemurError, match="is one of"):
        demur.load(runtime="tensorrt")


def test_it_loads_no_telemetry_and_leaves_nothing_at_home(tmp_path):
    code = (
        "import demur, sys; demur.load(runtime='openvino');"
        "print([name for name in sys.modules if 'openvino_telemetry' in name])"
    )
    environment = {"HOME": str(tmp_path), "PYTHONPATH": ":".join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"[]\n"
    assert not list(tmp_path.iterdir())
