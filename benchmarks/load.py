"""Load `demur serve` with wrk, beside a textbook FastAPI handler, on the paper's network."""

import argparse
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from benchmarks.datasets import BUILD, mnist_test, paper_bundle, png

CONTENT_TYPES = {"raw": "image/png", "form": "multipart/form-data; boundary=boundary"}
FORM = (
    b'--boundary\r\nContent-Disposition: form-data; name="file"; filename="digit.png"\r\n'
    b"Content-Type: image/png\r\n\r\n%s\r\n--boundary--\r\n"
)


def write_bodies() -> bytes:
    """Write the MNIST test images as request bodies of each kind, and return the first PNG."""
    files = list(map(png, mnist_test()))
    for kind, bodies in (("raw", files), ("form", [FORM % file for file in files])):
        (BUILD / f"{kind}.bodies").write_bytes(b"".join(b"%d\n%s" % (len(b), b) for b in bodies))
    return files[0]


@contextmanager
def running(arguments: list[str], environment: dict[str, str]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, "-m", *arguments, "--port", str(port)]
    with subprocess.Popen(
        command, env=os.environ | environment, stderr=subprocess.DEVNULL
    ) as server:
        try:
            for _ in range(600):
                with suppress(httpx.TransportError):
                    httpx.get(f"http://127.0.0.1:{port}/docs", trust_env=False)
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def wrk(url: str, kind: str, connections: int, seconds: int) -> dict[str, float]:
    script = Path(__file__).with_name("bodies.lua")
    load = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=10s", f"-s{script}"]
    bodies = [str(BUILD / f"{kind}.bodies"), CONTENT_TYPES[kind]]
    output = subprocess.check_output(["wrk", *load, url, "--", *bodies], text=True)
    result = json.loads(output.splitlines()[-1])
    if result["failures"]:
        sys.exit(f"{result['failures']} requests to {url} failed.")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", default="2")
    parser.add_argument("--seconds", type=int, default=4, help="of each run")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    if not shutil.which("wrk"):
        sys.exit("This benchmark needs wrk: `apt install wrk` or `brew install wrk`.")
    bundle, seven = str(paper_bundle()), write_bodies()
    textbook = ["uvicorn", "benchmarks.textbook:app", "--no-access-log"]
    contenders = [
        ("textbook", textbook, {}, {"form": "/form"}),
        ("textbook, tuned", textbook, {"ONE_THREAD": "1"}, {"raw": "/raw"}),
        ("demur", ["demur", "serve", bundle], {}, {"form": "/v1/predict", "raw": "/v1/predict"}),
    ]
    print(f"{'server':<17}{'body':<6}{'connections':>11}{'requests/s':>12}", end="")
    print(f"{'(range)':>16}{'p50 ms':>9}{'p99 ms':>9}{'× textbook':>12}")
    baseline: dict[int, float] = {}
    for name, arguments, environment, routes in contenders:
        arguments = [*arguments, "--workers", options.workers]
        with running(arguments, environment | {"BUNDLE": bundle}) as url:
            for kind, route in routes.items():
                upload = {"content": seven} if kind == "raw" else {"files": {"file": seven}}
                assert httpx.post(url + route, trust_env=False, **upload).json()["class"] == "7"
                wrk(url + route, kind, 64, seconds=3)  # Let every worker start and warm up.
                for connections in (64, 1):
                    runs = [
                        wrk(url + route, kind, connections, options.seconds)
                        for _ in range(options.runs)
                    ]
                    rates = [run["rate"] for run in runs]
                    rate, p50, p99 = (
                        statistics.median(run[key] for run in runs)
                        for key in ("rate", "p50", "p99")
                    )
                    spread = f"({min(rates):,.0f}–{max(rates):,.0f})"
                    ratio = rate / baseline.setdefault(connections, rate)
                    print(f"{name:<17}{kind:<6}{connections:>11}{rate:>12,.0f}{spread:>16}", end="")
                    print(f"{p50:>9.2f}{p99:>9.2f}{ratio:>12.1f}", flush=True)


if __name__ == "__main__":
    main()
