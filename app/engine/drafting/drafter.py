"""Choosing a source for each pass, and how far to trust it, by the tokens to be expected for the time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile
from time import perf_counter

from mlx_run.app.engine.drafting.accounts import LENGTHS, Account, PassCosts
from mlx_run.app.engine.drafting.source import MAX_DRAFTED, Draft, Kind, Source
from mlx_run.app.engine.job import Job
from mlx_run.app.engine.prefixes import Reading
from mlx_run.errors import MemoryLimitError

MOST_REPLIES = 4
"""More than these already share the cost of a pass."""
LEAST_GAIN = 1.05
READING_COST = 0.1
"""Of a token that a source reads among many, against one that it guesses."""

Running = Mapping[Job, tuple[Reading, int]]
"""The replies in a pass, each with the most guesses that it has room for."""


@dataclass
class Proposal:
    source: Source
    drafts: list[Draft]
    reading_seconds: float = 0.0
    guessing_seconds: float = 0.0


class Books:
    """All that has been measured with a certain number of replies running."""

    def __init__(self, sources: Sequence[Source], replies: int) -> None:
        self.costs = PassCosts(replies)
        self.accounts = {source: Account(source.cost / replies) for source in sources}


class Drafter:
    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self._shelf = {replies: Books(sources, replies) for replies in range(1, MOST_REPLIES + 1)}
        self._jobs: set[Job] = set()
        self._books: Books = self._shelf[1]
        self._is_timed = True
        self._out_of_memory: set[tuple[Source, Job]] = set()

    def choose(self, running: Running, is_timed: bool) -> Proposal | None:
        """The source that promises most, if any beats a plain pass. Unless `is_timed`, no clock has a say."""
        if len(running) > MOST_REPLIES:
            self._jobs = set()
            return None
        if running.keys() != self._jobs:
            self._jobs, self._is_timed = set(running), is_timed
            self._books = self._shelf[len(running)] if is_timed else Books(self._sources, len(running))
            self._books.costs.restart()
        if is_timed and self._books.costs.needs_plain_pass:
            return None
        best, best_gain = None, LEAST_GAIN
        for source, account in self._books.accounts.items():
            drafts = [
                Draft(job, reading, outlook)
                for job, (reading, most) in running.items()
                if most > 0 and (source, job) not in self._out_of_memory and (outlook := source.outlook(job)[:most])
            ]
            if not drafts:
                continue
            gain, _ = self._best_cut(account, [draft.outlook for draft in drafts])
            for draft in drafts:
                draft.least = len(list(takewhile(account.never_misses, draft.outlook[: source.trusted_guesses])))
                gain = max(gain, 1 + draft.least / 2)
            if gain > best_gain:
                best, best_gain = Proposal(source, drafts), gain
        return best and self._affordable(best, best_gain)

    def fill(self, proposal: Proposal) -> None:
        """Make the guesses, and settle how many of them to check."""
        source, account, started = proposal.source, self._books.accounts[proposal.source], perf_counter()
        try:
            for draft in proposal.drafts:
                if source.backlog(draft.job):
                    source.catch_up(draft.job)
            proposal.reading_seconds = perf_counter() - started
            growing = [draft for draft in proposal.drafts if not source.backlog(draft.job)]
            for draft in growing:
                draft.allowed = draft.job.allowed(())
            while growing:
                source.extend(growing)
                for draft in growing:
                    draft.allowed = draft.job.allowed(draft.guesses)
                count = sum(len(draft.guesses) for draft in proposal.drafts)
                growing = [draft for draft in growing if self._is_worth_more(account, draft, count)]
        except MemoryLimitError:
            self._out_of_memory |= {(source, draft.job) for draft in proposal.drafts}
        proposal.drafts = drafts = [draft for draft in proposal.drafts if draft.guesses]
        spent = account.cost * sum(len(draft.guesses) for draft in drafts)
        _, lengths = self._best_cut(account, [draft.kinds[: len(draft.allowed) - 1] for draft in drafts], spent)
        for draft, length in zip(drafts, lengths, strict=True):
            draft.length = max(length, min(draft.least, len(draft.allowed) - 1))
        proposal.guessing_seconds = perf_counter() - started - proposal.reading_seconds

    def settle(self, proposal: Proposal | None, given: Mapping[Job, int], seconds: float) -> None:
        """A pass took so long, drafting included, and gave each job so many tokens."""
        costs, time = self._books.costs, 1.0
        if given.keys() != self._jobs:
            return
        if proposal:
            time = self._settle_drafts(proposal, given, seconds)
        else:
            costs.record_plain(seconds)
        for account in self._books.accounts.values():
            account.earn(time)

    def release(self, job: Job) -> None:
        self._jobs = set()
        for source in self._sources:
            source.release(job)
            self._out_of_memory.discard((source, job))

    def forget(self) -> None:
        for source in self._sources:
            source.forget()

    def _best_cut(
        self, account: Account, kinds: Sequence[Sequence[Kind]], spent: float | None = None
    ) -> tuple[float, list[int]]:
        """The best rate against a plain pass, and each draft's length for it. The guesses may be paid for already."""
        costs, replies, gain, count = self._books.costs, len(self._jobs), 1 / (1 + (spent or 0)), 0
        pooled = sorted((-reach, place) for place, each in enumerate(kinds) for reach in account.reaches(each))
        del pooled[costs.longest(account.credit) :]
        for length, expected in enumerate(accumulate(-reach for reach, _ in pooled), 1):
            extra = costs.extra[length] + (account.cost * length if spent is None else spent)
            rate, stake = (1 + expected / replies) / (1 + extra), extra * (1 + pooled[0][0])
            is_covered = stake <= account.credit or (spent is not None and length <= replies)
            if length in LENGTHS and rate > gain and is_covered:
                gain, count = rate, length
        chosen = [place for _, place in pooled[:count]]
        return gain, [chosen.count(place) for place in range(len(kinds))]

    def _affordable(self, proposal: Proposal, gain: float) -> Proposal | None:
        """A source reads a reply's prompt once the reply seems long enough to repay that."""
        source, account = proposal.source, self._books.accounts[proposal.source]
        try:
            proposal.drafts = [
                draft
                for draft in proposal.drafts
                if source.backlog(draft.job) * account.cost * READING_COST
                <= (1 - 1 / gain) * (len(draft.job.reply.tokens) + 32)
            ]
        except MemoryLimitError:
            self._out_of_memory |= {(source, draft.job) for draft in proposal.drafts}
            return None
        return proposal if proposal.drafts else None

    def _is_worth_more(self, account: Account, draft: Draft, count: int) -> bool:
        """Whether one more guess promises more than its time would give if spent on further passes."""
        made, costs = len(draft.guesses), self._books.costs
        most = min(costs.longest(account.credit), MAX_DRAFTED - 2)
        if made >= min(len(draft.outlook), len(draft.allowed)):
            return False
        if made < draft.least or count >= most:
            return made < draft.least
        time = account.cost + min((costs.extra[count + more] - costs.extra[count]) / more for more in (1, 2))
        return account.reaches([*draft.kinds, draft.outlook[made]])[-1] > time * max(account.rate, 1) * len(self._jobs)

    def _settle_drafts(self, proposal: Proposal, given: Mapping[Job, int], seconds: float) -> float:
        costs, account, drafts = self._books.costs, self._books.accounts[proposal.source], proposal.drafts
        for draft in drafts:  # a guess that was not checked is judged too, if those before it held
            new = draft.job.tokens[len(draft.job.tokens) - given[draft.job] :]
            for guess, token, *kinds in zip(draft.guesses, new, draft.kinds, draft.outlook, strict=False):
                for kind in set(kinds):
                    account.learn(kind, guess == token)
        guessed, checked = sum(len(draft.guesses) for draft in drafts), sum(draft.length for draft in drafts)
        reading, guessing, extra = 0.0, account.cost * guessed, costs.extra[checked]
        if self._is_timed:
            plain = costs.plain_seconds
            reading, guessing = proposal.reading_seconds / plain, proposal.guessing_seconds / plain
            extra = seconds / plain - reading - guessing - 1
        costs.record(checked, extra)
        if account.rate <= 1:  # one that gains has been let read on the strength of that
            account.credit -= reading
        if not guessed:
            return 1
        account.record(guessing / guessed)
        tokens, time = sum(given.values()) / len(given), 1 + account.cost * guessed + costs.extra[checked]
        # A pass that was held up, or dearer than was thought, wins nothing until it is known which.
        if (taken := 1 + guessing + extra) > 1.5 * time:
            time = max(time, min(tokens, taken))
        account.settle(tokens, time)
        return time
