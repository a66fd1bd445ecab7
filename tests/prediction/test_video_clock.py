"""Videos as phones, browsers and editors write them. The ffmpeg command makes them, and ffprobe is the reference."""

import os
import re
import resource
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import started

import common
from prediction import videos

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")
SOURCE = "-f lavfi -i testsrc=s=64x64:r=30:d=4"
H264 = "-pix_fmt yuv420p -c:v libx264 -preset veryfast"
LIVE = "-vsync passthrough -enc_time_base 1:1000 -r 1000 -c:v libvpx -deadline realtime -live 1"


def ffmpeg(words):
    subprocess.run(["ffmpeg", "-v", "error", *words.split()], check=True)
    return Path(words.split()[-1])


def probed_times(path):
    words = "ffprobe -v error -select_streams v -show_entries frame=best_effort_timestamp_time -of csv=p=0"
    times = np.array(re.findall(r"(?m)^[\d.]+", subprocess.check_output([*words.split(), path], text=True)), float)
    return times - times[0]


def times_of(path):
    return [time for time, _ in videos.read_video(path)]


@needs_ffmpeg
@pytest.mark.parametrize(
    "words",
    [
        f"{SOURCE} -vf select='lt(t,2)+not(mod(n,3))' -vsync vfr {H264} phone.mp4",
        f"{SOURCE} -vf settb=1/1000,setpts='PTS+floor(random(0)*28)' {LIVE} browser.webm",
        f"{SOURCE} -f lavfi -i sine=d=9:r=8000 {H264} -c:a aac -metadata title=caf\udce9 longer_sound.mkv",
        f"{SOURCE} -f lavfi -i sine=d=4.3:r=8000 {H264} -movflags frag_keyframe+empty_moov longer_sound.mp4",
        f"{SOURCE} -f lavfi -i sine=d=6:r=8000 {H264} -c:a aac longer_sound.ts",
    ],
    ids=lambda words: words.split()[-1],
)
def test_each_frame_has_its_own_time_and_the_file_is_whole(words):
    path = ffmpeg(words)
    np.testing.assert_allclose(times_of(path), probed_times(path), atol=1e-3)
    assert videos.frame_rate(path) == pytest.approx(30, rel=0.03)


@needs_ffmpeg
def test_a_clip_trimmed_without_encoding_is_whole_and_a_raw_stream_still_has_a_clock():
    ffmpeg(f"{SOURCE} {H264} whole.mp4")
    np.testing.assert_allclose(times_of(ffmpeg("-ss 1.5 -i whole.mp4 -c copy a.mp4")), np.arange(75) / 30, atol=1e-3)
    assert np.ptp(np.diff(times := times_of(ffmpeg("-i whole.mp4 -c copy raw.h264")))) < 1e-3 < 3.9 < times[-1]


def test_a_phones_video_is_upright():
    image = np.zeros((32, 64, 3), np.uint8)
    image[:, :32] = 255
    videos.write_video(path := Path("turned.mp4"), [(0, image)])

    data = bytearray(path.read_bytes())
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, 0, 2**16, 0, -(2**16), 0)  # a quarter turn clockwise
    path.write_bytes(data)
    ((_, frame),) = videos.read_video(path)
    assert frame.shape == (64, 32, 3) and frame[:30].min() > 200 > frame[34:].max()


@needs_ffmpeg
@pytest.mark.parametrize("ending", [f"{H264} -movflags +faststart a.mp4", f"{H264} a.mkv", "-c:v mjpeg a.avi"])
@pytest.mark.parametrize("filler", [b"", b"\0"], ids=["cut", "half downloaded"])
def test_a_file_that_lacks_its_end_is_named_after_the_frames_that_it_has(ending, filler):
    path = ffmpeg(f"{SOURCE} {ending}")
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) * 3 // 4] + filler * (len(whole) // 4))

    frames = []
    with pytest.raises(common.UserError, match=path.name):
        frames.extend(videos.read_video(path))
    assert 30 < len(frames) < 110


# ---- writing

UNEVEN = [0, 0.04, 0.08, 0.5, 1.0, 1.5]
ORANGE = (30, 120, 230)


def write_uneven(path, size=(33, 47)):
    videos.write_video(path, ((time, np.full((*size, 3), ORANGE, np.uint8)) for time in UNEVEN))


@pytest.mark.parametrize("name", ["a.mp4", "rtp:a.mp4", os.fsdecode(b"caf\xe9.mp4")], ids=range(3))
def test_a_written_video_keeps_uneven_times_and_its_colours(name):
    write_uneven(Path(name))
    times, frames = zip(*videos.read_video(name), strict=True)
    np.testing.assert_allclose(times, UNEVEN, atol=1e-3)
    np.testing.assert_allclose(frames[-1], np.full((34, 48, 3), ORANGE), atol=5)


@pytest.mark.parametrize("share", [0.5, 0.999])
def test_a_full_disk_leaves_the_earlier_video(share):
    frames = list(zip(UNEVEN, np.random.default_rng(0).integers(0, 255, (6, 64, 64, 3), np.uint8), strict=True))
    videos.write_video(Path("a.mp4"), frames)
    whole = Path("a.mp4").read_bytes()

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * len(whole)), before[1]))
    try:
        with pytest.raises(common.UserError, match="a.mp4"):
            videos.write_video(Path("a.mp4"), frames)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert Path("a.mp4").read_bytes() == whole and os.listdir() == ["a.mp4"]


PLAYER = """<video muted autoplay src="a.mp4"></video><script>
const video = document.querySelector("video");
video.onerror = () => console.log("RESULT failed");
video.onended = () => {
  const canvas = document.createElement("canvas").getContext("2d");
  canvas.drawImage(video, 0, 0);
  console.log("RESULT", video.duration, video.videoWidth, ...canvas.getImageData(9, 9, 1, 1).data);
};
</script>"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_chromium_plays_it_to_the_end_in_the_right_colours():
    write_uneven(Path("a.mp4"), (720, 1280))
    Path("a.html").write_text(PLAYER)
    flags = ["--headless", "--disable-gpu", "--allow-file-access-from-files", "--enable-logging=stderr"]
    flags += ["--disable-background-networking", "--disable-component-update", "--no-first-run"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={Path.cwd() / 'profile'}"]
    flags += ["--no-sandbox"] * (os.getuid() == 0)

    with started("timeout", 60, "chromium", *flags, Path("a.html").resolve().as_uri()) as browser:
        result = next(found[1] for line in browser.stdout if (found := re.search(r'RESULT ([^"]*)', line)))
    seconds, width, red, green, blue, _ = map(float, result.split())
    assert (seconds, width) == pytest.approx((2, 1280)) and (blue, green, red) == pytest.approx(ORANGE, abs=5)
