"""Renders and tokenises a request's prompts, and fits their replies in the context."""

from array import array
from dataclasses import dataclass

from gateway.policies.policy import Policy
from gateway.tools.offer import ToolOffer
from gateway.validation.chats import check_chat
from gateway.validation.grammars import Grammar, reply_grammar
from gateway.validation.parameters import check_token_ids, checked, require
from gateway.validation.request import DecodedPrompt, ValidPrompt
from gateway.validation.seeds import prompt_seed
from gateway.validation.sizes import check_text_size
from gateway.validation.thinking import budget_of, parsed_thinking, unparsed_thinking, with_effort
from seedspec.errors import ContextLengthError, InvalidRequestError
from seedspec.parameters import Parameters
from seedspec.types import Chat


@dataclass(frozen=True)
class TokenisedPrompt:
    token_ids: list[int]
    field: str  # whose fault it is if they are too few or too many
    text: str | None = None
    tools: ToolOffer | None = None


class PromptChecker:
    """Checks prompts for one policy, on one server. It raises InvalidRequestError."""

    def __init__(self, policy: Policy) -> None:
        self.codec, self.model, self.defaults = policy.codec, policy.model, policy.defaults

    def tokenise(
        self,
        prompt: DecodedPrompt,
        field: str,
        add_special_tokens: bool | None,
        may_be_longer: bool,
        has_format: bool = False,
    ) -> TokenisedPrompt:
        """Returns a prompt as the model would see it. `may_be_longer` is than the context."""
        if isinstance(prompt, list):
            return TokenisedPrompt(prompt, f"{field}.token_ids")
        if isinstance(prompt, str):
            text, offer, field = prompt, None, f"{field}.text"
        else:
            parses, field = self.defaults.parses_reasoning, f"{field}.chat"
            chat = with_effort(prompt, parses, field)
            text, offer = check_chat(chat, self.codec, parses, field, has_format)
            field += ".messages"
        check_text_size(text, self.codec, self.model.context_length, field, may_be_longer)
        if add_special_tokens is None:  # a template writes its own
            add_special_tokens = isinstance(prompt, str)
        ids = self.codec.encode(text, add_special_tokens=add_special_tokens) if text else []
        return TokenisedPrompt(ids, field, text, offer)

    def check(
        self,
        prompt: DecodedPrompt,
        field: str,
        parameters: Parameters,
        seed: int,
        answer: Grammar | None,
        thinking_budget: int | None,
    ) -> ValidPrompt:
        codec, keeps = self.codec, self._num_kept_tokens(parameters)
        adds_special = parameters.get("add_special_tokens")
        whole = self.tokenise(prompt, field, adds_special, bool(keeps), answer is not None)
        ids, offer = whole.token_ids[-keeps:] if keeps else whole.token_ids, whole.tools
        text = whole.text if len(ids) == len(whole.token_ids) else None
        if not ids:
            raise InvalidRequestError(whole.field, "the prompt is empty")
        max_tokens = self._max_tokens(checked(parameters, "max_tokens"), whole.field, len(ids))
        check_token_ids(whole.field, ids, self.model.vocab_size)

        thinking = None
        if isinstance(prompt, Chat) and self.defaults.parses_reasoning:
            if style := codec.thinking_style(is_parsed=True):
                thinking = parsed_thinking(style, prompt, whole.text or "", thinking_budget)
        elif offer:
            thinking = unparsed_thinking(ids, offer, answer is not None, codec)
        return ValidPrompt(
            array("I", ids),
            text,
            max_tokens,
            prompt_seed(seed, ids) if checked(parameters, "seed_scope") == "prompt" else seed,
            offer,
            reply_grammar(answer, offer, thinking, codec.special, f"{field}.chat.tools"),
            thinking,
            budget_of(thinking, offer is not None, codec),
            opens_turn=isinstance(prompt, Chat) and not prompt.continue_final_message,
            echoed_text=self._echoed(text, ids) if parameters.get("echo") else "",
        )

    def _num_kept_tokens(self, parameters: Parameters) -> int | None:
        """Returns how many of its last tokens a prompt keeps, if it is to be truncated."""
        count: int | None = checked(parameters, "truncate_prompt_tokens")
        require(count != 0, "truncate_prompt_tokens", "positive, or -1 for as many as fit", count)
        if count != -1:
            return count
        asked, context = checked(parameters, "max_tokens"), self.model.context_length
        # A max_tokens that no prompt leaves room for is refused, or clamped, later.
        return context - 1 if asked is None or asked >= context else context - int(asked)

    def _max_tokens(self, asked: int | None, prompt_field: str, prompt_length: int) -> int:
        context = self.model.context_length
        room = context - prompt_length
        if room < (0 if asked == 0 else 1):
            problem = (
                f"{prompt_length} tokens leave no room for a reply "
                f"in the context of {context} tokens"
            )
            raise ContextLengthError(prompt_field, problem, context)
        if asked is None:
            return room if self.defaults.max_tokens is None else min(self.defaults.max_tokens, room)
        if asked > room and not self.defaults.clamps_max_tokens:
            problem = (
                f"{asked} is too many: the prompt's {prompt_length} tokens leave {room} "
                f"of the context of {context}"
            )
            raise ContextLengthError("max_tokens", problem, context)
        return min(asked, room)

    def _echoed(self, text: str | None, ids: list[int]) -> str:
        if text is not None:
            return text
        return b"".join(self.codec.token_bytes[token] for token in ids).decode(errors="replace")
