import csv
import shutil
from dataclasses import replace

import numpy as np
import pytest

import demur
from demur.bundle.store import read_bundle, write_bundle
from tests.files import encoded
from tests.serving import Server, wait_until


def rows(table):
    with table.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def reviewed(mlp_bundle, tmp_path_factory):
    root, bundle = tmp_path_factory.mktemp("review"), read_bundle(mlp_bundle)
    manifest = bundle.manifest.model_copy(update={"labels": [f"={n}+七" for n in range(10)]})
    write_bundle(root / "net", replace(bundle, manifest=manifest), lambda _: "")
    options = "--review-dir", root / "kept", "--review-share", 0.5, "--review-mib", 1
    with Server(root / "net", "--workers", 2, *options) as server:
        server.root = root
        yield server


def post(server, files, **options):
    with server.connection() as http:
        reply = http.post(
            "/v1/predict/batch", files=[("file", file) for file in files], params=options
        )
    return reply.json()["results"]


def test_labelled_tables_give_the_real_error_rate(reviewed, mnist):
    truth = {encoded(e.source): e.label for e in mnist[2000:2200]}
    folder = reviewed.root / "kept/net"
    files = list(truth)
    answers = post(reviewed, files[:100]) + post(reviewed, files[100:])
    flagged = {file for file, answer in zip(files, answers, strict=True) if answer["outlier"]}
    for _ in range(2):  # Each worker's thread has finished once it has found this one kept.
        post(reviewed, [min(flagged)])
    wait_until(lambda: reviewed.metric("demur_review_images_total", result="duplicate") == 2)
    assert {(folder / row["path"]).read_bytes() for row in rows(folder / "flagged.csv")} == flagged

    sample = rows(folder / "accepted.csv")
    assert 0.25 < len(sample) / (200 - len(flagged)) < 0.75
    assert all(row["predicted"].startswith("'=") and not row["label"] for row in sample)
    for row in sample:
        row["label"] = truth[(folder / row["path"]).read_bytes()]
    with (folder / "labelled.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([sample[0], *(row.values() for row in sample)])
    found = demur.evaluate_bundle(reviewed.root / "net", folder / "labelled.csv")
    assert found.labelled == len(sample)
    wrong = np.mean([row["predicted"][2] != row["label"] for row in sample])
    assert found.methods["demur"].accepted_error == pytest.approx(wrong)
    assert found.served[-1].error == pytest.approx(wrong)


def test_answers_served_with_options_count_as_they_were_served(reviewed, mnist):
    shutil.move(reviewed.root / "kept", reviewed.root / "december")
    truth = {encoded(e.source): e.label for e in mnist[2200:2300]}
    decisions = {}
    for options in ({"gamma": 0.0}, {"method": "votes"}):
        (name,) = (f"{key}={value}" for key, value in options.items())
        for file, answer in zip(truth, post(reviewed, truth, **options), strict=True):
            decisions[file, name] = answer["decision"]
    folder = reviewed.root / "kept/net"
    table = folder / "accepted.csv"
    wait_until(lambda: table.exists() and len({row["options"] for row in rows(table)}) == 2)
    wait_until(lambda: len(rows(table)) > 50)
    sample = rows(table)
    wrong = 0
    for row in sample:
        file = (folder / row["path"]).read_bytes()
        row["label"] = f"'={truth[file]}+七"  # As if copied from the column `predicted`.
        wrong += decisions[file, row["options"]] != row["label"][1:]
    with (folder / "labelled.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([sample[0], *(row.values() for row in sample)])
    served = demur.evaluate_bundle(reviewed.root / "net", folder / "labelled.csv").served[-1]
    assert {row["options"] for row in sample} == {"gamma=0.0", "method=votes"}
    assert (served.labelled, served.wrong) == (len(sample), wrong)


def test_a_full_folder_takes_no_more_until_it_is_moved_away(reviewed):
    noise = [
        encoded(image) for image in np.random.default_rng(0).integers(0, 256, (61, 99, 99), "u1")
    ]
    post(reviewed, noise[:60])
    wait_until(lambda: reviewed.metric("demur_review_images_total", result="full") > 5)
    kept = reviewed.root / "kept"
    assert (
        400_000
        < sum(4096 + f.stat().st_size // 4096 * 4096 for f in kept.glob("net/flagged/*"))
        <= 2**19
    )
    shutil.move(kept, reviewed.root / "january")
    post(reviewed, noise[60:])
    wait_until(lambda: any(file.read_bytes() == noise[60] for file in kept.glob("net/flagged/*")))
