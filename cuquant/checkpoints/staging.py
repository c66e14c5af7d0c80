"""Makes a file or a folder appear whole or not at all."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

PREFIX = ".cuquant-"


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A path to create, on `target`'s file system. It becomes `target` if the block succeeds.

    A file that it replaces hands on its permissions.
    """
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "Is a folder", str(target))
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder", str(target.parent))
    with TemporaryDirectory(prefix=PREFIX, dir=target.parent) as folder:
        draft = Path(folder, target.name)
        yield draft
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)


@contextmanager
def staged_contents(folder: Path) -> Iterator[Path]:
    """`staged` for an empty folder that must stay: it may be a mount, or the working directory."""
    with TemporaryDirectory(prefix=PREFIX, dir=folder) as hidden:
        draft = Path(hidden, "draft")
        yield draft
        for file in list(draft.iterdir()):
            file.rename(folder / file.name)
