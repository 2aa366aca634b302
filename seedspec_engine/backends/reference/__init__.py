"""The reference backend: plain PyTorch that keeps the promise slowly."""
