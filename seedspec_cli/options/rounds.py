"""The flags that decide what the gateway puts in a round."""

from typing import Annotated

from gateway.config import CPU_CHUNK_TOKENS, GPU_CHUNK_TOKENS
from seedspec.errors import StartupError
from seedspec.workers import sampling
from seedspec_cli.options import flags_under

flag = flags_under("Rounds")

MAX_DRAFT_TOKENS = 64

NumDraftTokens = Annotated[
    str,
    flag(
        "num-draft-tokens",
        "Tokens to draft in a round; auto drafts less under load.",
        metavar="auto|N",
    ),
]
Acceptance = Annotated[
    sampling.Acceptance,
    flag("acceptance", "Under ratio, replies also depend on the drafter and the draft length."),
]
NoOverlap = Annotated[bool, flag("no-overlap", "Never draft and verify at the same time.")]
IgnorePriority = Annotated[bool, flag("ignore-priority", "Give every request the priority 0.")]
MaxBatchSize = Annotated[int, flag("max-batch-size", "Requests that run at once.", min=1)]
PrefillChunkTokens = Annotated[
    int | None,
    flag(
        "prefill-chunk-tokens",
        f"Prompt tokens in one round. By default {CPU_CHUNK_TOKENS} for a verifier on a CPU, and "
        f"{GPU_CHUNK_TOKENS} for one on a GPU.",
        min=1,
    ),
]


def parse_num_draft_tokens(value: str) -> int | None:
    """Returns --num-draft-tokens as a number, or None for "auto"."""
    if value == "auto":
        return None
    if not value.isdecimal() or int(value) > MAX_DRAFT_TOKENS:
        raise StartupError(
            f"--num-draft-tokens must be auto or 0 to {MAX_DRAFT_TOKENS}, not {value!r}"
        )
    return int(value)
