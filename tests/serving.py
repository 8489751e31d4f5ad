"""A real `demur serve` process on a free port."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPResponse
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

# Root reads any folder, unless it gives up these capabilities.
_WITHOUT_OVERRIDE = ("setpriv", "--inh-caps=-all", "--bounding-set=-dac_override,-dac_read_search")
UNPRIVILEGED = (*(_WITHOUT_OVERRIDE if os.getuid() == 0 else ()), sys.executable, "-m", "demur")
"""The command, in a process that the permissions of files apply to."""


class Server:
    def __init__(self, *arguments, command=(sys.executable, "-m", "demur"), **popen):
        for option, default in (("--port", 0), ("--workers", 1)):
            if option not in arguments:
                arguments += (option, default)
        self.process = subprocess.Popen(
            [*command, "serve", *map(str, arguments)],
            stderr=subprocess.PIPE,
            text=True,
            **popen,
        )
        self._lines = []
        for line in self.process.stderr:
            self._lines.append(line)
            if ready := re.search(r"Ready on (\S+)", line):
                self.url = ready[1]
                break
        else:
            raise AssertionError(f"The server ended with {self.process.wait()}:\n{self.log}")
        self.http = self.connection()
        self._reader = threading.Thread(target=self._keep_reading)
        self._reader.start()

    def _keep_reading(self):
        with self.process.stderr as lines:
            for line in lines:
                self._lines.append(line)

    @property
    def log(self):
        return "".join(self._lines)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.send_signal(signal.SIGINT)
        self.process.wait(40)
        self._reader.join(40)
        assert "Traceback" not in self.log, self.log

    def connection(self):
        return httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=False)

    def send(self, start):
        """A connection on which some raw bytes have been sent."""
        connection = socket.create_connection(("127.0.0.1", self.http.base_url.port), 30)
        connection.sendall(start)
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def has_connections_to_accept(self):
        """Whether the listening socket's backlog holds any."""
        for line in Path("/proc/net/tcp").read_text().splitlines()[1:]:
            _, address, _, state, queues, *_ = line.split()
            if address.endswith(f":{self.http.base_url.port:04X}") and state == "0A":
                return int(queues.split(":")[1], 16) > 0
        return False

    def workers(self):
        pid = self.process.pid
        return sorted(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def head(length, path="/v1/predict"):
    framing = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
    return f"POST {path} HTTP/1.1\r\n{framing}\r\n\r\n".encode()


def batch_request(file, count, path="/v1/predict/batch"):
    form = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n%s\r\n' % file * count
    return head(len(form) + 5, path) + form + b"--b--"


def reply(connection):
    """The status and the JSON of the next response."""
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.loads(response.read())


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.02)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


@contextmanager
def under_load(url, file, clients=4, most=100_000):
    """Post until the block ends. Yields the answers so far; any failure is raised at the end."""
    answers, stop = [], threading.Event()

    def keep_asking():
        with httpx.Client(timeout=60, trust_env=False, verify=False) as http:
            while not stop.is_set() and len(answers) < most:
                answers.append(http.post(url, content=file).raise_for_status().json())

    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(keep_asking) for _ in range(clients)]
        try:
            yield answers
        finally:
            stop.set()
            for future in futures:
                future.result()
