"""Reads the bytes of a media file, from the locations that the engine's options allow."""

import base64
import binascii
import os
import time
import urllib.request
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from rollout.engine.config import EngineConfig

MAX_FILE_BYTES = 256 << 20
DOWNLOAD_TIMEOUT_SECONDS = 30
DOWNLOAD_BLOCK_BYTES = 1 << 20
MAX_PATH_LENGTH = 4096


class _RedirectRejecter(urllib.request.HTTPRedirectHandler):
    """A redirect could lead to a host that is not allowed, so it is an HTTP error."""

    def redirect_request(self, *arguments: Any, **keywords: Any) -> None:
        return None


class FileReader:
    """A string may come from a client or a data set, so it names only an allowed file or host.

    A `Path` can only come from the caller's own code, and may name any file.
    """

    def __init__(self, config: EngineConfig) -> None:
        self._allowed_hosts = {host.lower() for host in config.allowed_media_domains}
        self._allowed_directory = None
        if config.allowed_local_media_path is not None:
            self._allowed_directory = Path(config.allowed_local_media_path).expanduser().resolve()

    def read_source(self, source: Any) -> Any:
        """Return the bytes of a source that is a file. Pixels in memory are returned unchanged."""
        if isinstance(source, Mapping):  # OpenAI's `image_url`, or an image column of Parquet.
            source = source.get("bytes") or source.get("url") or source.get("path")
        if isinstance(source, os.PathLike):
            source = _read_file(Path(source))
        elif isinstance(source, str):
            source = self._read_string(source)
        if isinstance(source, bytes) and len(source) > MAX_FILE_BYTES:
            raise ValueError(f"the file exceeds the limit of {MAX_FILE_BYTES:,} bytes")
        return source

    def _read_string(self, source: str) -> bytes:
        if source.startswith(("http://", "https://")):
            return self._download_file(source)
        if source.startswith("file://"):
            return self._read_allowed_file(unquote(urlsplit(source).path))
        is_data_url = source.startswith("data:")
        try:
            data = source.partition(";base64,")[2] if is_data_url else source
            # MIME encoders, such as the `base64` command, break lines at 76 characters.
            return base64.b64decode(data.replace("\n", "").replace("\r", ""), validate=True)
        except (binascii.Error, ValueError):
            if is_data_url or len(source) > MAX_PATH_LENGTH:
                raise ValueError("the data is not valid base64") from None
        return self._read_allowed_file(source)  # The dot in a file name is not base64.

    def _read_allowed_file(self, name: str) -> bytes:
        directory = self._allowed_directory
        if directory is None:
            raise ValueError(
                f"reading the path {name!r} needs the option allowed_local_media_path. "
                "In Python, a pathlib.Path needs no option"
            )
        path = Path(os.path.realpath(directory / name))
        if not path.is_relative_to(directory):
            raise ValueError(f"the path {name!r} is outside allowed_local_media_path")
        return _read_file(path)

    def _download_file(self, url: str) -> bytes:
        address = urlsplit(url)
        if address.hostname not in self._allowed_hosts or address.username is not None:
            raise ValueError(f"the host {address.netloc!r} is not in allowed_media_domains")
        deadline = time.monotonic() + DOWNLOAD_TIMEOUT_SECONDS
        opener = urllib.request.build_opener(_RedirectRejecter)
        data = bytearray()
        try:
            with opener.open(url, timeout=DOWNLOAD_TIMEOUT_SECONDS) as response:
                while len(data) <= MAX_FILE_BYTES:
                    block = response.read1(DOWNLOAD_BLOCK_BYTES)
                    if not block:
                        break
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"it took over {DOWNLOAD_TIMEOUT_SECONDS} seconds")
                    data += block
        except (OSError, HTTPException) as error:
            raise ValueError(f"cannot download {url}: {error}") from None
        return bytes(data)


def _read_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise ValueError(f"{path} is not a file")
        with path.open("rb") as file:
            return file.read(min(path.stat().st_size, MAX_FILE_BYTES + 1))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error}") from None
