"""The native CPU backend. The kernels are in csrc/, and build into the module `_native`."""
