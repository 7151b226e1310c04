"""Finding the files of a named data set, and downloading those that are missing."""

from __future__ import annotations

import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxgp.errors import InputError

TIMEOUT_SECONDS = 30
PAUSES = (1.0, 4.0)  #: seconds before each further attempt


@dataclass(frozen=True)
class Resource:
    """One downloadable file. A local copy may go by `name` or by any of `aliases`."""

    name: str
    url: str
    checksum: str
    aliases: tuple[str, ...] = ()


def locate(dataset: str, resource: Resource) -> Path:
    """The file under `$JAXGP_DATA/<dataset>/` if it is there, else a verified cached download.

    The user's own copy is taken as it is, since it may be a deliberate subset.
    """
    if root := os.environ.get("JAXGP_DATA"):
        for name in (resource.name, *resource.aliases):
            if (path := Path(root).expanduser() / dataset / name).is_file():
                return path
    return _download(dataset, resource)


def _download(dataset: str, resource: Resource) -> Path:
    import pooch

    folder = Path(pooch.os_cache("jaxgp")) / dataset
    pooch.get_logger().setLevel("WARNING")
    advice = (
        f"Get {resource.url} another way and save it as {folder / resource.name}, "
        f"or as $JAXGP_DATA/{dataset}/{resource.name}."
    )
    try:
        found = pooch.retrieve(
            resource.url, resource.checksum, resource.name, folder, downloader=_fetch
        )
    except OSError as error:  # every failure of `requests` is one
        raise InputError(
            f"Could not download {resource.name} of data set '{dataset}' "
            f"({_cause(error)}). {advice}"
        ) from error
    except ValueError as error:
        raise InputError(
            f"The download of {resource.name} of data set '{dataset}' does not have the checksum "
            f"{resource.checksum}, and was discarded. {advice}"
        ) from error
    return Path(found)


def _fetch(url: str, output: str, owner: Any) -> None:
    """For pooch. A lost connection or a busy server is tried again, but not a refusal."""
    import pooch

    if not (terminal := sys.stderr.isatty()):
        print(f"Downloading {url}", file=sys.stderr, flush=True)
    downloader = pooch.HTTPDownloader(progressbar=terminal, timeout=TIMEOUT_SECONDS)
    for pause in PAUSES:
        try:
            return downloader(url, output, owner)
        except OSError as error:
            status = getattr(getattr(error, "response", None), "status_code", 500)
            if status < 500 and status not in (408, 429):
                raise
            print(f"Trying again after {_cause(error)}", file=sys.stderr, flush=True)
            time.sleep(pause)
    return downloader(url, output, owner)


def _cause(error: OSError) -> str:
    response = getattr(error, "response", None)
    if response is None:
        return type(error).__name__
    return f"HTTP status {response.status_code} {response.reason}"
