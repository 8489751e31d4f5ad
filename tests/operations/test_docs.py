"""The manual's commands, run as they are written, among files of the names that it uses."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from demur.bundle.locations import artifacts_folder
from demur.cli.arguments import parser
from demur.datasets.sets import open_set
from tests.files import encoded, write_folder
from tests.operations.programs import ROOT, run
from tests.serving import Server

BLOCKS = [
    (page.name, language, text.replace("\\\n", ""))
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for language, text in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL)
]
# Those with placeholders show a command's grammar.
COMMANDS = [
    line.partition("  #")[0].strip()
    for _, language, text in BLOCKS
    for line in text.splitlines()
    if language == "sh" and re.match(r"(\w+=\S+ )?(demur|curl) ", line) and "[" not in line
]
OTHER_INPUTS = re.compile(
    r"timm:|hf:|export --data|--task regression|--max-miss|--max-error 0|--against|\bdemur serve"
)
"""Commands that need a download, other data or a port. Other tests run their like."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory, mlp_onnx, mlp_bundle, mnist, large_data):
    root = tmp_path_factory.mktemp("manual")
    sets = {
        "train": mnist[:1000],
        "val": open_set(large_data / "mnist/train-images-idx3-ubyte.gz")[-6000:],
        "photos": mnist[2600:2620],
        "pets/train": mnist[:300],
        "pets/test": mnist[1000:1300],
    }
    for name, examples in sets.items():
        write_folder(root / name, examples)
    shutil.make_archive(root / "pets", "zip", root / "pets")
    for name in re.findall(r"(?:--data|--foreign) ([\w-]+)/", " ".join(COMMANDS)):
        (root / name).exists() or write_folder(root / name, mnist[2620:])
    shutil.copy(mlp_onnx, root / "model.onnx")
    shutil.copytree(artifacts_folder(), root / "model_artifacts")
    (root / "a.png").write_bytes(encoded(mnist[2000].source))
    (root / "b.jpg").write_bytes(encoded(mnist[2000].source, "JPEG"))
    with Server() as server:
        yield root, server.url.removeprefix("http://")


def in_folder(folder, mlp_bundle, program, text):
    root, address = folder
    shutil.rmtree(root / "my-model", ignore_errors=True)
    shutil.copytree(mlp_bundle, root / "my-model")
    tools = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return run(
        program, "-c", text.replace("127.0.0.1:8000", address), cwd=root, env=os.environ | tools
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command(folder, mlp_bundle, command):
    if OTHER_INPUTS.search(command):
        words = shlex.split(command)
        assert parser().parse_args(words[words.index("demur") + 1 :]).command
    else:
        assert '"error"' not in in_folder(folder, mlp_bundle, "sh", command)


@pytest.mark.parametrize(
    "text", [text for _, language, text in BLOCKS if language == "python"], ids=lambda _: ""
)
def test_an_example(folder, mlp_bundle, text):
    assert "Error" not in in_folder(folder, mlp_bundle, sys.executable, text)


def test_every_link_leads_to_a_page_and_a_heading():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for name, _, anchor in (
            x.partition("#") for x in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())
        ):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], (
                    page,
                    anchor,
                )
