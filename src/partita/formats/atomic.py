"""Files that appear whole or not at all."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

PathLike = str | os.PathLike[str]

_PREFIX, _SUFFIX = ".partita-", ".partial"
_ABANDONED = 3600  # seconds without a write, after which the writer is taken to have been killed


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` once the block has succeeded."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {str(path.parent)!r} to write {path.name} in")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder")
    is_stream = path.exists() and not path.is_file()
    with _streaming(path) if is_stream else _renaming(path.resolve()) as partial:
        yield partial


@contextmanager
def _streaming(path: Path) -> Iterator[Path]:
    """A pipe or a device such as /dev/null is sent the bytes, since a rename would destroy it."""
    with TemporaryDirectory() as folder:
        partial = Path(folder, "partial")
        yield partial
        with partial.open("rb") as source, path.open("wb") as stream:
            shutil.copyfileobj(source, stream)


@contextmanager
def _renaming(path: Path) -> Iterator[Path]:
    """The draft has a hidden folder of its own, since safetensors makes a temporary file beside it."""
    _remove_abandoned(path.parent)
    with TemporaryDirectory(_SUFFIX, _PREFIX, path.parent, ignore_cleanup_errors=True) as folder:
        partial = Path(folder, "partial")
        partial.touch()
        mode = (path if path.exists() else partial).stat().st_mode
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())  # or a power cut could keep the new name and lose the bytes
        partial.chmod(mode)
        partial.replace(path)


def _remove_abandoned(parent: Path) -> None:
    """Their age tells them from the drafts of living writers, which may be on other machines."""
    for folder in parent.glob(f"{_PREFIX}*{_SUFFIX}"):
        with suppress(OSError):  # it is another user's, or has just gone
            written = max(each.stat().st_mtime for each in (folder, *folder.iterdir()))
            if time.time() - written > _ABANDONED:
                shutil.rmtree(folder)
