"""Runs a model for a worker: checkpoints, model descriptions, backends and the paged KV cache."""
