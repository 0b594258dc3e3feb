"""Which jobs run and which wait, so that their caches and the kept prefixes fit one limit."""

import bisect
import sys

import torch

from .conversation import Conversation
from .footprint import Footprint
from .job import Job
from .prefixes import Prefixes
from .protocols import Plan

_HEADROOM = 128  # tokens that a job must have room for when it starts, lest it be set aside at once
_WORTH_WAITING = 16  # tokens


class Roster:
    def __init__(
        self, plan: Plan, prefixes: Prefixes, max_bytes: int | None, most_running: int
    ) -> None:
        self.running: list[Job] = []  # the earliest first
        self.waiting: list[Job] = []
        self._plan, self._prefixes, self._most_running = plan, prefixes, most_running
        self._surplus: dict[Job, int] = {}  # bytes that came with a prefix, such as snapshots
        self._awaited: dict[Job, tuple[Conversation, int]] = {}  # another's prompt, and how much
        self._max_bytes, self.longest = max_bytes or 0, sys.maxsize
        self._footprint: Footprint | None = None
        if max_bytes is not None:
            with torch.no_grad():
                self._footprint = Footprint(plan, prefixes.cold([], plan).cache)
            self.longest = bisect.bisect_right(range(1, 1 << 31), max_bytes, key=self._footprint)

    def update(self) -> None:
        """Before a step."""
        while (free := self._free()) < 0:
            self.set_aside(next(job for job in reversed(self.running) if self._is_repeatable(job)))
        for job in list(self.waiting):
            if len(self.running) >= self._most_running or self._size(job, _HEADROOM) > free:
                break
            if not self._awaits_another(job):
                try:
                    self._start(job, free)
                except Exception as error:  # such as no memory for a copy
                    job.fail(error)
                free = self._free()
        if self._footprint:
            self._prefixes.shrink(free)

    def leave(self, job: Job) -> None:
        """Hands its turn to the prefix cache."""
        self._surplus.pop(job, None)
        self._awaited.pop(job, None)
        if job in self.waiting:
            self.waiting.remove(job)
        elif job in self.running:
            self.running.remove(job)
            self._prefixes.end(job.turn, self._plan)
            del job.turn
        if self._footprint:
            self._prefixes.shrink(self._free())

    def set_aside(self, job: Job) -> None:
        """It will compute again what the prefix cache does not keep, and get the same bits."""
        self.leave(job)
        self.waiting.insert(0, job)

    def _is_repeatable(self, job: Job) -> bool:
        return job.most_length <= self._plan.repeatable_length

    def _size(self, job: Job, ahead: int = 0) -> int:
        """One that cannot be set aside counts at its longest."""
        if not self._footprint:
            return 0
        length = job.length + ahead if self._is_repeatable(job) else job.most_length
        return self._footprint(min(length, job.most_length)) + self._surplus.get(job, 0)

    def _free(self) -> int:
        return self._max_bytes - sum(map(self._size, self.running)) if self._footprint else 0

    def _awaits_another(self, job: Job) -> bool:
        """Whether a running prompt is about to compute this one's start."""
        turns, request = [each.turn for each in self.running], job.request
        turn, position = self._awaited.get(job, (None, 0))
        if turn in turns and turn.computed < position:
            return True
        known = request.prompt[: job.first_wanted]
        for turn in turns:
            if turn.era and turn.key == request.key and turn.computed < turn.prompt_length:
                position = turn.resumable_later(turn.shared_with(known))
                if position >= turn.computed + _WORTH_WAITING:
                    self._awaited[job] = turn, position
                    return True
        self._awaited.pop(job, None)
        return False

    def _start(self, job: Job, free: int) -> None:
        request, live = job.request, [each.turn for each in self.running]
        tokens, plan = request.prompt + request.tokens, self._plan
        turn = self._prefixes.begin(tokens, plan, request.key, live, job.first_wanted)
        if self._footprint and turn.reused:
            surplus = max(turn.size() - self._footprint(job.length, copies=1), 0)
            if self._size(job) + surplus <= free:
                self._surplus[job] = surplus
            else:
                turn = self._prefixes.cold(tokens, plan)
        if not job.has_started:
            job.has_started, request.reused = True, turn.reused
        job.turn = turn
        self.waiting.remove(job)
        self.running.append(job)
