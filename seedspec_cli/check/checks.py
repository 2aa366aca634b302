"""The checks. A reference is the same request alone, whole, and cold if it can be."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, combinations, cycle, islice

from seedspec_cli.check.cases import LONG_PROMPT, NEIGHBOURS, REFERENCES, SEEDS, STORY, Case, waves
from seedspec_cli.check.degeneracy import LONGEST_RUN, degeneracy
from seedspec_cli.check.replies import Reply
from seedspec_cli.check.results import Finding, Result, compared
from seedspec_cli.check.subject import Subject
from seedspec_cli.openai_server import RefusedError, ServerError
from seedspec_cli.parallel import in_order

# Samples this unlikely, or else this long, are not equal by chance.
_UNLIKELY_LOGPROB = -15.0
_LONG_TEXT = 80


@dataclass(frozen=True)
class Trial:
    subject: Subject
    other: Subject | None
    concurrency: int

    @property
    def references(self) -> list[Case]:
        return self.subject.askable(REFERENCES)

    def enough(self, cases: Sequence[Case], count: int) -> list[Case]:
        """Returns all the cases, and some again if they are fewer than `count`."""
        return list(islice(cycle(cases), max(count, len(cases))))

    def attempt(self, cases: Sequence[Case]) -> list[Reply | ServerError]:
        """Sends the cases all at once.

        It waits for them all, so that none runs beside a later reference.
        """

        def send(case: Case) -> Reply | ServerError:
            try:
                return self.subject.ask(case)
            except ServerError as error:
                return error

        return list(in_order(send, cases, len(cases)))

    def together(self, cases: Sequence[Case]) -> list[Reply]:
        return list(map(_reply, self.attempt(cases)))

    def against_references(
        self, cases: Sequence[Case], replies: Sequence[Reply], text_only: bool = False
    ) -> Result:
        references = list(map(self.subject.reference, cases))
        return compared(zip(cases, references, replies, strict=True), text_only)


def _reply(outcome: Reply | ServerError) -> Reply:
    if isinstance(outcome, ServerError):
        raise outcome
    return outcome


def repeats(trial: Trial) -> Result:
    """Sends each request again, alone."""
    subject = trial.subject
    references = list(map(subject.reference, trial.references))
    again = map(subject.ask, trial.references)
    return compared(zip(trial.references, references, again, strict=True))


def load(trial: Trial) -> Result:
    """Sends the requests all at once."""
    cases = trial.enough(trial.references, trial.concurrency)
    references = list(map(trial.subject.reference, cases))
    return compared(zip(cases, references, trial.together(cases), strict=True))


def neighbours(trial: Trial) -> Result:
    """Sends them beside unseeded and differently configured ones, which not every server takes."""
    references = {case: trial.subject.reference(case) for case in trial.references}
    others = trial.enough(trial.subject.askable(NEIGHBOURS), trial.concurrency - len(references))
    mixed = sorted([*others, *references], key=lambda case: case.prompt)
    own, refused = [], set[Case]()
    for case, outcome in zip(mixed, trial.attempt(mixed), strict=True):
        if case in references:
            own.append((case, references[case], _reply(outcome)))
        elif isinstance(outcome, RefusedError):
            refused.add(case)
        else:
            _reply(outcome)
    if refused == set(others):
        return Result("skipped", "it refused every neighbour")
    names = sorted(name for case in refused for name, _ in case.fields or [("no seed", 0)])
    return compared(own).noting(f"it refused neighbours with {', '.join(names)}" if names else "")


def vllm_9441(trial: Trial) -> Result:
    """Sends the waves of vLLM issue 9441, at temperature 0, where a seed can make no difference."""
    if trial.subject.no_seeds:
        return Result("skipped", "it takes no seed")
    sent = waves(trial.concurrency // 2, [0]).values()
    cases = list(chain.from_iterable(sent))
    references = [trial.subject.reference(replace(case, seed=None)) for case in cases]
    replies = chain.from_iterable(map(trial.together, sent))
    return compared(zip(cases, references, replies, strict=True))


def unseeded(trial: Trial) -> Result:
    """Compares unseeded replies from among seeded ones with replays of the seeds that they
    report.
    """
    subject, cases = trial.subject, [Case(STORY, 0.8), Case(STORY, 1)]
    if subject.no_seeds:
        return Result("skipped", "it takes no seed")
    if subject.ask(cases[0].shortened()).seed is None:
        return Result("skipped", "it does not report the seed that it drew")
    replies = trial.together([*cases, *trial.references[-2:]])[: len(cases)]
    replays = [
        replace(case, seed=it.seed, seed_scope="request" if it.has_derived_seed else None)
        for case, it in zip(cases, replies, strict=True)
    ]
    return trial.against_references(replays, replies)


def cache(trial: Trial) -> Result:
    """Sends a prompt that no server has seen, twice."""
    subject, pairs = trial.subject, []
    for case in subject.askable([Case(LONG_PROMPT, 0), Case(LONG_PROMPT, 0.8, 7)]):
        salt = uuid.uuid4().hex
        if not subject.server.can_be_cold:
            case = replace(case, prompt=f"Puzzle {salt[:8]}. {case.prompt}")
        try:
            first = subject.ask(case, salt=salt)
        except RefusedError as error:  # its context may be too short
            return Result("skipped", str(error))
        pairs.append((case, first, subject.ask(case, cold=False, salt=salt)))
    result = compared(pairs)
    was_hit = all(warm.cached_tokens > cold.cached_tokens for _, cold, warm in pairs)
    if result.status == "passed" and not was_hit:
        return Result("skipped", "the replies are the same, but it reported no cache hit")
    return result


def streaming(trial: Trial) -> Result:
    """Compares a stream's chunks, joined, with the whole reply."""
    subject, cases = trial.subject, trial.references[::2]
    for logprobs in dict.fromkeys([subject.settings.logprobs, False]):
        try:
            replies = [subject.stream(case, logprobs=logprobs) for case in cases]
        except RefusedError as error:
            refusal = str(error)
            continue
        lacks = subject.settings.logprobs and not any(reply.tokens for reply in replies)
        result = trial.against_references(cases, replies, text_only=lacks)
        return result.noting("its streams have no logprobs" if lacks else "")
    return Result("skipped", refusal)


def seeds(trial: Trial) -> Result:
    """Checks that other seeds give other replies: a server with one reply would pass all
    the rest.
    """
    if trial.subject.no_seeds:
        return Result("skipped", "it takes no seed")
    replies = {seed: trial.subject.ask(Case(STORY, 1, seed)) for seed in SEEDS[:-1]}
    with suppress(RefusedError):  # it is honest to refuse a seed that is too wide
        replies[SEEDS[-1]] = trial.subject.ask(Case(STORY, 1, SEEDS[-1]))
    equal = [(a, b) for a, b in combinations(replies, 2) if replies[a].text == replies[b].text]
    findings = [
        Finding(Case(STORY, 1, b), f"its reply is that of seed {a}", [replies[b].text])
        for a, b in equal
        if _is_unlikely(replies[a], sum(replies[a].text == it.text for it in replies.values()))
    ]
    distinct = len({reply.text for reply in replies.values()})
    summary = f"{len(replies)} seeds gave {distinct} different replies"
    if equal and not findings:
        return Result("skipped", f"{summary}, but too short or too likely to judge by")
    return Result("failed" if findings else "passed", summary, findings)


def _is_unlikely(reply: Reply, times: int) -> bool:
    logprob = (times - 1) * sum(token.logprob for token in reply.tokens)
    # Logprobs of 0 are those after truncation, which say nothing of how open the prompt was.
    return logprob < _UNLIKELY_LOGPROB if logprob < 0 else len(reply.text) >= _LONG_TEXT


def against(trial: Trial) -> Result:
    """Compares the replies with the other server's, each alone."""
    if not (other := trial.other):
        return Result("skipped", "no --against was given")
    cases = other.askable(trial.references)
    return trial.against_references(
        cases, list(map(other.reference, cases)), bool(other.no_logprobs)
    )


def degenerate(trial: Trial) -> Result:
    """Looks for gibberish in all the replies that the other checks have had."""
    if trial.subject.settings.max_tokens < LONGEST_RUN:
        return Result("skipped", f"it needs --max-tokens of at least {LONGEST_RUN}")
    for case in trial.references:
        trial.subject.reference(case)
    subjects = [each for each in (trial.subject, trial.other) if each]
    findings = [
        Finding(case, f"{problem}, from {subject.server.url}", [reply.text])
        for subject in subjects
        for case, reply in subject.answered
        if (problem := degeneracy(reply))
    ]
    summary = f"{len(findings) or 'none'} of {sum(len(it.answered) for it in subjects)} replies"
    return Result("failed" if findings else "passed", summary, findings)


CHECKS: dict[str, Callable[[Trial], Result]] = {
    "repeats": repeats,
    "load": load,
    "neighbours": neighbours,
    "waves": vllm_9441,
    "unseeded": unseeded,
    "cache": cache,
    "streaming": streaming,
    "seeds": seeds,
    "against": against,
    "degenerate": degenerate,
}


def run_check(name: str, trial: Trial) -> Result:
    try:
        return CHECKS[name](trial)
    except ServerError as error:  # a refusal too, since it has taken such a request before
        return Result("failed", str(error))
