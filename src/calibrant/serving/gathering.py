"""Answering together the requests that are waiting anyway. None is kept waiting for another."""

import asyncio
from collections import defaultdict
from collections.abc import Hashable

from .answering import Answer, Answerer, Checked

Waiting = tuple[Checked, asyncio.Future[Answer]]


class Gatherer:
    """For one event loop."""

    def __init__(self, answerer: Answerer) -> None:
        self._answerer = answerer
        self._waiting = defaultdict[Hashable, list[Waiting]](list)

    def answer(self, request: Checked) -> asyncio.Future[Answer]:
        """It is ready once the loop has read whatever other requests have come."""
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._answer_all)
        self._waiting[request.kind].append((request, future := loop.create_future()))
        return future

    def _answer_all(self) -> None:
        while self._waiting:
            if waiting := [one for one in self._waiting.popitem()[1] if not one[1].cancelled()]:
                self._settle(waiting)

    def _settle(self, waiting: list[Waiting]) -> None:
        try:
            answers = self._answerer.answer([request for request, _ in waiting])
        except Exception as error:
            if len(waiting) == 1:
                waiting[0][1].set_exception(error)
            else:  # so that one caller's fault is not another's
                for one in waiting:
                    self._settle([one])
        else:
            for (_, future), answer in zip(waiting, answers, strict=True):
                future.set_result(answer)
