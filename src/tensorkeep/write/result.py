"""What a save returns."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkeep.errors import redacted


@dataclass(frozen=True)
class SaveResult:
    files: list[str]  # the paths or URLs written, the index last; none for a file object
    nbytes: int  # their total size
    aliases: dict[str, str]  # name -> the stored tensor whose bytes it shares

    def __repr__(self) -> str:
        files = list(map(redacted, self.files))
        return f"SaveResult(files={files!r}, nbytes={self.nbytes}, aliases={self.aliases!r})"
