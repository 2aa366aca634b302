"""What `make gpu-check` runs. docs/gpu.md describes its parts and its results."""
