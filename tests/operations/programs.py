"""Other people's servers, on loopback, for the length of a test."""

import json
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import ThreadingHTTPServer
from pathlib import Path

import httpx
import yaml

from tests.serving import free_port, wait_until

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "docker"


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def answers(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False, verify=False).status_code == 200


@contextmanager
def started(command, ready_url, **popen):
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, **popen) as process:
        try:
            wait_until(lambda: answers(ready_url))
            yield
        finally:
            process.terminate()


@contextmanager
def stand_in(handler):
    """Python's own HTTP server, in place of a web site or a replica. Yields its port."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def nginx(folder, replica_ports, changes=None):
    """With the shipped configuration, but for the ports and `changes`. Yields its port."""
    site = (DOCKER / "nginx.conf").read_text()
    for old, new in (changes or {}).items():
        assert old in site
        site = site.replace(old, new)
    front = free_port()
    for usual, port in enumerate([front, *replica_ports], 8000):
        site = site.replace(f"127.0.0.1:{usual}", f"127.0.0.1:{port}")
    folders = "".join(
        f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    main = "daemon off; pid pid; error_log error.log warn; events {}"
    (folder / "nginx.conf").write_text(f"{main} http {{ access_log off; {folders} {site} }}")
    with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            wait_until(lambda: is_listening(front))
            yield front
        finally:
            process.terminate()


class Prometheus:
    def __init__(self, url):
        self._url = url

    def query(self, expression):
        reply = httpx.post(
            f"{self._url}/api/v1/query", data={"query": expression}, trust_env=False, verify=False
        )
        return [(row["metric"], float(row["value"][1])) for row in reply.json()["data"]["result"]]

    def value(self, expression):
        return sum(value for _, value in self.query(expression))

    def catch_up(self):
        """Wait for a scrape from after now, and then for the rules to have seen it."""
        for series in ("up", "demur:unusual_images"):
            now = time.time() + 0.3
            wait_until(lambda s=series, t=now: self.value(f"min(timestamp({s}))") > t)


@contextmanager
def prometheus(servers, folder):
    """With the shipped configuration and rules; only the targets and the pace differ."""
    config = yaml.safe_load((DOCKER / "prometheus/prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config["rule_files"] = [str(DOCKER / "prometheus" / name) for name in config["rule_files"]]
    targets = [server.url.removeprefix("http://") for server in servers]
    config["scrape_configs"][0]["static_configs"][0]["targets"] = targets
    (folder / "prometheus.yml").write_text(json.dumps(config))
    shutil.copy(DOCKER / "prometheus/api-key", folder)
    address = f"127.0.0.1:{free_port()}"
    options = {"config.file": folder / "prometheus.yml", "storage.tsdb.path": folder / "tsdb"}
    options["web.listen-address"] = address
    command = ["prometheus", *(f"--{name}={value}" for name, value in options.items())]
    with started(command, f"http://{address}/-/ready"):
        running = Prometheus(f"http://{address}")
        wait_until(lambda: running.value("up") == len(servers))
        yield running
