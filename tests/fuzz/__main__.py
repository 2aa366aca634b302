"""Fuzzes one parser with Atheris, guided by coverage. It fails at the first finding.

python -m tests.fuzz NAME -max_total_time=600
python -m tests.fuzz NAME build/fuzz/NAME/crash-...    runs one input again

The flags are libFuzzer's. The corpus is kept in build/fuzz/NAME, so each run goes on from the last.
"""

import sys
from importlib.machinery import PathFinder
from pathlib import Path

import atheris

from tests.fuzz import targets


def main(name, *arguments):
    # Atheris gets no coverage through an editable install's loader, so import from the checkout.
    sys.meta_path.insert(0, PathFinder)
    with atheris.instrument_imports(include=["gateway", "seedspec", "seedspec_cli"]):
        target = targets.load(name)
    folder = Path("build", "fuzz", name)
    corpus, dictionary = folder / "corpus", folder / "dictionary"
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(target.SEEDS):
        (corpus / f"seed-{index}").write_bytes(seed)
    words = ("".join(f"\\x{byte:02x}" for byte in word) for word in target.WORDS if len(word) < 64)
    dictionary.write_text("".join(f'"{word}"\n' for word in words))

    flags = [f"-dict={dictionary}", f"-artifact_prefix={folder}/", "-timeout=10", "-max_len=4096"]
    if all(argument.startswith("-") for argument in arguments):
        flags.append(str(corpus))
    atheris.Setup([sys.argv[0], *flags, *arguments], atheris.instrument_func(target.check))
    atheris.Fuzz()


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in targets.NAMES:
        sys.exit(f"name one of {', '.join(targets.NAMES)}")
    main(*sys.argv[1:])
