"""Finding the files of a named data set, and downloading those that are missing."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from jaxgp.errors import InputError

TIMEOUT_SECONDS = 30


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
    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=TIMEOUT_SECONDS)
    advice = (
        f"Get {resource.url} another way and save it as {folder / resource.name}, "
        f"or as $JAXGP_DATA/{dataset}/{resource.name}."
    )
    try:
        found = pooch.retrieve(
            resource.url, resource.checksum, resource.name, folder, downloader=downloader
        )
    except OSError as error:  # every failure of `requests` is one
        raise InputError(
            f"Could not download {resource.name} of data set '{dataset}' "
            f"({type(error).__name__}). {advice}"
        ) from error
    except ValueError as error:
        raise InputError(
            f"The download of {resource.name} of data set '{dataset}' does not have the checksum "
            f"{resource.checksum}, and was discarded. {advice}"
        ) from error
    return Path(found)
