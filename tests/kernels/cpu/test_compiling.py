from canter.kernels.cpu.compiling import kernel
from canter.kernels.cpu.rows import gather


def test_kernels_are_cached_on_disk():
    assert gather.stats.cache_path


def test_a_kernel_works_where_numba_finds_no_place_for_a_cache():
    # Numba refuses to cache a function without a source file just as it does when no folder is writable.
    compiled = kernel(eval("lambda x: 2 * x"))
    assert compiled(3) == 6 and compiled.stats.cache_path is None
