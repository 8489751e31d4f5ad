"""Ways to send load: wrk, and a client light enough to share two cores with the server."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

HEALTH = b"GET /healthz HTTP/1.1\r\n\r\n"
_PART = (
    b'--boundary\r\nContent-Disposition: form-data; name="file"; filename="digit.png"\r\n'
    b"Content-Type: image/png\r\n\r\n%s\r\n"
)


def form(*files: bytes) -> bytes:
    return b"".join(_PART % file for file in files) + b"--boundary--\r\n"


@dataclass(frozen=True)
class Load:
    """Requests for wrk to send in turn."""

    route: str
    bodies: list[bytes]
    headers: dict[str, str]
    images: int = 1
    """In each request."""


def raw(files: list[bytes], route: str = "/v1/predict") -> Load:
    return Load(route, files, {"Content-Type": "application/octet-stream"})


def forms(files: list[bytes], route: str = "/v1/predict", images: int = 1) -> Load:
    bodies = [form(*group) for group in zip(*[iter(files)] * images, strict=False)]
    return Load(route, bodies, {"Content-Type": "multipart/form-data; boundary=boundary"}, images)


def inferences(files: list[bytes], model: str) -> Load:
    """As tritonclient sends them. The JSON is padded, so that one header serves all."""

    def body(file: bytes) -> bytes:
        image = {"name": "image", "datatype": "BYTES", "shape": [1]}
        image["parameters"] = {"binary_data_size": 4 + len(file)}
        head = json.dumps({"inputs": [image], "parameters": {"binary_data_output": True}})
        return head.encode().ljust(160) + len(file).to_bytes(4, "little") + file

    headers = {"Inference-Header-Content-Length": "160"}
    return Load(f"/v2/models/{model}/infer", list(map(body, files)), headers)


def wrk(url: str, load: Load, connections: int, seconds: int) -> dict[str, float]:
    if not shutil.which("wrk"):
        sys.exit("This benchmark needs wrk: `apt install wrk` or `brew install wrk`.")
    options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=60s"]
    options += [f"-s{Path(__file__).with_name('bodies.lua')}"]
    options += [f"-H{name}: {value}" for name, value in load.headers.items()]
    with tempfile.NamedTemporaryFile() as file:
        file.writelines(b"%d\n%s" % (len(body), body) for body in load.bodies)
        file.flush()
        command = ["wrk", *options, url + load.route, "--", file.name]
        output = subprocess.check_output(command, text=True)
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
        self.own_port: int | None = None
        """That of the present connection."""
        self._port = port
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def send(self, request: bytes) -> None:
        if self._streams is None:
            self._streams = await asyncio.open_connection("127.0.0.1", self._port)
            _, self.own_port = self._streams[1].get_extra_info("sockname")
        writer = self._streams[1]
        for start in range(0, len(request), 2**20):
            if writer.is_closing():  # uvloop would raise RuntimeError.
                raise ConnectionResetError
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
        self.own_port = None
