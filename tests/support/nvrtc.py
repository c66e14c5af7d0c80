"""Compiles a kernel as CuPy would, with no GPU or driver."""

import re
from contextlib import contextmanager
from typing import NamedTuple

from cuda.bindings import nvrtc

from cuquant.cuda.runtime.sources import compile_options

_CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")


class Compiled(NamedTuple):
    registers: int
    local_bytes: int  # stack and spills
    shared_bytes: int  # static
    log: str
    cubin: bytes


@contextmanager
def compiled_program(kernel, options):
    """NVRTC's handle to the compiled kernel, and its log."""
    _, program = nvrtc.nvrtcCreateProgram(kernel.code.encode(), b"kernel.cu", 0, [], [])
    try:
        nvrtc.nvrtcAddNameExpression(program, kernel.name.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        text = log.decode().rstrip("\0")
        assert not status, f"{kernel.name} does not compile with {options[-1]}:\n{text}"
        yield program, text
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_kernel(kernel, architecture):
    options = [*compile_options(kernel, architecture), *_CUPY_OPTIONS, "--ptxas-options=-v"]
    if not any(option.startswith("-arch") for option in options):
        options.append(f"-arch=sm_{architecture}{'a' * (architecture == 90)}")
    with compiled_program(kernel, options) as (program, text):
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)

    def most(pattern):
        return max(map(int, re.findall(pattern, text)), default=-1)

    local_bytes = most(r"(\d+) bytes (?:stack frame|spill)")
    shared_bytes = max(most(r"(\d+) bytes smem"), 0)
    return Compiled(most(r"Used (\d+) registers"), local_bytes, shared_bytes, text, bytes(cubin))
