"""Data sets of the Hugging Face hub and of `save_to_disk`, as files that are read like any others.

`datasets` and `huggingface_hub` are slow to import, so each function imports what it needs.
"""

import re
import sys
import tarfile
import threading
import zlib
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from recsys.data.entries import build_once, cache_root
from recsys.data.errors import DataError
from recsys.storage import temporary_folder

PREFIX = "hf://datasets/"
SAMPLE_REPOSITORY, SAMPLE_ARCHIVE = "Recommenders/criteo", "dac_sample.tar.gz"
SAMPLE_BYTES = 24_328_072
SILENCE_SECONDS = 5.0
_SAMPLE_ROWS, _SAMPLE_TERMS = "dac_sample.txt", "license.txt"
_DATA_SUFFIX = re.compile(
    r"\.(csv|tsv|txt|jsonl?|ndjson|parquet|arrow|feather|gz|bz2|zst|lz4|xz|zip|tar|tgz)$", re.IGNORECASE
)


class HubUnavailableError(DataError):
    """The hub is switched off, refuses, or does not answer."""


def is_address(location: str) -> bool:
    """`owner/name` counts only if it cannot be a local path, mistyped or not."""
    is_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w.%-]+)?", location) and not _DATA_SUFFIX.search(location)
    return location.startswith(PREFIX) or bool(is_id and not Path(location).parent.exists())


def is_saved(folder: Path) -> bool:
    marks = (["dataset_dict.json"], ["state.json", "dataset_info.json"])
    return any(all((folder / name).is_file() for name in names) for names in marks)


def fetch(address: str, cache_dir: str | None) -> tuple[Path, str]:
    """The data set's folder in the hub's cache, and the path or glob in it that `address` names."""
    from huggingface_hub import snapshot_download

    parts = address.removeprefix(PREFIX).strip("/").split("/")
    (repository, _, revision), pattern = "/".join(parts[:2]).partition("@"), "/".join(parts[2:])
    download: Any = partial(
        snapshot_download,
        repository,
        repo_type="dataset",
        revision=unquote(revision) or None,
        cache_dir=cache_root(cache_dir) / "hub" if cache_dir else None,
        # The hub's `*` crosses folders, and `**/` there needs at least one.
        allow_patterns=[pattern.replace("**/", "*"), f"{pattern}/*"] if pattern else None,
    )
    try:
        folder = Path(download())
    except Exception as error:  # Its HTTP client, and so the types of its errors, differ between releases.
        raise DataError(
            f"{address} is not a local path, and cannot be fetched from the Hugging Face hub: {_brief(error)}"
        ) from error
    if (folder / pattern).is_file() or not _may_be_partial(folder):
        return folder, pattern
    with suppress(Exception):
        if not any(file.will_download for file in download(dry_run=True)):
            return folder, pattern
    raise DataError(
        f"the cached copy of {address} may be incomplete, and the hub cannot be asked; run once with access "
        f"to the hub or, to take the files that are there, give the path {folder / pattern}"
    )


def _may_be_partial(snapshot: Path) -> bool:
    """With no network the library checks a snapshot against its list of files, and with no list trusts it.

    Its earlier releases and downloads of single files leave no list. With no blobs, the user put it there.
    """
    cache = snapshot.parents[1]
    return (cache / "blobs").is_dir() and not (cache / "trees" / f"{snapshot.name}.json").is_file()


def declared_splits(folder: Path, location: str) -> dict[str, set[Path]]:
    """The resolved files of each split: as saved, as the data set's card says, or else as their names do."""
    import datasets
    from datasets.data_files import DataFilesDict, get_data_patterns

    base, card = folder.absolute().as_posix(), folder / "README.md"
    try:
        if is_saved(folder):
            saved = datasets.load_from_disk(base, keep_in_memory=False)
            parts = saved if isinstance(saved, dict) else {"train": saved}
            splits = {name: [file["filename"] for file in rows.cache_files] for name, rows in parts.items()}
        elif card.is_file() and b"\nconfigs:" in card.read_bytes():
            with temporary_folder() as unused:
                splits = datasets.load_dataset_builder(base, cache_dir=str(unused)).config.data_files
        else:
            splits = DataFilesDict.from_patterns(get_data_patterns(base), base_path=base)
    except Exception as error:  # Those of its JSON, YAML and Arrow parsers among them.
        raise DataError(f"cannot tell the splits of {location}; name its files: {_brief(error)}") from error
    return {str(name): {Path(file).resolve() for file in files} for name, files in splits.items()}


def sample_url() -> str:
    from huggingface_hub import hf_hub_url

    return hf_hub_url(SAMPLE_REPOSITORY, SAMPLE_ARCHIVE, repo_type="dataset")


def fetch_sample(cache: Path) -> Path:
    """The text of Criteo's 100,000-row sample, which may be downloaded but not passed on."""
    entry = cache / "downloads" / "criteo_small"

    def is_published(folder: Path) -> bool:
        return (folder / _SAMPLE_ROWS).is_file() and (folder / _SAMPLE_ROWS).stat().st_size == SAMPLE_BYTES

    def build(folder: Path) -> None:
        with temporary_folder(folder) as download, _using_hub():
            _unpack(_download_sample(download), folder)
        if not is_published(folder):
            raise DataError(
                f"{sample_url()} does not hold the published {SAMPLE_BYTES:,} bytes of {_SAMPLE_ROWS}; "
                "try again, or give a copy as dataset.path=FILE"
            )
        print(
            "The sample is Criteo Labs' data, for non-commercial use only and not to be passed on. "
            f"Using it accepts the terms in {entry / _SAMPLE_TERMS}",
            file=sys.stderr,
        )

    build_once(entry, build)
    return entry / _SAMPLE_ROWS


def _download_sample(folder: Path) -> str:
    """One request goes first, as the library's retries would keep a machine with no network waiting."""
    from huggingface_hub import get_session, hf_hub_download
    from huggingface_hub.utils import hf_raise_for_status

    answer: Future[None] = Future()

    def ask() -> None:
        try:
            hf_raise_for_status(get_session().head(sample_url(), follow_redirects=False))
            answer.set_result(None)
        except Exception as error:
            answer.set_exception(error)

    # On a thread, as a socket's timeout leaves out name resolution and restarts for each address.
    threading.Thread(target=ask, daemon=True).start()
    answer.result(SILENCE_SECONDS)
    return hf_hub_download(
        SAMPLE_REPOSITORY, SAMPLE_ARCHIVE, repo_type="dataset", local_dir=folder, token=False
    )


def _unpack(archive: str, folder: Path) -> None:
    with tarfile.open(archive) as tar:
        for member in tar:
            name = PurePosixPath(member.name).name
            if name in (_SAMPLE_ROWS, _SAMPLE_TERMS) and (content := tar.extractfile(member)):
                (folder / name).write_bytes(content.read(SAMPLE_BYTES + 1))


@contextmanager
def _using_hub() -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise HubUnavailableError(f"the hub was silent for {SILENCE_SECONDS:g} s") from error
    except (tarfile.TarError, EOFError, zlib.error) as error:  # Typically a proxy's web page.
        raise HubUnavailableError("the answer was not a readable archive") from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno:  # The disk's fault.
            raise
        raise HubUnavailableError(_brief(error)) from error


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
