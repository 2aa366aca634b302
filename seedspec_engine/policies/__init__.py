"""Bases and adapters on a worker: reading them, keeping them, and changing them while it serves."""
