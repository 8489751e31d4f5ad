"""Servers under test, on loopback."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass

import httpx
import psutil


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

    def megabytes(self) -> float:
        """Resident, in all of its processes. Pages that they share count in each."""
        return sum(process.memory_info().rss for process in self.processes) / 1e6


@contextmanager
def running(arguments: list[str], environment: dict[str, str]) -> Iterator[Running]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, "-m", *arguments, "--port", str(port)]
    with subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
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
    return running(["demur", "serve", "--drain-seconds", "0", *map(str, arguments)], {})
