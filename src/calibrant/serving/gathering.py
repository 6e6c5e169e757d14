"""Answering together the requests that are waiting anyway. None is kept waiting for another."""

import asyncio
from collections import defaultdict
from collections.abc import Hashable

from .answering import Answer, Answerer, Checked


class Gatherer:
    """For one event loop."""

    def __init__(self, answerer: Answerer) -> None:
        self._answerer = answerer
        self._waiting = defaultdict[Hashable, list[tuple[Checked, asyncio.Future[Answer]]]](list)

    def answer(self, request: Checked) -> asyncio.Future[Answer]:
        """It is ready once the loop has read whatever other requests have come."""
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._answer_all)
        self._waiting[request.kind].append((request, future := loop.create_future()))
        return future

    def _answer_all(self) -> None:
        while self._waiting:
            pairs = [pair for pair in self._waiting.popitem()[1] if not pair[1].cancelled()]
            try:
                answers = self._answerer.answer([request for request, _ in pairs]) if pairs else []
            except Exception as error:
                for _, future in pairs:
                    future.set_exception(error)
            else:
                for (_, future), answer in zip(pairs, answers, strict=True):
                    future.set_result(answer)
