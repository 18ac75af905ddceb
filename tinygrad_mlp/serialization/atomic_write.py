"""Atomic file replacement."""

import os
from pathlib import Path
lazy import shutil


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Write `content` to `path`. A failure leaves the old file or the complete new one."""
    target = Path(path).resolve()  # replace a symlink's target, not the symlink
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: create the directory {target.parent} first.")
    if target.exists() and not target.is_file():  # a device or a pipe must not be replaced
        target.write_bytes(content)
        return
    temporary_path = target.with_name(f".{os.urandom(8).hex()}.part")
    try:
        with temporary_path.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
