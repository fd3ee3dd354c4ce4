"""Reading and replacing files, by path or by fsspec URL."""

import contextlib
import errno
import glob
import os
import posixpath
import shutil
import uuid
from typing import Any

import fsspec

Path = str | os.PathLike[str]


def _locate(path: Path) -> tuple[Any, str]:
    """The file system, or None for this machine's, and the path there."""
    text = os.fsdecode(path)
    if "://" not in text:  # fsspec would read "::" in a plain path as a chain of file systems
        return None, os.path.expanduser(text)
    system, inner = fsspec.core.url_to_fs(text)
    protocols = [system.protocol] if isinstance(system.protocol, str) else system.protocol
    return None if "file" in protocols else system, inner


def read_bytes(path: Path, limit: int) -> bytes:
    """The file's bytes, or more than `limit` of them."""
    system, inner = _locate(path)
    parts, size = [], 0
    with open(inner, "rb") if system is None else system.open(inner, "rb") as file:
        while size <= limit and (part := file.read(1 << 24)):
            parts.append(part)
            size += len(part)
    return b"".join(parts)


def replace(path: Path, data: bytes) -> None:
    """Write a file so that a failure leaves the old one whole."""
    system, inner = _locate(path)
    if system is None:
        _replace_local(inner, data)
        return
    if os.fsdecode(path).endswith("/") or system.isdir(inner):  # `mv` would put the temporary file inside it
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    temporary = posixpath.join(posixpath.dirname(inner), _temporary_name())
    try:
        system.pipe_file(temporary, data)
        _move(system, temporary, inner)
    except BaseException:
        with contextlib.suppress(Exception):
            system.rm_file(temporary)
        raise


def _temporary_name() -> str:
    return f".{uuid.uuid4().hex}.tmp"


def _move(system: Any, source: str, target: str) -> None:
    """fsspec's generic `mv` takes the source as a glob. File systems that cannot copy have a literal `mv` instead."""
    if glob.has_magic(source):
        with contextlib.suppress(NotImplementedError):
            system.cp_file(source, target)
            system.rm_file(source)
            return
    system.mv(source, target)


def _replace_local(path: str, data: bytes) -> None:
    exists = os.path.exists(path)
    if exists and not os.path.isfile(path):  # a pipe or a terminal cannot be replaced, and a folder raises here
        with open(path, "wb") as stream:
            stream.write(data)
        return
    if exists and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    target = os.path.realpath(path)  # a symbolic link stays, and what it points to is replaced
    temporary = os.path.join(os.path.dirname(target), _temporary_name())
    try:
        with open(temporary, "xb") as file:
            if exists:
                shutil.copymode(target, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.filename == temporary:
            raise OSError(error.errno, error.strerror, path) from None
        raise
