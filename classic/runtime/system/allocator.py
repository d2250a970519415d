"""The C allocator, which every CPU tensor goes through."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """Have glibc reuse freed tensors' pages. Returning them and faulting them in again costs a third of a step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, largest_fast_bin = -1, -4, 1
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, -1)
        mallopt(mmap_max, 0)
        mallopt(largest_fast_bin, 0)  # small blocks kept aside would stop large free ones from joining up
