"""What the property tests and the fuzzers share: for each parser, its seeds and its oracle.

An oracle takes any bytes, and raises only if the parser is at fault.
"""

from importlib import import_module

NAMES = ("receipts", "batch-lines", "tool-calls", "packed-arrays")


def load(name):
    """Returns a module with `SEEDS` (inputs), `WORDS` (to splice into them) and `check(data)`."""
    return import_module(f"tests.fuzz.{name.replace('-', '_')}")
