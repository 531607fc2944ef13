"""Writes files atomically."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4


@contextmanager
def open_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once it is complete."""
    target_path = Path(path).resolve()
    if not target_path.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot write to path {path}: directory {target_path.parent} does not exist."
        )
    temporary_path = target_path.with_name(f".{uuid4().hex}.part")
    try:
        with temporary_path.open("xb") as file:
            if target_path.exists():
                temporary_path.chmod(target_path.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target_path)
    finally:
        temporary_path.unlink(missing_ok=True)
