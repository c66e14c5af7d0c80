"""Makes a file or a folder appear whole or not at all."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A path to create, on `target`'s file system. It becomes `target` if the block succeeds."""
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder", str(target.parent))
    with TemporaryDirectory(prefix=".cuquant-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        yield draft
        os.replace(draft, target)
