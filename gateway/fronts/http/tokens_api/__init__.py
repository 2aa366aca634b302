"""vLLM's /inference/v1/generate, which takes token ids and gives token ids."""
