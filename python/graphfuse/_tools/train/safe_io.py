"""Writing and downloading files so that a failure leaves nothing half done."""

import http.client
import os
import shutil
import sys
import urllib.request
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_TIMEOUT_SECONDS = 30


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A scratch name for a file or folder, which replaces ``path`` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        yield scratch
        os.replace(scratch, path)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a parser raises into an error that names the file."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    try:
        yield
    except MemoryError:
        raise
    except OSError as error:
        raise OSError(f"{path} cannot be read: {error}") from error
    except Exception as error:  # unpickling a damaged file can raise anything
        raise ValueError(f"{path} is truncated or malformed: {error}") from error


def download(url: str, path: Path) -> None:
    print(f"Downloading {url}", file=sys.stderr)
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as reply, staged(path) as part:
            with part.open("wb") as file:
                shutil.copyfileobj(reply, file)
            promised, received = reply.headers.get("Content-Length"), part.stat().st_size
            if promised is not None and int(promised) != received:
                raise OSError(f"the connection closed after {received} of {promised} bytes")
    except (OSError, http.client.HTTPException) as error:
        raise OSError(
            f"{path} is missing and could not be downloaded from {url}: {error}"
        ) from error
