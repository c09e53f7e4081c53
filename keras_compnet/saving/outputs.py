"""A command replaces only what it wrote itself, and only if nobody has changed it since.

The hidden folder `.keras-compnet` beside an output has a record of it: a line of JSON for each file, with its SHA-256.
A line is added before its file takes its place, so a crash leaves either version recognisable.
"""

import contextlib
import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import filelock

from keras_compnet.saving import files

RECORDS = ".keras-compnet"
_MAX_FILES_NAMED = 12


def digest_of(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _lines(record: Path) -> Iterator[tuple[str, str, str]]:
    """Each file's name, digest and original's path. A damaged line is skipped, so its file counts as the user's."""
    for line in record.read_bytes().splitlines() if record.is_file() else ():
        with contextlib.suppress(ValueError, TypeError):
            name, digest, original = map(str, json.loads(line))
            yield name, digest, original


def copies_in(folder: Path, top: Path) -> set[Path]:
    """The files that were written into `folder` from labels that lie elsewhere in `top`."""
    place, top, lines = folder.resolve(), top.resolve(), list(_lines(folder / RECORDS / "folder.jsonl"))
    originals = (Path(os.path.normpath(place / original)) for _, _, original in lines if original)
    # Away from its originals, a copy is a data set like any other.
    if any(one.is_relative_to(top) and not one.is_relative_to(place) and one.is_file() for one in originals):
        return {folder / name for name, _, _ in lines}
    return set()


class Output:
    """The files that one command may write in `folder`. It is made by `claiming`."""

    def __init__(self, folder: Path, record: Path, originals: Iterable[Path]) -> None:
        self.folder, self.record = folder, record
        self.originals = {file.name: self._name(file) for file in originals if file.resolve().anchor == folder.anchor}
        self.written: dict[str, dict[str, str]] = defaultdict(dict)  # by name, the original for each digest
        for name, digest, original in _lines(record):
            self.written[name][digest] = original

    def _name(self, path: Path) -> str:
        return Path(os.path.relpath(path.parent.resolve() / path.name, self.folder)).as_posix()

    def is_own(self, path: Path) -> bool:
        digests = self.written.get(self._name(path))
        return bool(digests and path.is_file() and not path.is_symlink() and digest_of(path) in digests)

    def may_write(self, path: Path) -> bool:
        return not os.path.lexists(path) or self.is_own(path)

    def under(self, folder: Path) -> list[Path]:
        """The files that were written under `folder`, including any that have been changed or deleted since."""
        prefix = f"{self._name(folder)}/"
        return [folder / name.removeprefix(prefix) for name in self.written if name.startswith(prefix)]

    def check(self, paths: Iterable[Path]) -> None:
        """Raises `FileExistsError` if any of `paths` is a file that the user wrote or changed."""
        if theirs := sorted(str(path) for path in paths if not self.may_write(path)):
            more = f" and {len(theirs) - _MAX_FILES_NAMED} more" * (len(theirs) > _MAX_FILES_NAMED)
            raise FileExistsError(
                f"This would replace {len(theirs)} file(s) that keras-compnet did not write, or that have been changed "
                f"since: {', '.join(theirs[:_MAX_FILES_NAMED])}{more}. Move them away, or choose another place."
            )

    @contextlib.contextmanager
    def replacing(self, path: Path, scratch: Path | None = None) -> Iterator[Path]:
        """Yields a temporary path like `files.replacing`, and checks again at the end for files edited meanwhile."""
        with files.replacing(path, scratch, self._announce) as partial:
            yield partial

    def _announce(self, moves: Mapping[Path, Path]) -> None:
        self.check(moves.values())
        lines = [(self._name(to), digest_of(file), self.originals.get(to.name, "")) for file, to in moves.items()]
        with self.record.open("a", encoding="ascii") as stream:
            stream.writelines(f"\n{json.dumps(line)}" for line in lines)
            stream.flush()
            os.fsync(stream.fileno())
        for name, digest, original in lines:
            self.written[name][digest] = original

    def tidy(self) -> None:
        """Forgets the files that are gone, and the earlier versions of the others."""
        lines = []
        for name, versions in self.written.items():
            if (path := self.folder / name).is_file():
                digest = digest_of(path) if len(versions) > 1 else ""
                lines.append((name, *((digest, versions[digest]) if digest in versions else [*versions.items()][-1])))
        if not lines:
            self.record.unlink(missing_ok=True)
            return
        with files.replacing(self.record) as partial:
            partial.write_text("\n".join(map(json.dumps, lines)), "ascii")


@contextlib.contextmanager
def claiming(
    target: Path, places: Iterable[Path] | None = None, originals: Iterable[Path] = (), is_folder: bool = False
) -> Iterator[Output]:
    """Keeps other commands away from a file or a folder, and refuses at once if any of `places` is the user's.

    By default `places` is the file itself. Readers that find the `originals` pass over a folder with their copies.
    """
    place = target.resolve()
    folder = place if is_folder else place.parent
    records = folder / RECORDS
    record = records / ("folder.jsonl" if is_folder else f"file-{place.name[:200]}.jsonl")
    new_folders = [one for one in (folder, *folder.parents) if not one.exists()]
    records.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(record.with_suffix(".lock"), blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise FileExistsError(f"Another command is writing {target}. Wait for it, or choose another place.") from None
    try:
        output = Output(folder, record, originals)
        output.check([place] * (not is_folder) if places is None else places)
        try:
            yield output
        finally:
            with contextlib.suppress(OSError):  # An untidied record is still valid.
                output.tidy()
    finally:
        # The lock file is removed while held, so that nobody locks a file that is about to go. Windows refuses this.
        with contextlib.suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()
        with contextlib.suppress(OSError):  # Folders that are not empty stay.
            for one in (records, *new_folders):
                one.rmdir()
