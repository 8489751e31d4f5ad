import inspect
import json
import os
import re
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

import demur
from demur.cli import main
from demur.cli.arguments import parser
from demur.errors import DemurError
from demur.server.settings import Settings, read_settings

pytestmark = pytest.mark.slow

SECRET = "s3cret"


def test_the_function_and_the_command_offer_every_setting():
    fields = Settings.model_fields.keys()
    assert inspect.signature(demur.serve).parameters.keys() == fields
    assert vars(parser().parse_args(["serve"])).keys() >= fields - {"api_keys"}


def test_an_option_overrides_its_variable_and_that_the_default(monkeypatch):
    monkeypatch.setenv("DEMUR_PORT", "tcp://127.0.0.1:80")
    monkeypatch.setenv("DEMUR_PORT_80_TCP", "tcp://127.0.0.1:80")
    monkeypatch.setenv("DEMUR_DRAIN_SECONDS", "10")
    monkeypatch.setenv("DEMUR_HANG_SECONDS", "")
    settings = read_settings({"port": "81", "drain_seconds": None, "path": Path("models")})
    assert settings.port == 81
    assert settings.drain_seconds == 10
    assert settings.hang_seconds == 30
    assert settings.path == "models"
    with pytest.raises(DemurError, match="DEMUR_PORT cannot be 'tcp:"):
        read_settings({})


@pytest.mark.parametrize(
    ("variables", "options", "cause"),
    [
        ({"DEMUR_API_KEYS": ""}, {}, "DEMUR_API_KEYS is set but holds no API keys"),
        ({"DEMUR_API_KEYS": " , ,"}, {}, "DEMUR_API_KEYS is set but holds no API keys"),
        ({"DEMUR_API_KEYS": f"{SECRET} b"}, {}, "without spaces"),
        ({"DEMUR_API_KEYS_FILE": ""}, {}, "DEMUR_API_KEYS_FILE is set but holds no API keys"),
        ({"DEMUR_API_KEYS_FILE": "missing"}, {}, "Cannot read missing"),
        ({"DEMUR_API_KEYS_FILE": "blank"}, {"api_keys": [SECRET]}, "blank holds no API keys"),
        ({"DEMUR_API_KEYS_FILE": "commas"}, {}, "more than commas"),
        ({}, {"api_keys_file": ""}, "`api_keys_file` is set but holds no API keys"),
        ({}, {"api_keys": []}, "api_keys is set but holds no API keys"),
        ({}, {"api_keys": [""]}, "unusable API key"),
        ({}, {"api_keys": [SECRET.encode()]}, "unusable API key"),
        ({}, {"api_keys": SECRET}, "must be a list"),
        ({"DEMUR_CORS_ORIGIN": "example.com"}, {}, "DEMUR_CORS_ORIGIN cannot be.*a scheme"),
        ({}, {"cors_origin": ["https://example.com/app"]}, "a scheme and a host"),
        ({}, {"cors_origin": "https://*.example.com"}, "a scheme and a host"),
        ({}, {"cors_origin": "null"}, "a scheme and a host"),
        ({"DEMUR_ROOT_PATH": "vision"}, {}, "DEMUR_ROOT_PATH cannot be.*begins with a slash"),
        ({}, {"root_path": "//example.com"}, "begins with a slash"),
        ({}, {"root_path": "/a/../b"}, "begins with a slash"),
        ({}, {"api_key": SECRET}, "no option 'api_key'"),
        ({"DEMUR_API_KEYS": SECRET}, {"port": 70000}, "`port` must be at most 65535"),
    ],
)
def test_a_mistake_is_refused_without_showing_a_key(
    monkeypatch, tmp_path, variables, options, cause
):
    monkeypatch.chdir(tmp_path)
    Path("blank").write_text(" \n")
    Path("commas").write_text(",,\n")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(DemurError, match=cause) as refusal:
        read_settings(options)
    assert SECRET not in "".join(traceback.format_exception(refusal.value))


def test_origins_and_the_root_path_are_spelt_as_a_browser_sends_them(monkeypatch):
    monkeypatch.setenv("DEMUR_CORS_ORIGIN", "HTTPS://Example.com:443/, http://[::1]:8080,*")
    settings = read_settings({"root_path": "/"})
    assert settings.cors_origin == ("https://example.com", "http://[::1]:8080", "*")
    assert settings.root_path == ""


def test_printed_settings_show_no_key():
    settings = read_settings({"api_keys": [SECRET]})
    assert settings.api_keys == (SECRET,)
    assert SECRET not in f"{settings} {settings!r}"


def test_the_command_reports_a_mistake_in_the_variables_log_format_and_without_torch():
    command = [sys.executable, "-X", "importtime", "-m", "demur", "serve", "--workers", "-1"]
    variables = os.environ | {"DEMUR_LOG_FORMAT": "json"}
    result = subprocess.run(command, capture_output=True, text=True, env=variables)
    assert "--workers must be at least 0" in json.loads(result.stderr.splitlines()[-1])["message"]
    assert "torch" not in result.stderr


def test_a_worker_spells_an_option_as_its_caller_did(tmp_path, capsys):
    (tmp_path / "file").touch()
    folder = str(tmp_path / "file/review")
    assert main(["serve", "--port", "0", "--workers", "1", "--review-dir", folder]) == 1
    assert f"Cannot write in --review-dir {folder}:" in capsys.readouterr().err
    with pytest.raises(DemurError, match=re.escape(f"Cannot write in review_dir={folder!r}:")):
        demur.serve(port=0, workers=1, review_dir=folder)
