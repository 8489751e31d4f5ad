"""A worker process: load the bundles, report to the supervisor, serve the connections it sends."""

import gc
import signal
import socket
from contextlib import nullcontext
from functools import partial

import torch

from demur.errors import DemurError
from demur.server.http.app import Application
from demur.server.inference.repository import ModelRepository
from demur.server.process.channel import Assignment, StartupReport
from demur.server.process.uvicorn_server import WorkerServer
from demur.server.prometheus import keep_values_in_slot
from demur.system.hardware import usable_cores
from demur.system.logs import log_to_stderr
from demur.system.spelling import command_line_spelling

_GC_THRESHOLD = 20_000


def run_worker(assignment: Assignment) -> None:
    """Serve until a signal arrives or the supervisor goes away."""
    settings = assignment.settings
    channel = socket.socket(fileno=assignment.channel_descriptor)
    log_to_stderr(settings.log_format)
    keep_values_in_slot(assignment.slot)
    # The sampling is too small to share out, and torch's idle threads spin.
    torch.set_num_threads(1)

    try:
        app = _load(assignment)
    except DemurError as error:
        channel.sendall(StartupReport(error=str(error)).to_line())
        return

    # Otherwise every full collection walks all that torch imported, for tens of milliseconds.
    gc.freeze()
    # Otherwise a long queue would be walked again and again.
    gc.set_threshold(_GC_THRESHOLD)

    # The report waits until signals are handled, since the supervisor may then send one.
    report = StartupReport(models=_describe_models(app.repository))
    server = WorkerServer(
        app,
        channel,
        settings.drain_seconds,
        on_ready=partial(channel.sendall, report.to_line()),
        on_stop=app.probes.start_draining,
    )
    server.run()


def _load(assignment: Assignment) -> Application:
    threads = max(1, usable_cores() // assignment.settings.workers)
    # Only loading speaks to whoever started the service. An HTTP client has no flags to give.
    spelling = command_line_spelling() if assignment.on_command_line else nullcontext()
    with spelling:
        return Application(assignment.settings, threads)


def _describe_models(repository: ModelRepository) -> list[str]:
    descriptions = []
    for name, served_model in repository.models.items():
        predictor = served_model.predictor
        descriptions.append(f"{name} {predictor.manifest.version}: {predictor.hardware}")
    return descriptions


if __name__ == "__main__":
    # uvicorn raises the signal again once it has stopped; as KeyboardInterrupt it would be noisy.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    run_worker(Assignment.from_environment())
