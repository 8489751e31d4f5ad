import numpy as np
import pytest
from tritonclient import http as triton

from demur.bundle.locations import artifacts_folder

FILES = [(artifacts_folder() / f"samples/{name}.png").read_bytes() for name in ("seven", "boot")]


def test_tritonclient_with_its_default_settings(server, digits):
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("digits") and not client.is_model_ready("cats")
        assert client.get_server_metadata()["name"] == "demur"
        (described,) = client.get_model_metadata("digits")["inputs"]
        images = triton.InferInput(described["name"], [2], described["datatype"])
        images.set_data_from_numpy(np.array(FILES, object))

        result = client.infer("digits", [images])
        assert result.as_numpy("decision").tolist() == [b"7", b""]
        assert result.as_numpy("outlier").tolist() == [False, True]
        expected = np.array([answer["pmf"] for answer in digits.predict_many(FILES)])
        assert result.as_numpy("pmf") == pytest.approx(expected, abs=1e-5)

        wanted = [
            triton.InferRequestedOutput("top", binary_data=False),
            triton.InferRequestedOutput("class_index"),
        ]
        result = client.infer("digits", [images], digits.manifest.version, wanted)
        assert (result.as_numpy("top")[0, 0], result.as_numpy("class_index")[0]) == ("7", 7)
        with pytest.raises(triton.InferenceServerException, match="no model 'cats'"):
            client.infer("cats", [images])


@pytest.mark.parametrize("compression", ["gzip", "deflate"])
def test_tritonclient_with_compression_parameters_and_a_class_count(server, digits, compression):
    images = triton.InferInput("image", [2], "BYTES")
    images.set_data_from_numpy(np.array(FILES, object))
    wanted = [
        triton.InferRequestedOutput("pmf", class_count=3),
        triton.InferRequestedOutput("prediction_set"),
        triton.InferRequestedOutput("logits.covariance"),
    ]
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        result = client.infer(
            "digits",
            [images],
            outputs=wanted,
            parameters={"coverage": 0.99, "logits": True, "traceparent": "00-1-2-01"},
            request_compression_algorithm=compression,
            response_compression_algorithm=compression,
        )
    assert result.as_numpy("pmf").shape == (2, 3)
    probability, index, label = result.as_numpy("pmf")[0, 0].decode().split(":")
    assert float(probability) == pytest.approx(digits.predict(FILES[0])["confidence"], abs=1e-5)
    assert (index, label) == ("7", "7")
    assert result.as_numpy("prediction_set")[0, 0] == b"7"
    assert result.as_numpy("logits.covariance").shape == (2, 10, 10)
