import json
import shutil
import threading

import pytest

from demur.bundle import Bundle, artifacts_folder, read_bundle, write_bundle
from demur.errors import BundleError


@pytest.fixture
def folder(mlp_bundle, tmp_path):
    return shutil.copytree(mlp_bundle, tmp_path / "copy")


@pytest.mark.parametrize("name", ["features.onnx", "head.npz", "manifest.json"])
@pytest.mark.parametrize("harm", ["delete", "empty", "truncate"])
def test_a_damaged_file_is_named(folder, name, harm):
    file = folder / name
    if harm == "delete":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[: 0 if harm == "empty" else 300])
    with pytest.raises(BundleError, match=name):
        read_bundle(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 2}, "format 2.*upgrade demur"),
        ({"labels": 3}, "wrong at labels"),
        ({"labels": list("abcdefghij")}, "changed after it was written"),
        ({"graph": "../other.onnx"}, "wrong at graph"),
    ],
)
def test_an_edited_manifest_is_refused(folder, change, cause):
    file = folder / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(BundleError, match=cause):
        read_bundle(folder)


def test_a_reader_sees_whole_bundles_while_they_are_replaced(folder):
    old = read_bundle(folder)

    def rewrite():
        for step in range(1, 40):
            manifest = old.manifest.model_copy(update={"labels": [str(step)] * 10})
            write_bundle(folder, Bundle("", manifest, old.graph, {"weights": step}), lambda _: "")

    writer = threading.Thread(target=rewrite)
    writer.start()
    seen = set()
    while writer.is_alive():
        bundle = read_bundle(folder)
        if bundle.manifest.version != old.manifest.version:
            assert bundle.manifest.labels[0] == str(bundle.arrays["weights"])
            seen.add(bundle.manifest.version)
    assert len(seen) > 1
    assert [path.name for path in folder.parent.iterdir()] == ["copy"]


def test_digits_is_under_two_megabytes():
    assert sum(path.stat().st_size for path in (artifacts_folder() / "digits").iterdir()) < 2e6
