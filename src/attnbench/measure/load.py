"""When the card was busy, and how long it must rest before it is timed again.

A card can cap its mean power over a second with sudden dips in its clock, which would hit one block and not the next.
"""

import collections

_WINDOW_MS = 1000.0


class RecentLoad:
    def __init__(self) -> None:
        self._spans_ms: collections.deque[tuple[float, float]] = collections.deque()

    def add(self, began_s: float, ended_s: float) -> None:
        self._spans_ms.appendleft((1000 * began_s, 1000 * ended_s))
        while self._spans_ms[-1][1] < 1000 * ended_s - _WINDOW_MS:
            self._spans_ms.pop()

    def rest_ms(self, now_s: float, turn_ms: float, busy_share: float) -> float:
        """The least wait after which a turn this long leaves the card busy for at most that share of a second."""
        allowed_ms = busy_share * _WINDOW_MS - turn_ms
        for began_ms, ended_ms in self._spans_ms:
            if ended_ms - began_ms > allowed_ms:
                return max(0.0, ended_ms - allowed_ms + _WINDOW_MS - turn_ms - 1000 * now_s)
            allowed_ms -= ended_ms - began_ms
        return 0.0
