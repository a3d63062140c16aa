import time

from torch_xla.utils.utils import getenv_as


class RateTracker:
    """Items a second: smoothed over the calls of `rate`, or since the start."""

    def __init__(self, smooth_factor: float | None = None) -> None:
        default = getenv_as("RATE_TRACKER_SMOOTHING", float, 0.4)
        self._inertia: float = default if smooth_factor is None else smooth_factor
        self._start = self._last_time = time.monotonic()
        self._total = self._last_total = 0.0
        self._rate: float | None = None

    def add(self, count: float) -> None:
        self._total += count

    def rate(self) -> float:
        if (now := time.monotonic()) > self._last_time:
            latest = (self._total - self._last_total) / (now - self._last_time)
            before = latest if self._rate is None else self._rate
            self._rate = latest + self._inertia * (before - latest)
            self._last_time, self._last_total = now, self._total
        return self._rate or 0.0

    def global_rate(self) -> float:
        seconds = time.monotonic() - self._start
        return self._total / seconds if seconds > 0 else 0.0
