"""A rollout function for TRL's GRPOTrainer. It needs the extra `trl`: see docs/training.md."""

from seedspec.trl.rollout import Rollout

__all__ = ["Rollout"]
