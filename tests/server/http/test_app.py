import base64
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from demur.bundle.locations import artifacts_folder
from demur.datasets.sets import open_set
from demur.datasets.walking import image_files
from demur.schema import Options
from examples.mnist import TEST_FILE
from tests.files import encoded, lossless_forms
from tests.serving import Server

SEVEN = (artifacts_folder() / "samples/seven.png").read_bytes()
AMBIGUOUS = (artifacts_folder() / "samples/ambiguous.png").read_bytes()
TEXT = base64.b64encode(SEVEN).decode()
FORM = {"content-type": "multipart/form-data; boundary=b"}
PART, END = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n', b"\r\n--b--\r\n"


def post_batch(server, files, **params):
    parts = [("file", file) for file in files]
    return server.http.post("/v1/predict/batch", files=parts, params=params).json()["results"]


def test_start_up_says_what_it_runs_on(server):
    assert "features on C" in server.log
    assert server.http.get("/v1/models/digits").json()["hardware"] in server.log


def test_a_prediction(server):
    answer = server.http.post("/v1/predict", content=SEVEN).json()
    assert (answer["class"], answer["class_index"], answer["decision"]) == ("7", 7, "7")
    assert (answer["outlier"], answer["reasons"]) == (False, [])
    assert answer["confidence"] == answer["pmf"][7] > 0.99
    assert sum(answer["pmf"]) == pytest.approx(1, abs=1e-5)
    assert [c["probability"] for c in answer["top"]] == sorted(answer["pmf"], reverse=True)[:5]
    (model,) = server.http.get("/v1/models").json()["models"]
    assert answer["model"] == {"name": "digits", "version": model["version"]}
    total = answer["latency_ms"].pop("total")
    assert list(answer["latency_ms"]) == ["decode", "queue", "features", "uncertainty"]
    assert 0 < sum(answer["latency_ms"].values()) <= total


def test_an_ambiguous_image_has_a_class_but_no_decision(server):
    answer = server.http.post("/v1/predict", content=AMBIGUOUS).json()
    assert answer["outlier"] is True
    assert "ambiguous" in answer["reasons"]
    assert answer["decision"] is None
    assert answer["class"] == str(np.argmax(answer["pmf"]))


@pytest.mark.parametrize("path", ["/v1/predict", "/v1/models/digits/predict"])
@pytest.mark.parametrize(
    "request_",
    [
        {"content": SEVEN, "headers": {"content-type": "application/x-www-form-urlencoded"}},
        {"content": SEVEN, "headers": {"content-type": "application/json"}},
        {"content": SEVEN, "headers": {"content-type": "multipart/form-data"}},
        {"content": SEVEN, "headers": FORM},
        {"content": SEVEN, "headers": {"connection": "Upgrade", "upgrade": "h2c"}},
        {"content": [SEVEN[:1], SEVEN[1:50], SEVEN[50:]]},
        {"content": PART + SEVEN + END, "headers": {"content-type": "multipart/form-data"}},
        {"content": [b"-", PART[1:] + SEVEN + END]},
        {"content": b"A preamble\r\n" + PART + SEVEN + END, "headers": FORM},
        {"json": {"image": TEXT, "camera": 2}},
        {"json": {"file": f"data:image/jpeg;base64,{TEXT}"}},
        {"json": {"file": base64.urlsafe_b64encode(SEVEN).decode().rstrip("=")}},
        {"content": b'\xef\xbb\xbf {"file": "%s"}' % base64.encodebytes(SEVEN)},
        {"content": f"data:image/png;base64,{TEXT}"},
        {"files": {"file": (None, f"data:image/png;base64,{TEXT}")}},
        {"files": {"file": ("七.txt", SEVEN, "text/plain")}},
        {"files": {"file": SEVEN}, "data": {"comment": "from camera 2"}},
        {"files": {"image": SEVEN}},
        {"files": {"images": (None, SEVEN)}},
        {"files": {"file": SEVEN}, "data": {"image": "a caption"}},
    ],
)
def test_every_way_to_send_a_file(server, digits, path, request_):
    assert server.http.post(path, **request_).json()["pmf"] == digits.predict(SEVEN)["pmf"]


@pytest.mark.parametrize("name", ["file", "files", "image", "images"])
def test_a_form_takes_the_names_that_json_does(server, name):
    for body in ({"files": [(name, SEVEN)] * 2}, {"json": {name: [TEXT] * 2}}):
        results = server.http.post("/v1/predict/batch", **body).json()["results"]
        assert [result["class"] for result in results] == ["7", "7"]


def test_a_large_upload(server, mnist):
    photo = encoded(Image.fromarray(mnist[0].source).resize((1500, 1500)).convert("RGB"), "BMP")
    assert server.http.post("/v1/predict", files={"file": photo}).json()["class"] == mnist[0].label


def test_options(server):
    def ask(query):
        return server.http.post(f"/v1/predict?{query}", content=AMBIGUOUS).json()

    assert "ambiguous" not in ask("gamma=0.2")["reasons"]
    assert all((8 * share).is_integer() for share in ask("method=votes&samples=8")["pmf"])
    assert list(ask("method=adf&noise_std=0.1")["variance"]) == ["data", "model", "total"]
    assert all((4 * share).is_integer() for share in ask("method=dropout&passes=4")["pmf"])
    assert ask("method=votes&gamma=1")["reasons"] == ["ambiguous"]


@pytest.mark.parametrize(("method", "tolerance"), [("calibrated", 1e-5), ("votes", 0.0021)])
def test_one_answer_alone_in_a_batch_and_under_load(server, mnist, method, tolerance):
    files = [encoded(example.source) for example in mnist[:200]]

    def ask(file):
        return server.http.post(f"/v1/predict?method={method}", content=file).json()

    alone = np.array([ask(file)["pmf"] for file in files])
    with ThreadPoolExecutor(16) as pool:
        concurrent = list(pool.map(ask, files))
    for answers in (concurrent, post_batch(server, files, method=method)):
        assert np.array([answer["pmf"] for answer in answers]) == pytest.approx(
            alone, abs=tolerance
        )


def test_one_answer_after_a_restart(server):
    with Server() as restarted:
        before, after = (s.http.post("/v1/predict", content=AMBIGUOUS) for s in (server, restarted))
    assert before.json() | {"latency_ms": None} == after.json() | {"latency_ms": None}


def test_a_bad_file_fails_alone_in_a_batch(server):
    results = post_batch(server, [SEVEN, b"junk", b"", SEVEN])
    assert [r.get("class") or r["code"] for r in results] == [
        "7",
        "not_an_image",
        "empty_image",
        "7",
    ]


@pytest.mark.parametrize(
    ("path", "request_", "status", "cause"),
    [
        ("/v1/predict", {}, 400, "body is empty"),
        ("/v1/predict/batch", {}, 400, "body is empty"),
        ("/v1/predict", {"content": b"seven.png"}, 415, "not an image.*seven.png"),
        ("/v1/predict", {"content": SEVEN[:-40]}, 422, "cut off"),
        ("/v1/predict", {"files": {"file": b""}}, 400, "image is empty"),
        ("/v1/predict", {"files": {"photo": SEVEN}}, 422, "'photo'.*named 'file'"),
        ("/v1/predict", {"files": {"photo": (None, SEVEN)}}, 422, "no field 'file', only 'photo'"),
        ("/v1/predict", {"content": b"--b--\r\n", "headers": FORM}, 422, "no field 'file'"),
        ("/v1/predict", {"content": PART + SEVEN, "headers": FORM}, 400, "malformed"),
        ("/v1/predict", {"content": b'{"file": '}, 400, "JSON is malformed"),
        ("/v1/predict", {"content": b"[" * 5000}, 400, "JSON is malformed"),
        ("/v1/predict", {"json": {"picture": TEXT}}, 422, "file, files, image, images"),
        ("/v1/predict", {"json": {"file": TEXT, "image": TEXT}}, 422, "just one of"),
        ("/v1/predict", {"json": {"file": TEXT, "gamma": 1}}, 422, "query string"),
        (
            "/v1/predict",
            {"json": {"file": "http://example.invalid/7.png"}},
            422,
            "no paths or URLs",
        ),
        ("/v1/predict/batch", {"json": {"files": [""] * 1025}}, 413, "1024"),
        ("/v1/predict/batch", {"json": {"files": [[]] * 5000}}, 413, "too many values"),
        ("/v1/predict", {"files": {"file": SEVEN}, "data": {"gamma": "1"}}, 422, "query string"),
        ("/v1/predict", {"files": [("file", SEVEN)] * 2}, 422, "predict/batch"),
        ("/v1/predict/batch", {"files": [("file", b"x")] * 1025}, 413, "1024"),
        ("/v1/predict?gama=1", {"content": SEVEN}, 422, "no option 'gama'"),
        ("/v1/predict?gamma=nan", {"content": SEVEN}, 422, "gamma='nan'"),
        ("/v1/predict?samples=0", {"content": SEVEN}, 422, "samples='0'"),
        (
            "/v1/predict?method=best",
            {"content": SEVEN},
            422,
            "'calibrated', 'votes', 'dropout' or 'adf'",
        ),
        ("/v1/models/cats/predict", {"content": SEVEN}, 404, "no model 'cats'.*digits"),
        ("/predict", {"content": SEVEN}, 404, "Not Found: POST /predict"),
        ("/healthz", {}, 405, "Method Not Allowed"),
    ],
)
def test_a_mistake_names_its_cause(server, path, request_, status, cause):
    response = server.http.post(path, **request_)
    assert response.status_code == status
    assert list(response.json()) == ["error", "code"]
    assert re.search(cause, response.json()["error"])


def test_a_bad_image_fails_alone_in_json(server):
    reply = server.http.post("/v1/predict/batch", json={"images": [TEXT, "7.png", "七", TEXT]})
    found = [result.get("class") or result["code"] for result in reply.json()["results"]]
    assert found == ["7", "bad_base64", "bad_base64", "7"]


def test_every_lossless_form_gets_the_same_answer(server, digits):
    grey = digits.manifest.input.pixels(AMBIGUOUS)[..., 0]
    expected = digits.predict(grey)
    for answer in post_batch(server, lossless_forms(grey).values()):
        assert answer["reasons"] == expected["reasons"]
        assert answer["pmf"] == pytest.approx(expected["pmf"], abs=1e-4)


def test_the_files_of_other_test_suites(server, digits, large_data):
    folder, pixels = large_data / "formats", digits.manifest.input.pixels
    files = image_files(folder)
    assert len(files) == 233
    for file in files:
        assert server.http.post("/v1/predict", content=file.read_bytes()).status_code == 200, file
    for twin in folder.glob("pngsuite/basi*"):
        assert (pixels(twin) == pixels(twin.with_name(twin.name.replace("basi", "basn")))).all()
    for shape in ("Landscape", "Portrait"):
        turned = np.array([pixels(file) for file in folder.glob(f"exif_orientation/{shape}*")], int)
        assert np.abs(turned - turned[0]).mean(axis=(1, 2, 3)).max() < 2


def test_probes_answer_while_slow_work_runs(server):
    slow = [SEVEN] * 640
    before = server.metric("demur_predictions_total")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(post_batch, server, slow, samples=100_000)
        # A blocked event loop could show only none of the batch done, or all of it.
        while not (done := server.metric("demur_predictions_total") - before):
            assert server.http.get("/readyz").status_code == 200
        assert server.http.get("/healthz").status_code == 200
    assert done < len(slow)


def test_metrics_count_requests_verdicts_stages_and_batches(server):
    series = [
        ("demur_requests_total", {"route": "/v1/predict/batch", "status": "200"}),
        ("demur_requests_total", {"route": "/v1/predict", "status": "415"}),
        ("demur_requests_total", {"route": "other", "status": "404"}),
        ("demur_predictions_total", {"verdict": "accepted"}),
        ("demur_predictions_total", {"verdict": "ambiguous"}),
        ("demur_stage_seconds_count", {"stage": "decode"}),
        ("demur_stage_seconds_count", {"stage": "features"}),
        ("demur_batch_size_sum", {}),
        ("demur_queue_depth", {}),
    ]
    before = [server.metric(name, **labels) for name, labels in series]
    post_batch(server, [SEVEN, SEVEN, AMBIGUOUS])
    server.http.post("/v1/predict", content=b"junk")
    server.http.get("/nowhere")
    after = [server.metric(name, **labels) for name, labels in series]
    assert np.subtract(after, before).tolist() == [1, 1, 1, 2, 1, 3, 1, 3, 0]


def test_openapi_describes_what_is_sent_and_returned(server):
    document = server.http.get("/openapi.json").json()
    predict = document["paths"]["/v1/predict"]["post"]
    assert [parameter["name"] for parameter in predict["parameters"]] == [
        *Options.model_fields,
        "format",
    ]
    assert set(predict["requestBody"]["content"]) == {
        "multipart/form-data",
        "application/json",
        "application/octet-stream",
    }
    schemas = document["components"]["schemas"]
    assert schemas["Prediction"]["required"] == list(
        server.http.post("/v1/predict", content=SEVEN).json()
    )
    assert "HTTPValidationError" not in schemas
    assert all(
        route["description"] for path in document["paths"].values() for route in path.values()
    )
    page = server.http.get("/docs").text
    for asset in re.findall(r'(?:src|href)="([^"]+)"', page):
        assert asset.startswith("/")
        assert server.http.get(asset).status_code == 200


def test_the_mnist_test_set(server, large_data):
    examples = open_set(large_data / "mnist/t10k-images-idx3-ubyte.gz")
    answers = [server.http.post("/v1/predict", content=encoded(e.source)).json() for e in examples]
    right = np.array([a["class"] == e.label for a, e in zip(answers, examples, strict=True)])
    flagged = np.array([answer["outlier"] for answer in answers])
    assert len(answers) == 10_000
    assert right.mean() >= 0.988
    assert right[~flagged].mean() >= 0.997
    assert flagged.mean() <= 0.06


def foreign_images(name, data):
    if name == "noise":
        return np.random.default_rng(0).integers(0, 256, (2000, 28, 28), np.uint8)
    if name == "blank":
        return [np.full((28, 28), level, np.uint8) for level in range(256)]
    if name == "inverted":
        return [255 - example.source for example in open_set(data / "mnist" / TEST_FILE)[::5]]
    return [example.source for example in open_set(data / name / TEST_FILE)]


@pytest.mark.parametrize("name", ["fashion", "notmnist", "noise", "inverted", "blank"])
def test_foreign_sets_are_unfamiliar(server, large_data, name):
    files = [encoded(image) for image in foreign_images(name, large_data)]
    parts = (files[start : start + 1000] for start in range(0, len(files), 1000))
    answers = [answer for part in parts for answer in post_batch(server, part)]
    assert np.mean(["unfamiliar" in answer["reasons"] for answer in answers]) >= 0.99


def test_a_reply_without_a_body_is_sent(server):
    tag = server.http.get("/samples/seven.png").headers["etag"]
    assert server.http.get("/samples/seven.png", headers={"If-None-Match": tag}).status_code == 304
