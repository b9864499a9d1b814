"""Hand-written kernels: Numba on the CPU and Triton on CUDA. They trust the shapes that the primitives checked."""
