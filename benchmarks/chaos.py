"""Keep three models under load while workers are killed, and their disk is played with.

It passes if the service stays up, only requests inside a killed worker fail, every answer is right,
no count is lost, and no worker outgrows the documented figure. It needs Linux.
"""

import argparse
import asyncio
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import orjson
import psutil
import uvloop

import demur
from benchmarks.servers import Running, documented_megabytes, metric_total, running, unprivileged
from benchmarks.strain import digit_files, phone_photo, photo_bundle, wide_bundle
from benchmarks.traffic import Client, form, post
from demur.bundle.locations import artifacts_folder
from demur.bundle.store import read_bundle, write_bundle

PATIENCE_SECONDS = 60
"""A request that takes longer has failed. One may have to wait for a worker to start."""


@dataclass(frozen=True)
class Case:
    """A request, and what must come back."""

    request: bytes
    model: str | None = None
    """None for a bad image, which must get 415."""
    images: int = 1
    pmf: list[float] | None = None
    """That of the first image."""


@dataclass(frozen=True)
class Traffic:
    """Clients that each send one request after another."""

    clients: int
    cases: list[Case]
    pause: float = 0
    reconnects: bool = False


def mixed_load(bundles: dict[str, Path]) -> dict[str, Traffic]:
    """Return a load that one worker can carry alone, so that a 503 is a failure too."""
    predictors = {name: demur.load(folder) for name, folder in bundles.items()}
    digits = digit_files(250)
    photo = phone_photo()

    def case(model: str, files: list[bytes], **options: int) -> Case:
        # `digits` is served alone at first, and must stay the default when the others join it.
        path = "/v1/predict" if model == "digits" else f"/v1/models/{model}/predict"
        query = "&".join(f"{name}={value}" for name, value in options.items())
        if len(files) == 1:
            request = post(files[0], f"{path}?{query}")
        else:
            request = post(form(*files), f"{path}/batch?{query}")
        pmf = predictors[model].predict(files[0], **options)["pmf"]
        return Case(request, model, len(files), pmf)

    single_digits = [case("digits", [file]) for file in digits]
    many_samples = [case("wide", digits[:1], samples=count) for count in range(4980, 5000, 4)]
    return {
        "digits": Traffic(96, single_digits, pause=0.1),
        "digits, new connections": Traffic(4, single_digits, pause=0.02, reconnects=True),
        "bad images": Traffic(1, [Case(post(b"<html>Not found</html>"))], pause=0.05),
        "photos": Traffic(2, [case("photos", [photo])], pause=0.2),
        "batches of photos": Traffic(1, [case("photos", [photo] * 8)], pause=1),
        "large answers": Traffic(2, [case("wide", digits)], pause=2),
        "many samples": Traffic(1, many_samples, pause=2),
    }


class Disk:
    """The folder of bundles and the service's temporary folder, and what may be done to them."""

    def __init__(self, root: Path, bundles: dict[str, Path]) -> None:
        self.models = root / "models"
        self.temporary = root / "temporary"
        self.marks: dict[str, str] = {}
        """What the labels of each version of `digits` begin with."""
        self._bundles = bundles
        self._digits = replace(read_bundle(bundles["digits"]), origin=None)
        self.temporary.mkdir()
        self.models.mkdir()
        (self.models / "lost+found").mkdir(0)
        self.swap_version()

    @property
    def events(self) -> list[Callable[[], None]]:
        return [
            self.swap_version,
            self.add_half_copied_bundle,
            self.add_unreadable_bundle,
            self.add_link_to_itself,
            self.damage_served_bundle,
            self.lock_served_bundle,
            self.delete_served_bundle,
            self.clean_temporary_folder,
            self.mend,
        ]

    def swap_version(self) -> None:
        mark = f"v{len(self.marks)}"
        labels = [f"{mark} {digit}" for digit in range(10)]
        manifest = self._digits.manifest.model_copy(update={"labels": labels})
        staged = self.models.parent / "versions" / mark
        bundle = write_bundle(staged, replace(self._digits, manifest=manifest), lambda _: "")
        self.marks[bundle.manifest.version] = mark
        (self.models / ".next").symlink_to(staged)
        (self.models / ".next").replace(self.models / "digits")

    def add_half_copied_bundle(self) -> None:
        (self.models / "half").mkdir(exist_ok=True)
        shutil.copy(self._bundles["wide"] / "manifest.json", self.models / "half")

    def add_unreadable_bundle(self) -> None:
        (self.models / "private").mkdir(0, exist_ok=True)

    def add_link_to_itself(self) -> None:
        with suppress(FileExistsError):
            (self.models / "loop").symlink_to("loop")

    def damage_served_bundle(self) -> None:
        with suppress(OSError):  # It has been deleted or locked already.
            (self._some_bundle() / "head.npz").write_bytes(b"half a copy")

    def lock_served_bundle(self) -> None:
        with suppress(FileNotFoundError):
            self._some_bundle().chmod(0)

    def delete_served_bundle(self) -> None:
        self._delete(random.choice([self.models / "wide", self.models / "photos"]))

    def clean_temporary_folder(self) -> None:
        shutil.rmtree(self.temporary)
        self.temporary.mkdir()

    def mend(self) -> None:
        """Leave only the three sound bundles."""
        (self.models / "loop").unlink(missing_ok=True)
        for name in ("half", "private", "wide", "photos"):
            self._delete(self.models / name)
        for name in ("wide", "photos"):
            shutil.copytree(self._bundles[name], self.models / name)
        self.swap_version()

    def _some_bundle(self) -> Path:
        return self.models / random.choice(list(self._bundles))

    def _delete(self, folder: Path) -> None:
        if folder.exists():
            folder.chmod(0o700)
            shutil.rmtree(folder)


class Run:
    """The load, the chaos and the checks on one service."""

    def __init__(self, server: Running, disk: Disk, workers: int) -> None:
        self.answered: Counter[str] = Counter()
        self.lost: Counter[str] = Counter()
        self.events: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.peak_megabytes = 0.0
        self._server = server
        self._disk = disk
        self._workers = workers
        self._images = 0
        self._doomed_ports: set[int] = set()
        self._deadline = 0.0

    async def run(self, load: dict[str, Traffic], seconds: float) -> None:
        self._disk.mend()
        await self._wait_until_settled()
        self._deadline = time.monotonic() + seconds
        async with asyncio.TaskGroup() as group:
            for kind, traffic in load.items():
                for _ in range(traffic.clients):
                    group.create_task(self._keep_asking(kind, traffic))
            group.create_task(self._keep_killing())
            group.create_task(self._keep_meddling())
            group.create_task(self._keep_watching())
        self._disk.mend()
        await self._wait_until_settled()
        if metric_total(await self._scrape(), "demur_predictions_total") < self._images:
            self.faults["the metrics count fewer answers than were given"] += 1

    def _is_on(self) -> bool:
        return time.monotonic() < self._deadline and self._server.process.poll() is None

    async def _pause(self, seconds: float) -> None:
        await asyncio.sleep(min(seconds, self._deadline - time.monotonic()))

    async def _ask(self, client: Client, kind: str, request: bytes) -> tuple[int, bytes] | None:
        """Return the reply, or note why there was none."""
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                return await client.ask(request)
        except (OSError, asyncio.IncompleteReadError) as error:
            if client.own_port in self._doomed_ports:
                self._doomed_ports.remove(client.own_port)
                self.lost[kind] += 1
            else:
                self.faults[f"{kind}: {type(error).__name__} outside a killed worker"] += 1
            client.close()
            return None

    async def _keep_asking(self, kind: str, traffic: Traffic) -> None:
        client = Client(self._server.port)
        while self._is_on():
            case = random.choice(traffic.cases)
            reply = await self._ask(client, kind, case.request)
            if reply is not None:
                self._check(kind, case, *reply)
            if traffic.reconnects:
                client.close()
            await self._pause(random.uniform(0, 2 * traffic.pause))
        client.close()

    def _check(self, kind: str, case: Case, status: int, body: bytes) -> None:
        if status != (200 if case.model else 415):
            self.faults[f"{kind}: status {status}"] += 1
        elif case.model and not self._is_right(case, orjson.loads(body)):
            self.faults[f"{kind}: wrong answer"] += 1
        else:
            self.answered[kind] += 1
            self._images += case.images if case.model else 0

    def _is_right(self, case: Case, reply: dict) -> bool:
        answers = reply.get("results", [reply])
        if len(answers) != case.images or any("error" in answer for answer in answers):
            return False
        first = answers[0]
        if first["model"]["name"] != case.model:
            return False
        if case.model == "digits":
            mark, _ = first["class"].split()
            if mark != self._disk.marks[first["model"]["version"]]:
                return False
        return np.allclose(first["pmf"], case.pmf, rtol=1e-3, atol=1e-7)

    async def _keep_killing(self) -> None:
        """Kill a worker, which may still be starting, or now and then all of them."""
        await self._pause(5)
        while self._is_on():
            workers = self._server.workers
            if workers and random.random() < 0.75:
                workers = [random.choice(workers)]
            for worker in workers:
                with suppress(psutil.NoSuchProcess):
                    await self._kill(worker)
            await self._pause(random.uniform(2, 25))

    async def _kill(self, worker: psutil.Process) -> None:
        # Once it has stopped, the connections that it holds are exactly those that may fail.
        worker.suspend()
        while worker.status() != psutil.STATUS_STOPPED:
            await asyncio.sleep(0.001)
        connections = worker.net_connections("tcp")
        self._doomed_ports |= {held.raddr.port for held in connections if held.raddr}
        self.peak_megabytes = max(self.peak_megabytes, self._server.peak_worker_megabytes())
        worker.kill()
        self.events["kill a worker"] += 1

    async def _keep_meddling(self) -> None:
        while self._is_on():
            events = self._disk.events
            for event in random.sample(events, len(events)):
                await asyncio.to_thread(event)
                self.events[event.__name__.replace("_", " ")] += 1
                await self._pause(random.uniform(0, 3))

    async def _keep_watching(self) -> None:
        counted = 0.0
        while self._is_on():
            self.peak_megabytes = max(self.peak_megabytes, self._server.peak_worker_megabytes())
            metrics = await self._scrape()
            if metrics:
                previous = counted
                counted = metric_total(metrics, "demur_requests_total")
                if counted < previous:
                    self.faults["a counter went back"] += 1
            await self._pause(1)

    async def _scrape(self) -> str:
        client = Client(self._server.port)
        reply = await self._ask(client, "metrics", b"GET /metrics HTTP/1.1\r\n\r\n")
        client.close()
        return reply[1].decode() if reply else ""

    async def _wait_until_settled(self) -> None:
        """Wait until every worker serves the three models, with the latest version of `digits`."""
        *_, latest = self._disk.marks
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            # New connections go to the workers in turn.
            scrapes = [await self._scrape() for _ in range(self._workers)]
            if all(self._is_settled(metrics, latest) for metrics in scrapes):
                return
            await asyncio.sleep(0.5)
        self.faults["the workers did not come to serve what is on disk"] += 1

    def _is_settled(self, metrics: str, version: str) -> bool:
        return (
            metric_total(metrics, "demur_workers") == self._workers
            and metric_total(metrics, "demur_model_info") == 3
            and metric_total(metrics, "demur_bundle_rejected") == 0
            and f'version="{version}"' in metrics
        )


def report(run: Run, allowed_megabytes: float) -> None:
    for event, count in sorted(run.events.items()):
        print(f"{event:<26}{count:>9,}")
    print(f"\n{'':<26}{'answered':>9}{'lost in a killed worker':>26}")
    for kind, count in run.answered.most_common():
        print(f"{kind:<26}{count:>9,}{run.lost[kind]:>26,}")
    print(f"{'all':<26}{run.answered.total():>9,}{run.lost.total():>26,}")
    print(f"\nA worker's peak: {run.peak_megabytes:,.0f} MB, of {allowed_megabytes:,.0f} allowed")
    for fault, count in run.faults.items():
        print(f"FAULT: {fault} ({count:,} times)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    random.seed(options.seed)
    digits = artifacts_folder() / "digits"
    bundles = {"digits": digits, "wide": wide_bundle(), "photos": photo_bundle()}
    load = mixed_load(bundles)

    with tempfile.TemporaryDirectory(prefix="demur-chaos-") as root:
        disk = Disk(Path(root), bundles)
        log = Path(root) / "log"
        arguments = ["demur", "serve", str(disk.models), "--workers", str(options.workers)]
        environment = {"TMPDIR": str(disk.temporary)}
        with running(arguments, environment, unprivileged(), log) as server:
            run = Run(server, disk, options.workers)
            uvloop.run(run.run(load, options.seconds))
            if server.process.poll() is not None:
                run.faults["the service ended"] += 1
        logged = log.read_text()

    allowed_megabytes = documented_megabytes(*bundles.values())
    if run.peak_megabytes > allowed_megabytes:
        run.faults["a worker took too much memory"] += 1
    if "Traceback" in logged:
        run.faults["the log has a traceback"] += 1
    report(run, allowed_megabytes)
    if run.faults:
        sys.exit(f"Failed. The end of the service's log:\n{logged[-3000:]}")


if __name__ == "__main__":
    main()
