import json
import math
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

import demur
from demur.bundle.locations import artifacts_folder
from demur.datasets.sets import open_set
from tests.files import encoded
from tests.operations.programs import DOCKER, prometheus, run
from tests.serving import Server, under_load, wait_until

SEVEN = (artifacts_folder() / "samples/seven.png").read_bytes()
ALERTS = DOCKER / "prometheus/alerts.yml"
DRIFTING = 'ALERTS{alertname="DemurDrift", model="%s"}'


def test_promtool_passes_the_configuration_and_a_test_of_every_alert():
    cases = Path(__file__).with_name("alerts_test.yml")
    run("promtool", "check", "config", DOCKER / "prometheus/prometheus.yml")
    run("promtool", "test", "rules", cases)
    checks = [
        c for test in yaml.safe_load(cases.read_text())["tests"] for c in test["alert_rule_test"]
    ]
    alerts = {
        r["alert"] for r in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"] if "alert" in r
    }
    assert {(c["alertname"], "exp_alerts" in c) for c in checks} == {
        (alert, fires) for alert in alerts for fires in (False, True)
    }
    assert all(alert in (DOCKER.parent / "docs/operations.md").read_text() for alert in alerts)


def test_totals_are_exact_and_every_panel_has_data(tmp_path):
    with Server("--workers", 2) as server, prometheus([server], tmp_path) as monitor:
        with under_load(f"{server.url}/v1/predict", SEVEN, clients=8) as answers:
            wait_until(lambda: monitor.value("demur_predictions_total") > 1000)
        monitor.catch_up()
        for series in (
            'demur_requests_total{route="/v1/predict"}',
            'demur_stage_seconds_count{stage="total"}',
            'demur_classes_total{class="7"}',
            *("demur_predictions_total", "demur_familiarity_total", "demur_batch_size_sum"),
        ):
            assert monitor.value(series) == len(answers)
        assert monitor.value("demur_workers") == 2
        run("promtool", "check", "metrics", input=server.http.get("/metrics").text)
        panels = json.loads((DOCKER / "grafana/dashboards/demur.json").read_text())["panels"]
        for query in (target["expr"] for panel in panels for target in panel["targets"]):
            rows = monitor.query(
                query.replace("$model", "digits").replace("$__rate_interval", "1m")
            )
            assert rows, query
            assert all(math.isfinite(value) for _, value in rows), query


@pytest.fixture(scope="module")
def two_bundles(large_data, tmp_path_factory):
    """`digits`, and the same calibrated on only 200 images."""
    folder = tmp_path_factory.mktemp("drift")
    shutil.copytree(artifacts_folder() / "digits", folder / "digits")
    unseen = open_set(large_data / "mnist/train-images-idx3-ubyte.gz")[50_000:]
    demur.calibrate_bundle(
        folder / "digits", random.Random(0).sample(unseen, 200), folder / "small"
    )
    return folder


def send(servers, model, files):
    def post(start):
        with servers[start // 250 % len(servers)].connection() as http:
            parts = [("file", file) for file in files[start : start + 250]]
            http.post(f"/v1/models/{model}/predict/batch", files=parts).raise_for_status()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(post, range(0, len(files), 250)))


@pytest.fixture(scope="module")
def familiar(large_data):
    return [encoded(e.source) for e in open_set(large_data / "mnist/t10k-images-idx3-ubyte.gz")]


def test_a_tenth_of_foreign_images_is_drift_within_a_thousand(
    two_bundles, familiar, fashion, tmp_path
):
    files = random.Random(0).sample(familiar, 900) + [encoded(e.source) for e in fashion[:100]]
    random.Random(0).shuffle(files)
    with (
        Server(two_bundles, "--workers", 2) as first,
        Server(two_bundles) as second,
        prometheus([first, second], tmp_path) as monitor,
    ):
        send([first, second], "digits", files)
        monitor.catch_up()
        assert monitor.query(DRIFTING % "digits")


def test_a_hundred_thousand_familiar_images_are_never_drift(two_bundles, familiar, tmp_path):
    with Server(two_bundles, "--workers", 2) as server, prometheus([server], tmp_path) as monitor:
        for model in ("digits", "small"):
            send([server], model, random.Random(1).choices(familiar, k=100_000))
        monitor.catch_up()
        for model in ("digits", "small"):
            assert monitor.value(f'demur_familiarity_total{{model="{model}"}}') == 100_000
            assert not monitor.query(f"max_over_time({DRIFTING % model}[1h])")
