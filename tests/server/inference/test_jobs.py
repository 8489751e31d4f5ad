import asyncio
import csv
import shutil
import threading

import pytest

import demur
from demur.bundle.locations import artifacts_folder
from demur.runtime.session import Session
from demur.schema import Options
from demur.server.inference.resources import Resources
from demur.server.inference.served_model import ServedModel
from demur.server.inference.version import ModelVersion
from demur.server.metrics import Metrics
from demur.server.settings import Settings
from tests.files import encoded
from tests.serving import Server, batch_request, wait_until

SEVEN, AMBIGUOUS, BOOT = (
    (artifacts_folder() / f"samples/{name}.png").read_bytes()
    for name in ("seven", "ambiguous", "boot")
)


@pytest.fixture(scope="module")
def two_models(mlp_bundle, tmp_path_factory):
    """Serves `digits` and `mlp`, with the shortest queues, and keeps every image for review."""
    root = tmp_path_factory.mktemp("fusion")
    shutil.copytree(mlp_bundle, root / "models/mlp")
    shutil.copytree(artifacts_folder() / "digits", root / "models/digits")
    review = ("--review-dir", root / "kept", "--review-share", 1)
    with Server(root / "models", "--queue-seconds", 0, *review) as server:
        server.kept = root / "kept"
        yield server


def fuse(server, model, views, request_id="", **query):
    return server.http.post(
        f"/v1/models/{model}/predict/fused",
        files=[("file", view) for view in views],
        params=query,
        headers={"x-request-id": request_id},
    )


def kept(server, kind, request_id):
    """The rows of a request in the review tables of `digits`, by the files that they name."""
    table = server.kept / f"digits/{kind}.csv"
    if not table.exists():
        return {}
    with table.open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["request_id"] == request_id]
    return {(table.parent / row["path"]).read_bytes(): row for row in rows}


def test_two_different_bundles_both_count(two_models, digits, mlp_bundle):
    mlp = demur.load(mlp_bundle)
    views = [AMBIGUOUS]
    with demur.Client(two_models.url, model="digits") as client:
        answer = client.fuse(views, also=["mlp"])

    assert answer["pmf"] == pytest.approx(demur.fuse([digits, mlp], views)["pmf"], abs=1e-5)
    for alone in (digits, mlp):
        assert answer["pmf"] != pytest.approx(demur.fuse(alone, views)["pmf"], abs=0.01)
    assert [view["model"] for view in answer["views"]] == ["digits", "mlp"]
    assert answer["model"]["name"] == "digits"


def test_the_answer_counts_for_the_first_model_and_each_view_for_its_own(two_models):
    series = {
        "accepted": ("demur_predictions_total", {"model": "digits", "verdict": "accepted"}),
        "sevens": ("demur_classes_total", {"model": "digits", "class": "7"}),
        "timed": ("demur_stage_seconds_count", {"model": "digits", "stage": "total"}),
        "answers of mlp": ("demur_predictions_total", {"model": "mlp"}),
        "views": ("demur_familiarity_total", {"model": "digits"}),
        "unusual views": ("demur_familiarity_total", {"model": "digits", "up_to": "0.01"}),
        "views of mlp": ("demur_familiarity_total", {"model": "mlp"}),
    }

    def read():
        return {key: two_models.metric(name, **labels) for key, (name, labels) in series.items()}

    before = read()
    answer = fuse(two_models, "digits", [SEVEN, BOOT, SEVEN], also="mlp").json()
    added = {key: value - before[key] for key, value in read().items()}

    assert added == {
        "accepted": 1,
        "sevens": 1,
        "timed": 1,
        "answers of mlp": 0,
        "views": 3,
        "unusual views": 1,
        "views of mlp": 3,
    }
    latency = answer["latency_ms"]
    assert latency["decode"] > 0
    assert latency["queue"] > 0
    stages = sum(latency[stage] for stage in ("decode", "queue", "features", "uncertainty"))
    assert stages <= latency["total"] + 0.001


def test_an_accepted_answer_is_reviewed_once_and_its_unfamiliar_views_as_flagged(
    two_models, mnist, fashion
):
    first, second = [encoded(e.source) for e in mnist[:100] if e.label == "1"][:2]
    foreign = encoded(fashion[1].source)
    answer = fuse(two_models, "digits", [foreign, first, second], "accepted", gamma=0.5).json()
    assert [view["used"] for view in answer["views"]] == [False, True, True]

    wait_until(lambda: kept(two_models, "accepted", "accepted"))
    rows = kept(two_models, "accepted", "accepted")
    assert rows.keys() == {first}
    assert rows[first]["predicted"] == "1"
    assert rows[first]["options"] == "fused=digits gamma=0.5"
    flagged = kept(two_models, "flagged", "accepted")
    assert flagged.keys() == {foreign}
    assert flagged[foreign]["reasons"] == "unfamiliar"


def test_every_view_of_a_flagged_answer_is_reviewed(two_models, fashion):
    views = [encoded(example.source) for example in fashion[2:5]]
    answer = fuse(two_models, "digits", views, "flagged", also="mlp").json()
    assert answer["outlier"]

    wait_until(lambda: kept(two_models, "flagged", "flagged").keys() == set(views))
    for row in kept(two_models, "flagged", "flagged").values():
        assert row["predicted"] == answer["class"]
        assert row["options"] == "fused=digits+mlp"


def test_a_bad_view_fails_the_request(two_models):
    response = fuse(two_models, "digits", [SEVEN, b"junk"])
    assert (response.status_code, response.json()["code"]) == (415, "not_an_image")


def test_fusion_waits_in_the_first_models_queue_alone(two_models):
    request = batch_request(SEVEN, 400, "/v1/models/digits/predict/batch?samples=100000")
    with two_models.send(request), two_models.send(request):
        wait_until(lambda: fuse(two_models, "digits", [SEVEN]).status_code == 503)
        assert fuse(two_models, "mlp", [SEVEN], also="digits").status_code == 200
        plain = two_models.http.post("/v1/models/digits/predict", content=SEVEN)
        assert plain.status_code == 200
    wait_until(lambda: fuse(two_models, "digits", [SEVEN]).status_code == 200)


def test_fusion_never_runs_on_the_event_loop(monkeypatch):
    predictor = demur.load()
    metrics = Metrics()
    model = ServedModel(ModelVersion(predictor, metrics), Resources(Settings(), 1, metrics))
    threads = []
    run_network = Session.run

    def run_and_note_thread(session, *arguments):
        threads.append(threading.current_thread())
        return run_network(session, *arguments)

    async def scenario():
        # Other work of one kind moves onto the loop once it has proved quick.
        for _ in range(10):
            await model.fuse([], [SEVEN], Options(), "id")

    monkeypatch.setattr(Session, "run", run_and_note_thread)
    asyncio.run(scenario())
    assert len(threads) == 10
    assert threading.main_thread() not in threads
