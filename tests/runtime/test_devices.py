"""No GPU is needed: each test stands in for the one call that would reach it."""

import numpy as np
import onnxruntime
import pytest
import torch

import demur
from demur.errors import DemurError, DeviceError
from demur.runtime import session
from demur.runtime.devices import CPU, choose_device

NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nAdvice."
BLANK = np.zeros((28, 28), np.uint8)


def raising(error):
    def fail(*arguments, **keywords):
        raise error

    return fail


@pytest.fixture
def one_gpu(monkeypatch):
    """torch sees a GPU, and what it is asked to do there is done on the CPU."""
    ones = torch.ones
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", lambda *shape, device: ones(*shape))


def test_a_gpu_without_kernels_is_passed_over_or_refused(one_gpu, monkeypatch, caplog):
    monkeypatch.setattr(torch, "conv2d", raising(RuntimeError(NO_KERNEL)))
    assert choose_device("auto") == CPU
    assert "no kernel image" in caplog.text
    assert "runs on the CPU" in caplog.text
    with pytest.raises(DemurError, match="no kernel image"):
        choose_device("cuda")


@pytest.mark.skipif(session.cuda_provider_installed(), reason="needs the CPU's onnxruntime")
def test_a_working_gpu_is_taken_and_a_network_left_behind_is_named(one_gpu, caplog):
    assert choose_device("auto") == torch.device("cuda:0")
    assert "install onnxruntime-gpu" in caplog.text


@pytest.mark.skipif(session.cuda_provider_installed(), reason="needs the CPU's onnxruntime")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_cuda_provider_that_does_not_start_is_noticed(one_gpu, monkeypatch, caplog, capfd):
    providers = [session.CUDA_PROVIDER, session.CPU_PROVIDER]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
    assert choose_device("auto") == CPU
    assert "CUDA provider did not start" in caplog.text
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: an illegal memory access was encountered",
        "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling cublasSgemm",
        "CUDA out of memory. Tried to allocate 20.00 MiB",
    ],
)
def test_a_cuda_error_in_torch_is_the_devices_fault(message, digits, monkeypatch):
    method = type(digits.task.calibrated)
    monkeypatch.setattr(method, "score", raising(RuntimeError(message)))
    with pytest.raises(DeviceError, match="The GPU failed") as caught:
        digits.predict(BLANK)
    assert caught.value.status == 503


def test_a_cuda_error_in_onnxruntime_is_the_devices_fault(digits, monkeypatch):
    failure = Exception("[ONNXRuntimeError] : 1 : FAIL : CUDA failure 719: launch failure")
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", raising(failure))
    with pytest.raises(DeviceError, match="719"):
        digits.predict(BLANK)


def test_a_cuda_error_while_loading_is_not_blamed_on_the_bundle(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", raising(RuntimeError("CUDA error: out of memory")))
    with pytest.raises(DeviceError, match="out of memory"):
        demur.load()


def test_other_errors_stay_what_they_are(digits, monkeypatch):
    method = type(digits.task.calibrated)
    monkeypatch.setattr(method, "score", raising(RuntimeError("shapes cannot be multiplied")))
    with pytest.raises(RuntimeError, match="shapes"):
        digits.predict(BLANK)
