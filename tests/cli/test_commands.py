import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from demur.bundle.locations import artifacts_folder
from demur.bundle.store import read_bundle
from demur.cli import main
from demur.cli.arguments import parser
from demur.evaluation.evaluate import EVALUATORS
from demur.export.commands import RECIPES
from demur.tasks.registry import TASKS

SAMPLES = artifacts_folder() / "samples"
MNIST = Path(__file__).parents[1] / "data/mnist.npz"


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run


def test_a_bundle_through_every_command(run, mlp_onnx, tmp_path):
    out = tmp_path / "mine"
    options = ["--data", MNIST, "--unseen", "--out", out, "--scale", "1/255", "--mean", "0.0"]
    status, exported, _ = run("export", mlp_onnx, *options)
    assert status == 0
    assert read_bundle(out).manifest.version in exported
    assert run("inspect", out)[1] in exported
    assert json.loads(run("inspect", out, "--json")[1])["labels"] == list("0123456789")
    rates = ["--max-miss", "3=10%", "--max-miss", "5=0.2", "--false-alarm-rate", "2%"]
    promised = run("calibrate", out, "--data", MNIST, "--out", out, *rates)[1]
    assert all(part in promised for part in ("2.00% of familiar", "10.00% of '3'", "20.00% of '5'"))
    assert "scaled softmax" in run("evaluate", out, "--data", MNIST)[1]
    assert run("predict", SAMPLES / "seven.png", "--bundle", out)[1].split()[1] == "7"


def test_predict_gives_the_same_lines_here_and_by_url(run, server, tmp_path):
    (tmp_path / "junk.png").write_text("junk")
    files = [SAMPLES, tmp_path / "junk.png", tmp_path / "missing.png", "--json"]
    local, remote = run("predict", *files), run("predict", *files, "--url", server.url)
    assert local[0] == remote[0] == 1
    for _, output, _ in (local, remote):
        lines = {Path(line["file"]).stem: line for line in map(json.loads, output.splitlines())}
        assert lines["seven"]["decision"] == "7"
        assert "ambiguous" in lines["ambiguous"]["reasons"]
        assert lines["junk"]["code"] == "not_an_image"
        assert lines["missing"]["code"] == "unreadable_file"


def test_file_names_cannot_steer_the_terminal(run, tmp_path):
    shutil.copy(SAMPLES / "two.png", tmp_path / "a\x1b[2J\n.png")
    assert run("predict", tmp_path)[1].startswith(f"{tmp_path}/a\\x1b[2J\\n.png  2")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["inspect", "nowhere"], "nowhere does not exist"),
        (["inspect", SAMPLES], "cannot read manifest.json"),
        (["predict", SAMPLES, "--gamma", "2"], "gamma=2.0 is not valid"),
        (["export", "a.onnx", "--data", "nowhere", "--unseen", "--out", "b"], "does not exist"),
        (["serve", "--workers", "-1"], "--workers must be at least 0"),
    ],
)
def test_a_mistake_gets_one_line(run, arguments, cause):
    status, _, error = run(*arguments)
    assert status == 1
    assert cause in error
    assert error.count("\n") == 1


@pytest.mark.parametrize(
    "line",
    [
        "inspect nowhere",
        "predict image.png --bundle nowhere",
        "evaluate nowhere --data d",
        "calibrate nowhere --data d --out o",
        "update nowhere --data d --out o",
        "export m.onnx --data nowhere --unseen --out o",
        "serve --workers -1",
    ],
)
def test_debug_puts_the_traceback_before_the_message(run, line):
    _, _, message = run(*line.split())
    status, _, error = run(*line.split(), "--debug")
    assert status == 1
    assert "Traceback" not in message
    assert "Traceback (most recent call last)" in error
    assert error.endswith(message)


def test_debug_shows_the_cause(run):
    error = run("inspect", SAMPLES, "--debug")[2]
    assert "FileNotFoundError" in error
    assert "the direct cause of the following exception" in error


def test_debug_keeps_a_json_log_json():
    arguments = ["serve", "--workers", "-1", "--log-format", "json", "--debug"]
    command = [sys.executable, "-m", "demur", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    entry = json.loads(done.stderr)
    assert "--workers must be at least 0" in entry["message"]
    assert "ValidationError" in entry["exception"]


def test_help_offers_every_task_and_loads_no_arrays():
    command = [sys.executable, "-X", "importtime", "-m", "demur", "export", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "demur.cli" in loaded
    assert not loaded & {"torch", "numpy"}
    assert "--task {" + ",".join(TASKS) + "}" in done.stdout
    assert TASKS.keys() == RECIPES.keys() == EVALUATORS.keys()


@pytest.mark.parametrize("option", ["--target", "--coverage"])
def test_update_has_no_options_of_regression(option, capsys):
    with pytest.raises(SystemExit):
        parser().parse_args(["update", "b", "--data", "d", "--out", "o", option, "0.9"])
    assert f"unrecognized arguments: {option}" in capsys.readouterr().err


def test_a_port_in_use_and_a_port_unserved_are_explained(run, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setenv("DEMUR_PORT", str(port))
        assert f"Cannot listen on 127.0.0.1:{port}" in run("serve")[2]
    assert "Cannot reach" in run("predict", SAMPLES, "--url", f"http://127.0.0.1:{port}")[2]


@pytest.mark.parametrize(
    "command", ["export m --out o", "calibrate b --out o", "update b --out o", "evaluate b"]
)
def test_sets_and_globs_may_repeat(command):
    repeats = "--data a --data b --exclude x --exclude y --group-by p"
    options = parser().parse_args(f"{command} {repeats}".split())
    assert (options.data, options.exclude, options.group_by) == (["a", "b"], ["x", "y"], "p")


@pytest.mark.parametrize("command", ["export", "update"])
def test_calibration_sets_may_repeat(command):
    line = f"{command} m --out o --data a --calibration b --calibration c"
    assert parser().parse_args(line.split()).calibration == ["b", "c"]


@pytest.mark.parametrize(
    "line",
    [
        "export m --data d --out o --out p",
        "export m --data d --out o --mean 0.4 --mean 0.5",
        "export m --data d --out o --reduced-decoding --no-reduced-decoding",
        "calibrate b --data d --out o --max-miss cat=1% --max-miss cat=2%",
        "evaluate b --data d --device auto --device cpu",
        "predict i --bundle a --bundle b",
        "serve --port 8000 --port 8001",
    ],
)
def test_no_repeated_option_is_dropped(line, capsys):
    with pytest.raises(SystemExit):
        parser().parse_args(line.split())
    assert "given more than once" in capsys.readouterr().err
