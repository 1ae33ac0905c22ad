"""What every importer provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from voicegraft.component import Component
from voicegraft.corpus.records import BadRow, Record, Task
from voicegraft.errors import VoicegraftError

MAX_LINE_CHARACTERS = 16_000_000


@dataclass(frozen=True)
class ImportOptions:
    task: Task | None = None
    root: Path | None = None

    def locate(self, listed_in: Path, name: str) -> Path:
        """A file that `listed_in` names. Windows tools write backslashes."""
        return (self.root or listed_in.parent) / name.replace("\\", "/")


class Importer(Component, ABC):
    def recognises(self, path: Path) -> bool:
        return False

    @abstractmethod
    def read(self, path: Path, options: ImportOptions) -> Iterator[Record | BadRow]:
        """Stream the dialogues of a file or folder, in a fixed order."""


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines of a UTF-8 file that are not blank, stripped."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), start=1):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise VoicegraftError(f"{path}, line {number} is over {MAX_LINE_CHARACTERS:,} characters long.")
                if line.strip():
                    yield number, line.strip()
    except UnicodeDecodeError as error:
        raise VoicegraftError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise VoicegraftError(f"Cannot read {path}: {error.strerror}.") from error
