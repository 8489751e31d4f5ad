import hashlib
import json
import os
import shutil
import stat
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import demur
from demur.bundle.locations import artifacts_folder
from demur.bundle.store import read_bundle, write_bundle
from demur.errors import BundleError
from demur.export.recipes.classification import steps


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


def edit_manifest(folder, change):
    file = folder / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))


def reseal(folder):
    """Make the checksums and the version match what the folder now holds."""
    fields = json.loads((folder / "manifest.json").read_text())
    for name in fields["files"]:
        fields["files"][name] = hashlib.sha256((folder / name).read_bytes()).hexdigest()
    deciding = {name: fields[name] for name in fields.keys() - {"created", "version"}}
    digest = hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()
    edit_manifest(folder, fields | {"version": digest[:8]})


@pytest.mark.parametrize(
    "change",
    [{"labels": 3}, {"labels": list("abcdefghij")}, {"graph": "../other.onnx"}, {"task": "other"}],
)
def test_an_edited_manifest_is_refused(folder, change):
    edit_manifest(folder, change)
    with pytest.raises(BundleError, match=r"damaged.*changed after it was written"):
        read_bundle(folder)


@pytest.mark.parametrize(("field", "value"), [("labels", 3), ("graph", "../other.onnx")])
def test_a_wrong_field_is_named_even_if_the_version_matches(folder, field, value):
    edit_manifest(folder, {field: value})
    reseal(folder)
    with pytest.raises(BundleError, match=f"damaged.*wrong at {field}"):
        read_bundle(folder)


def test_a_newer_format_asks_for_an_upgrade_whatever_else_it_changes(folder):
    edit_manifest(folder, {"format": 3, "labels": 3})
    with pytest.raises(BundleError, match=r"format 3.*upgrade demur") as caught:
        read_bundle(folder)
    assert "damaged" not in str(caught.value)


def test_an_unknown_task_asks_for_an_upgrade(folder):
    edit_manifest(folder, {"task": "segmentation"})
    reseal(folder)
    with pytest.raises(BundleError, match=r"'segmentation'.*upgrade demur") as caught:
        read_bundle(folder)
    assert "damaged" not in str(caught.value)


def stored_arrays(folder):
    with np.load(folder / "head.npz") as archive:
        return dict(archive)


def refusal_of(folder, arrays):
    np.savez(folder / "head.npz", **arrays)
    reseal(folder)
    with pytest.raises(BundleError, match="is damaged") as caught:
        read_bundle(folder)
    return str(caught.value)


def test_any_missing_array_is_named(folder):
    arrays = stored_arrays(folder)
    assert "weights" in arrays
    for missing in arrays:
        others = {key: array for key, array in arrays.items() if key != missing}
        assert f"the array {missing} is missing" in refusal_of(folder, others)


def test_any_array_with_an_axis_too_many_is_named(folder):
    arrays = stored_arrays(folder)
    assert "weights" in arrays
    for key, array in arrays.items():
        assert f"the array {key} is shaped" in refusal_of(folder, arrays | {key: array[None]})


@pytest.mark.parametrize(
    "key",
    [
        "weights",
        "blocks.eigenvalues",
        "blocks.eigenvectors",
        "calibration_scores",
        "true_probabilities",
        "ood.tap_shares",
        "ood.folds",
        "ood.reach",
        "ood.coefficients",
        "ood.basis",
        "ood.weights",
    ],
)
def test_an_array_that_is_too_short_is_named(folder, key):
    arrays = stored_arrays(folder)
    assert f"the array {key} is shaped" in refusal_of(folder, arrays | {key: arrays[key][1:]})


@pytest.mark.parametrize(
    "key", ["ood.stored", "ood.std", "ood.gaussians.centre", "ood.gaussians.widths"]
)
def test_an_array_of_a_released_score_that_is_too_short_is_named(key, tmp_path):
    released = read_bundle(Path(__file__).parents[1] / "golden/format-1/plain")
    write_bundle(tmp_path, replace(released, origin=None), lambda _: "")
    arrays = stored_arrays(tmp_path)
    assert f"the array {key} is shaped" in refusal_of(tmp_path, arrays | {key: arrays[key][1:]})


def test_a_reader_sees_whole_bundles_while_they_are_replaced(light_bundle, tmp_path):
    folder = shutil.copytree(light_bundle, tmp_path / "copy")
    old = read_bundle(folder)

    def rewrite():
        for step in range(1, 40):
            manifest = old.manifest.model_copy(update={"labels": [str(step)] * 10})
            marks = np.full_like(old.state.true_probabilities, step)
            state = replace(old.state, true_probabilities=marks)
            new = replace(old, manifest=manifest, state=state, origin=None)
            write_bundle(folder, new, lambda _: "")

    writer = threading.Thread(target=rewrite)
    writer.start()
    seen = set()
    while writer.is_alive():
        bundle = read_bundle(folder)
        if bundle.manifest.version != old.manifest.version:
            assert int(bundle.manifest.labels[0]) == bundle.state.true_probabilities[0]
            seen.add(bundle.manifest.version)
    assert len(seen) > 1
    assert [path.name for path in folder.parent.iterdir()] == ["copy"]


def test_digits_is_under_two_megabytes():
    assert sum(path.stat().st_size for path in (artifacts_folder() / "digits").iterdir()) < 2e6


def publish(folder, bundle, mark):
    """Write a version that differs by its labels."""
    manifest = bundle.manifest.model_copy(update={"labels": [f"{mark} {n}" for n in range(10)]})
    return write_bundle(folder, replace(bundle, manifest=manifest), lambda _: "")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def modes(folder):
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}


@pytest.fixture
def link(folder):
    link = folder.parent / "served/current"
    link.parent.mkdir()
    link.symlink_to("../copy")
    return link


@pytest.mark.parametrize("command", ["calibrate", "update"])
def test_work_in_place_does_not_undo_a_newer_bundle(folder, mnist, monkeypatch, command):
    newer = []

    def report_while_an_export_finishes(*_, **__):
        newer.append(publish(folder, read_bundle(folder), "exported"))
        return ""

    monkeypatch.setattr(steps, "calibration_report", report_while_an_export_finishes)
    with pytest.raises(BundleError, match="changed from version"):
        if command == "calibrate":
            demur.calibrate_bundle(folder, mnist[2000:2600], folder)
        else:
            demur.update_bundle(folder, mnist[2600:], folder, calibration=mnist[2000:2600])
    assert read_bundle(folder).manifest.version == newer[0].manifest.version
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize("through_link", [False, True])
def test_of_writers_that_read_one_version_only_one_succeeds(folder, link, through_link):
    path = link if through_link else folder
    old = read_bundle(path)
    with ThreadPoolExecutor(8) as pool:
        attempts = [pool.submit(publish, path, old, mark) for mark in range(8)]
    (winner,) = [attempt.result() for attempt in attempts if not attempt.exception()]
    assert all(isinstance(attempt.exception(), BundleError | None) for attempt in attempts)
    assert read_bundle(path).manifest.version == winner.manifest.version
    publish(path, winner, "The winner may carry on.")


def test_a_link_that_was_pointed_elsewhere_stays_there(link):
    old = read_bundle(link)
    link.unlink()
    link.symlink_to(shutil.copytree(artifacts_folder() / "digits", link.parent.parent / "other"))
    with pytest.raises(BundleError, match="changed from version"):
        publish(link, old, "stale")
    assert link.readlink().name == "other"


def test_a_bundle_that_was_removed_is_not_brought_back(folder):
    old = read_bundle(folder)
    shutil.rmtree(folder)
    with pytest.raises(BundleError, match="removed"):
        publish(folder, old, "stale")
    assert not folder.exists()


def test_writing_to_a_link_keeps_each_version_that_it_pointed_at(folder, link):
    folder.chmod(0o750)
    before = contents(folder)
    second = publish(link, read_bundle(link), "second")
    third = publish(link, read_bundle(link), "third")
    assert contents(folder) == before
    assert read_bundle(folder.with_name("copy@2")).manifest.version == second.manifest.version
    assert read_bundle(link).manifest.version == third.manifest.version
    assert link.readlink() == Path("../copy@3")
    assert stat.S_IMODE(link.stat().st_mode) == 0o750
    assert list(link.parent.iterdir()) == [link]

    link.unlink()
    link.symlink_to("../copy")
    publish(link, read_bundle(link), "after a rollback")
    assert link.readlink() == Path("../copy@4")


@pytest.mark.parametrize("folder_mode", [0o750, 0o550, 0o2770])
def test_a_replaced_bundle_keeps_its_modes_and_is_never_more_readable(
    folder, monkeypatch, folder_mode
):
    for file in folder.iterdir():
        file.chmod(0o644 if file.name == "manifest.json" else 0o640)
    expected = modes(folder)
    (folder / "report.html").unlink()
    folder.chmod(folder_mode)
    seen = []
    monkeypatch.setattr(os, "fsync", lambda _: seen.extend(modes(folder.parent).values()))
    publish(folder, replace(read_bundle(folder), origin=None), "exported")
    assert modes(folder) == expected
    assert modes(folder.parent) == {"copy": folder_mode}
    assert set(seen) == {0o700, folder_mode}


@pytest.mark.skipif(os.geteuid() != 0, reason="gives files away")
@pytest.mark.parametrize("permitted", [True, False])
def test_owner_and_group_are_kept_or_else_the_group_gains_nothing(folder, monkeypatch, permitted):
    def refuse(*_):
        raise PermissionError

    for path in (folder, *folder.iterdir()):
        os.chown(path, 10001, 10002)
        path.chmod(0o750 if path.is_dir() else 0o640)
    if not permitted:
        monkeypatch.setattr(os, "chown", refuse)
    publish(folder, read_bundle(folder), "new")
    for path in (folder, *folder.iterdir()):
        status = path.stat()
        assert ((status.st_uid, status.st_gid) == (10001, 10002)) == permitted
        assert bool(status.st_mode & stat.S_IRGRP) == permitted
        assert not status.st_mode & stat.S_IRWXO


@pytest.mark.skipif(sys.platform != "linux", reason="sets Linux's access control lists")
def test_access_control_lists_are_kept_and_none_is_gained(folder):
    # Version 2, then u::rwx, u:10001:r-x, g::---, m::r-x and o::---.
    entries = [(1, 7, -1), (2, 5, 10001), (4, 0, -1), (16, 5, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(folder / "head.npz", "system.posix_acl_access", acl)
    except OSError:
        pytest.skip("this file system has no access control lists")
    os.setxattr(folder.parent, "system.posix_acl_default", acl)
    publish(folder, read_bundle(folder), "new")
    assert os.getxattr(folder / "head.npz", "system.posix_acl_access") == acl
    for path in (folder, folder / "features.onnx"):
        assert not any("acl" in name for name in os.listxattr(path))
