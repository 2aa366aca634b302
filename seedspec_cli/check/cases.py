"""The requests. Each prompt reads both as a chat message and as text to continue."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice


@dataclass(frozen=True)
class Case:
    prompt: str
    temperature: float
    seed: int | None = None
    fields: tuple[tuple[str, float], ...] = ()  # more for its body
    seed_scope: str | None = None

    @property
    def is_short(self) -> bool:
        return "max_tokens" in dict(self.fields)

    def shortened(self) -> "Case":
        return replace(self, fields=(*self.fields, ("max_tokens", 2)))

    def describe(self) -> str:
        prompt = self.prompt if len(self.prompt) <= 40 else self.prompt[:37] + "..."
        seed = "unseeded" if self.seed is None else f"seed {self.seed}"
        return f"{prompt!r}, temperature {self.temperature:g}, {seed}"


STORY = "Invent a strange animal, and describe its day.\n\nThe"

# Open questions, where near-ties are common. The lengths differ, so that rows don't line up.
REFERENCES = [
    Case("Explain why the sea is salty.\n\nThe sea", 0),
    Case("Write a Python class for a queue of jobs with priorities.\n\nimport", 0),
    Case(STORY, 0.8, 0),
    Case("Write a toast for a retiring bus driver who never once ran late.\n\nFriends,", 0.8, 7),
    Case("List unusual uses for a brick.\n\n1.", 1, 42),
    Case("Plan a rainy weekend in a small town, on very little money.\n\nOn Saturday", 1, 1234),
]

NEIGHBOURS = [
    Case("Name some rivers.\n\n1.", 0.8),
    Case(
        "Describe a market at dawn, with its sounds and its smells.\n\nThe",
        1,
        None,
        (("top_p", 0.5),),
    ),
    Case("Count from one to fifty.\n\nOne, two,", 0),
    Case("Give advice to a new cook.\n\nFirst,", 1.3, 5, (("top_k", 3),)),
    Case("Write a song about trains.\n\nOh,", 0.7, 6, (("frequency_penalty", 0.8),)),
    Case("Say hello in many languages.\n\nFrench:", 0.5, None, (("max_tokens", 3),)),
]

# Servers cache whole blocks of tokens, so a prompt must be this long to be found again.
LONG_PROMPT = (
    "A ferry leaves the island at seven, at noon and at five, unless there is fog. The baker "
    "takes the first, the doctor the second, and the teacher the last, but on market days they "
    "all try for the first, which holds only two. Say how they might settle it.\n\nThey could"
)

# The last two are equal in their low 32 bits.
SEEDS = [2, 3, 1, 2**32 + 1]

PHRASE = (
    "Write the following phrase exactly 20 times: I will never miss any tokens.\n"
    "1: I will never miss any tokens.\n2: "
)
PIZZA = "How to make pizza"


def waves(half: int, temperatures: Sequence[float]) -> dict[str, list[Case]]:
    """Returns those of vLLM issue 9441, where an unseeded request that was batched with seeded ones
    under speculation came out as gibberish.

    Each has `2 * half` requests.
    """

    def cases(prompt: str, seed: int | None, count: int) -> list[Case]:
        return [Case(prompt, each, seed) for each in islice(cycle(temperatures), count)]

    return {
        "unseeded": cases(PHRASE, None, 2 * half),
        "seeded": cases(PHRASE, 0, half) + cases(PIZZA, 0, half),
        "mixed": cases(PHRASE, None, half) + cases(PIZZA, 0, half),
    }
