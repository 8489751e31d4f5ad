"""A worker process: load the bundles, report to the supervisor, serve the connections it sends."""

import gc
import signal
import socket
import sys
from contextlib import nullcontext
from functools import partial

import torch

from demur.errors import DemurError
from demur.server.http.app import Application
from demur.server.inference.loading import Peers
from demur.server.inference.repository import ModelRepository
from demur.server.inference.snapshots import SnapshotChannel
from demur.server.metrics import Metrics
from demur.server.process.channel import Assignment, StartupReport
from demur.server.process.uvicorn_server import WorkerServer
from demur.server.prometheus import keep_values_in
from demur.server.series_table import SeriesTable
from demur.system.hardware import usable_cores
from demur.system.logs import log_to_stderr
from demur.system.spelling import command_line_spelling

_GC_THRESHOLD = 20_000


def run_worker(assignment: Assignment) -> int:
    """Serve until a signal arrives, the supervisor goes away or the device fails for good.

    Returns:
        The process's exit status.
    """
    settings = assignment.settings
    channel = socket.socket(fileno=assignment.channel_descriptor)
    log_to_stderr(settings.log_format)
    tables = [SeriesTable(descriptor) for descriptor in assignment.table_descriptors]
    keep_values_in(tables[assignment.slot])
    metrics = Metrics(tables)
    # The sampling is too small to share out, and torch's idle threads spin.
    torch.set_num_threads(1)

    try:
        app = _load(assignment, metrics)
    except DemurError as error:
        channel.sendall(StartupReport(error=str(error)).to_line())
        return 1
    if assignment.is_replacement:
        metrics.replacements.inc()

    # Otherwise every full collection walks all that torch imported, for tens of milliseconds.
    gc.freeze()
    # Otherwise a long queue would be walked again and again.
    gc.set_threshold(_GC_THRESHOLD)

    # The report waits until signals are handled, since the supervisor may then send one.
    report = StartupReport(_describe_models(app.repository), app.repository.default_name)
    server = WorkerServer(
        app,
        channel,
        settings.drain_seconds,
        on_ready=partial(channel.sendall, report.to_line()),
        on_stop=app.probes.start_draining,
        device_health=app.device_health,
    )
    server.run()
    return 1 if app.device_health.is_failing else 0


def _load(assignment: Assignment, metrics: Metrics) -> Application:
    threads = max(1, usable_cores() // assignment.settings.workers)
    snapshots = SnapshotChannel(socket.socket(fileno=assignment.snapshots_descriptor))
    peers = Peers(snapshots, are_serving=assignment.is_replacement)
    # Only loading speaks to whoever started the service. An HTTP client has no flags to give.
    spelling = command_line_spelling() if assignment.on_command_line else nullcontext()
    with spelling:
        return Application(assignment.settings, threads, metrics, peers)


def _describe_models(repository: ModelRepository) -> list[str]:
    descriptions = []
    for name, served_model in repository.models.items():
        predictor = served_model.predictor
        descriptions.append(f"{name} {predictor.manifest.version}: {predictor.hardware}")
    return descriptions


if __name__ == "__main__":
    # uvicorn raises the signal again once it has stopped; as KeyboardInterrupt it would be noisy.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(run_worker(Assignment.from_environment()))
