"""Each parser's oracle, on its seeds and on seeded edits of them."""

import random

import pytest

from tests.fuzz import targets

NUM_EDITED = {"receipts": 400, "batch-lines": 5000, "tool-calls": 1000, "packed-arrays": 9000}


def edited(data, target, chance):
    for _ in range(chance.choice([1, 1, 2, 4])):
        at, other = chance.randint(0, len(data)), chance.choice(target.SEEDS)
        word = chance.choice(target.WORDS)
        data = data[:at] + chance.choice(
            [
                word + data[at:],
                word + data[at + len(word) :],
                data[at + chance.randint(1, 9) :],
                other[chance.choice([0, chance.randint(0, len(other))]) :],
            ]
        )
    return data


@pytest.mark.parametrize("name", targets.NAMES)
def test_no_input_breaks_the_parser(name):
    target, chance = targets.load(name), random.Random(0)
    edits = [edited(chance.choice(target.SEEDS), target, chance) for _ in range(NUM_EDITED[name])]
    for data in [*target.SEEDS, *edits]:
        try:
            target.check(data)
        except Exception as error:
            error.add_note(f"The input: {data!r}")
            raise
