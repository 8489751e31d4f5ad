import csv
import io
import shutil

from demur.bundle.locations import artifacts_folder
from demur.cli import main

SAMPLES = artifacts_folder() / "samples"


def test_a_folder_becomes_a_table_and_its_outliers_are_copied(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for place, sample in {"=a/x.png": "boot", "b/x.png": "ambiguous", "b/7.png": "seven"}.items():
        (tmp_path / place).parent.mkdir(exist_ok=True)
        shutil.copy(SAMPLES / f"{sample}.png", place)
    (tmp_path / "b/broken.jpg").write_bytes(b"\xff\xd8\xff")
    for _ in range(2):  # The second run neither reads the copies nor repeats them.
        assert main(["predict", ".", "--csv", "--coverage=99%", "--copy-outliers", "doubtful"]) == 1
        out, err = capsys.readouterr()
        assert [
            (r["file"], r["outlier"], bool(r["error"]), bool(r["set"]))
            for r in csv.DictReader(io.StringIO(out))
        ] == [
            ("'=a/x.png", "true", False, True),
            ("b/7.png", "false", False, True),
            ("b/broken.jpg", "", True, False),
            ("b/x.png", "true", False, True),
        ]
        assert err == "1 accepted, 2 flagged, 1 unreadable\n"
    copies = sorted(str(file.relative_to(tmp_path)) for file in tmp_path.glob("doubtful/*/*"))
    assert copies == ["doubtful/=a/x.png", "doubtful/b/x.png"]

    assert main(["predict", "=a/x.png", "b/x.png", "--copy-outliers", "flat"]) == 0
    for name, sample in {"x.png": "boot", "x (2).png": "ambiguous"}.items():
        assert (tmp_path / "flat" / name).read_bytes() == (SAMPLES / f"{sample}.png").read_bytes()
