"""New weights for a drafter."""

import pytest

from seedspec import InvalidRequestError, RequestError
from tests.policies.support import ASK, Underway, answer, gateway
from tests.support import models
from tests.support.services import bits, wait_until
from tests.support.speculators import Speculator


def rejected(front, drafter):
    """Of the drafts for one reply, once the drafter is connected."""
    (link,) = front.gateway._fleet.drafters
    wait_until(lambda: link.info and link.info.worker_id == drafter.engine.info.worker_id)
    reply = ASK.send(front.client)
    assert reply.usage.accepted_draft_tokens + reply.usage.rejected_draft_tokens
    return reply.usage.rejected_draft_tokens, bits(reply)


@pytest.mark.parametrize("in_place", [False, True])
def test_drafts_follow_the_new_weights_and_no_reply_changes(updatable, shelf, in_place):
    drafter = updatable.drafter(shelf.base(2), update_in_place=in_place)
    front = gateway(updatable, shelf, updatable.verifier(shelf.base(0)), drafter)
    reference = shelf.fresh(shelf.base(0))
    assert rejected(front, drafter)[0] > 0
    underway = Underway(front)
    front.client.update_draft_weights(shelf.base(0))
    assert rejected(front, drafter) == (0, reference)
    assert underway.finish() == reference
    assert len(drafter.engine.residents.bases) == 1

    with pytest.raises(InvalidRequestError, match="hidden size"):
        front.client.update_draft_weights(
            models.save(models.llama(hidden_size=48), shelf.new_folder())
        )
    drafter.stop()
    drafter = updatable.drafter(shelf.base(2), drafter.port)
    wait_until(lambda: drafter.engine.info.draft_version)
    assert rejected(front, drafter) == (0, reference)


def test_the_ratio_rule_refuses_new_draft_weights_from_any_gateway(updatable, shelf):
    workers = updatable.verifier(shelf.base(0)), updatable.drafter(shelf.base(2))
    ratio = gateway(updatable, shelf, *workers, acceptance="ratio")
    with pytest.raises(RequestError, match="--acceptance ratio"):
        ratio.client.update_draft_weights(shelf.base(1))
    ratio.client.update_weights(shelf.base(1))
    fresh = updatable.gateway(
        shelf.base(1),
        updatable.verifier(shelf.base(1)),
        workers[1],
        acceptance="ratio",
        settings={"served_model_name": "base"},
    )
    assert answer(ratio.client) == answer(fresh.client)
    gateway(updatable, shelf, *workers).client.update_draft_weights(shelf.base(1))
    wait_until(lambda: "no drafter is connected" in ratio.gateway.why_not_ready)


def test_a_speculator_takes_another_of_its_sizes(updatable, shelf):
    first, second, other = (
        Speculator(**config).save(shelf.new_folder()) for config in ({}, {}, {"n_predict": 1})
    )
    drafter = updatable.drafter(first)
    front = gateway(updatable, shelf, updatable.verifier(shelf.base(0)), drafter)
    for folder, cause in [(other, "has other sizes"), (shelf.base(1), "is not a speculator")]:
        with pytest.raises(InvalidRequestError, match=cause):
            front.client.update_draft_weights(folder)
    front.client.update_draft_weights(second)
    assert drafter.engine.speculator.config.model == second
    assert rejected(front, drafter)[1] == shelf.fresh(shelf.base(0))


def test_lookup_has_no_weights(updatable, shelf):
    front = gateway(
        updatable, shelf, updatable.verifier(shelf.base(0)), updatable.drafter("suffix")
    )
    with pytest.raises(InvalidRequestError, match="has no weights"):
        front.client.update_draft_weights(shelf.base(1))
