from collections.abc import Callable, Sequence

class Abandoned(RuntimeError): ...
class Outdated(RuntimeError): ...
class PeerMessage(RuntimeError): ...

def inbox_bytes(size: int, slice_bytes: int, /) -> int: ...

class Route:
    tokens: int
    rows_received: int
    bytes_sent: int
    def unpack(self, parts: Sequence[int], /) -> None: ...

class Channel:
    is_broken: bool
    def __init__(
        self,
        inboxes: Sequence[int],
        rank: int,
        slice_bytes: int,
        spin_seconds: float,
        watch: Callable[[list[int], float], None],
        /,
    ) -> None: ...
    def gather(self, data: bytes, /) -> list[bytes]: ...
    def dispatch(
        self,
        parts: Sequence[tuple[int, int]],
        slot_ids: int,
        tokens: int,
        k: int,
        slots_per_rank: int,
        ep_size: int,
        /,
    ) -> Route: ...
    def combine(
        self, route: Route, hidden: int, rows: int, element: int, sums: int, sum_element: int, /
    ) -> int: ...
    def all_reduce(self, values: int, count: int, element: int, /) -> None: ...
