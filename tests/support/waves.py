"""The three waves of vLLM issue 9441: an unseeded request beside seeded ones printed `!!!!`."""

from seedspec_cli.check.cases import PHRASE, waves
from tests.support.services import ask, bits, together


def check_9441_waves(client, reference_client, temperature, max_tokens=220):
    usual = {"temperature": temperature, "stop": "20:", "max_tokens": max_tokens}
    references, all_replies = {}, []
    for cases in waves(5, [temperature]).values():
        wave = [ask(case.prompt, seed=case.seed, **usual) for case in cases]
        replies = together(client, wave)
        all_replies += replies
        for request, reply in zip(wave, replies, strict=True):
            key = request.prompt, reply.seed
            if key not in references:
                references[key] = request.replaying(reply).send(reference_client)
            assert bits(reply) == bits(references[key])
    distinct = {reply.token_ids for (prompt, _), reply in references.items() if prompt == PHRASE}
    assert (len(distinct) == 1) == (temperature == 0)
    return all_replies
