"""Time a backbone, to choose between networks."""

import time

import numpy as np
import torch

from demur.export.backbone.feature_graph import FeatureGraph
from demur.images.streaming import batch_size
from demur.runtime.backbone import Backbone
from demur.runtime.engine import Engine

_RUNS = 3


def milliseconds_an_image(backbone: FeatureGraph, device: torch.device) -> float:
    """Return what one image costs a worker of the service, on this machine."""
    loaded = Backbone(backbone.graph, backbone.layout, Engine(device, threads=1))
    preprocessing = backbone.preprocessing
    # Only tiny images gain much from a batch.
    count = batch_size(preprocessing) if preprocessing.tiny else 1
    images = np.zeros((count, *preprocessing.shape), np.uint8)
    # The thread's own clock stands still while other programs have the core.
    clock = time.thread_time if device.type == "cpu" else time.perf_counter

    seconds = []
    for _ in range(_RUNS):
        started = clock()
        loaded.run(images)
        seconds.append(clock() - started)
    return 1000 * min(seconds) / count
