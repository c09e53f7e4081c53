"""Reads and writes video files, a frame at a time. It needs no Keras, so a file is checked before that loads."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np

try:
    import av
except ImportError as error:
    raise ImportError(f"Video needs the `video` extra: pip install '.[video]' in the clone ({error}).") from error

_USUAL_RATE = 30.0
_TICKS_A_SECOND = 90_000
_BT_709 = 1
# A whole file may end this many seconds, and two frames, before the end that it states.
_END_TOLERANCE = 0.25


class Video:
    """Iterating gives each frame's time in seconds and its upright RGB pixels. An empty file is refused at once."""

    def __init__(self, path: Path, skip_broken: bool = False) -> None:
        self.path, self.skip_broken = path, skip_broken
        with self._opened() as container:
            stream = container.streams.video[0]
            self.rate = float(stream.average_rate or stream.guessed_rate or _USUAL_RATE)
            self.stated_frames: int | None = stream.frames or None
            if (first := next(self._decoded(container), None)) is None:
                raise ValueError(f"{path} has no frames.")
            self.width, self.height = first.width, first.height

    @contextlib.contextmanager
    def _opened(self) -> Iterator["av.container.InputContainer"]:
        try:
            # FFmpeg would take a relative name with a colon for an address.
            with av.open(str(self.path.absolute())) as container:
                if not container.streams.video:
                    raise ValueError(f"{self.path} has no frames.")
                yield container
        except av.FFmpegError as error:
            cause = "is damaged, or is not a video" if self.path.stat().st_size else "is empty"
            raise ValueError(f"{self.path} {cause} ({error.strerror}).") from error

    def _report(self, damage: str) -> None:
        if not self.skip_broken:
            raise ValueError(f"{self.path} {damage}. To use the frames that can be read, pass --skip-broken.")
        warnings.warn(f"{self.path} {damage}.", stacklevel=1)

    def _decoded(self, container: "av.container.InputContainer") -> Iterator["av.VideoFrame"]:
        stream, end, damaged = container.streams.video[0], 0.0, False
        # The sound is read too, since it may be what lasts until the stated end.
        for packet in container.demux():
            if packet.pts is not None:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream is not stream:
                continue
            try:
                frames = stream.decode(packet)
                broken = packet.is_corrupt or any(frame.is_corrupt for frame in frames)
            except av.InvalidDataError:
                frames, broken = [], True
            if broken and not damaged:
                damaged = True
                self._report(f"is damaged at {end:.1f} s")
            yield from frames
        stated = (container.duration or 0) / av.time_base
        if 0 < end < stated - _END_TOLERANCE - 2 / self.rate and not damaged:
            self._report(f"is cut short: it ends at {end:.1f} s of {stated:.1f} s")

    def __iter__(self) -> Iterator[tuple[float, np.ndarray]]:
        time, before = -1 / self.rate, None
        with self._opened() as container:
            for frame in self._decoded(container):
                # A bare stream has no times, and those of joined recordings start again.
                step = 0 if before is None or frame.time is None else frame.time - before
                time, before = time + (step if step > 0 else 1 / self.rate), frame.time
                pixels = frame.to_ndarray(format="rgb24", width=self.width, height=self.height)
                yield time, np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))


@contextlib.contextmanager
def writing(path: Path, rate: float) -> Iterator[Callable[[float, np.ndarray], None]]:
    """Yields a function that adds a frame, at a time in seconds, to an H.264 file that common players show."""
    with av.open(str(path.absolute()), "w") as container:
        stream = container.add_stream("libx264", Fraction(rate).limit_denominator(1001), {"preset": "veryfast"})
        stream.codec_context.time_base = Fraction(1, _TICKS_A_SECOND)
        stream.codec_context.colorspace = _BT_709

        def add(time: float, image: np.ndarray) -> None:
            # H.264 stores colour at half the size, so it needs even sides.
            image = np.pad(image, [(0, image.shape[0] % 2), (0, image.shape[1] % 2), (0, 0)], "edge")
            if not stream.codec_context.is_open:
                stream.codec_context.height, stream.codec_context.width = image.shape[:2]
            frame = av.VideoFrame.from_ndarray(image, "rgb24").reformat(format="yuv420p", dst_colorspace="itu709")
            frame.pts, frame.time_base = round(time * _TICKS_A_SECOND), stream.codec_context.time_base
            container.mux(stream.encode(frame))

        yield add
        container.mux(stream.encode())
