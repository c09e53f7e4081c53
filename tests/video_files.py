"""Small videos, written as cameras write them, and read back without the library."""

from fractions import Fraction

import av
import numpy as np


def write_video(path, images, times=None, rotation=0, codec="libx264", sound_seconds=0, **options):
    """`times` are in milliseconds, 40 apart by default. `rotation` is what a player must apply, counterclockwise."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 25, {"crf": "4"} if codec == "libx264" else {})
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        stream.codec_context.pix_fmt = "yuv444p" if any(side % 2 for side in images[0].shape[:2]) else "yuv420p"
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        sound = container.add_stream("aac", 8000, layout="mono") if sound_seconds else None
        for at, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
            frame.pts, frame.time_base = times[at] if times else 40 * at, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound_seconds), "float32"), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux([*sound.encode(silence), *sound.encode()])
    return path


def read_video(path):
    with av.open(str(path)) as container:
        times, images = zip(*((x.time, x.to_ndarray(format="rgb24")) for x in container.decode(video=0)), strict=True)
    return list(times), np.array(images, int)


def noise(count, size=(48, 64)):
    return np.random.default_rng(0).integers(0, 256, (count, *size, 3), "uint8")
