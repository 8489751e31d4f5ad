"""Notice a device that keeps failing. After most CUDA errors, only a new process can use it."""

import logging

from demur.errors import DeviceError

_FAILURES_IN_A_ROW = 3

log = logging.getLogger("demur")


class DeviceHealth:
    """The outcomes of a worker's latest batches, of whichever model. Any thread may record one."""

    def __init__(self) -> None:
        self._failures = 0

    @property
    def is_failing(self) -> bool:
        """Whether the device has failed so many batches in a row that no one batch is to blame."""
        return self._failures >= _FAILURES_IN_A_ROW

    def record_success(self) -> None:
        """Note that a batch ran."""
        self._failures = 0

    def record_failure(self, error: DeviceError) -> None:
        """Note that the device failed a batch."""
        if not self.is_failing:
            log.error("A batch failed. %s", error)
        self._failures += 1
