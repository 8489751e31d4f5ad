"""Servers under test, on loopback."""

import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from demur.server.settings import Settings

_BASE_MEGABYTES = 600
"""What docs/serving.md says that a worker takes beside its models and `--memory-mib`."""


@dataclass(frozen=True)
class Running:
    process: subprocess.Popen
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def workers(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children(recursive=True)

    @property
    def processes(self) -> list[psutil.Process]:
        return [psutil.Process(self.process.pid), *self.workers]

    def predictions(self) -> float:
        """How many images it has answered."""
        metrics = httpx.get(f"{self.url}/metrics", trust_env=False, verify=False).text
        return metric_total(metrics, "demur_predictions_total")

    def megabytes(self) -> float:
        """Resident, in all of its processes. Pages that they share count in each."""
        return sum(process.memory_info().rss for process in self.processes) / 1e6

    def peak_worker_megabytes(self) -> float:
        """The most that any of the present workers has ever had resident."""
        peaks = [0]
        for worker in self.workers:
            with suppress(OSError):  # It has just ended.
                status = Path(f"/proc/{worker.pid}/status").read_text()
                peaks += map(int, re.findall(r"VmHWM:\s*(\d+) kB", status))
        return max(peaks) * 1024 / 1e6


def metric_total(metrics: str, name: str) -> float:
    """Return the sum of a metric's series in a scrape."""
    values = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", metrics, re.MULTILINE)
    return sum(map(float, values))


def documented_megabytes(*bundles: Path) -> float:
    """Return the most memory that a worker with the default settings should take."""
    model_bytes = sum(file.stat().st_size for bundle in bundles for file in bundle.iterdir())
    return _BASE_MEGABYTES + (model_bytes + Settings().memory_mib * 2**20) / 1e6


def unprivileged() -> list[str]:
    """Return what to put before a command so that files' permissions apply to it, even as root."""
    if os.getuid() != 0:
        return []
    return ["setpriv", "--inh-caps=-all", "--bounding-set=-dac_override,-dac_read_search"]


@contextmanager
def running(
    arguments: list[str],
    environment: dict[str, str],
    wrapper: Sequence[str] = (),
    log: Path = Path(os.devnull),
) -> Iterator[Running]:
    """Run a Python module that serves HTTP on a free port, until the block ends.

    Args:
        arguments: The module and its arguments, without `--port`.
        environment: Variables to add.
        wrapper: A command that runs the one after it.
        log: Where the server's output goes.
    """
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [*wrapper, sys.executable, "-m", *arguments, "--port", str(port)]
    variables = os.environ | environment
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=variables, stdout=output, stderr=output) as process,
    ):
        server = Running(process, port)
        try:
            for _ in range(600):
                with suppress(httpx.TransportError):
                    httpx.get(f"{server.url}/docs", trust_env=False)
                    break
                if process.poll() is not None:
                    sys.exit(f"This server did not start: {' '.join(command)}")
                time.sleep(0.1)
            yield server
        finally:
            workers = server.workers if process.poll() is None else []
            process.terminate()
            for orphan in psutil.wait_procs(workers, timeout=3)[1]:
                orphan.kill()


def serving(*arguments: object) -> AbstractContextManager[Running]:
    return running(["demur", "serve", *map(str, arguments)], {"DEMUR_DRAIN_SECONDS": "0"})
