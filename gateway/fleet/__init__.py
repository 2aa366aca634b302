"""The workers: finding them, checking them, calling them, and routing sequences among them."""
