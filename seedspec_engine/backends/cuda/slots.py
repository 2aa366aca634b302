"""What the backend keeps in a sequence's Slot."""

from dataclasses import dataclass, field

from seedspec_engine.backends.cuda.counts import Tally
from seedspec_engine.backends.cuda.leases import Lease
from seedspec_engine.backends.interface import Slot


@dataclass(slots=True)
class SlotState:
    table: Lease = field(default_factory=Lease)
    tally: Tally = field(default_factory=Tally)

    def keep(self, num_tokens: int) -> None:
        """Stops trusting what is held for any token after the first `num_tokens`."""
        self.table.num_valid = min(self.table.num_valid, num_tokens)
        self.tally.num_valid = min(self.tally.num_valid, num_tokens)


def open_slot(slot: Slot | None, start: int) -> SlotState:
    """Returns its state, for a step from position `start`. With no slot, the state is new."""
    if slot is None:
        return SlotState()
    if slot.state is None:
        slot.state = SlotState()
    state: SlotState = slot.state
    state.keep(min(slot.num_unchanged, start))
    return state
