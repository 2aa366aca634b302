"""Triton kernels whose rows don't depend on their batch.

The order of every sum follows from the model's shape and the row's position alone, and nothing is
autotuned. Triton compiles a kernel again for an integer that is 1 or a multiple of 16, and for a
pointer with another alignment, and two compilations may add in different orders. So every count is
`do_not_specialize`, and every tensor starts on a 16-byte boundary.
"""

# Passed to every launch. The compiler could fuse a multiply and an add for some of a tile's rows
# and not for others.
UNFUSED = {"enable_fp_fusion": False}
