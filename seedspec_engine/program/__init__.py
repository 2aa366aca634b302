"""A model as a short list of ops, which a family builds and each backend runs."""
