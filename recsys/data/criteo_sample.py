"""Criteo's public 100,000-row sample, which may be downloaded but not passed on."""

import shutil
import sys
import tarfile
import zlib
from pathlib import Path, PurePosixPath

from recsys.data.cache import build_once
from recsys.data.download import HubUnavailableError, download, file_url
from recsys.data.errors import DataError

REPOSITORY = "Recommenders/criteo"
ARCHIVE = "dac_sample.tar.gz"
ROWS_FILE = "dac_sample.txt"
ROWS_FILE_BYTES = 24_328_072
_TERMS_FILE = "license.txt"


def sample_url() -> str:
    return file_url(REPOSITORY, ARCHIVE)


def fetch_sample(cache: Path) -> Path:
    """The sample's text file, downloaded unless it is in `cache`."""
    entry = cache / "downloads" / "criteo_small"

    def build(folder: Path) -> None:
        archive = folder / ARCHIVE
        download(sample_url(), archive)
        _unpack(archive, folder)
        archive.unlink()
        size = (folder / ROWS_FILE).stat().st_size if (folder / ROWS_FILE).exists() else 0
        if size != ROWS_FILE_BYTES:
            raise DataError(
                f"{sample_url()} holds {size:,} bytes of {ROWS_FILE}, not the published "
                f"{ROWS_FILE_BYTES:,}; try again, or give a copy as dataset.path=FILE"
            )
        print(
            "The sample is Criteo Labs' data, for non-commercial use only and not to be passed on. "
            f"Using it accepts the terms in {entry / _TERMS_FILE}",
            file=sys.stderr,
        )

    build_once(entry, build)
    return entry / ROWS_FILE


def _unpack(archive: Path, folder: Path) -> None:
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                name = PurePosixPath(member.name).name
                if name in (ROWS_FILE, _TERMS_FILE) and (content := tar.extractfile(member)):
                    with (folder / name).open("wb") as file:
                        shutil.copyfileobj(content, file)
    except (tarfile.TarError, EOFError, zlib.error) as error:
        # Typically a proxy that refuses with a web page.
        raise HubUnavailableError("the answer was not a readable archive") from error
