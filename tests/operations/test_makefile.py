"""Which installs the Makefile asks for. Its `pip` is a script that only records them."""

import os
import shutil
from pathlib import Path

import pytest

from tests.operations.programs import ROOT, run

PIP = """#!/bin/sh
echo "$*" >> calls
case "$*" in show*) exit {show};; *--index-url*) exit {cpu_index};; esac
"""


def installs(folder, target, show=1, cpu_index=0, programs=()):
    tools = folder / ".venv/bin"
    tools.mkdir(parents=True)
    scripts = dict.fromkeys(["demur", "pytest", *programs], "#!/bin/sh\n")
    scripts["pip"] = PIP.format(show=show, cpu_index=cpu_index)
    for name, text in scripts.items():
        (tools / name).write_text(text)
        (tools / name).chmod(0o755)
    (folder / "pyproject.toml").touch()
    variables = os.environ | {"PATH": f"{tools}:{os.environ['PATH']}"}
    run("make", "-f", ROOT / "Makefile", target, "PYTHON=true", cwd=folder, env=variables)
    calls = (folder / "calls").read_text().splitlines()
    return [call.split()[-1] for call in calls if call.startswith("install")]


@pytest.mark.skipif(
    Path("/dev/nvidiactl").exists() or bool(shutil.which("nvidia-smi")), reason="needs no GPU"
)
@pytest.mark.parametrize("cpu_index", [0, 1], ids=["reachable", "unreachable"])
def test_serving_tries_the_cpu_build_first_and_needs_no_tools(tmp_path, cpu_index):
    assert installs(tmp_path, "serve", cpu_index=cpu_index) == ["torchvision", "."]


def test_a_machine_with_a_gpu_gets_the_cuda_build(tmp_path):
    assert installs(tmp_path, "serve", programs=["nvidia-smi"]) == ["."]


def test_an_installed_torch_is_kept_and_testing_adds_the_tools(tmp_path):
    assert installs(tmp_path, "test", show=0) == [".", ".[dev]"]
