"""Adapters beside the base, and updates, on a running server."""

import asyncio
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from benchmarks.gpu_job import replies
from benchmarks.gpu_job.job import Job
from benchmarks.gpu_job.models import trained
from benchmarks.gpu_job.parts.speed import run_streams
from benchmarks.gpu_job.plans import Plan, Setup
from benchmarks.gpu_job.results import Record
from seedspec import Client
from seedspec.parameters import Parameters


def change_policies(job: Job, record: Record) -> None:
    """Loads adapters, updates the weights, and updates them back, for each of the plan's setups.

    A policy's replies must be the same alone, beside the others', and after both updates.
    """
    rows: list[dict[str, Any]] = []
    for setup in job.plan.updated_setups:
        rows.append({"model": setup.target.name, **_change(job, setup, record)})
        print(rows[-1], flush=True)
        record.add(rows=rows)


def _change(job: Job, setup: Setup, record: Record) -> dict[str, Any]:
    plan, target, folder = job.plan, setup.target, job.options.folder
    client, names = job.services(setup, record).gateway(0).client, list[str]()
    loads = []
    for seed in range(plan.num_adapters):
        names.append(f"adapter-{seed}")
        path = trained.write_adapter(target, seed, folder)
        loads.append(_seconds(partial(client.load_adapter, names[-1], path, replace=True)))

    prompt = replies.random_prompt(target, "policies", plan.policy_prompt_length)
    usual: Parameters = {"seed": 1, "max_tokens": plan.pinned_tokens, "logprobs": 1}
    asked: list[Parameters] = [{**usual, "model": name} for name in (None, *names)]
    alone = [client.generate(prompt, **it) for it in asked]
    if len({repr(replies.spelt(reply)) for reply in alone}) < len(alone):
        record.fail(f"{target.name}: two policies give the same reply")

    def differences(when: str) -> list[str | None]:
        sent = replies.together(client, [(prompt, {**it, "cache_salt": when}) for it in asked])
        return [*map(replies.difference, sent, alone)]

    def require_same(when: str) -> None:
        for name, problem in zip(["the base", *names], differences(when), strict=True):
            if problem:
                record.fail(f"{target.name}, {name}, {when}: {problem}")

    require_same("in a batch")
    speeds = [_speeds(client, plan, setup, names, count) for count in plan.adapted_stream_counts]
    base = folder / target.name
    updates = [_seconds(partial(client.update_weights, trained.write_update(target, base)))]
    if not all(differences("after an update")):
        record.fail(f"{target.name}: an update left a reply as it was")
    updates.append(_seconds(partial(client.update_weights, base)))
    require_same("after an update back")
    for name in names:
        client.unload_adapter(name)
    return {"adapter_seconds": loads, "update_seconds": updates, "speeds": speeds}


def _speeds(
    client: Client, plan: Plan, setup: Setup, names: Sequence[str], streams: int
) -> dict[str, float]:
    """Returns the tokens a second of so many streams: on the base, and spread over the adapters."""
    prompts = [
        replies.random_prompt(setup.target, f"stream {index}", plan.stream_prompt_length)
        for index in range(streams)
    ]
    figures: dict[str, float] = {"streams": streams}
    for kind, models in [("base", ()), ("adapted", names)]:
        run = partial(run_streams, client.address, prompts, models=models)
        asyncio.run(run(2))  # it caches the prompts, and captures the graphs
        runs = [asyncio.run(run(plan.stream_tokens)) for _ in range(plan.repeats)]
        figures[kind] = statistics.median(it.tokens_per_second for it in runs)
    return figures


def _seconds(call: Callable[[], object]) -> float:
    start = time.monotonic()
    call()
    return round(time.monotonic() - start, 2)
