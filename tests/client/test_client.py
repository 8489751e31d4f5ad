import asyncio
import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import numpy as np
import pytest
from PIL import Image

import demur
from demur.bundle.locations import artifacts_folder
from demur.client.replies import read_answer
from demur.errors import DemurError, NotFoundError, UnavailableError
from tests.files import png_claiming

SEVEN = artifacts_folder() / "samples/seven.png"


def test_every_kind_of_image_gets_the_answer_that_it_gets_in_process(server, digits):
    with Image.open(SEVEN) as picture:
        grey = np.asarray(picture)
    exif, sideways = Image.Exif(), Image.fromarray(np.rot90(grey))
    exif[274] = 6
    sideways.info["exif"] = exif.tobytes()
    clear = Image.fromarray(np.dstack([np.full_like(grey, 255), grey]))
    images = [
        SEVEN,
        str(SEVEN),
        SEVEN.read_bytes(),
        grey,
        sideways,
        clear,
        Image.fromarray(grey).convert("CMYK"),
    ]
    with demur.Client(server.url, model="digits") as client:
        for image in images:
            assert client.predict(image, gamma=0.5)["pmf"] == digits.predict(SEVEN)["pmf"]
        with pytest.raises(DemurError, match="not an image") as caught:
            client.predict(b"junk")
    assert (caught.value.code, caught.value.status) == ("not_an_image", 415)


def test_long_runs_are_split_and_keep_their_order(server, digits, mnist):
    images = ["missing.png", b"junk", *(e.source for e in mnist[:1100]), 3.5]

    async def asynchronously():
        async with demur.AsyncClient(server.url) as client:
            assert (await client.predict(SEVEN))["class"] == "7"
            assert (await client.fuse([SEVEN, SEVEN]))["views"][1]["used"]
            return [result async for result in client.predict_many(images)]

    with demur.Client(server.url) as client:
        runs = (
            digits.predict_many(images),
            client.predict_many(images),
            asyncio.run(asynchronously()),
        )
        local, *remote = ([getattr(r, "code", None) or r["class"] for r in run] for run in runs)
        fused = client.fuse(images[2:5], also=["digits"])
    assert remote == [local, local]
    assert fused["pmf"] == pytest.approx(demur.fuse(digits, images[2:5])["pmf"], abs=1e-6)


def test_retry_after_is_honoured_for_as_long_as_patience_lasts(monkeypatch):
    statuses, pauses = iter([503, 429, 200, 503, 503]), []
    answer = {"outlier": False, "pmf": [1.0]}

    class Busy(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(status := next(statuses))
            self.send_header("Retry-After", "4")
            self.end_headers()
            reply = answer if status == 200 else {"error": "Busy", "code": "overloaded"}
            self.wfile.write(json.dumps(reply).encode())

    monkeypatch.setattr("time.sleep", pauses.append)
    with HTTPServer(("127.0.0.1", 0), Busy) as busy:
        threading.Thread(target=busy.serve_forever, daemon=True).start()
        with demur.Client(url := f"http://127.0.0.1:{busy.server_port}") as client:
            assert client.predict(b"x") == answer
        with demur.Client(url, patience=7) as client, pytest.raises(DemurError, match="Busy"):
            client.predict(b"x")
        busy.shutdown()
    assert [4 <= pause <= 5 for pause in pauses] == [True] * 3


def test_the_client_loads_no_heavy_library():
    code = "import sys, demur; demur.Client(); print({'torch', 'onnxruntime'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_mistakes_are_named_and_spoil_no_other_answer(server, digits):
    with demur.Client(server.url, api_key="read from a file\n") as client:
        huge, empty, seven = client.predict_many([bytes(2**28), (), SEVEN])
        assert (huge.code, empty.code, seven["class"]) == ("body_too_large", "empty_body", "7")
        for one in (SEVEN, np.zeros((28, 28, 3), np.uint8)):
            for several in (client.predict_many, client.fuse, digits.predict_many):
                with pytest.raises(DemurError, match="put it in a list"):
                    list(several(one))


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (b"junk", {}),
        (SEVEN.read_bytes()[:100], {}),
        (png_claiming(20_000, 20_000), {}),
        ("missing.png", {}),
        (SEVEN, {"gamma": 2}),
        (SEVEN, {"method": "adf", "noise_std": 2}),
    ],
    ids=["junk", "cut", "huge", "missing", "gamma", "noise"],
)
def test_an_error_has_the_class_that_it_has_in_process(server, digits, image, options):
    with pytest.raises(DemurError) as local:
        digits.predict(image, **options)
    assert type(local.value) is not DemurError
    with demur.Client(server.url) as client:
        with pytest.raises(DemurError) as remote:
            client.predict(image, **options)
        errors = [remote.value]
        if not options:
            errors += client.predict_many([image])
    for error in errors:
        assert type(error) is type(local.value)
        assert (error.code, error.status) == (local.value.code, local.value.status)


def test_an_unknown_model_is_not_found(server):
    with demur.Client(server.url, model="other") as client, pytest.raises(NotFoundError):
        client.predict(SEVEN)


def test_a_failure_to_connect_keeps_its_cause():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))  # Without `listen`, connections are refused.
        _, port = unused.getsockname()
        client = demur.Client(f"http://127.0.0.1:{port}")
        with client, pytest.raises(UnavailableError, match="Cannot reach") as caught:
            client.predict(SEVEN)
    assert isinstance(caught.value.__cause__, httpx.ConnectError)


def test_an_answer_of_an_unknown_task_asks_for_an_upgrade():
    with pytest.raises(DemurError, match="upgrade demur"):
        read_answer(httpx.Response(200, json={"outlier": False, "boxes": []}))
