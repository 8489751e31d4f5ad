"""What a failed write leaves behind, under a real limit on the size of files."""

import csv
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest

from demur.bundle.locations import artifacts_folder
from demur.cli import main
from demur.system.atomic import atomic_file
from tests.conftest import DATA
from tests.files import encoded
from tests.serving import Server, wait_until

pytestmark = pytest.mark.slow

BOOT = artifacts_folder() / "samples/boot.png"
RELEASED_HEADER = "path,label,predicted,confidence,reasons,familiarity,version,time,request_id"
LIMIT = 20_000


def noise(seed, side=28):
    return encoded(np.random.default_rng(seed).integers(0, 256, (side, side), "u1"))


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    root = tmp_path_factory.mktemp("disk") / "review"
    with Server("--review-dir", root) as server:
        server.root = root
        yield server


class Folder:
    """The flagged half of a running server's review folder."""

    def __init__(self, server):
        self.server = server
        self.images = server.root / "digits/flagged"
        self.table = server.root / "digits/flagged.csv"
        self.tally = server.root / ".flagged-bytes"

    def send(self, image, result, **options):
        before = self.server.metric("demur_review_images_total")
        expected = self.server.metric("demur_review_images_total", result=result) + 1
        assert self.server.http.post("/v1/predict", content=image, params=options).json()["outlier"]
        wait_until(lambda: self.server.metric("demur_review_images_total") > before)
        assert self.server.metric("demur_review_images_total", result=result) == expected

    def rows(self, delimiter=","):
        with self.table.open(encoding="utf-8-sig", newline="") as file:
            header, *lines = csv.reader(file, delimiter=delimiter)
        return [dict(zip(header, cells, strict=True)) for cells in lines]

    def listed(self, delimiter=","):
        return [(self.table.parent / row["path"]).read_bytes() for row in self.rows(delimiter)]

    def state(self):
        return files_in(self.images), self.table.read_bytes(), self.tally.read_bytes()

    @contextmanager
    def limited(self):
        (worker,) = self.server.workers()
        before = resource.prlimit(worker, resource.RLIMIT_FSIZE)
        resource.prlimit(worker, resource.RLIMIT_FSIZE, (LIMIT, before[1]))
        try:
            yield
        finally:
            resource.prlimit(worker, resource.RLIMIT_FSIZE, before)


@pytest.fixture
def review(running):
    shutil.rmtree(running.root)
    folder = Folder(running)
    folder.send(noise(0), "kept")
    return folder


def test_an_image_that_does_not_fit_leaves_nothing_and_is_kept_later(review):
    before = review.state()
    with review.limited():
        review.send(noise(1, 200), "failed")
    assert review.state() == before
    review.send(noise(1, 200), "kept")
    assert review.listed() == [noise(0), noise(1, 200)]


def test_a_row_that_does_not_fit_takes_its_image_with_it(review):
    table = review.table.read_bytes()
    label = b"x" * (LIMIT - 10 - len(table))
    review.table.write_bytes(table.replace(b".png,", b".png," + label))
    before = review.state()
    with review.limited():
        review.send(noise(1), "failed")
    assert review.state() == before
    review.send(noise(1), "kept")
    assert review.listed() == [noise(0), noise(1)]


@pytest.mark.parametrize(("image_bytes", "row_bytes"), [(100, 0), (0, 0), (None, 0), (None, 45)])
def test_what_the_release_left_on_a_full_disk_is_mended(review, image_bytes, row_bytes):
    size = review.table.stat().st_size
    review.send(noise(1), "kept")
    image = review.table.parent / review.rows()[1]["path"]
    image.write_bytes(noise(1)[:image_bytes])
    review.table.write_bytes(review.table.read_bytes()[: size + row_bytes])
    review.send(noise(1), "kept")
    review.send(noise(1), "duplicate")
    assert review.listed() == [noise(0), noise(1)]
    assert 3 * 4096 <= int(review.tally.read_text()) < 3 * 4096 + 200


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_a_table_from_the_release_or_from_an_editor_takes_more_rows(review, delimiter):
    first = review.rows()[0] | {"label": "7"}
    columns = RELEASED_HEADER.split(",")
    lines = [delimiter.join(columns), delimiter.join(first[name] for name in columns)]
    review.table.write_text("\r\n".join(lines), "utf-8-sig", newline="")
    review.send(noise(0), "duplicate")
    review.send(noise(1), "kept")
    assert list(review.rows(delimiter)[1]) == columns
    review.send(noise(0), "kept", gamma=0.5)
    assert review.listed(delimiter) == [noise(0), noise(1), noise(0)]
    rows = [(row["label"], row["options"]) for row in review.rows(delimiter)]
    assert rows == [("7", ""), ("", ""), ("", "gamma=0.5")]
    assert len(files_in(review.images)) == 2


def test_commands_leave_no_part_of_a_file(tmp_path):
    (tmp_path / "in.png").write_bytes(noise(0, 200))
    (tmp_path / "out").mkdir()
    (tmp_path / "out/report.html").write_bytes(b"the last report")
    with np.load(DATA / "mnist.npz") as mnist:
        np.savez(tmp_path / "few.npz", images=255 - mnist["images"][:20])
    script = f"""
import resource
from demur.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
assert main(["predict", "in.png", "--copy-outliers", "out"]) == 1
assert main(["evaluate", {str(artifacts_folder() / "digits")!r}, "--data", "few.npz",
             "--out", "out/report.html"]) == 1
"""
    command = [sys.executable, "-B", "-c", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("File too large")) == (0, 2), done.stderr
    assert files_in(tmp_path / "out") == {"report.html": b"the last report"}


def test_a_truncated_copy_is_completed(tmp_path):
    (tmp_path / "boot.png").write_bytes(BOOT.read_bytes()[:100])
    assert main(["predict", str(BOOT), "--copy-outliers", str(tmp_path)]) == 0
    assert files_in(tmp_path) == {"boot.png": BOOT.read_bytes()}


def test_a_replaced_file_keeps_its_mode_and_its_links(tmp_path):
    (tmp_path / "report").touch(0o600)
    (tmp_path / "link").symlink_to("report")
    with atomic_file(tmp_path / "link") as temporary:
        temporary.write_bytes(b"new")
    assert files_in(tmp_path) == {"report": b"new", "link": b"new"}
    assert (tmp_path / "report").stat().st_mode & 0o777 == 0o600
