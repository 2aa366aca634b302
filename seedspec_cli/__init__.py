"""The `seedspec` command."""
