"""How models mark their thinking, and how it is taken apart from the answer."""
