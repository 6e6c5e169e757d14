"""Running a function over many items in order, in this process or on a Dask cluster."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any, TypeVar

from ...core.errors import CalibrantError, ConfigError, thread_warnings, warn
from .packages import require

Item = TypeVar("Item")
Result = TypeVar("Result")

_TIMEOUT_SECONDS = 30
_ITEMS_PER_THREAD = 2  # one running, and one ready to follow it


def map_ordered(
    function: Callable[[Item], Result], items: Iterable[Item], scheduler: str | None = None
) -> Iterator[Result]:
    """Yield `function(item)` for each item in turn, reading only a few items ahead.

    With a Dask scheduler's address the calls run on its workers, and those of a lost worker
    run again on another. `function` must then be importable there, and safe to repeat.

    >>> list(map_ordered(abs, [-1, 2, -3]))
    [1, 2, 3]
    """
    if scheduler is None:
        yield from map(function, items)
        return
    with _connected(scheduler) as client:
        in_flight: deque[Any] = deque()
        for item in items:
            in_flight.append(client.submit(function, item, pure=False))
            while len(in_flight) >= _capacity(client):
                yield in_flight.popleft().result()
        while in_flight:
            yield in_flight.popleft().result()


def map_with_warnings(
    function: Callable[[Item], Result], items: Iterable[Item], scheduler: str | None = None
) -> Iterator[Result]:
    """As `map_ordered`, but each warning is given once and here, not in a worker's log."""
    given: set[str] = set()
    for result, messages in map_ordered(partial(_with_warnings, function), items, scheduler):
        for message in messages:
            if message not in given:
                given.add(message)
                warn(message)
        yield result


def _with_warnings(function: Callable[[Item], Result], item: Item) -> tuple[Result, list[str]]:
    with thread_warnings() as messages:
        return function(item), messages


def worker_number(group: str) -> int:
    """The calling Dask worker's number, from 0, among the live workers that name this group.

    The scheduler keeps the numbers. So a worker keeps its own while others come and go, and one
    that replaces a lost worker takes the number that was freed.
    """
    import distributed

    own, client = distributed.get_worker().address, distributed.get_client()
    key = f"calibrant workers of {group}"
    with distributed.Lock(key):
        live = client.nthreads()
        numbers = {at: number for at, number in client.get_metadata(key, {}).items() if at in live}
        numbers.setdefault(own, next(free for free in count() if free not in numbers.values()))
        client.set_metadata(key, numbers)
    return int(numbers[own])


def _capacity(client: Any) -> int:
    """How many items to keep in flight. Workers come and go, so this is asked each time."""
    return _ITEMS_PER_THREAD * max(1, sum(client.nthreads().values()))


@contextmanager
def _connected(scheduler: str) -> Iterator[Any]:
    require("dask", "distributed")
    import dask.config
    import distributed

    try:
        client = distributed.Client(scheduler, timeout=_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"No Dask scheduler answers at {scheduler} ({error}). Start one there, or set "
            "compute.scheduler to null to run on this machine."
        ) from error
    # Items travel inside their tasks, since the scheduler cannot resend scattered data.
    large_tasks = {"distributed.admin.large-graph-warning-threshold": "4GB"}
    with client, dask.config.set(large_tasks):
        _wait_for_a_worker(client, scheduler)
        try:
            yield client
        except distributed.KilledWorker as error:
            raise CalibrantError(
                "Several Dask workers died on the same piece of work, perhaps for lack of "
                "memory. See their logs, and give them more memory or lower compute.shard_rows."
            ) from error


def _wait_for_a_worker(client: Any, scheduler: str) -> None:
    try:
        client.wait_for_workers(1, timeout=_TIMEOUT_SECONDS)
    except TimeoutError as error:
        raise ConfigError(
            f"The Dask scheduler at {scheduler} has no workers. "
            f"Start one with: dask worker {scheduler}"
        ) from error
