"""What all the models of one worker share."""

from demur.server.inference.budget import Budget
from demur.server.inference.decoders import Decoders
from demur.server.inference.health import DeviceHealth
from demur.server.inference.refusals import RefusalBrake
from demur.server.metrics import Metrics
from demur.server.settings import Settings

# The shares of `memory_mib`.
_BODIES_SHARE = 0.3
_WORKING_SHARE = 0.55
_ANSWERS_SHARE = 0.15
_BACKLOG_BUDGETS = 10


class Resources:
    """A worker's threads, memory, device and metrics.

    A request holds its body, then its answers, then working memory, and never waits for them in
    another order. So the three cannot deadlock.

    Args:
        settings: The service's settings.
        threads: How many cores this worker may use.
        metrics: The worker's metrics.

    Attributes:
        body_bytes: What request bodies may hold.
        answer_memory: For large answers, until they have been sent.
        working_memory: For decoding a large image, and for a batch with many samples.
    """

    def __init__(self, settings: Settings, threads: int, metrics: Metrics) -> None:
        memory = settings.memory_mib * 2**20
        self.settings = settings
        self.threads = threads
        self.metrics = metrics
        self.body_bytes = int(_BODIES_SHARE * memory)
        self.answer_memory = _budget(int(_ANSWERS_SHARE * memory))
        self.working_memory = _budget(int(_WORKING_SHARE * memory))
        self.decoders = Decoders(threads, self.working_memory)
        self.device_health = DeviceHealth()
        self.refusal_brake = RefusalBrake()


def _budget(capacity: int) -> Budget:
    return Budget(capacity, backlog=_BACKLOG_BUDGETS * capacity)
