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
