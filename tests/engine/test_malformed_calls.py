"""Workers, over real gRPC, sent sound entries with any one or two fields spoiled."""

import math

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor
from hypothesis import given, settings
from hypothesis import strategies as st

from seedspec.v1 import draft_pb2, draft_pb2_grpc, verify_pb2, verify_pb2_grpc
from seedspec.workers.messages import Leaf, ProposeEntry, SequenceSetup, SequenceUpdate, VerifyEntry
from seedspec.workers.sampling import Constraints, Proposal, Sampling
from seedspec.workers.token_log import TokenLog
from tests.support.services import Services
from tests.support.speculators import Speculator
from tests.support.tokenizers import VOCAB_SIZE

COUNTS = [0, 1, 2, 15, 16, 17, 64, VOCAB_SIZE - 1, VOCAB_SIZE, 2**31 - 1, 2**31, 2**32 - 1]
REALS = [0, -1, 1e-46, 0.5, 3e38, 1e300, math.inf, -math.inf, math.nan]
VALUES = {
    FieldDescriptor.TYPE_UINT32: st.sampled_from(COUNTS),
    FieldDescriptor.TYPE_FIXED64: st.sampled_from([0, 2**64 - 1]),
    FieldDescriptor.TYPE_INT64: st.sampled_from([-(2**63), 2**63 - 1]),
    FieldDescriptor.TYPE_DOUBLE: st.sampled_from(REALS),
    FieldDescriptor.TYPE_FLOAT: st.sampled_from(REALS),
    FieldDescriptor.TYPE_BOOL: st.booleans(),
    FieldDescriptor.TYPE_STRING: st.sampled_from(["", "\0", "00-zz", "start: ("]),
    FieldDescriptor.TYPE_BYTES: st.sampled_from([b"", b"\xff" * 143, b"\xff" * 144]),
}


def fields_of(message):
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type is None or field.message_type.GetOptions().map_entry:
            yield message, field
        else:
            for inner in value if field.is_repeated else [value]:
                yield from fields_of(inner)


def spoil(data, entry):
    fields = list(fields_of(entry))
    message, field = fields[data.draw(st.integers(0, len(fields) - 1))]
    if field.message_type:
        getattr(message, field.name)[data.draw(st.sampled_from(COUNTS))] = data.draw(
            st.sampled_from(REALS)
        )
    elif field.is_repeated:
        getattr(message, field.name)[:] = data.draw(st.lists(VALUES[field.type], max_size=20))
    else:
        setattr(message, field.name, data.draw(VALUES[field.type]))


def sound_entry(role, name, is_ratio):
    sampling = Sampling(1, top_k=9, top_p=0.9, logprobs=2, frequency_penalty=0.5)
    setup = SequenceSetup(12, sampling, Constraints((2,), min_tokens=is_ratio * 9))
    update = SequenceUpdate(name, 0, TokenLog().prefix_hash(0), range(10, 25), setup)
    if role != "verifier":
        return ProposeEntry(update, 3, 0.01, is_ratio, b"\x80\x3f" * 72).encode()
    proposals = [Proposal(token, [token, 9], [math.log(0.5)] * 2) for token in (5, 6)] * is_ratio
    return VerifyEntry(update, [5, 6], False, [24], [Leaf(1, 7)], proposals, True).encode()


@pytest.fixture(scope="module", params=["verifier", "model", "speculator", "suffix"])
def worker(request, target, tmp_path_factory):
    role, options = request.param, {"kv_cache_tokens": 128, "prefix_cache": False}
    with Services() as services:
        if role == "verifier":
            started, message = services.verifier(target, **options), verify_pb2.VerifyRequest
        else:
            speculator = Speculator().save(tmp_path_factory.mktemp("speculator"))
            name = {"model": target, "speculator": speculator}.get(role, role)
            started, message = services.drafter(name, **options), draft_pb2.ProposeRequest
        with grpc.insecure_channel(started.address) as channel:
            verify = verify_pb2_grpc.VerifyServiceStub(channel)
            draft = draft_pb2_grpc.DraftServiceStub(channel)
            method = verify.Verify if role == "verifier" else draft.Propose
            worker_id = started.engine.info.worker_id

            def call(*entries):
                results = method(message(worker_id=worker_id, entries=entries)).results
                method(
                    message(worker_id=worker_id, released=[it.update.sequence_id for it in entries])
                )
                assert started.is_empty
                return results

            yield role, call


@settings(max_examples=400)
@given(data=st.data(), is_ratio=st.booleans(), num_faults=st.integers(1, 2))
def test_a_spoiled_entry_fails_no_call_and_changes_no_neighbour(worker, data, is_ratio, num_faults):
    role, call = worker
    good, bad = (sound_entry(role, name, is_ratio) for name in ("good", "bad"))
    for _ in range(num_faults):
        spoil(data, bad)
    (alone,) = call(good)
    assert not alone.HasField("refusal")
    assert call(good, bad)[0] == alone
