"""The parts that are not the service, in a process that lacks what Windows lacks.

This shows that nothing on their path needs POSIX. It is not a test on Windows.
"""

import subprocess
import sys

import pytest

from demur.bundle.locations import artifacts_folder
from tests.files import write_folder

pytestmark = pytest.mark.slow

PROGRAM = """
import os, signal, stat, sys

# Other people's packages choose by the system as they load, and must find the real one.
import httpx, onnx, onnxruntime, onnxscript, scipy.optimize, scipy.stats, torch, tqdm

sys.platform = "win32"
for name in ("fcntl", "grp", "pwd", "resource", "termios", "uvloop"):
    sys.modules[name] = None
for name in ("chown", "fork", "getuid", "nice", "removexattr", "sched_getaffinity", "sysconf"):
    delattr(os, name)
del signal.SIGHUP, signal.SIGKILL


def fsync(descriptor, real=os.fsync):
    assert not stat.S_ISDIR(os.fstat(descriptor).st_mode)
    os.write(descriptor, b"")  # This fails unless it is open for writing.
    real(descriptor)


os.fsync = fsync

from demur.cli import main

model, seven, url = sys.argv[1:]
for _ in range(2):  # The second one replaces the first.
    assert main(["export", model, "--data", "train", "--calibration", "val", "--out", "net"]) == 0
assert main(["evaluate", "net", "--data", "test", "--out", "report.html"]) in (0, 3)
assert main(["predict", seven, "--bundle", "net"]) == 0
assert main(["predict", seven, "--url", url]) == 0
assert main(["serve"]) == 1
"""


def test_export_evaluation_prediction_and_the_client_need_no_posix(
    mlp_onnx, mnist, server, tmp_path
):
    sets = {"train": mnist[:300], "val": mnist[1000:1300], "test": mnist[2000:2100]}
    for name, examples in sets.items():
        write_folder(tmp_path / name, examples)
    seven = artifacts_folder() / "samples/seven.png"
    command = [sys.executable, "-c", PROGRAM, mlp_onnx, seven, server.url]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "does not run on Windows" in result.stderr
    assert (tmp_path / "report.html").exists()
