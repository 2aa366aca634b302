"""Reads from a GRPOTrainer what it would sample, and how."""

from typing import Any

from trl import GRPOTrainer
from trl.data_utils import is_conversational

from seedspec.errors import SeedspecError
from seedspec.parameters import Parameters

_WITHOUT_EFFECT = ("bos_token_id", "cache_implementation", "pad_token_id", "use_cache")


def check_supported(trainer: GRPOTrainer) -> None:
    """Raises SeedspecError for a setting under which the trainer would not learn from its policy
    as seedspec samples it.
    """
    plugin = trainer.accelerator.state.deepspeed_plugin
    refused = {
        "use_vllm": trainer.args.use_vllm,
        "tools or environment_factory, whose later turns TRL samples itself": (
            trainer.tools or trainer.environment_factories
        ),
        "FSDP, which shards the weights": trainer.is_fsdp_enabled,
        "DeepSpeed's ZeRO stage 3, which shards the weights": plugin and plugin.zero_stage == 3,
    }
    for setting, is_set in refused.items():
        if is_set:
            raise SeedspecError(f"seedspec's rollout function does not work with {setting}")


def tokenize(trainer: GRPOTrainer, prompts: list[Any]) -> list[list[int]]:
    """Returns the ids that the trainer would give the prompts. The server's own may differ."""
    tokenizer = trainer.processing_class
    if is_conversational({"prompt": prompts[0]}):
        encoded = tokenizer.apply_chat_template(
            prompts,
            chat_template=trainer.chat_template,
            add_generation_prompt=True,
            return_dict=True,
            **trainer.chat_template_kwargs,
        )
    else:
        encoded = tokenizer(text=prompts)
    return list(encoded["input_ids"])


def sampling_parameters(trainer: GRPOTrainer) -> Parameters:
    """Translates the trainer's arguments for `generate`. It leaves none to the server's flags."""
    given = {name: value for name, value in trainer.generation_kwargs.items() if value is not None}
    ends, temperature = given.pop("eos_token_id", []), given.pop("temperature", 1.0)
    parameters = Parameters(
        max_tokens=given.pop("max_new_tokens", None),
        min_tokens=given.pop("min_new_tokens", 0),
        temperature=temperature if given.pop("do_sample", False) else 0.0,
        top_k=given.pop("top_k", 0),
        top_p=given.pop("top_p", 1.0),
        min_p=given.pop("min_p", 0.0),
        repetition_penalty=given.pop("repetition_penalty", 1.0),
        presence_penalty=0.0,
        frequency_penalty=0.0,
        ignore_eos=True,  # the trainer's end tokens count, and not the checkpoint's
        stop_token_ids=[ends] if isinstance(ends, int) else ends,
        seed_scope="request",
        logprobs=0,
        logprobs_mode="sampled",
    )
    if unknown := ", ".join(sorted(given.keys() - _WITHOUT_EFFECT)):
        raise SeedspecError(f"seedspec's rollout function lacks the generation_kwargs {unknown}")
    return parameters
