"""Gives PyTorch the two advantages that we take for ourselves, so that a comparison is about the rest."""

import os
import subprocess
from collections.abc import Collection
from pathlib import Path

# PyTorch's MKL takes its widest code on an Intel processor only. Preloading this answers its question with yes.
_ANY_PROCESSOR_IS_INTEL = "int mkl_serv_intel_cpu_true(void) { return 1; } int mkl_serv_intel_cpu(void) { return 1; }"


def peer_environment(scratch: Path, options: Collection[str] = ("mkl", "malloc")) -> dict[str, str]:
    """`mkl` unlocks wide vectors on AMD, and `malloc` keeps freed memory for reuse, in huge pages."""
    env = dict(os.environ)
    if "mkl" in options:
        build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", str(scratch / "intel.so")]
        subprocess.run(build, input=_ANY_PROCESSOR_IS_INTEL, text=True, check=True)
        env["LD_PRELOAD"] = str(scratch / "intel.so")
    if "malloc" in options:
        env |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
        env["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
    return env
