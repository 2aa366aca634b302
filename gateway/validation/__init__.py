"""From what a caller sent, over either front, to a request that is known to be good."""
