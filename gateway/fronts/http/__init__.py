"""The OpenAI-compatible HTTP front: a thin translation onto the gateway."""
