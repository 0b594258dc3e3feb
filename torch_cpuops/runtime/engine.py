"""Runs requests side by side. They join and leave between steps."""

import sys
import time
from collections.abc import Collection, Generator, Sequence

import torch

from .advancing import TOKENS_PER_STEP
from .conversation import step_turns
from .job import Job
from .pace import Pace, paying_chance
from .prefixes import Prefixes
from .protocols import Chunk, Plan
from .request import Request
from .roster import Roster
from .sampling import Sampling

# For scoring prompts: in a step, and for a prompt that cannot be cut.
_LOGITS_PER_STEP, _MOST_LOGITS = 1 << 24, 1 << 28


class Engine:
    """For one thread, and a model that does not change.

    A request's tokens and log-probabilities do not depend on the others, on how steps cut it, on
    the prefix cache or on drafts.

    Args:
        vocabulary: the number of tokens.
        suppressed: tokens that are never chosen.
        max_bytes: of the running requests' caches and the kept prefixes together.
    """

    def __init__(
        self,
        plan: Plan,
        prefixes: Prefixes,
        vocabulary: int,
        suppressed: Sequence[int] = (),
        *,
        max_bytes: int | None = None,
        most_running: int = 32,
        drafts: bool = True,
    ) -> None:
        self.prefixes, self.vocabulary, self.drafts = prefixes, vocabulary, drafts
        self.pace, self.tokens_per_step = Pace(), TOKENS_PER_STEP
        self._plan, self._suppressed = plan, dict.fromkeys(suppressed, -torch.inf)
        self._roster = Roster(plan, prefixes, max_bytes, most_running)
        self.longest = self._roster.longest  # tokens of one prompt and its answer
        self._jobs: dict[Request, Job] = {}
        self._steps = 0

    @property
    def running(self) -> list[Request]:
        return [job.request for job in self._roster.running]

    @property
    def waiting(self) -> list[Request]:
        return [job.request for job in self._roster.waiting]

    def check(self, request: Request) -> None:
        """Raises ValueError for one that it could not answer. Any thread may call this."""
        prompt, length = request.prompt, len(request.prompt)
        if not prompt:
            raise ValueError("a prompt needs at least one token")
        for token in (min(prompt), max(prompt), *request.sampling.biases):
            if not 0 <= token < self.vocabulary:
                raise ValueError(f"token {token} is outside the vocabulary of {self.vocabulary}")
        if min(request.max_tokens, request.top_logprobs or 0) < 0:
            raise ValueError("max_tokens and top_logprobs must be at least 0")
        if length + request.max_tokens > self.longest:
            raise ValueError(
                f"the caches' memory holds {self.longest} tokens of one request, and this has "
                f"{length} in its prompt and up to {request.max_tokens} in its answer"
            )
        most = max(self._plan.repeatable_length, _MOST_LOGITS // self.vocabulary)
        if request.scores_prompt and length > most:
            raise ValueError(f"this model scores a prompt of at most {most} tokens, got {length}")

    def add(self, request: Request) -> None:
        self.check(request)
        self._jobs[request] = Job(request, self._suppressed)
        self._roster.waiting.append(self._jobs[request])

    def remove(self, request: Request) -> None:
        """Cancels it, unless it has ended."""
        if job := self._jobs.pop(request, None):
            request.finish = request.finish or "cancelled"
            self._roster.leave(job)

    def step(self) -> list[Request]:
        """Returns the requests that have ended. An interruption cancels those that it ran."""
        for job in self._roster.running[::-1]:
            # From here on, earlier tokens have other rotary angles too, so their keys are stale.
            if 0 < job.turn.computed <= self._plan.repeatable_length < job.length:
                self._roster.set_aside(job)
        self._roster.update()
        jobs, started = list(self._roster.running), time.perf_counter()
        self._steps += 1
        try:
            answers = self._answer_chunks([job for job in jobs if job.is_answering])
            prompts = self._prompt_chunks([job for job in jobs if not job.is_answering], answers)
            position = max((job.turn.computed for job in prompts), default=0)
            for group in self._calls(answers | prompts):
                self._run(group)
        except BaseException:
            for job in jobs:
                self.remove(job.request)
            raise
        if answers:
            self.pace.note(time.perf_counter() - started, _rows(answers), _rows(prompts), position)
        ended = [request for request in self._jobs if request.finish]
        for request in ended:
            self.remove(request)
        return ended

    def _answer_chunks(self, jobs: list[Job]) -> dict[Job, Chunk]:
        chunks, draft_until = {}, self._plan.repeatable_length if self.drafts else 0
        for job in jobs:
            chance = paying_chance(len(jobs), job.turn.has_states)
            try:
                chunks[job] = job.answer_chunk(chance, draft_until)
            except Exception as error:
                job.fail(error)
        return chunks

    def _prompt_chunks(self, jobs: list[Job], answers: dict[Job, Chunk]) -> dict[Job, Chunk]:
        """The earliest and the shortest come first in turn, so that neither holds up the other."""
        if self._steps % 2:
            jobs.sort(key=lambda job: job.length - job.turn.computed)
        chunks, share = {}, 1.0  # of the step that is left
        for job in jobs:
            room = self.tokens_per_step
            if answers:
                room = min(room, self.pace.prompt_rows(job.turn.computed))
            if job.is_scoring:
                room = min(room, max(_LOGITS_PER_STEP // self.vocabulary, 1))
            if (most := round(share * room)) > 0:
                # Rotary angles may depend on a step's last position, and a cut would move that.
                is_cut = job.length <= self._plan.repeatable_length
                chunks[job] = job.prompt_chunk(most if is_cut else job.length)
                share -= len(chunks[job].tokens) / room
        return chunks

    def _calls(self, chunks: dict[Job, Chunk]) -> list[dict[Job, Chunk]]:
        """One call takes all those that could be computed again, should it fail."""
        most = self._plan.repeatable_length
        alone = [x for x in chunks if x.length > most or x.turn.computed < x.suspect_until]
        return [*({job: chunks.pop(job)} for job in alone), *[chunks] * bool(chunks)]

    def _run(self, chunks: dict[Job, Chunk]) -> None:
        try:
            logits = step_turns(self._plan, [job.turn for job in chunks], list(chunks.values()))
        except Exception as error:
            for job in reversed(chunks):
                if len(chunks) == 1 and not job.has_draft:
                    job.fail(error)
                else:
                    job.suspect_until = job.turn.computed + len(chunks[job].tokens)
                    self._roster.set_aside(job)
            return
        for job, own in zip(chunks, logits.split([x.kept for x in chunks.values()]), strict=True):
            try:
                job.take(own)
            except Exception as error:
                job.fail(error)

    def stream(
        self,
        prompt: list[int],
        sampling: Sampling,
        generator: torch.Generator | None = None,
        max_tokens: int = sys.maxsize,
        end_tokens: Collection[int] = (),
    ) -> Generator[int, None, None]:
        """An answer's tokens, for a caller who has one request at a time. Closing it cancels."""
        max_tokens = min(max_tokens, max(self.longest - len(prompt), 1))
        self.add(request := Request(prompt, sampling, max_tokens, end_tokens, generator))
        try:
            while not request.finish:
                said = len(request.tokens)
                self.step()
                yield from request.tokens[said:]
        finally:
            self.remove(request)
        if request.error:
            raise request.error


def _rows(chunks: dict[Job, Chunk]) -> int:
    return sum(len(chunk.tokens) for chunk in chunks.values())
