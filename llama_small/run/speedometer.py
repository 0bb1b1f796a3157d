"""A run's seconds and tokens per second, over all of its attempts."""

import time


class Speedometer:
    def __init__(self, seconds: float = 0.0, timed_seconds: float = 0.0, timed_tokens: float = 0) -> None:
        self._earlier_seconds = seconds
        self._timed_seconds = timed_seconds
        self._timed_tokens = timed_tokens
        self._began = self._lap_began = time.perf_counter()
        self._first_lap_rate: float | None = None

    def lap(self, tokens: int) -> float:
        """The rate since the last lap."""
        seconds = time.perf_counter() - self._lap_began
        self.skip()
        if self._first_lap_rate is None:  # It includes compiling, so the run's rate leaves it out.
            self._first_lap_rate = tokens / seconds
        else:
            self._timed_seconds = self._timed_seconds + seconds
            self._timed_tokens = self._timed_tokens + tokens
        return tokens / seconds

    def skip(self) -> None:
        """Leave the time since the last lap out of the rate."""
        self._lap_began = time.perf_counter()

    @property
    def tokens_per_second(self) -> float:
        return self._timed_tokens / self._timed_seconds if self._timed_tokens else self._first_lap_rate or 0.0

    def totals(self) -> dict[str, float]:
        return {
            "seconds": round(self._earlier_seconds + time.perf_counter() - self._began, 3),
            "timed_seconds": self._timed_seconds,
            "timed_tokens": self._timed_tokens,
        }
