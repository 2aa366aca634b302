"""Requests and workers' settings, drawn from a seeded generator."""

from tests.support.services import Ask
from tests.support.tokenizers import EOS, VOCAB_SIZE

CONTEXT = 96
ENDINGS_AND_FORMATS = [
    {},
    {"stop": ["the", "q"]},
    {"stop_token_ids": list(range(40, 50))},
    {"ignore_eos": True},
    {"json_object": True},
    {"json_schema": {"type": "array", "items": {"type": ["integer", "boolean"]}, "minItems": 2}},
    {"regex": "[a-z ]{3,40}[.!]"},
    {"choice": ["never miss", "never mind", "the END"]},
]
TOKEN_RULES = [
    {},
    {"seed_scope": "prompt", "prompt_logprobs": 2},
    {"bad_words": ["the", "ab", "q"], "skip_special_tokens": False},
    {"allowed_token_ids": [EOS, *range(30, 120)], "include_stop_str_in_output": True},
    {"truncate_prompt_tokens": 16},
    {},
    {},
]
FORMATS = ("json_object", "json_schema", "regex", "choice")


class Many(Ask):
    def send(self, client):
        return client.generate_many([self.prompt], **self.parameters)


def draw_request(rng):
    prompt = [rng.randrange(VOCAB_SIZE) for _ in range(rng.choice([1, 2, 15, 16, 17, 33, 60]))]
    shared = min(rng.choice([0, 15, 16, 40]), len(prompt))
    prompt[:shared] = range(10, 10 + shared)
    parameters = {
        "seed": rng.choice([0, -1, rng.getrandbits(63)]),
        "max_tokens": rng.randint(1, CONTEXT - 60),
        "temperature": rng.choice([0, 0.3, 0.8, 1, 1.7]),
        "top_k": rng.choice([None, None, 1, 7, 100]),
        "top_p": rng.choice([None, None, 0.5, 0.95]),
        "min_p": rng.choice([None, None, 0.05]),
        "logprobs": rng.choice([0, 3]),
        "logprobs_mode": rng.choice(["raw", "sampled"]),
        "n": rng.choice([1, 1, 1, 3]),
        "presence_penalty": rng.choice([None, None, 1.3]),
        "frequency_penalty": rng.choice([None, None, -0.4, 0.7]),
        "repetition_penalty": rng.choice([None, None, 1.2]),
        "logit_bias": rng.choice([None, None, {EOS: 5.5, 40: 3.1, 41: -100}]),
        "echo": rng.choice([False, True]),
        **rng.choice(ENDINGS_AND_FORMATS),
    }
    parameters["min_tokens"] = rng.choice([0, rng.randint(0, parameters["max_tokens"])])
    parameters["priority"] = [None, None, None, -1, 1][parameters["max_tokens"] % 5]
    parameters["return_sampling_mask"] = parameters["max_tokens"] % 3 == 0
    rules = TOKEN_RULES[parameters["max_tokens"] % len(TOKEN_RULES)]
    if parameters.keys().isdisjoint(FORMATS) or "seed_scope" in rules:  # or no token might fit
        parameters |= rules
    return Many(prompt, parameters, delay=rng.choice([0, 0, 0.002, 0.01]))


def draw_worker(rng):
    return {
        "threads": rng.choice([1, 2, 3, 5]),
        "kv_cache_tokens": rng.choice([CONTEXT, 128, 4096]),
        "max_model_len": CONTEXT,
        "prefix_cache": rng.choice([True, True, False]),
    }
