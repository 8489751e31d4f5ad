"""Ways to send load: wrk, and a client light enough to share two cores with the server."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.datasets import BUILD, mnist_test, png

CONTENT_TYPES = {"raw": "image/png", "form": "multipart/form-data; boundary=boundary"}
HEALTH = b"GET /healthz HTTP/1.1\r\n\r\n"
_PART = (
    b'--boundary\r\nContent-Disposition: form-data; name="file"; filename="digit.png"\r\n'
    b"Content-Type: image/png\r\n\r\n%s\r\n"
)


def form(*files: bytes) -> bytes:
    return b"".join(_PART % file for file in files) + b"--boundary--\r\n"


def write_bodies() -> bytes:
    """Write the MNIST test images as request bodies of each kind, and return the first PNG."""
    files = list(map(png, mnist_test()))
    BUILD.mkdir(exist_ok=True)
    for kind, bodies in (("raw", files), ("form", map(form, files))):
        (BUILD / f"{kind}.bodies").write_bytes(b"".join(b"%d\n%s" % (len(b), b) for b in bodies))
    return files[0]


def wrk(url: str, kind: str, connections: int, seconds: int) -> dict[str, float]:
    if not shutil.which("wrk"):
        sys.exit("This benchmark needs wrk: `apt install wrk` or `brew install wrk`.")
    script = Path(__file__).with_name("bodies.lua")
    load = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=10s", f"-s{script}"]
    bodies = [str(BUILD / f"{kind}.bodies"), CONTENT_TYPES[kind]]
    output = subprocess.check_output(["wrk", *load, url, "--", *bodies], text=True)
    return json.loads(output.splitlines()[-1])


def post(body: bytes, path: str = "/v1/predict", length: int | None = None) -> bytes:
    length = len(body) if length is None else length
    return b"POST %s HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (path.encode(), length, body)


def chunked(body: bytes) -> bytes:
    head = b"POST /v1/predict HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    return head + b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)


class Client:
    """One connection, opened when it is needed."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def send(self, request: bytes) -> None:
        self._streams = self._streams or await asyncio.open_connection("127.0.0.1", self._port)
        writer = self._streams[1]
        for start in range(0, len(request), 2**20):
            writer.write(request[start : start + 2**20])
            await writer.drain()

    async def ask(self, request: bytes) -> tuple[int, bytes]:
        await self.send(request)
        head = await self._streams[0].readuntil(b"\r\n\r\n")
        body = await self._streams[0].readexactly(int(re.search(rb"length: (\d+)", head)[1]))
        if b"connection: close" in head.lower():
            self.close()
        return int(head[9:12]), body

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()
        self._streams = None
