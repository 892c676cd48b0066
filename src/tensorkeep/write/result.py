"""What a save returns."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkeep.errors import redacted


@dataclass(frozen=True)
class SaveResult:
    """What a save or an update wrote.

    Attributes
    ----------
    files : list of str
        The paths or URLs, with the index last. It is empty for a file object.
    nbytes : int
        Their total size.
    aliases : dict
        Each name that has no bytes of its own, and the stored tensor whose bytes it shares.
    """

    files: list[str]
    nbytes: int
    aliases: dict[str, str]

    def __repr__(self) -> str:
        files = list(map(redacted, self.files))
        return f"SaveResult(files={files!r}, nbytes={self.nbytes}, aliases={self.aliases!r})"
