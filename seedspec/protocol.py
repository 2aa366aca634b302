"""A released name for seedspec.workers.messages."""

from seedspec.workers.messages import *  # noqa: F403
