"""Explains a missing C toolchain, which Triton needs to build its launcher on first use."""

import subprocess
import tempfile

import torch

_PROBE = """
#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "ctx2lora_probe"};
PyMODINIT_FUNC PyInit_ctx2lora_probe(void) { return PyModule_Create(&definition); }
"""


def toolchain_problem() -> str:
    """Says why Triton cannot build an extension on this machine, or "" if it can."""
    from triton import knobs
    from triton.runtime.build import compile_module_from_src

    # An earlier success in Triton's own cache would say nothing about this machine today.
    with tempfile.TemporaryDirectory() as empty, knobs.cache.scope():
        knobs.cache.dir = empty
        try:
            compile_module_from_src(_PROBE, "ctx2lora_probe")
        except subprocess.CalledProcessError as error:
            cause = f"{error.cmd[0]} failed on a file that only includes Python.h"
        except (RuntimeError, OSError) as error:
            cause = str(error).rstrip(".")
        else:
            return ""
    return (
        f"Triton needs a C compiler and Python.h to launch kernels on a GPU: {cause}. "
        "On Debian or Ubuntu, install gcc, libc6-dev and python3-dev"
    )


def start_triton() -> None:
    """Builds the launcher if a GPU is in use, so that a failure can name its cause."""
    import triton

    if triton.knobs.runtime.interpret or not torch.cuda.is_initialized():
        return
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        if problem := toolchain_problem():
            raise OSError(problem) from error
        raise
