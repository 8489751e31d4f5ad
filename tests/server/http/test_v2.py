import base64
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

from demur.bundle.locations import artifacts_folder
from demur.bundle.store import read_bundle, write_bundle
from tests.serving import Server, head, reply, wait_until

FILES = [(artifacts_folder() / f"samples/{name}.png").read_bytes() for name in ("seven", "boot")]
TEXTS = [base64.b64encode(file).decode() for file in FILES]
INFER = "/v2/models/digits/infer"


def request(**changes):
    return {
        "inputs": [{"name": "image", "datatype": "BYTES", "shape": [2], "data": TEXTS} | changes]
    }


def test_json_in_and_out_agree_with_v1_and_with_the_metadata(server, digits):
    reply = server.http.post(INFER, json=request() | {"id": "42"}).json()
    assert (reply["id"], reply["model_version"]) == ("42", digits.manifest.version)
    metadata = server.http.get(f"/v2/models/digits/versions/{reply['model_version']}").json()
    assert [(o["name"], o["datatype"], o["shape"]) for o in reply["outputs"]] == [
        (o["name"], o["datatype"], [2, *o["shape"][1:]]) for o in metadata["outputs"]
    ]
    data = {o["name"]: o["data"] for o in reply["outputs"]}
    expected = list(digits.predict_many(FILES))
    assert (data["decision"], data["outlier"]) == (["7", ""], [False, True])
    assert data["reasons"] == [",".join(answer["reasons"]) for answer in expected]
    assert data["pmf"] == pytest.approx(np.ravel([a["pmf"] for a in expected]), abs=1e-5)


def test_parameters_are_options(server):
    extra = {"parameters": {"method": "adf", "priority": 1}, "outputs": [{"name": "variance.data"}]}
    nested = request(shape=[2, 1], data=[[text] for text in TEXTS])
    (output,) = server.http.post(INFER, json=nested | extra).json()["outputs"]
    assert output["shape"] == [2, 10]
    assert min(output["data"]) > 0


def arrays(reply):
    return {o["name"]: np.reshape(o["data"], o["shape"]) for o in reply.json()["outputs"]}


def test_options_that_add_to_an_answer_add_outputs(server, digits):
    options = {"coverage": 0.999, "logits": True, "spread": True}
    outputs = arrays(server.http.post(INFER, json=request() | {"parameters": options}))
    answers = list(digits.predict_many(FILES, **options))
    assert len(answers[0]["prediction_set"]) < len(answers[1]["prediction_set"])
    for row, answer in enumerate(answers):
        assert [name for name in outputs["prediction_set"][row] if name] == answer["prediction_set"]
        assert outputs["logits.classes"][row].tolist() == answer["logits"]["classes"]
        for part in ("mean", "covariance"):
            expected = np.array(answer["logits"][part])
            assert outputs[f"logits.{part}"][row] == pytest.approx(expected, abs=1e-4)
        spreads = np.array([candidate["spread"] for candidate in answer["top"]])
        assert outputs["top.spread"][row] == pytest.approx(spreads, abs=1e-5)


@pytest.mark.parametrize(
    ("parameters", "given"),
    [({"classification": 2}, 2), ({"classification": 99}, 10), ({"class_count": 3}, 3)],
)
def test_the_classification_extension_gives_the_top_classes(server, digits, parameters, given):
    wanted = {"outputs": [{"name": "pmf", "parameters": parameters}]}
    classes = arrays(server.http.post(INFER, json=request() | wanted))["pmf"]
    assert classes.shape == (2, given)
    for text, candidate in zip(classes[1], digits.predict(FILES[1])["top"], strict=False):
        probability, index, label = text.split(":")
        assert float(probability) == pytest.approx(candidate["probability"], abs=1e-5)
        assert index == label == candidate["class"]


def test_parameters_of_gateways_and_tracers_are_passed_over(server):
    names = ["traceparent", "tracestate", "baggage", "sequence_id", "timeout", "headers", "user"]
    parameters = dict.fromkeys(names, "anything") | {"gamma": 1}
    outputs = arrays(server.http.post(INFER, json=request() | {"parameters": parameters}))
    assert outputs["decision"].tolist() == ["", ""]


def test_an_option_in_the_query_string_is_refused(server):
    refusal = server.http.post(f"{INFER}?gamma=1", json=request()).json()
    assert "options go in `parameters`" in refusal["error"]
    assert server.http.post(f"{INFER}?tenant=7", json=request()).status_code == 200


def test_the_named_version_answers_though_another_arrives_during_the_upload(mlp_bundle, tmp_path):
    shutil.copytree(mlp_bundle, tmp_path / "net")
    old = read_bundle(mlp_bundle)
    body = json.dumps(request()).encode()
    start = head(len(body), f"/v2/models/net/versions/{old.manifest.version}/infer")
    start = start.removesuffix(b"\r\n") + b"Expect: 100-continue\r\n\r\n"
    with Server(tmp_path, "--reload-seconds", 0.02) as live, live.send(start) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 100 ")
        manifest = old.manifest.model_copy(update={"labels": list("abcdefghij")})
        new = write_bundle(tmp_path / "net", replace(old, manifest=manifest), lambda _: "")
        new_path = f"/v2/models/net/versions/{new.manifest.version}"
        wait_until(lambda: live.http.get(new_path).status_code == 200)
        connection.sendall(body)
        _, answer = reply(connection)
    assert answer["model_version"] == old.manifest.version
    assert answer["outputs"][0]["data"][0] == "7"


def counted(name, count):
    return {"outputs": [{"name": name, "parameters": {"classification": count}}]}


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (request(name="pixels"), 422, "inputs.0.name"),
        (request(datatype="FP32"), 422, "of type BYTES"),
        (request(shape=[3]), 422, r"shaped \[3\]"),
        (request(shape=[1, 2]), 422, "one image for each answer"),
        (request(shape=[10**30]), 413, "too large"),
        (request(data=[TEXTS[0], "AAAA"]), 415, "Image 1: These bytes"),
        (request() | {"outputs": [{"name": "logits"}]}, 422, "no output 'logits'"),
        (request() | {"parameters": {"gama": 1}}, 422, "no option 'gama'"),
        (request() | {"parameters": {"Coverage": 0.9}}, 422, "no option 'Coverage'"),
        (request() | counted("decision", 1), 422, "not a probability for each class"),
        (request() | counted("pmf", -1), 422, "outputs.0.parameters.classification"),
        ([], 422, "its top"),
    ],
)
def test_a_wrong_request_names_its_cause(server, body, status, cause):
    response = server.http.post(INFER, json=body)
    assert response.status_code == status
    assert re.search(cause, response.json()["error"])


@pytest.mark.parametrize(
    ("size", "raw"), [(9, b"\xff\0\0\0short"), (99, b"\1\0\0\0x"), (8, bytes(8))]
)
def test_binary_data_must_fit_its_description(server, size, raw):
    text = json.dumps(request(shape=[1], data=[], parameters={"binary_data_size": size})).encode()
    headers = {"inference-header-content-length": str(len(text))}
    response = server.http.post(INFER, content=text + raw, headers=headers)
    assert response.json()["code"] == "bad_inference_request"
