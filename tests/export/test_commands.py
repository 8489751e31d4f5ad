import inspect
from dataclasses import fields

import pytest

import demur
from demur.errors import DemurError
from demur.export.config import CalibrateConfig, ExportConfig, UpdateConfig
from tests import reuse


@pytest.mark.parametrize(
    ("name", "config", "positional"),
    [
        ("export_bundle", ExportConfig, ["model", "data", "out"]),
        ("calibrate_bundle", CalibrateConfig, ["bundle", "data", "out"]),
        ("update_bundle", UpdateConfig, ["bundle", "data", "out"]),
    ],
)
def test_a_signature_shows_every_option(name, config, positional):
    parameters = inspect.signature(getattr(demur, name)).parameters.values()
    assert {parameter.name for parameter in parameters} == {field.name for field in fields(config)}
    assert [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY] == positional


def test_the_keywords_of_export_have_their_types_and_defaults():
    parameters = inspect.signature(demur.export_bundle).parameters
    assert str(parameters["new_head"]) == "new_head: bool = False"
    assert str(parameters["max_error"]) == "max_error: float | None = None"


def test_a_misspelt_keyword_is_named(mlp_onnx, mnist, tmp_path):
    with pytest.raises(DemurError, match="no option 'max_eror'"):
        demur.export_bundle(mlp_onnx, mnist, tmp_path / "bundle", max_eror=0.1)


def test_the_same_export_has_the_same_version(mlp_onnx, mlp_bundle, mnist, tmp_path):
    with reuse.suspended():
        again = demur.export_bundle(mlp_onnx, mnist[:1000], tmp_path, calibration=mnist[1000:2000])
    assert again.manifest.version == demur.read_bundle(mlp_bundle).manifest.version
