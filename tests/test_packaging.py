import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.serving import Server

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_serves_digits_outside_the_checkout(source, tmp_path):
    if source == "wheel":
        build = [*PIP, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, ROOT]
        subprocess.run(build, check=True)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("needs a git checkout")
    site = tmp_path / "site"
    install = [*PIP, "install", "--no-deps", "--no-build-isolation", "--target", site, package]
    subprocess.run(install, check=True)
    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = [
        sys.executable,
        "-c",
        "import demur.bundle.locations as b; print(b.artifacts_folder())",
    ]
    artifacts = Path(subprocess.check_output(where, text=True, **elsewhere).strip())
    assert artifacts.is_relative_to(site)
    with Server(command=[site / "bin/demur"], **elsewhere) as server:
        seven = (artifacts / "samples/seven.png").read_bytes()
        assert server.http.post("/v1/predict", content=seven).json()["decision"] == "7"
