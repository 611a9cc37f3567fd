"""Write a file whole or not at all."""

import errno
import os
import secrets
import shutil
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """After any failure the old file is as it was. Links are followed and permissions kept."""
    if os.path.exists(path) and not os.path.isfile(path):  # A device or a pipe cannot be replaced.
        Path(path).write_bytes(content)
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".pypace-{secrets.token_hex(8)}.tmp")
    try:
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        with open(draft, "xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if os.path.lexists(draft):
            draft.unlink()
