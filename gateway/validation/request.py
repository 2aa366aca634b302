"""The one validated request type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from gateway.policies.policy import Policy
from gateway.thinking.styles import Thinking
from gateway.tools.offer import ToolOffer
from gateway.validation.grammars import Grammar
from seedspec.parameters import Parameters, SeedScope
from seedspec.types import Chat
from seedspec.workers.messages import SequenceSetup
from seedspec.workers.sampling import Constraints, Sampling, ThinkingBudget

DecodedPrompt: TypeAlias = str | list[int] | Chat


@dataclass(frozen=True)
class ValidPrompt:
    token_ids: Sequence[int]
    text: str | None  # None if it came as ids, or was truncated
    max_tokens: int  # with the prompt, it fits the context
    seed: int  # of its replies: the request's, or one that is derived from that
    tools: ToolOffer | None
    grammar: Grammar | None
    thinking: Thinking | None = None
    thinking_budget: ThinkingBudget | None = None
    opens_turn: bool = False  # its reply starts a message of a chat
    echoed_text: str = ""  # empty without `echo`


@dataclass(frozen=True)
class ValidRequest:
    policy: Policy
    prompts: Sequence[ValidPrompt]
    n: int
    sampling: Sampling  # with the request's seed, and the larger of the two numbers of logprobs
    stop: tuple[str, ...]
    special_stops: Mapping[str, Sequence[str | int]]  # those that name special tokens, split
    end_token_ids: frozenset[int]
    min_tokens: int
    cache_salt: str
    answer_format: Parameters  # those that its prompts' grammars were written from
    logprobs: int | None = None  # how many of the likeliest, for the replies' tokens
    prompt_logprobs: int | None = None  # the same for the prompts'; `echo` takes it from `logprobs`
    seed_scope: SeedScope = "request"
    allowed_token_ids: Sequence[int] = ()
    bad_words: tuple[str, ...] = ()
    bad_word_ids: tuple[tuple[int, ...], ...] = ()
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    echo: bool = False
    return_token_ids: bool = False
    return_receipt: bool = False
    return_origins: bool = False
    priority: int = 0
    has_max_tokens: bool = False  # as against as many as fit
    recorded: tuple[int, ...] | None = None  # for a replay: the reply that its receipt claims
    stops_at_special_tokens: bool = True  # a replay of a receipt from before that may not

    @property
    def num_replies(self) -> int:
        return len(self.prompts) * self.n

    @property
    def num_prompt_tokens(self) -> int:
        return self.n * sum(len(prompt.token_ids) for prompt in self.prompts)

    def prompt_of(self, index: int) -> ValidPrompt:
        return self.prompts[index // self.n]

    def constraints_of(self, prompt: ValidPrompt) -> Constraints:
        return Constraints(
            tuple(sorted(self.end_token_ids)),
            self.min_tokens,
            prompt.grammar.source if prompt.grammar else None,
            self.allowed_token_ids,
            self.bad_word_ids,
            prompt.thinking_budget,
        )

    def setup_of(self, index: int) -> SequenceSetup:
        prompt, choice = self.prompt_of(index), self.sampling.choice + index % self.n
        return SequenceSetup(
            len(prompt.token_ids),
            replace(self.sampling, seed=prompt.seed, choice=choice),
            self.constraints_of(prompt),
            self.cache_salt,
            self.policy.id,
        )
