import asyncio
import base64
import gzip
import zlib

import httpx
import pytest
from PIL import Image

from demur.bundle.locations import artifacts_folder
from demur.server.http.compression import Inflater
from tests.files import encoded, png_claiming

SEVEN = (artifacts_folder() / "samples/seven.png").read_bytes()
PACKED = gzip.compress(SEVEN)
GZIP = {"content-encoding": "gzip"}
MIB = 2**20


def padded(start, mib, filler=b"\0"):
    """The gzip of `start` and so many MiB more."""
    stream = zlib.compressobj(1, wbits=31)
    parts = [stream.compress(start), *(stream.compress(filler * MIB) for _ in range(mib))]
    return b"".join([*parts, stream.flush()])


@pytest.mark.parametrize(
    ("encoding", "content"),
    [
        ("gzip", PACKED),
        ("X-GZIP", PACKED),
        ("gzip", [PACKED[:1], PACKED[1:-1], PACKED[-1:]]),
        ("deflate", zlib.compress(SEVEN)),
        ("gzip", gzip.compress(b'{"image": "%s"}' % base64.b64encode(SEVEN))),
        ("identity", SEVEN),
        ("UTF-8", SEVEN),
    ],
    ids=["gzip", "x-gzip", "chunked", "deflate", "JSON", "identity", "a charset"],
)
def test_a_compressed_body_gets_the_same_answer(server, digits, encoding, content):
    reply = server.http.post("/v1/predict", content=content, headers={"content-encoding": encoding})
    assert reply.json()["pmf"] == digits.predict(SEVEN)["pmf"]


def test_a_compressed_form_of_large_images(server, mnist):
    images = [Image.fromarray(example.source).resize((1400, 1400)) for example in mnist[:3]]
    files = [("file", encoded(image, "BMP")) for image in images]
    form = httpx.Request("POST", server.url, files=files)
    headers = GZIP | {"content-type": form.headers["content-type"]}
    content = gzip.compress(form.read(), 1)
    reply = server.http.post("/v1/predict/batch", content=content, headers=headers).json()
    assert [result["class"] for result in reply["results"]] == [e.label for e in mnist[:3]]


@pytest.mark.parametrize(
    ("encoding", "content", "status", "cause"),
    [
        ("gzip", SEVEN, 400, "cannot be inflated"),
        ("gzip", PACKED[:-1], 400, "it is cut off"),
        ("gzip", PACKED[:-8] + bytes(8), 400, "incorrect data check"),
        ("gzip", PACKED + PACKED, 400, "more bytes follow"),
        ("gzip", b"", 400, "body is empty"),
        ("gzip", gzip.compress(b""), 400, "body is empty"),
        ("br", SEVEN, 415, "cannot be br"),
        ("gzip, gzip", gzip.compress(PACKED), 415, "compress the body once"),
    ],
    ids=["plain", "cut", "changed", "two", "none", "empty", "brotli", "twice"],
)
def test_a_wrong_compression_names_its_cause(server, encoding, content, status, cause):
    reply = server.http.post("/v1/predict", content=content, headers={"content-encoding": encoding})
    assert reply.status_code == status
    assert cause in reply.json()["error"]


@pytest.mark.parametrize(
    ("path", "start", "mib", "cause"),
    [
        ("/v1/predict", b"", 257, "body is over 256 MiB"),
        ("/v1/predict", b'{"file": "', 65, "JSON is over 64 MiB"),
        ("/v2/models/digits/infer", b'{"id": "', 65, "JSON is over 64 MiB"),
        ("/v1/predict", png_claiming(9000, 9000), 1, "pixels"),
    ],
    ids=["bytes", "JSON", "v2", "pixels"],
)
def test_the_limits_apply_to_the_inflated_body(server, path, start, mib, cause):
    reply = server.http.post(path, content=padded(start, mib, b"A"), headers=GZIP)
    assert reply.status_code == 413
    assert cause in reply.json()["error"]
    assert server.http.post("/v1/predict", content=PACKED, headers=GZIP).json()["class"] == "7"


@pytest.mark.parametrize("size", [MIB - 1, MIB, MIB + 1])
def test_inflating_goes_in_small_pieces_and_lets_other_work_run(size):
    async def receive():
        return {"type": "http.request", "body": gzip.compress(bytes(size))}

    async def inflate():
        inflater = Inflater(receive)
        other_work = asyncio.create_task(asyncio.sleep(0))
        messages = [await inflater.receive()]
        while messages[-1]["more_body"]:
            messages.append(await inflater.receive())
        assert other_work.done()
        return [len(message["body"]) for message in messages]

    sizes = asyncio.run(inflate())
    assert sum(sizes) == size
    assert max(sizes) <= MIB // 4
