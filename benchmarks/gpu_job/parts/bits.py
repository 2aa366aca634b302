"""Seeded replies of a small model, against those that are pinned for the kernel family."""

import json
from typing import Any

from benchmarks.gpu_job import goldens, replies
from benchmarks.gpu_job.job import Job
from benchmarks.gpu_job.plans import Setup
from benchmarks.gpu_job.results import Record
from seedspec.parameters import Parameters

_SAMPLINGS: dict[str, Parameters] = {
    "greedy": {"seed": 0, "temperature": 0},
    "truncated": {
        "seed": 2**40 + 1,
        "temperature": 1.5,
        "top_k": 40,
        "top_p": 0.9,
        "min_p": 0.01,
        "logprobs_mode": "sampled",
    },
    "penalised": {
        "seed": -7,
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.4,
        "presence_penalty": -0.2,
        "logit_bias": {300: 2.5},
    },
}


def compare_bits(job: Job, record: Record) -> None:
    """Records seeded replies, and compares them with the pinned ones.

    A family with nothing pinned passes if its replies are the same alone and together.
    """
    recorded: list[dict[str, Any]] = []
    verdicts: dict[str, str] = {}
    for setup in job.plan.pinned_setups:
        bits = _record_bits(job, setup, record)
        path, verdict = goldens.golden_path(job.options.goldens, bits), "not pinned"
        if path.exists():
            problems = goldens.differences(bits, json.loads(path.read_text()))
            verdict = "different" if problems else "same"
            for problem in problems:
                record.fail(f"{path.name}: {problem}")
        print(f"{path.name}: {verdict}", flush=True)
        recorded.append(bits)
        verdicts[path.name] = verdict
        record.add(goldens=verdicts, bits=recorded)


def _record_bits(job: Job, setup: Setup, record: Record) -> dict[str, Any]:
    plan, client = job.plan, job.services(setup, record).gateway(0).client
    requests: dict[str, replies.Request] = {
        f"{length} tokens, {name}": (
            replies.random_prompt(setup.target, f"{length} {name}", length),
            {**sampling, "max_tokens": plan.pinned_tokens, "logprobs": 1},
        )
        for length in plan.pinned_prompt_lengths
        for name, sampling in _SAMPLINGS.items()
    }
    crowded = replies.together(client, list(requests.values()))
    spelt = {}
    for (name, (prompt, parameters)), reply in zip(requests.items(), crowded, strict=True):
        cold: Parameters = {**parameters, "cache_salt": "alone"}
        alone = client.generate(prompt, **cold)
        if problem := replies.defect(reply, plan.pinned_tokens) or replies.difference(reply, alone):
            record.fail(f"{name}: {problem}")
        spelt[name] = replies.spelt(alone)
    parts = client.model().fingerprint_parts
    return {
        "family": parts["kernels"],
        "numerics": parts["numerics"],
        "model": f"{setup.target.name} {'bf16' if setup.quantize == 'none' else setup.quantize}",
        "weights": parts["weights"],
        "replies": spelt,
    }
