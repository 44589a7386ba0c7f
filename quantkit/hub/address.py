"""Parse hf://OWNER/NAME[@REVISION][/FILE.onnx], and recognise other spellings that were meant as that."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePath
from urllib.parse import unquote

from quantkit.core.errors import QuantkitError, UsageError
from quantkit.options.kinds import HUB_PREFIX

_REPOSITORY = r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
# A pull request's revision has slashes in it. Any other revision writes a slash as %2F.
_ADDRESS = re.compile(rf"{_REPOSITORY}(@(?P<revision>refs/pr/\d+|[^/]+))?(/(?P<file>.+\.onnx))?/?")
_WEB_PAGE = re.compile(rf"https?://(huggingface|hf)\.co/{_REPOSITORY}([/?].*)?")


@dataclass(frozen=True)
class Address:
    """An address names a repository on the hub, and perhaps a revision of it and one of its files."""

    repository: str
    revision: str | None = None
    file: str | None = None

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        file = f"/{self.file}" if self.file else ""
        return f"{HUB_PREFIX}{self.repository}{revision}{file}"


def address_of(given: object) -> Address | None:
    """Return the address that a model was given as, or None if it was given in another way."""
    if isinstance(given, PurePath):
        # pathlib makes one slash of the two.
        given = re.sub(r"^hf:/", HUB_PREFIX, given.as_posix())
    if not isinstance(given, str) or not given.startswith(HUB_PREFIX):
        return None
    match = _ADDRESS.fullmatch(given.removeprefix(HUB_PREFIX))
    if match is None or ".." in unquote(given).replace("@", "/").split("/"):
        raise UsageError(f"{given}: is not of the form {HUB_PREFIX}OWNER/NAME[@REVISION][/FILE.onnx].")
    revision = unquote(match["revision"]) if match["revision"] else None
    return Address(match["repository"], revision, match["file"])


def refuse_bare_name(given: object) -> None:
    """Show the hf:// form to a user who gave a repository's name or web page, where no such path exists."""
    if not isinstance(given, str) or (given.endswith(".onnx") and "://" not in given):
        return
    match = re.fullmatch(_REPOSITORY, given) or _WEB_PAGE.fullmatch(given)
    if match and not Path(given).exists():
        raise QuantkitError(
            f"{given}: no such file. Check the path, or write {Address(match['repository'])} "
            "for the model on the Hugging Face Hub."
        )
