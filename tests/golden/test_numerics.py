"""No commit, compiler or CPU may change a bit without a new numerics version."""

import json

import pytest

from tests.golden.replies import GENERATED, PINNED, PUBLISHED, replies_of
from tests.support.cpu import NATIVE_PATHS

_ADVICE = "if that is meant, raise NUMERICS_VERSION, and run: python -m tests.golden.replies"


def check(name, backend, folder):
    weights, *replies = replies_of(name, backend, folder)
    pinned_weights, *pinned = json.loads(PINNED.read_text())[f"{backend} {name}"]
    assert weights == pinned_weights, "this is another model than the one that was pinned"
    assert replies == pinned, f"a reply's bits have changed; {_ADVICE}"


@pytest.mark.parametrize("path", NATIVE_PATHS)
@pytest.mark.parametrize(
    "name", [*GENERATED, *(pytest.param(name, marks=pytest.mark.hub) for name in PUBLISHED)]
)
def test_every_native_path_gives_the_pinned_bits(name, path, tmp_path, monkeypatch):
    monkeypatch.setenv("SEEDSPEC_CPU_ISA", path)
    check(name, "native", tmp_path)


@pytest.mark.parametrize("name", GENERATED)
def test_the_reference_gives_its_own(name, tmp_path):
    check(name, "reference", tmp_path)
