import numpy as np
import pytest
from video_files import noise, read_video, write_video

from keras_compnet.video.files import Video, writing


def marked(size=(33, 47)):
    """Green, with red in the top left corner."""
    image = np.full((*size, 3), (30, 200, 60), "uint8")
    image[:12, :12] = 220, 20, 20
    return image


@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_a_phones_video_comes_upright_with_its_own_times(tmp_path, rotation):
    stored = [np.rot90(marked(), -rotation // 90)] * 4
    times, images = zip(*Video(write_video(tmp_path / "a.mov", stored, [0, 40, 200, 230], rotation)), strict=True)
    np.testing.assert_allclose(times, [0, 0.04, 0.2, 0.23], atol=1e-6)
    np.testing.assert_allclose(np.array(images, int), [marked()] * 4, atol=12)


def test_a_written_video_keeps_times_and_colours_at_an_odd_size(tmp_path):
    with writing(tmp_path / "a.mp4", 29.97) as add:
        for time in (0, 0.033, 0.5, 0.51):
            add(time, marked())
    times, images = read_video(tmp_path / "a.mp4")
    np.testing.assert_allclose(times, [0, 0.033, 0.5, 0.51], atol=1e-4)
    assert images.shape == (4, 34, 48, 3)
    np.testing.assert_allclose(images[0, [4, 26], [4, 36]], marked()[[4, 26], [4, 36]], atol=6)


@pytest.mark.parametrize("name", ["a.h264", "a.ts", "a.mkv", "12:30.mp4"])
def test_a_whole_video_is_not_taken_for_a_cut_one(tmp_path, monkeypatch, name):
    write_video(tmp_path / name, noise(10), sound_seconds=0 if name == "a.h264" else 2)
    monkeypatch.chdir(tmp_path)
    times = [time for time, _ in Video((tmp_path / name).relative_to(tmp_path))]
    np.testing.assert_allclose(times, np.arange(10) / 25, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {"codec": "mpeg4"})]
)
def test_a_cut_video_is_refused_unless_broken_frames_are_skipped(tmp_path, name, options):
    path = write_video(tmp_path / name, noise(50), **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ValueError, match=f"{name} is (cut short|damaged).*--skip-broken"):
        list(Video(path))
    with pytest.warns(UserWarning, match=name):
        assert 5 < len(list(Video(path, skip_broken=True))) < 30


def test_damage_in_the_middle_is_reported(tmp_path):
    content = bytearray((path := write_video(tmp_path / "a.mp4", noise(50))).read_bytes())
    content[len(content) // 2 : len(content) // 2 + 8000] = bytes(8000)
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"a.mp4 is damaged at \d"):
        list(Video(path))


def test_a_tag_that_is_not_utf8_does_not_stop_the_reading(tmp_path):
    path = write_video(tmp_path / "clip.mp4", noise(3))
    assert b"VideoHandler" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", "VidéoHandler".encode("latin-1")))
    assert len(list(Video(path))) == 3
