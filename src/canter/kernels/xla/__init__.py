"""Machine code that compiled JAX programs call on a CPU. LLVM makes it, so users need no compiler."""
