"""List and download a repository's files through huggingface-hub, and put its failures into plain words."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from quantkit.core.errors import QuantkitError, one_line
from quantkit.core.events import note, warn, working_on
from quantkit.files.atomic import write_bytes
from quantkit.files.folders import contents_of
from quantkit.hub.address import Address

try:
    import huggingface_hub as hub
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars
except ImportError as error:
    raise QuantkitError("An hf:// model needs the `hub` extra. Run `pip install huggingface-hub`.") from error

# The library sets no limit on this request, so a network that drops packets would hang the run.
_LISTING_SECONDS = 30
_LISTING = "listing.json"
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


@dataclass(frozen=True)
class Repository:
    """A repository is one commit of a model on the hub, with the names of its files."""

    address: Address
    commit: str
    files: Sequence[str]
    # This is the hub's name for what the model does, such as "text-classification".
    pipeline_tag: str | None = None
    # This is False where the hub is not to be asked, so that only the cache can give files.
    is_online: bool = True

    @property
    def assets(self) -> Path:
        """Return the folder for what quantkit derives from this commit. It lies beside the hub's cache."""
        return Path(hub.cached_assets_path("quantkit", self.address.repository, self.commit))

    def download(self, names: Sequence[str]) -> Path:
        """Bring one or more files into the cache, and return the commit's folder there."""
        paths = [self._download(name, self.commit) for name in names]
        if self.is_online:
            # Only a request by the revision's name makes the cache remember its commit, which offline mode needs.
            self._download(names[0], self.address.revision)
        return paths[0].parents[names[0].count("/")]

    def _download(self, name: str, revision: str | None) -> Path:
        repository = self.address.repository
        is_cached = isinstance(hub.try_to_load_from_cache(repository, name, revision=self.commit), str)
        if not is_cached and not self.is_online:
            raise QuantkitError(f"{self.address}: its {name} is not in the cache. Run this once with the hub in reach.")
        try:
            with working_on(None if is_cached else f"Downloading {name}"), _without_progress_bars():
                path = hub.hf_hub_download(repository, name, revision=revision, local_files_only=not self.is_online)
        # Each major release of the library raises the errors of another HTTP client.
        except Exception as error:
            raise _refusal(self.address, error) or QuantkitError(
                f"{self.address}: the download of {name} failed ({one_line(error.__cause__ or error, 160)}). "
                "Check the connection and the free space in HF_HOME, and run this again."
            ) from error
        return Path(path)


def open_repository(address: Address) -> Repository:
    """Ask the hub for a revision's commit and files. In offline mode, or if the hub does not answer, ask the cache."""
    try:
        info = hub.HfApi().model_info(address.repository, revision=address.revision, timeout=_LISTING_SECONDS)
    except errors.OfflineModeIsEnabled as error:
        cached = _cached_repository(address)
        if cached is None:
            raise QuantkitError(
                f"{address}: is not in the cache, and offline mode is on. Unset HF_HUB_OFFLINE to download it."
            ) from error
        return cached
    except Exception as error:
        if refusal := _refusal(address, error):
            raise refusal from error
        cause = f"{address}: the hub cannot be reached ({one_line(error, 160)})"
        cached = _cached_repository(address)
        if cached is None:
            raise QuantkitError(f"{cause}. Check the connection and HF_ENDPOINT, and run this again.") from error
        warn(f"{cause}, so the cached commit {cached.commit[:7]} is used.")
        return cached
    files = sorted(sibling.rfilename for sibling in info.siblings or ())
    repository = Repository(address, str(info.sha), files, info.pipeline_tag)
    # The cache holds only some of the files. With the whole list, an offline run chooses the same ones as this run.
    listing = json.dumps({"files": files, "pipeline_tag": info.pipeline_tag})
    with suppress(OSError, QuantkitError):  # A shared cache may be read-only.
        write_bytes(repository.assets / _LISTING, listing.encode())
    return repository


def _cached_repository(address: Address) -> Repository | None:
    """Return the commit that the cache has for a revision, or None if it has none."""
    try:
        snapshot = Path(
            hub.snapshot_download(
                address.repository, revision=address.revision, allow_patterns=[], local_files_only=True
            )
        )
    except errors.LocalEntryNotFoundError:
        return None
    repository = Repository(address, snapshot.name, contents_of(snapshot), is_online=False)
    try:
        listing = json.loads((repository.assets / _LISTING).read_bytes())
    except (OSError, ValueError):
        note(f"{address}: the hub's list of its files is not cached, so the files in the cache are taken as all.")
        return repository
    return replace(repository, files=listing["files"], pipeline_tag=listing["pipeline_tag"])


def _refusal(address: Address, error: Exception) -> QuantkitError | None:
    """Explain an error by which the hub refuses a request. Return None for any other, such as a lost connection."""
    # Before release 1.0 of the library, even an HTTP error may have no response.
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        page = f"{hub.constants.ENDPOINT}/{address.repository}"
        return QuantkitError(f"{address}: is gated. Ask for access at {page}, and then {_LOG_IN}.")
    if isinstance(error, errors.RevisionNotFoundError):
        return QuantkitError(f"{address}: has no revision {address.revision!r}. Name a branch, a tag or a commit.")
    # The hub gives one answer for a missing repository and for a private one.
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return QuantkitError(f"{address}: does not exist, or is private. Check the name, or {_LOG_IN}.")
    if status in (401, 403):
        return QuantkitError(f"{address}: the hub refuses access (HTTP {status}). For a token that has it, {_LOG_IN}.")
    if isinstance(error, errors.HFValidationError):
        return QuantkitError(f"{address}: is not a valid name. {one_line(error)}")
    return None


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Keep the library from printing its own bars, which would ignore --quiet and garble the progress line."""
    if are_progress_bars_disabled():
        yield
        return
    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()
