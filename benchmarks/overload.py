"""Too many requests, a flooded model, large requests and answers, limits, and SIGTERM under load.

It exits with an error if one of the targets below is missed.
"""

import argparse
import asyncio
import gc
import itertools
import os
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import numpy as np
import uvloop
from PIL import ExifTags, Image

from benchmarks.datasets import data_folder, flowers_bundle, mnist_test, png
from benchmarks.files import encoded, png_claiming
from benchmarks.servers import Running, documented_megabytes, serving
from benchmarks.strain import WIDE_CLASSES, digit_files, phone_photo, photo_bundle, wide_bundle
from benchmarks.traffic import HEALTH, Client, Load, chunked, form, forms, post, raw, wrk
from demur.bundle.locations import artifacts_folder
from demur.datasets.walking import image_files
from demur.server.process.descriptors import raise_open_file_limit

LEAST_KEPT = 0.8
SLOWEST_PROBE_MS = 100
LEAST_BESIDE_A_FLOOD = 0.4
CONNECTING_SECONDS = 2
"""How long thousands of clients get to connect. That time is reported apart."""

missed: list[str] = []


@asynccontextmanager
async def probing(server: Running, request: bytes = HEALTH) -> AsyncIterator[list[float]]:
    """Milliseconds to answer a request on a new connection, twenty times a second."""
    times: list[float] = []

    async def probe() -> None:
        while True:
            client = Client(server.port)
            start = perf_counter()
            status, _ = await client.ask(request)
            assert status == 200
            times.append(1e3 * (perf_counter() - start))
            client.close()
            await asyncio.sleep(0.05)

    async with asyncio.TaskGroup() as group:
        task = group.create_task(probe())
        yield times
        task.cancel()


@contextmanager
def on_its_own_core(*arguments: object) -> Iterator[Running]:
    """Otherwise more load would also mean less of the machine for the server."""
    cores = os.sched_getaffinity(0)
    first, *others = cores
    os.sched_setaffinity(0, {first})
    with serving(*arguments) as server:
        os.sched_setaffinity(0, others)
        yield server
    os.sched_setaffinity(0, cores)


def spread(times: list[float]) -> str:
    return "median {:.0f}, p99 {:.0f}, worst {:.0f} ms".format(*np.percentile(times, [50, 99, 100]))


def web_photos() -> list[bytes]:
    return [file.read_bytes() for file in image_files(data_folder() / "flowers")]


def judge_overload(name: str, kept: float, probe_times: list[float]) -> None:
    if kept < LEAST_KEPT:
        missed.append(f"{name}: kept {kept:.0%}")
    if max(probe_times) > SLOWEST_PROBE_MS:
        missed.append(f"{name}: /healthz took {max(probe_times):.0f} ms")


@dataclass(frozen=True)
class Clients:
    """Connections that each send one request after another."""

    name: str
    load: Load
    connections: int

    async def rate(self, server: Running, seconds: int) -> dict[str, float]:
        return await asyncio.to_thread(wrk, server.url, self.load, self.connections, seconds)


async def capacity(server: Running, requests: list[bytes], seconds: int) -> float:
    supply = itertools.cycle(requests)
    answered = 0
    end = perf_counter() + seconds

    async def keep_asking(client: Client) -> None:
        nonlocal answered
        while perf_counter() < end:
            status, _ = await client.ask(next(supply))
            if status == 200 and perf_counter() < end:
                answered += 1
        client.close()

    await asyncio.gather(*(keep_asking(Client(server.port)) for _ in range(32)))
    return answered / seconds


async def five_times_the_rate(
    server: Running, name: str, requests: list[bytes], seconds: int
) -> None:
    """Requests are sent by the clock, whether or not earlier ones have been answered."""
    usual = await capacity(server, requests, seconds)
    supply = itertools.cycle(requests)
    idle: list[Client] = []
    statuses: Counter[int] = Counter()
    refusal_times = []
    sent = 0
    start = perf_counter()

    async def ask() -> None:
        client = idle.pop() if idle else Client(server.port)
        begun = perf_counter()
        status, _ = await client.ask(next(supply))
        if perf_counter() < start + seconds:
            statuses[status] += 1
        if status == 503:
            refusal_times.append(1e3 * (perf_counter() - begun))
        idle.append(client)

    async with asyncio.TaskGroup() as group, probing(server) as times:
        while perf_counter() < start + seconds:
            while sent < 5 * usual * (perf_counter() - start):
                group.create_task(ask())
                sent += 1
            await asyncio.sleep(0.002)
    for client in idle:
        client.close()
    kept = statuses[200] / seconds / usual
    print(f"{name}: capacity {usual:,.0f}/s; offered {sent / seconds:,.0f}/s, kept {kept:.0%}")
    print(f"  {dict(statuses)}; /healthz {spread(times)}; 503 {spread(refusal_times or [0])}")
    judge_overload(f"{name} at five times capacity", kept, times)


async def many_connections(server: Running, seconds: int) -> None:
    """No client on these cores can offer five times this rate, so the connections multiply."""
    load = raw(digit_files(2000))
    await asyncio.to_thread(wrk, server.url, load, 64, 1)

    async def measure(connections: int) -> tuple[float, list[float]]:
        clients = Clients("digits", load, connections)
        run = asyncio.create_task(clients.rate(server, CONNECTING_SECONDS + seconds + 1))
        async with probing(server) as early_times:
            await asyncio.sleep(CONNECTING_SECONDS)
        before = await asyncio.to_thread(server.predictions)
        start = perf_counter()
        async with probing(server) as times:
            await asyncio.sleep(seconds)
        after = await asyncio.to_thread(server.predictions)
        rate = (after - before) / (perf_counter() - start)
        result = await run
        print(f"digits, {connections} connections: {rate:,.0f}/s, {result['failures']} failed")
        print(f"  /healthz {spread(times)}; worst {max(early_times):.0f} ms while they connect")
        return rate, times

    # The usual rate is measured on both sides, since a machine's speed drifts.
    before, _ = await measure(64)
    crowds = {connections: await measure(connections) for connections in (320, 3200)}
    after, _ = await measure(64)
    for connections, (rate, times) in crowds.items():
        kept = rate / statistics.mean([before, after])
        print(f"{connections} connections kept {kept:.0%}")
        judge_overload(f"{connections} connections", kept, times)


def floods() -> list[tuple[Clients, Clients]]:
    """Return pairs of a flood, and of the ordinary clients of another model."""
    digits = digit_files(2000)
    photo = phone_photo()

    def route(model: str) -> str:
        return f"/v1/models/{model}/predict"

    batches = forms([photo] * 32, route("photos") + "/batch", images=32)
    photo_batches = Clients("batches of 12-megapixel photos", batches, 2)
    photo_flood = Clients("12-megapixel photos", raw([photo], route("photos")), 128)
    digit_flood = Clients("digits", raw(digits, route("digits")), 3200)
    resnet_flood = Clients("web photos to ResNet-18", raw(web_photos(), route("flowers")), 512)

    other_photos = Clients("12-megapixel photos", raw([photo], route("other-photos")), 4)
    other_digits = Clients("digits", raw(digits, route("other-digits")), 64)
    resnet = Clients("web photos to ResNet-18", raw(web_photos(), route("flowers")), 16)
    return [
        (photo_batches, other_photos),
        (photo_flood, other_photos),
        (digit_flood, other_digits),
        (resnet_flood, other_digits),
        (digit_flood, resnet),
    ]


async def beside_a_flood(server: Running, flood: Clients, other: Clients, seconds: int) -> None:
    alone = await other.rate(server, seconds)
    flooding = asyncio.create_task(flood.rate(server, seconds + CONNECTING_SECONDS + 1))
    await asyncio.sleep(CONNECTING_SECONDS)
    beside = await other.rate(server, seconds)
    await flooding
    await asyncio.sleep(1)  # The flood's last requests are dropped.

    kept = beside["rate"] / alone["rate"]
    name = f"{other.name} beside {flood.connections} connections of {flood.name}"
    print(f"{name}: {alone['rate']:,.0f}/s alone, kept {kept:.0%}, {beside['refused']} refused")
    if kept < LEAST_BESIDE_A_FLOOD:
        missed.append(f"{name}: kept {kept:.0%}")


def flood_each_model(seconds: int) -> None:
    digits = artifacts_folder() / "digits"
    bundles = {
        "digits": digits,
        "other-digits": digits,
        "photos": photo_bundle(),
        "other-photos": photo_bundle(),
        "flowers": flowers_bundle(),
    }
    pairs = floods()
    with tempfile.TemporaryDirectory() as models:
        for name, bundle in bundles.items():
            Path(models, name).symlink_to(bundle.absolute())
        with on_its_own_core(models) as server:
            for flood, other in pairs:
                uvloop.run(beside_a_flood(server, flood, other, seconds))


async def until_answered(server: Running, request: bytes) -> int:
    """Send a request again whenever it is refused, and return how often it was."""
    client = Client(server.port)
    refusals = 0
    status, _ = await client.ask(request)
    while status == 503:
        refusals += 1
        await asyncio.sleep(1)
        status, _ = await client.ask(request)
    assert status == 200
    client.close()
    return refusals


async def large_answers(server: Running, allowed_megabytes: float) -> None:
    request = post(form(*digit_files(1000)), "/v1/predict/batch")
    start = perf_counter()
    refusals = await asyncio.gather(*(until_answered(server, request) for _ in range(40)))
    peak = server.peak_worker_megabytes()
    name = f"40 batches of 1,000 images to {WIDE_CLASSES:,} classes"
    print(f"{name}: all done in {perf_counter() - start:.0f} s")
    print(f"  {sum(refusals)} refusals; peak {peak:,.0f} MB, of {allowed_megabytes:,.0f} allowed")
    if peak > allowed_megabytes:
        missed.append(f"{name}: {peak:,.0f} MB")


def large_photos() -> dict[str, bytes]:
    """48 megapixels with sensor noise. Like a phone's, the JPEG is sideways and in Display P3."""
    source = Image.open(data_folder() / "formats/pillow_heif/pug.heic")
    noise = np.random.default_rng(0).integers(0, 6, (6000, 8000, 3), np.uint8)
    photo = np.minimum(np.asarray(source.resize((8000, 6000))), 250) + noise
    image = Image.fromarray(photo)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    phone = {"exif": exif, "icc_profile": source.info["icc_profile"], "quality": 95}
    return {"JPEG": encoded(image, "JPEG", **phone), "PNG": encoded(image, compress_level=1)}


async def large_uploads(server: Running, name: str, request: bytes) -> None:
    peak = 0.0
    start = perf_counter()
    async with probing(server, post(png(mnist_test()[0]))) as times:
        clients = asyncio.gather(*(until_answered(server, request) for _ in range(64)))
        while not clients.done():
            peak = max(peak, server.megabytes())
            await asyncio.sleep(0.02)
        refusals = sum(await clients)
    print(f"64 × {name}, {len(request) / 1e6:.0f} MB: all done in {perf_counter() - start:.0f} s")
    print(f"  {refusals} refusals; peak {peak:,.0f} MB; a small image meanwhile {spread(times)}")


async def limits(server: Running) -> None:
    for name, request in {
        "declared bytes": post(b"", length=10**9),
        "pixels": post(png_claiming(20_000, 20_000)),
        "pixels, with the body still to come": post(
            png_claiming(9000, 9000).ljust(200_000), length=10**8
        ),
        "files": post(form(*[b"x"] * 1100), "/v1/predict/batch", length=10**8),
        "samples": post(b"", "/v1/predict?samples=999999", length=10**8),
    }.items():
        client = Client(server.port)
        start = perf_counter()
        status, _ = await client.ask(request)
        print(f"Too many {name}: {status} in {1e3 * (perf_counter() - start):.1f} ms")
        client.close()


async def sigterm(server: Running, reconnecting: bool) -> None:
    outcomes: Counter[int | str] = Counter()
    request = post(png(mnist_test()[0]))

    async def keep_asking(client: Client) -> None:
        with suppress(ConnectionRefusedError):
            while True:
                try:
                    outcomes[(await client.ask(request))[0]] += 1
                except (ConnectionResetError, BrokenPipeError, asyncio.IncompleteReadError):
                    outcomes["lost"] += 1
                    client.close()
                if reconnecting:
                    client.close()

    asyncio.get_running_loop().call_later(2, server.process.terminate)
    await asyncio.gather(*(keep_asking(Client(server.port)) for _ in range(64)))
    print(f"SIGTERM, {'new' if reconnecting else 'kept'} connections: {dict(outcomes)}")


def main() -> None:
    parts = ["rate", "connections", "flood", "answers", "large", "limits", "sigterm"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seconds", type=int, default=10, help="for each measurement of a rate")
    parser.add_argument("--workers", default=2)
    options = parser.parse_args()
    workers = "--workers", options.workers
    raise_open_file_limit()
    gc.freeze()  # Or a probe's time could include this process's walking all that torch imported.
    if "rate" in options.only:
        requests = [post(photo) for photo in web_photos()]
        models = {"ResNet-18": flowers_bundle(), "digits": artifacts_folder() / "digits"}
        for model, bundle in models.items():
            with on_its_own_core(bundle) as server:
                name = f"{model} on web photos"
                uvloop.run(five_times_the_rate(server, name, requests, options.seconds))
    if "connections" in options.only:
        with on_its_own_core() as server:
            uvloop.run(many_connections(server, options.seconds))
    if "flood" in options.only:
        flood_each_model(options.seconds)
    if "answers" in options.only:
        with serving(wide_bundle(), "--workers", 1) as server:
            uvloop.run(large_answers(server, documented_megabytes(wide_bundle())))
    if "large" in options.only:
        files = large_photos()
        requests = {kind: post(file) for kind, file in files.items()}
        for name, request in (requests | {"chunked JPEG": chunked(files["JPEG"])}).items():
            with serving(*workers) as server:
                uvloop.run(large_uploads(server, name, request))
    if "limits" in options.only:
        with serving(*workers) as server:
            uvloop.run(limits(server))
    if "sigterm" in options.only:
        for reconnecting in (False, True):
            with serving(*workers, "--drain-seconds", 2) as server:
                uvloop.run(sigterm(server, reconnecting))
    if missed:
        sys.exit("\n".join(["Missed:", *missed]))


if __name__ == "__main__":
    main()
