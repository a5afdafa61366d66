"""Hot tensor operations. Numba kernels on a CPU, plain torch on any other device."""
