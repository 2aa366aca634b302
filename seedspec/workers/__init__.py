"""The protocol between the gateway and its workers, as plain values. Clients need none of it."""
