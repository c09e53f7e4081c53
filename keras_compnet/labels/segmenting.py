"""Visible masks for boxes that have none, from Segment Anything. It needs the `segment` extra."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from pycocotools import mask as rle
from tqdm.auto import tqdm

from keras_compnet._core.types import AnyPath, Verbosity
from keras_compnet.frames.inputs import usable_rows
from keras_compnet.labels.annotations import Annotations, read_boxes, stream
from keras_compnet.labels.formats import segmentations
from keras_compnet.saving.outputs import claiming
from keras_compnet.structures import geometry
from keras_compnet.structures.frames import UNGRADED, UNTRACKED, Frame

DEFAULT_MODEL = "facebook/sam-vit-base"
_PROMPTS_PER_BATCH = 16
Segmenter = Callable[[np.ndarray, np.ndarray], list[dict | None]]


def _load(name: str) -> Segmenter:
    try:
        import torch
        from transformers import PretrainedConfig, SamModel, SamProcessor
    except ImportError as error:
        raise ImportError("This needs the `segment` extra; in a clone, pip install '.[segment]'.") from error
    if (kind := PretrainedConfig.get_config_dict(name)[0].get("model_type")) != "sam":
        raise ValueError(
            f"`model` and --model must be a checkpoint of the first SAM, such as {DEFAULT_MODEL}; SAM 2 and other "
            f"models are not supported. Received: {name}, of the type {kind!r}"
        )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, processor = SamModel.from_pretrained(name).to(device), SamProcessor.from_pretrained(name)

    @torch.inference_mode()
    def segment(image: np.ndarray, boxes: np.ndarray) -> list[dict | None]:
        """A run-length encoded mask for each box, since a crowded frame's dense masks would not fit in memory."""
        given = processor(image, input_boxes=[boxes.tolist()], input_data_format="channels_last", return_tensors="pt")
        embeddings, found = model.get_image_embeddings(given["pixel_values"].to(device)), list[dict | None]()
        for prompts in given["input_boxes"].float().to(device).split(_PROMPTS_PER_BATCH, dim=1):
            for logits in model(image_embeddings=embeddings, input_boxes=prompts, multimask_output=False).pred_masks[0]:
                sizes = given["original_sizes"], given["reshaped_input_sizes"]
                whole = processor.post_process_masks(logits[None, None].cpu(), *sizes)[0][0, 0].numpy()
                left, top, right, bottom = geometry.whole_pixels(boxes[len(found)])
                mask = np.zeros_like(whole)
                mask[top:bottom, left:right] = whole[top:bottom, left:right]
                found.append(segmentations.encoded(mask))
        return found

    return segment


class _Journal:
    """The masks of finished frames, a line for each, keyed by a hash of the model's name, the boxes and the image."""

    def __init__(self, path: Path, model: str) -> None:
        self.path, self.model = path, model
        self.segmenter: Segmenter | None = None
        # The last line is incomplete if a run was stopped while writing it.
        whole, _, last = (path.read_bytes() if path.exists() else b"").rpartition(b"\n")
        try:
            self.done = {
                key: [one and dict(one) for one in masks] for key, masks in map(json.loads, whole.splitlines())
            }
            if not b'["'.startswith(last[:2]):
                raise ValueError
        except (ValueError, TypeError):
            raise ValueError(
                f"{path} is damaged, or is not the progress of `segment`. Remove it to start again."
            ) from None
        self.length = len(whole) + bool(whole)

    def masks(self, image: np.ndarray, boxes: np.ndarray) -> list[dict | None]:
        key = hashlib.sha256(b"".join([self.model.encode(), boxes.tobytes(), image.tobytes()])).hexdigest()
        if key not in self.done:
            self.segmenter = self.segmenter or _load(self.model)
            self.done[key] = self.segmenter(image, boxes)
            with self.path.open("ab") as journal:
                journal.truncate(self.length)
                self.length += journal.write(json.dumps([key, self.done[key]]).encode() + b"\n")
        return self.done[key]


def _entries(frame: Frame, crowds: list[bool], journal: _Journal) -> list[dict]:
    masks = {row: segmentations.encoded(decode()) for row, decode in frame.mask_decoders.items()}
    usable = usable_rows(frame).tolist()
    if rows := [row for row in usable if not masks.get(row)]:
        prompts = geometry.intersection(frame.boxes[rows], geometry.bounds(frame.image))
        masks.update(zip(rows, journal.masks(frame.image, prompts), strict=True))
    entries = []
    for row, (box, grade) in enumerate(zip(frame.boxes, frame.grades.tolist(), strict=True)):
        entry = {"id": frame.ids[row], "category_id": frame.labels[row], "iscrowd": int(crowds[row])}
        entry |= {
            "bbox": [*box[:2].tolist(), *geometry.sides(box).round(2).tolist()],
            "area": float(geometry.area(box)),
        }
        entry |= {"ignore": 1} if frame.ignored[row] and not crowds[row] else {}
        entry |= {} if grade == UNGRADED else {"attributes": {"occluded": grade > 0, "grade": grade}}
        if crowds[row] and "attributes" in entry:
            # Otherwise it would be read as one of CVAT's masks.
            entry["attributes"]["is_crowd"] = True  # type: ignore[index]
        if (track := int(frame.track_ids[row])) != UNTRACKED:
            entry["track_id"] = track
        mask = masks.get(row)
        entries.append(entry | ({"segmentation": mask, "area": int(rle.area(mask))} if mask else {}))
    return entries


def _document(images: list[dict], entries: list[dict], visible_only: bool, model: str, source: str) -> dict:
    """The content of the COCO file. Boxes keep their ids if those are distinct numbers."""
    numbers = {name: number for number, name in enumerate(sorted({one["category_id"] for one in entries}), 1)}
    ids = [one["id"] for one in entries]
    kept = all(map(str.isdecimal, ids)) and len(set(map(int, ids))) == len(ids)
    for number, entry in enumerate(entries, 1):
        entry |= {"id": int(entry["id"]) if kept else number, "category_id": numbers[entry["category_id"]]}
    return {
        "info": {
            "description": f"Missing masks are model-labelled, by {Path(model).name}",
            "visible_only": visible_only,
            "segmented_from": source,
        },
        "images": images,
        "annotations": entries,
        "categories": [{"id": number, "name": name} for name, number in numbers.items()],
    }


def _relative(path: Path, out: Path) -> str:
    return Path(os.path.relpath(path.absolute(), out.parent)).as_posix()


def segment_boxes(
    annotations: AnyPath | Annotations,
    out: AnyPath,
    *,
    model: AnyPath = DEFAULT_MODEL,
    visible_only: bool | None = None,
    skip_broken: bool = False,
    verbose: Verbosity = "auto",
) -> int:
    """Prompt SAM with each box that has no mask, and write a COCO file for `from_boxes`. A stopped run resumes.

    Args:
        annotations: From `read_boxes`, or a path for it.
        out: The `.json` file to write. It names the frames where they are.
        model: A SAM checkpoint of Transformers: its name on Hugging Face, or its folder.
        visible_only, skip_broken: As for `from_boxes`.
        verbose: Whether to show progress.

    Returns:
        The number of boxes that have a mask in it.

    >>> count = segment_boxes("frames", "masks.json", verbose=0)
    """
    annotations = annotations if isinstance(annotations, Annotations) else read_boxes(annotations)
    out, model = Path(out).expanduser().resolve(), os.path.expanduser(model)
    if out.suffix != ".json" or out.is_dir() or (out.exists() and any(map(out.samefile, annotations.layout.files))):
        raise ValueError(f"`out` and --out must name a .json file other than the labels. Received: {out}")
    kind = annotations.visible_only if visible_only is None else bool(visible_only)
    with claiming(out) as output:
        journal, images, entries = _Journal(out.with_name(f"{out.name}.progress"), model), list[dict](), list[dict]()
        videos = {name: at for at, name in enumerate(dict.fromkeys(frame.video for frame in annotations.listed), 1)}
        frames = stream(annotations, range(len(annotations)), lambda _, frame: frame, skip_broken)
        for number, frame in tqdm(frames, "Segmenting", len(annotations), unit=" frames", disable=not verbose):
            if frame is not None:
                listed, (height, width) = annotations.listed[number], frame.image.shape[:2]
                image = {"id": number + 1, "file_name": _relative(frame.path, out), "width": width, "height": height}
                image |= {"video_id": videos[listed.video], "frame_id": listed.time} if listed.video else {}
                images.append(image | {"split": listed.split})
                crowds = [box.ignored == "crowd" for box in listed.boxes]
                entries += [one | {"image_id": number + 1} for one in _entries(frame, crowds, journal)]
        source = _relative(annotations.layout.files[0], out)
        with output.replacing(out) as partial:
            partial.write_text(json.dumps(_document(images, entries, kind, model, source)))
        journal.path.unlink(missing_ok=True)
    return sum("segmentation" in one for one in entries)
