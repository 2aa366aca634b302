"""The waves of vLLM issue 9441 with drafts, against each request alone with none."""

from benchmarks.gpu_job import replies
from benchmarks.gpu_job.job import Job
from benchmarks.gpu_job.results import Record
from seedspec.parameters import Parameters
from seedspec.types import Completion
from seedspec_cli.check.cases import Case, waves


def send_waves(job: Job, record: Record) -> None:
    plan, services = job.plan, job.services(job.plan.setup, record)
    drafted, plain = (services.gateway(count).client for count in (plan.draft_tokens, 0))
    record.add(fingerprint=dict(drafted.model().fingerprint_parts))
    references: dict[Case, Completion] = {}
    rows: list[dict[str, object]] = []
    sent: list[Completion] = []

    def parameters(case: Case) -> Parameters:
        sampling = Parameters(seed=case.seed, temperature=case.temperature)
        return {**sampling, "max_tokens": plan.wave_tokens, "logprobs": 1}

    def reference(case: Case) -> Completion:
        """Returns the reply alone. Its salt keeps it from using KV that a wave computed."""
        if case not in references:
            apart: Parameters = {**parameters(case), "cache_salt": "alone"}
            references[case] = plain.generate(case.prompt, **apart)
        return references[case]

    for temperature in plan.wave_temperatures:
        for name, cases in waves(plan.wave_size // 2, [temperature]).items():
            wave = replies.together(drafted, [(case.prompt, parameters(case)) for case in cases])
            sent += wave
            num_sound = 0
            for case, reply in zip(cases, wave, strict=True):
                alone = reference(Case(case.prompt, temperature, reply.seed if temperature else 0))
                problem = replies.defect(reply, plan.wave_tokens) or replies.difference(
                    reply, alone
                )
                if problem:
                    record.fail(f"{name} wave, {case.describe()}, as {reply.seed}: {problem}")
                num_sound += not problem
            row = {"wave": name, "temperature": temperature, "replies": len(wave)}
            rows.append({**row, "same_as_alone": num_sound, **replies.count_drafts(wave)})
            record.add(waves=rows)
            print(f"{name} at temperature {temperature:g}: {num_sound} of {len(wave)} as alone")

    drafts = replies.count_drafts(sent)
    record.add(drafts=drafts, sample=sent[-1].text[:200])
    print(f"{drafts['accepted']} drafts were accepted, and {drafts['rejected']} rejected")
    for problem in replies.untested_outcomes(drafts):
        record.fail(problem)
