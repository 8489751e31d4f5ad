"""Send good, bad and abandoned requests for a long time, and check every answer and the memory."""

import argparse
import asyncio
import base64
import random
import re
import statistics
import sys
import time
from collections import Counter
from typing import NamedTuple

import httpx
import numpy as np
import orjson
import uvloop
from PIL import Image

import demur
from benchmarks.files import encoded, png_claiming
from benchmarks.servers import Running, serving
from benchmarks.traffic import Client, chunked, form, post
from demur.datasets.sets import open_set

CONNECTIONS = 64
WARM_UP_SHARE = 0.1


class Case(NamedTuple):
    request: bytes
    status: int | None
    """None where the client leaves without an answer."""
    pmfs: list[list[float] | None] | None = None
    """For each image. No two images give the same, so an answer to another request shows."""


def cases() -> dict[str, tuple[float, list[Case]]]:
    """Each kind of request, with its share of the traffic."""
    digits, pictures = demur.load(), [e.source for e in open_set("tests/data/mnist.npz")]

    def answered(side: int, kind: str, count: int) -> list[tuple[bytes, list[float]]]:
        files = [encoded(Image.fromarray(p).resize((side, side)), kind) for p in pictures[:count]]
        return [(file, digits.predict(file)["pmf"]) for file in files]

    def good(wrap, images=None) -> list[Case]:
        return [Case(wrap(file), 200, [pmf]) for file, pmf in images or small]

    def batch(start: int) -> Case:
        files, pmfs = zip(*small[start : start + 7], (b"junk", None), strict=True)
        return Case(post(form(*files), "/v1/predict/batch"), 200, list(pmfs))

    small, large = answered(28, "PNG", 2000), answered(2000, "BMP", 5) + answered(3000, "PNG", 5)
    others = [
        image for kind in ("JPEG", "WEBP", "HEIF", "TIFF") for image in answered(200, kind, 9)
    ]
    chosen = [file for file, _ in small[:50]]
    bad = [
        *(Case(post(file[:-60]), 422) for file in chosen[:5]),
        Case(post(b"<html>Not found</html>"), 415),
        Case(post(b""), 400),
        Case(post(b'{"file": '), 400),
        Case(post(form(chosen[0])[:-9]), 400),
        Case(post(png_claiming(9000, 9000)), 413),
        Case(post(chosen[0], "/v1/predict?gamma=2"), 422),
        Case(post(chosen[0], "/v1/models/none/predict"), 404),
    ]
    return {
        "raw": (50, good(post)),
        "form": (15, good(lambda file: post(form(file)))),
        "JSON": (5, good(lambda file: post(b'{"file": "%s"}' % base64.b64encode(file)))),
        "chunked": (5, good(chunked)),
        "batch": (1, list(map(batch, range(200)))),
        "other formats": (1, good(post, others)),
        "large": (0.05, good(post, large)),
        "bad": (15, bad),
        "left while sending": (4, [Case(post(file)[:-50], None) for file in chosen]),
        "left while waiting": (4, [Case(post(file), None) for file in chosen]),
        "left a large one": (0.05, [Case(post(f)[:n], None) for f, _ in large for n in (-9, None)]),
    }


def fault(case: Case, status: int, body: bytes) -> str | None:
    if status != case.status:
        return f"status {status}"
    reply = orjson.loads(body)
    for result, pmf in zip(reply.get("results", [reply]), case.pmfs or [None], strict=True):
        if ("error" in result) != (pmf is None):
            return "wrong answer"
        if pmf and np.abs(np.log(result["pmf"]) - np.log(pmf)).max() > 1e-3:
            return "wrong answer"
    return None


async def soak(server: Running, requests: int, seconds: float) -> tuple[Counter, list[float]]:
    kinds, rng, counts, memory = cases(), random.Random(0), Counter(), []
    plan = enumerate(rng.choices(list(kinds), [share for share, _ in kinds.values()], k=requests))
    deadline = time.monotonic() + seconds

    async def keep_asking(client: Client) -> None:
        for number, kind in plan:
            if time.monotonic() > deadline:
                break
            case = rng.choice(kinds[kind][1])
            if case.status is None:
                await client.send(case.request)
                client.close()
            elif found := fault(case, *await client.ask(case.request)):
                counts[f"FAULT: {found}"] += 1
            counts[kind] += 1
            if number % max(1, requests // 500) == 0:
                memory.append(server.megabytes())
        client.close()

    async with asyncio.timeout(seconds + 60):
        await asyncio.gather(*(keep_asking(Client(server.port)) for _ in range(CONNECTIONS)))
    return counts, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=500_000)
    parser.add_argument("--seconds", type=float, default=600, help="stop after this long")
    parser.add_argument("--workers", default=2)
    options = parser.parse_args()
    with serving("--workers", options.workers) as server:
        workers, start = server.workers, time.monotonic()
        counts, memory = uvloop.run(soak(server, options.requests, options.seconds))
        seconds, replaced = time.monotonic() - start, server.workers != workers
        metrics = httpx.get(f"{server.url}/metrics", trust_env=False).text
    crashed = any(map(float, re.findall(r'status="500"} (\S+)', metrics)))
    for kind, count in counts.most_common():
        print(f"{kind:<22}{count:>9,}")
    parts = np.array_split(memory[int(WARM_UP_SHARE * len(memory)) :], 9)
    medians = [statistics.median(part) for part in parts]
    growth = max(medians) / min(medians) - 1
    print(f"{counts.total():,} requests in {seconds:.0f} s. Median MB after warm-up:", end=" ")
    print(
        *(f"{median:,.0f}" for median in medians), f"({growth:.1%} apart; peak {max(memory):,.0f})"
    )
    faults = any(kind.startswith("FAULT") for kind in counts)
    if faults or replaced or crashed or growth > 0.1 or counts.total() < options.requests:
        sys.exit("Failed.")


if __name__ == "__main__":
    main()
