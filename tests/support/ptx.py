"""Builds a kernel as PTX for an older architecture, for the driver to compile for the GPU at hand.

That runs the very instructions that the older GPU would be given, and refuses any that it lacks.
"""

import hashlib
import os
import tempfile
import threading
from pathlib import Path

import cupy
from cuda.bindings import nvrtc

from cuquant.cuda.runtime.sources import compile_options
from tests.support.nvrtc import compiled_program

FOLDER = Path(tempfile.gettempdir()) / f"cuquant-ptx-{os.getuid()}"


def load_as_ptx(kernel, architecture):
    """As CudaGpu's own `build`. Files are kept, so that parallel workers share the work."""
    options = [
        *compile_options(kernel, architecture),
        "-ftz=true",
        "-default-device",
        f"-arch=compute_{architecture}",
    ]
    path = FOLDER / f"{hashlib.sha256(repr((kernel, options)).encode()).hexdigest()}.ptx"
    if not path.exists():
        FOLDER.mkdir(exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
        draft.write_bytes(_ptx(kernel, options))
        draft.replace(path)
    name = path.read_text().partition("\n")[0].removeprefix("// ")
    return cupy.RawModule(path=str(path)).get_function(name)


def _ptx(kernel, options):
    """Its first line is a comment with the kernel's mangled name."""
    with compiled_program(kernel, options) as (program, _):
        ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, ptx)
        _, name = nvrtc.nvrtcGetLoweredName(program, kernel.name.encode())
    return b"// " + name + b"\n" + bytes(ptx).rstrip(b"\0")
