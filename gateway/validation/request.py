"""The one validated request type."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias, cast

from gateway.text.codec import TextCodec
from gateway.tools.offer import ToolOffer
from gateway.validation.chats import check_chat
from gateway.validation.grammars import (
    FORMATS,
    Grammar,
    answer_format,
    check_grammar_size,
    reply_grammar,
)
from gateway.validation.parameters import (
    check_listed_tokens,
    check_salt,
    check_sampling,
    check_stops,
    check_token_ids,
    checked,
    require,
)
from gateway.validation.sizes import check_json_size, check_text_size
from seedspec.errors import InvalidRequestError
from seedspec.parameters import Parameters
from seedspec.types import Chat, ModelInfo
from seedspec.workers.messages import SequenceSetup
from seedspec.workers.sampling import Constraints, Sampling

MAX_REPLIES = 2048
MAX_PROMPT_TOKENS = 1 << 21  # in a request, counted once for each reply
MAX_GRAMMARS_BYTES = 16 << 20  # of the different grammars in a request

DecodedPrompt: TypeAlias = str | list[int] | Chat


@dataclass(frozen=True)
class ValidPrompt:
    token_ids: Sequence[int]
    text: str | None  # None if it came as ids
    max_tokens: int  # with the prompt, it fits the context
    tools: ToolOffer | None
    grammar: Grammar | None
    is_chat: bool = False
    echoed_text: str = ""  # empty without `echo`


@dataclass(frozen=True)
class ValidRequest:
    prompts: Sequence[ValidPrompt]
    n: int
    sampling: Sampling  # of each prompt's first reply
    stop: tuple[str, ...]
    end_token_ids: frozenset[int]
    min_tokens: int
    cache_salt: str
    answer_format: Parameters  # those that its prompts' grammars were written from
    echo: bool = False
    return_token_ids: bool = False
    return_receipt: bool = False
    return_origins: bool = False
    priority: int = 0
    has_max_tokens: bool = False  # as against as many as fit
    recorded: tuple[int, ...] | None = None  # for a replay: the reply that its receipt claims

    @property
    def num_replies(self) -> int:
        return len(self.prompts) * self.n

    @property
    def num_prompt_tokens(self) -> int:
        return self.n * sum(len(prompt.token_ids) for prompt in self.prompts)

    def prompt_of(self, index: int) -> ValidPrompt:
        return self.prompts[index // self.n]

    def setup_of(self, index: int) -> SequenceSetup:
        prompt = self.prompt_of(index)
        grammar = prompt.grammar.source if prompt.grammar else None
        return SequenceSetup(
            len(prompt.token_ids),
            replace(self.sampling, choice=self.sampling.choice + index % self.n),
            Constraints(tuple(sorted(self.end_token_ids)), self.min_tokens, grammar),
            self.cache_salt,
        )


def validate(
    prompts: Sequence[DecodedPrompt], parameters: Parameters, codec: TextCodec, model: ModelInfo
) -> ValidRequest:
    """Checks a request, and renders and tokenises its prompts. Grammars are yet to be compiled.

    It raises InvalidRequestError, which names the field.
    """
    n = checked(parameters, "n")
    rule = f"1 to {MAX_REPLIES // n} prompts where n is {n}"
    require(0 < len(prompts) * n <= MAX_REPLIES, "prompts", rule, len(prompts))
    stop_token_ids = frozenset(parameters.get("stop_token_ids") or ())
    check_listed_tokens("stop_token_ids", stop_token_ids, model.vocab_size)
    eos_token_ids = () if parameters.get("ignore_eos") else codec.eos_token_ids
    answer = answer_format(parameters)
    if chats := [prompt for prompt in prompts if isinstance(prompt, Chat)]:
        _check_calls_size(chats)
    request = ValidRequest(
        n=n,
        sampling=check_sampling(parameters, model.vocab_size),
        stop=check_stops(parameters.get("stop")),
        end_token_ids=stop_token_ids.union(t for t in eos_token_ids if t < model.vocab_size),
        min_tokens=checked(parameters, "min_tokens"),
        answer_format=cast(Parameters, {name: parameters.get(name) for name in FORMATS}),
        echo=bool(parameters.get("echo")),
        return_token_ids=bool(parameters.get("return_token_ids")),
        return_receipt=bool(parameters.get("return_receipt")),
        return_origins=bool(parameters.get("return_origins")),
        has_max_tokens=parameters.get("max_tokens") is not None,
        priority=checked(parameters, "priority"),
        cache_salt=check_salt(parameters.get("cache_salt")),
        prompts=_within_limits(
            (
                _check_prompt(prompt, f"prompts[{index}]", parameters, answer, codec, model)
                for index, prompt in enumerate(prompts)
            ),
            n,
        ),
    )
    for prompt in request.prompts:
        rule = f"from 0 to max_tokens, which is {prompt.max_tokens}"
        require(
            0 <= request.min_tokens <= prompt.max_tokens, "min_tokens", rule, request.min_tokens
        )
        if prompt.grammar:
            must_be_whole = answer is not None or bool(prompt.tools and prompt.tools.required)
            _check_endings(parameters, must_be_whole)
            if not request.end_token_ids:
                raise InvalidRequestError(prompt.grammar.field, "the model has no EOS to end on")
    return request


def _check_calls_size(chats: list[Chat]) -> None:
    """Refuses earlier calls whose arguments, which are JSON texts, would parse to too much."""
    messages = (message for chat in chats for message in chat.messages)
    arguments = (call.arguments for it in messages for call in it.get("tool_calls", ()))
    check_json_size(arguments, "prompts[0].chat.messages" if len(chats) == 1 else "prompts")


def _within_limits(prompts: Iterable[ValidPrompt], n: int) -> list[ValidPrompt]:
    """Returns the prompts, or raises as soon as they are too large, with the rest untokenised.

    Prompts with equal grammars share one copy of the source.
    """
    taken, total, sources, size = [], 0, dict[str, str](), 0
    for prompt in prompts:
        if (total := total + n * len(prompt.token_ids)) > MAX_PROMPT_TOKENS:
            problem = f"more than {MAX_PROMPT_TOKENS} tokens, counting each prompt n times"
            raise InvalidRequestError("prompts", problem)
        if grammar := prompt.grammar:
            check_grammar_size(grammar)
            source = sources.setdefault(grammar.source, grammar.source)
            size += len(source) * (source is grammar.source)
            if size > MAX_GRAMMARS_BYTES:
                problem = f"the prompts' grammars have more than {MAX_GRAMMARS_BYTES} bytes"
                raise InvalidRequestError(grammar.field, problem)
            prompt = replace(prompt, grammar=replace(grammar, source=source))
        taken.append(prompt)
    return taken


def _check_endings(parameters: Parameters, must_be_whole: bool) -> None:
    """Refuses the parameters that would end a constrained reply in some other way.

    A constrained reply that stops is valid, so only its grammar may stop it.
    """
    for name in ("ignore_eos", "stop", "stop_token_ids") if must_be_whole else ("ignore_eos",):
        if parameters.get(name):
            raise InvalidRequestError(
                name, "cannot be combined with structured output or constrained tool calls"
            )


def _check_prompt(
    prompt: DecodedPrompt,
    field: str,
    parameters: Parameters,
    answer: Grammar | None,
    codec: TextCodec,
    model: ModelInfo,
) -> ValidPrompt:
    text, offer, tools_field = None, None, f"{field}.chat.tools"
    if isinstance(prompt, list):
        field, ids = f"{field}.token_ids", prompt
    else:
        if isinstance(prompt, Chat):
            text, offer = check_chat(prompt, codec, f"{field}.chat")
        else:
            text = prompt
        field += ".text" if isinstance(prompt, str) else ".chat.messages"
        check_text_size(text, codec, model.context_length, field)
        # A template writes its own special tokens.
        ids = codec.encode(text, add_special_tokens=isinstance(prompt, str)) if text else []
    if not ids:
        raise InvalidRequestError(field, "the prompt is empty")
    max_tokens = _max_tokens(
        checked(parameters, "max_tokens"), field, len(ids), model.context_length
    )
    check_token_ids(field, ids, model.vocab_size)
    grammar = reply_grammar(answer, offer, tools_field)
    echoed = _echoed(text, ids, codec) if parameters.get("echo") else ""
    is_chat = isinstance(prompt, Chat)
    return ValidPrompt(array("I", ids), text, max_tokens, offer, grammar, is_chat, echoed)


def _echoed(text: str | None, ids: list[int], codec: TextCodec) -> str:
    if text is not None:
        return text
    return b"".join(codec.token_bytes[token] for token in ids).decode(errors="replace")


def _max_tokens(asked: int | None, prompt_field: str, prompt_length: int, context: int) -> int:
    room = context - prompt_length
    if room < (0 if asked == 0 else 1):
        raise InvalidRequestError(
            prompt_field,
            f"{prompt_length} tokens leave no room for a reply in the context of {context} tokens",
        )
    if asked is None:
        return room
    if asked > room:
        raise InvalidRequestError(
            "max_tokens",
            f"{asked} is too many: the prompt's {prompt_length} tokens leave {room} "
            f"of the context of {context}",
        )
    return asked
