from http.client import HTTPResponse

import pytest

from demur.bundle.locations import artifacts_folder
from tests.serving import head, reply

SEVEN = (artifacts_folder() / "samples/seven.png").read_bytes()


def expecting(length, path):
    return head(length, path).removesuffix(b"\r\n") + b"Expect: 100-continue\r\n\r\n"


@pytest.mark.parametrize(
    ("length", "path", "status"),
    [
        (999_999_999, "/v1/predict", 413),
        (1000, "/v1/predict?gamma=2", 422),
        (1000, "/v1/models/cats/predict", 404),
        (1000, "/v1/predict/", 307),
        (1000, "/v1/predict/fused?samples=10", 422),
        (1000, "/v2/models/digits/versions/old/infer", 404),
    ],
)
def test_a_refusal_before_the_body_was_sent_closes_the_connection(server, length, path, status):
    with server.send(expecting(length, path)) as connection:
        with HTTPResponse(connection) as response:
            response.begin()
            response.read()
        assert (response.status, response.headers["connection"]) == (status, "close")
        assert connection.recv(1) == b""


def test_the_connection_stays_open_once_the_body_was_asked_for(server):
    with server.send(b"") as connection:
        for body, status in ((b"junk", 415), (SEVEN, 200)):
            connection.sendall(expecting(len(body), "/v1/predict"))
            assert connection.recv(100).startswith(b"HTTP/1.1 100 ")
            connection.sendall(body)
            assert reply(connection)[0] == status
