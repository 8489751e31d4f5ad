import os
import select
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from PIL import Image

from demur.bundle.locations import artifacts_folder
from tests.files import encoded, png_claiming
from tests.serving import Server, batch_request, head, reply, wait_until

pytestmark = pytest.mark.slow

SEVEN = (artifacts_folder() / "samples/seven.png").read_bytes()
SLOW = "/v1/predict?samples=100000"
MIB = 2**20


@pytest.fixture(scope="module")
def cramped():
    """Room for one body of a few MiB and one large image at a time, and the shortest queue."""
    with Server("--memory-mib", 16, "--queue-seconds", 0, "--body-seconds", 20) as running:
        yield running


@pytest.fixture
def hurried():
    """The shortest queue, and the usual memory."""
    with Server("--queue-seconds", 0) as running:
        yield running


def enlarged(example, side, kind):
    return encoded(Image.fromarray(example.source).resize((side, side), Image.NEAREST), kind)


@pytest.mark.parametrize(
    ("start", "status", "code"),
    [
        (head(999_999_999), 413, "body_too_large"),
        (head(100 * MIB) + b'{"file": "'.ljust(200_000, b"A"), 413, "body_too_large"),
        (head(100 * MIB) + png_claiming(9000, 9000).ljust(200_000), 413, "too_many_pixels"),
        (head(MIB, "/v1/predict/fused?samples=10"), 422, "invalid_option"),
        (b"\x16\x03\x01 a TLS handshake", 400, "bad_http"),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", 400, "bad_http"),
    ],
    ids=["bytes", "JSON", "pixels", "fusion", "TLS", "CONNECT"],
)
def test_the_start_of_a_request_is_enough_to_refuse_it(server, start, status, code):
    with server.send(start) as connection:
        found, error = reply(connection)
    assert (found, error["code"]) == (status, code)


def test_a_chunked_body_is_counted_as_it_streams(server):
    with server.send(head(None)) as connection:
        for _ in range(257):
            connection.sendall(b"100000\r\n" + bytes(MIB) + b"\r\n")
        assert reply(connection)[1]["code"] == "body_too_large"


def test_endless_headers_are_cut_off(server):
    with server.send(b"POST /v1/predict HTTP/1.1\r\nCookie: ") as connection:
        for _ in range(100):
            connection.sendall(b"x" * 8192)
            if select.select([connection], [], [], 0.02)[0]:
                break
        assert reply(connection)[1]["code"] == "headers_too_large"


def test_stalled_uploads_time_out_and_hold_up_no_other(cramped, mnist):
    with ExitStack() as stack:
        stalled = [stack.enter_context(cramped.send(head(n) + b"BM")) for n in [MIB, 99 * MIB] * 20]
        for file in (SEVEN, enlarged(mnist[0], 1400, "BMP")):
            assert cramped.http.post("/v1/predict", content=file).status_code == 200
        assert {reply(connection)[1]["code"] for connection in stalled} == {"body_too_slow"}


def test_large_uploads_wait_or_are_refused_while_small_ones_pass(cramped, mnist):
    large = enlarged(mnist[0], 2520, "BMP")
    start, rest = head(len(large)) + large[:400_000], large[400_000:]
    with ExitStack() as stack:
        clients = [stack.enter_context(cramped.send(start)) for _ in range(3)]
        (refused,) = select.select(clients, [], [], 30)[0]
        assert reply(refused)[1]["code"] == "overloaded"
        assert cramped.http.post("/v1/predict", content=SEVEN).json()["class"] == "7"

        def finish(connection):
            connection.sendall(rest)
            return reply(connection)[1]["class"]

        clients.remove(refused)
        assert list(ThreadPoolExecutor(2).map(finish, clients)) == [mnist[0].label] * 2


@pytest.mark.parametrize("framing", [bytes, lambda file: iter([file])], ids=["sized", "chunked"])
def test_clients_that_retry_all_get_their_own_answer(cramped, mnist, framing):
    def ask(example):
        file = enlarged(example, 1680, "BMP")
        with cramped.connection() as http:
            while (response := http.post("/v1/predict", content=framing(file))).status_code == 503:
                assert response.headers["retry-after"] == "1"
        return response.json()["class"]

    assert list(ThreadPoolExecutor(12).map(ask, mnist[:12])) == [e.label for e in mnist[:12]]


def test_a_huge_upload_does_not_hold_up_a_photo(server, mnist):
    with server.send(head(255 * MIB) + bytes(MIB)):
        time.sleep(0.1)
        reply = server.http.post("/v1/predict", content=enlarged(mnist[0], 1680, "BMP"))
        assert reply.json()["class"] == mnist[0].label


def test_images_that_wait_to_be_decoded_leave_the_queue_to_others(cramped, mnist):
    request = batch_request(encoded(Image.new("1", (4000, 4000))), 64)
    before = cramped.metric("demur_predictions_total")
    with cramped.send(request), cramped.send(request):
        wait_until(lambda: cramped.metric("demur_predictions_total") > before)
        assert cramped.http.post("/v1/predict", content=SEVEN).status_code == 200


def test_a_batch_of_large_images_is_never_refused_halfway(cramped, mnist):
    files = [("file", enlarged(example, 1680, "PNG")) for example in mnist[:12]]
    results = cramped.http.post("/v1/predict/batch", files=files).json()["results"]
    assert [result["class"] for result in results] == [example.label for example in mnist[:12]]


def test_a_full_queue_refuses_costly_work_alone_and_drops_that_of_gone_clients(hurried):
    request = batch_request(SEVEN, 400, "/v1/predict/batch?samples=100000")
    gone = {"route": "/v1/predict/batch", "status": "499"}
    left = hurried.metric("demur_requests_total", **gone)
    before = hurried.metric("demur_predictions_total")
    with hurried.send(request), hurried.send(request):
        wait_until(lambda: hurried.metric("demur_queue_depth") > 0)
        wait_until(lambda: hurried.http.post(SLOW, content=SEVEN).status_code == 503)
        with hurried.send(head(MIB, "/v1/predict/fused")) as fusion:
            assert reply(fusion)[1]["code"] == "overloaded"
        for path in ("/healthz", "/readyz"):
            assert hurried.http.get(path).status_code == 200
        assert hurried.http.post("/v1/predict", content=SEVEN).status_code == 200
    wait_until(lambda: hurried.metric("demur_requests_total", **gone) >= left + 2)
    assert hurried.http.post(SLOW, content=SEVEN).status_code == 200
    assert hurried.metric("demur_predictions_total") - before < 400


def test_uploads_are_neither_stored_nor_logged(mnist, tmp_path):
    def written():
        return int(Path(f"/proc/{worker}/io").read_text().split()[3])

    with Server(cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)}) as server:
        server.http.post("/v1/predict", files={"file": ("private", b"private")})
        server.http.post("/v1/predict", files={"file": ("private", SEVEN)})
        (worker,), files = server.workers(), set(tmp_path.rglob("*"))
        before = written()
        server.http.post("/v1/predict", files={"file": enlarged(mnist[0], 2800, "BMP")})
        assert written() - before < 100_000
        assert set(tmp_path.rglob("*")) == files
    assert "private" not in server.log
    assert server.url.startswith("http://127.0.0.1:")
