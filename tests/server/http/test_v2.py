import base64
import json
import re

import numpy as np
import pytest

from demur.bundle.locations import artifacts_folder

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
    head = json.dumps(request(shape=[1], data=[], parameters={"binary_data_size": size})).encode()
    headers = {"inference-header-content-length": str(len(head))}
    response = server.http.post(INFER, content=head + raw, headers=headers)
    assert response.json()["code"] == "bad_inference_request"
