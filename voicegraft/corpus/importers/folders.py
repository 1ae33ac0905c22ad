"""The files of an input folder: finding them, telling their splits, and counting those that are passed over."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from voicegraft.corpus.importers.fields import AUDIO_NAME
from voicegraft.corpus.receipts import RECEIPTS_NAME
from voicegraft.corpus.scratch import DiskDict

MAX_KINDS = 100
SHARDED_NAME = re.compile(r"(.+)-\d{5}-of-\d{5}.*")  # as in Hugging Face's `train-00000-of-00002.parquet`
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


class Tally:
    """Counts, by kind, the files and fields that no dialogue was made of."""

    def __init__(self) -> None:
        self.passed_over: Counter[str] = Counter()
        self._used_files = DiskDict()
        self._files_by_stem: dict[str, dict[Path, int]] = {}

    def pass_over(self, kind: str) -> None:
        self.passed_over[kind if kind in self.passed_over or len(self.passed_over) < MAX_KINDS else "others"] += 1

    def use(self, file: Path) -> None:
        self._used_files[os.path.abspath(file)] = True

    def distinct_stem(self, file: Path) -> str:
        """Returns a file's name for the ids of its rows. Files in several folders may have the same one."""
        namesakes = self._files_by_stem.setdefault(file.stem, {})
        number = namesakes.setdefault(file, len(namesakes) + 1)
        return file.stem if number == 1 else f"{file.stem}~{number}"

    def count_unused_files(self, folder: Path) -> None:
        for file in walk(folder, self.pass_over):
            if not self._used_files.get(os.path.abspath(file)):
                self.pass_over(f"{file.suffix.lower() or file.name} files")


def walk(
    folder: Path, pass_over: Callable[[str], None] = lambda kind: None, above: tuple[Path, ...] = ()
) -> Iterator[Path]:
    """Yields a folder's files in a fixed order, and then those of its subfolders, linked ones included."""
    above = (*above, folder.resolve())
    subfolders = []
    for name in sorted(os.listdir(folder)):
        if name.startswith(".") or name == "__MACOSX":
            pass_over("hidden files and folders")
        elif (path := folder / name).is_dir():
            subfolders.append(path)
        else:
            yield path
    for subfolder in subfolders:
        if subfolder.is_symlink() and any(subfolder.resolve().is_relative_to(each) for each in above):
            pass_over("links back into the input")
        elif (subfolder / RECEIPTS_NAME).exists():
            pass_over("folders that prepare wrote")
        else:
            yield from walk(subfolder, pass_over, above)


def split_of(file: Path, given: Path) -> str:
    """Returns the split that a file's path names below the input `given`, by the words that Hugging Face knows."""
    names = list(file.parent.relative_to(given).parts) if file != given and file.is_relative_to(given) else []
    own_name = ""
    if sharded := SHARDED_NAME.fullmatch(file.name):
        is_saved_to_disk = (file.parent.parent / "dataset_dict.json").exists()
        own_name = file.parent.name if is_saved_to_disk else sharded[1] if file.parent.name == "data" else ""
    if sharded or (file != given and not AUDIO_NAME.fullmatch(file.name)):
        names.append(file.name)
    # Receipts call shards without a split `all`.
    return split_named(" ".join([own_name, *names])) or re.sub(r"\W|(?<=^all)$", "_", own_name)


def split_named(text: object) -> str:
    """Returns the split that the first known word of a text stands for, or nothing."""
    return next(filter(None, map(SPLIT_WORDS.get, re.findall("[a-z]+", str(text).lower()))), "")
