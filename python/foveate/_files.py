"""Writing the files that Foveate keeps for its user."""

import contextlib
import os
import secrets
import shutil
from pathlib import Path


def replace_file(
    path: str | os.PathLike[str], content: bytes, permissions_of: Path | None = None
) -> None:
    """Readers see the old file or the new, which keeps its permissions and symbolic links."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} is a folder or a device, but must be a file")
    draft = target.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        with draft.open("xb") as file:
            if (model := permissions_of or target).exists():
                _copy_permissions(model, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _copy_permissions(source: Path, draft: Path) -> None:
    status = source.stat()
    with contextlib.suppress(OSError):  # A group's members may give it a file. Only root, a user.
        os.chown(draft, -1, status.st_gid)
        os.chown(draft, status.st_uid, -1)
    shutil.copystat(source, draft)
