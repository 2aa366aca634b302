"""Checkpoints and adapters to update to, and what a fresh server makes of each."""

import itertools
import shutil
import urllib.error
import urllib.request
from contextlib import contextmanager
from functools import cache
from unittest import mock

from gateway import core
from seedspec import Completion
from tests.support import adapters, models
from tests.support.services import Services, ask, bits, wait_until

NAME = {"served_model_name": "base"}  # a receipt has it, and by default it is the folder's
ASK = ask(list(range(10, 50)), seed=3, max_tokens=40, return_receipt=True)


def network(step):
    """The model after so many steps of training."""
    return models.blurred(models.without_eos(models.llama()), 0.02 * step)


class Shelf:
    def __init__(self, root):
        self.root, self._numbers = root, itertools.count()
        self.base = cache(lambda step: models.save(network(step), root / f"step-{step}"))
        self.adapter = cache(lambda seed: adapters.save(network(0), root / f"lora-{seed}", seed))
        self.fresh = cache(self._fresh)

    def new_folder(self):
        return self.root / f"folder-{next(self._numbers)}"

    def copy(self, folder):
        """One that a test may spoil."""
        return shutil.copytree(folder, self.new_folder())

    def _fresh(self, folder, adapter=None, name="tuned"):
        """The bits that ASK gets from a server that is started on them."""
        with Services() as services:
            verifier = services.verifier(
                str(folder), lora_modules={name: adapter} if adapter else {}
            )
            client = services.gateway(str(folder), verifier, settings=NAME).client
            return answer(client, name if adapter else None)


def gateway(services, shelf, verifiers, drafter=None, settings=None, **options):
    return services.gateway(
        shelf.base(0), verifiers, drafter, settings=NAME | (settings or {}), http=True, **options
    )


def answer(client, model=None):
    return bits(client.generate(ASK.prompt, model=model, **ASK.parameters))


class Underway:
    """A reply that has begun, and gets no further until it is let go."""

    def __init__(self, front, model=None):
        self._is_held = True
        before = set(front.gateway._router)
        with _holding_new_sequences(lambda it: self._is_held and it.num_generated > 4):
            self._pieces = front.client.stream(ASK.prompt, model=model, **ASK.parameters)
            self._first = next(self._pieces)
        (self.sequence,) = set(front.gateway._router) - before
        wait_until(lambda: self.sequence.parked)

    def let_go(self):
        self._is_held = False

    def finish(self):
        self.let_go()
        return bits(Completion.join([self._first, *self._pieces]))


@contextmanager
def _holding_new_sequences(condition):

    class Held(core.Sequence):
        parked = property(lambda self: condition(self) or super().parked)

    with mock.patch.object(core, "Sequence", Held):
        yield


def readiness(front):
    """The status and the body of /ready."""
    try:
        with urllib.request.urlopen(f"{front.url}/ready") as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def restart(services, verifier, model, **options):
    verifier.stop()
    return services.verifier(model, verifier.port, **options)


def bases_of(verifier):
    return len(verifier.engine.residents.bases)
