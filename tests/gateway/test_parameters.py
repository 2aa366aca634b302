"""The table of parameters, against the other places where a parameter is declared."""

import math
from dataclasses import fields

import pytest

from gateway.fronts.http.requests import translate_completion
from gateway.validation.parameters import check_sampling
from seedspec import InvalidRequestError
from seedspec.parameters import PARAMETERS, SAMPLED
from seedspec.v1 import generation_pb2
from seedspec.workers.messages import SequenceSetup, SequenceUpdate
from seedspec.workers.sampling import Sampling
from seedspec_engine.entry_checks import problem_with

REAL = [parameter for parameter in SAMPLED if parameter.type is float]


def test_the_proto_has_the_same_parameters():
    assert {*generation_pb2.Parameters.DESCRIPTOR.fields_by_name} == {*PARAMETERS}


def test_the_samplers_have_the_same_defaults():
    defaults = {field.name: field.default for field in fields(Sampling)}
    assert [defaults[it.name] for it in SAMPLED] == [it.default for it in SAMPLED]


@pytest.mark.parametrize("parameter", REAL, ids=lambda parameter: parameter.name)
def test_a_bound_gets_from_http_to_a_worker_and_nothing_beyond_it_does(parameter):
    def sampling_of(value):
        body = {"prompt": "a", parameter.name: value}
        return check_sampling(translate_completion(body).parameters, 100)

    def problem(sampling):
        setup = SequenceSetup.decode(SequenceSetup(1, sampling).encode())
        return problem_with(SequenceUpdate("a", 0, 0, [1], setup), 100, 100)

    for bound, outwards in zip(parameter.bounds, (-math.inf, math.inf), strict=True):
        assert getattr(sampling_of(bound), parameter.name) == pytest.approx(bound)
        assert problem(sampling_of(bound)) is None
        with pytest.raises(InvalidRequestError, match=f"^{parameter.name}: must be from"):
            sampling_of(math.nextafter(bound, outwards))
    for value in (math.inf, -math.inf, math.nan):
        assert "out of range" in problem(Sampling(0, **{parameter.name: value}))
