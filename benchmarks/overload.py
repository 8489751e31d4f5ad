"""Too many requests, too large ones, ones past a limit, and SIGTERM under load."""

import argparse
import asyncio
import itertools
import os
import resource
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from time import perf_counter

import numpy as np
import uvloop
from PIL import ExifTags, Image

from benchmarks.datasets import data_folder, flowers_bundle, mnist_test, png
from benchmarks.files import encoded, png_claiming
from benchmarks.servers import Running, serving
from benchmarks.traffic import HEALTH, Client, chunked, form, post, raw, wrk
from demur.datasets.walking import image_files

SECONDS = 10


@asynccontextmanager
async def probing(server: Running, request: bytes = HEALTH) -> AsyncIterator[list[float]]:
    """Milliseconds to answer a request on a new connection, twenty times a second."""
    times: list[float] = []

    async def probe() -> None:
        while True:
            client, start = Client(server.port), perf_counter()
            assert (await client.ask(request))[0] == 200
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
    first, *others = cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {first})
    with serving(*arguments) as server:
        os.sched_setaffinity(0, others)
        yield server
    os.sched_setaffinity(0, cores)


def spread(times: list[float]) -> str:
    return "median {:.0f}, p99 {:.0f}, worst {:.0f} ms".format(*np.percentile(times, [50, 99, 100]))


async def capacity(server: Running, requests: list[bytes]) -> float:
    supply, answered, end = itertools.cycle(requests), 0, perf_counter() + SECONDS

    async def keep_asking(client: Client) -> None:
        nonlocal answered
        while perf_counter() < end:
            status, _ = await client.ask(next(supply))
            answered += status == 200 and perf_counter() < end
        client.close()

    await asyncio.gather(*(keep_asking(Client(server.port)) for _ in range(32)))
    return answered / SECONDS


async def five_times_the_rate(server: Running, name: str, requests: list[bytes]) -> None:
    """Requests are sent by the clock, whether or not earlier ones have been answered."""
    usual, idle, supply = await capacity(server, requests), [], itertools.cycle(requests)
    statuses, refusals, sent, start = Counter(), [], 0, perf_counter()

    async def ask() -> None:
        client, begun = idle.pop() if idle else Client(server.port), perf_counter()
        status, _ = await client.ask(next(supply))
        statuses[status] += perf_counter() < start + SECONDS
        refusals.extend([1e3 * (perf_counter() - begun)] * (status == 503))
        idle.append(client)

    async with asyncio.TaskGroup() as group, probing(server) as times:
        while (elapsed := perf_counter() - start) < SECONDS:
            while sent < 5 * usual * elapsed:
                group.create_task(ask())
                sent += 1
            await asyncio.sleep(0.002)
    for client in idle:
        client.close()
    kept = statuses[200] / SECONDS / usual
    print(f"{name}: capacity {usual:,.0f}/s; offered {sent / SECONDS:,.0f}/s, kept {kept:.0%}")
    print(f"  {dict(statuses)}; /healthz {spread(times)}; 503 {spread(refusals or [0])}")


async def many_connections(server: Running) -> None:
    """No client on these cores can offer five times this rate, so the connections multiply."""
    load, usual = raw(list(map(png, mnist_test()))), None
    for connections in (64, 320, 3200):
        async with probing(server) as times:
            run = await asyncio.to_thread(wrk, server.url, load, connections, SECONDS)
        usual = usual or run["rate"]
        print(f"digits, {connections} connections: {run['rate']:,.0f}/s, ", end="")
        print(f"kept {run['rate'] / usual:.0%}, {run['refused']} refused; /healthz {spread(times)}")


def large_photos() -> dict[str, bytes]:
    """48 megapixels with sensor noise. Like a phone's, the JPEG is sideways and in Display P3."""
    source = Image.open(data_folder() / "formats/pillow_heif/pug.heic")
    noise = np.random.default_rng(0).integers(0, 6, (6000, 8000, 3), np.uint8)
    photo = np.minimum(np.asarray(source.resize((8000, 6000))), 250) + noise
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    phone = {"exif": exif, "icc_profile": source.info["icc_profile"], "quality": 95}
    return {"JPEG": encoded(photo, "JPEG", **phone), "PNG": encoded(photo, compress_level=1)}


async def large_uploads(server: Running, name: str, request: bytes) -> None:
    refusals, peak, start = 0, 0.0, perf_counter()

    async def until_answered(client: Client) -> None:
        nonlocal refusals
        while (status := (await client.ask(request))[0]) == 503:
            refusals += 1
            await asyncio.sleep(1)
        assert status == 200
        client.close()

    async with probing(server, post(png(mnist_test()[0]))) as times:
        clients = asyncio.gather(*(until_answered(Client(server.port)) for _ in range(64)))
        while not clients.done():
            peak = max(peak, server.megabytes())
            await asyncio.sleep(0.02)
        await clients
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
        client, start = Client(server.port), perf_counter()
        status, _ = await client.ask(request)
        print(f"Too many {name}: {status} in {1e3 * (perf_counter() - start):.1f} ms")
        client.close()


async def sigterm(server: Running, reconnecting: bool) -> None:
    outcomes, request = Counter(), post(png(mnist_test()[0]))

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
    parts = ["rate", "large", "limits", "sigterm"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--workers", default=2)
    options = parser.parse_args()
    workers = "--workers", options.workers
    resource.setrlimit(resource.RLIMIT_NOFILE, (16_384, 16_384))
    if "rate" in options.only:
        photos = [post(file.read_bytes()) for file in image_files(data_folder() / "flowers")]
        with on_its_own_core(flowers_bundle()) as server:
            uvloop.run(five_times_the_rate(server, "ResNet-18 on web photos", photos))
        with on_its_own_core() as server:
            uvloop.run(five_times_the_rate(server, "digits on web photos", photos))
            uvloop.run(many_connections(server))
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


if __name__ == "__main__":
    main()
