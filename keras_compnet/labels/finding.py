"""Names a box by what its label file says of it, so that it is found again after the file has been edited or copied."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from keras_compnet._core.types import Config
from keras_compnet.labels.formats.listed import Layout, ListedBox, ListedFrame

Found = tuple[ListedFrame, ListedBox]


def file_name(layout: Layout, file: Path) -> str:
    return Path(os.path.relpath(file, layout.root)).as_posix()


def address(layout: Layout, frame: ListedFrame, box: ListedBox) -> Config:
    where = {"file": file_name(layout, frame.source), "frame": frame.names[-1], "place": box.place}
    twin = {"twin": True} if sum(other.box == box.box for other in frame.boxes) > 1 else {}
    return where | {"label": box.label, "box": box.box, "grade": box.grade} | twin


def frame_key(frame: ListedFrame) -> str:
    return f"{frame.names[0]} {frame.image_id} {frame.video.rpartition(', ')[2] * (', ' in frame.video)}".strip()


def edges_key(edges: Sequence[float]) -> tuple[float, ...]:
    return tuple(round(edge, 5) for edge in edges)


class BoxFinder:
    def __init__(self, layout: Layout, frames: Iterable[ListedFrame]) -> None:
        self.names = {file: PurePosixPath(file_name(layout, file)).parts for file in layout.files}
        self.by_edges: dict[tuple, list[Found]] = defaultdict(list)
        self.frames: dict[object, list[ListedFrame]] = defaultdict(list)
        for frame in frames:
            self.frames[frame.names[-1]].append(frame)
            for box in frame.boxes:
                for name in (frame.names[-1], None):
                    self.by_edges[name, edges_key(box.box)].append((frame, box))

    def frame(self, where: Config) -> ListedFrame | None:
        found = [one for one in self.frames.get(where.get("frame"), []) if self.is_file(where["file"], one.source)]
        found = [one for one in found if self.names[one.source] == PurePosixPath(where["file"]).parts] or found
        # One file may have frames of one name in several videos or splits.
        found = [one for one in found if frame_key(one) == where.get("key")] if len(found) > 1 else found
        return found[0] if len(found) == 1 else None

    def is_file(self, name: str, file: Path) -> bool:
        """Whether `name` means `file`. Either path may start further up, and a set's only file may be renamed."""
        pairs = zip(PurePosixPath(name).parts[::-1], self.names[file][::-1], strict=False)
        return len(self.names) == 1 or all(ours == theirs for ours, theirs in pairs)

    def __call__(self, where: Config) -> Found | None:
        """The box at an `address`, unless it has been moved or deleted. Its class and grade may have changed."""
        found = self.by_edges.get((where.get("frame"), edges_key(where["box"])), [])
        found = [one for one in found if self.is_file(where["file"], one[0].source)]
        if "frame" not in where:  # An object at rest has the same edges in other frames.
            found = [one for one in found if one[1].place == where["place"]]
        found = [one for one in found if self.names[one[0].source] == PurePosixPath(where["file"]).parts] or found
        # A box of another class counts as relabelled, unless the frame had a second box with these edges.
        found = [one for one in found if one[1].label == where["label"]] or ([] if where.get("twin") else found)
        found = [one for one in found if one[1].place == where["place"]] if len(found) > 1 else found
        return found[0] if len(found) == 1 else None
