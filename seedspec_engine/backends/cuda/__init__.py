"""The CUDA backend: Triton kernels, replayed as CUDA graphs."""
