"""Reading and writing videos. Each frame travels with its own time, since phones and browsers keep no one rate."""

import contextlib
import itertools
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import common
from common import UserError

# isort: split
import cv2
import numpy as np

Timed = tuple[float, np.ndarray]  # seconds since the first frame, and (H, W, 3) uint8 BGR

TEXT_CODECS = (b"ansi", b"bint", b"xbin", b"idf\0")  # FFmpeg can render a text file as a video
TICKS = 90_000  # a second, in the videos that we write
ENCODER = {  # a browser guesses at the colours unless all three are stated
    "preset": "veryfast",
    "x264-params": "bframes=0:colormatrix=smpte170m:colorprim=bt709:transfer=iec61966-2-1",
}


@contextlib.contextmanager
def open_video(path: str | Path) -> Iterator[Any]:
    with contextlib.ExitStack() as exits:
        name = os.path.abspath(path)  # FFmpeg takes "a:b.mp4" for a protocol
        if re.search("[\ud800-\udfff]", name):  # OpenCV crashes on a name that is not UTF-8
            link = os.path.join(exits.enter_context(tempfile.TemporaryDirectory()), "video")
            os.symlink(name, link)
            name = link
        video = cv2.VideoCapture(name)
        exits.callback(video.release)

        codec = (int(video.get(cv2.CAP_PROP_FOURCC)) % 2**32).to_bytes(4, "little")
        if not video.isOpened() or codec in TEXT_CODECS:
            raise UserError(f"{path}: neither an image nor a video that OpenCV can decode; convert it")
        if video.get(cv2.CAP_PROP_FRAME_WIDTH) * video.get(cv2.CAP_PROP_FRAME_HEIGHT) > common.MAX_PIXELS:
            raise UserError(f"{path}: frames over the limit of {common.MAX_PIXELS:,} pixels; shrink it")
        video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # OpenCV 4.11 reads a phone's video sideways without
        yield video


def read_video(path: str | Path) -> Iterator[Timed]:
    """Each frame, upright, at a time that always rises. A file that lacks frames raises, after those that it has."""
    with open_video(path) as video:
        stated = video.get(cv2.CAP_PROP_FRAME_COUNT)
        rate = video.get(cv2.CAP_PROP_FPS)
        gap = 1 / rate if rate > 0 else 1 / 30
        count = 0
        start = time = 0.0

        while (image := video.read()[1]) is not None:
            stamp = video.get(cv2.CAP_PROP_POS_MSEC) / 1000
            if count == 0:
                start = stamp
            else:
                if stamp - start > time:  # a raw stream has no stamps, nor have the last frames of some AVI files
                    gap = stamp - start - time
                time += gap
            count += 1
            yield round(time, 6), image

    if count == 0:
        raise UserError(f"{path}: no frame of this video can be decoded; copy or convert it")
    # The stated count also takes in frames that a trim hides, or is only the sound's length times a rate.
    if stated - max(count, time * rate + 1) > max(2, stated / 100) and not is_whole(path, count):
        raise UserError(f"{path}: damaged, only its first {time:.1f} s can be decoded; copy or encode it again")


def is_whole(path: str | Path, decoded: int) -> bool:
    """Whether picture or sound reach the file's stated end, and all frames that are meant to be seen were decoded."""
    import av

    any_tags: Any = {"metadata_errors": "ignore"} if av.__version__ < "19" else {}  # cameras' are not always UTF-8
    with contextlib.suppress(av.FFmpegError), av.open(os.path.abspath(path), **any_tags) as file:
        video: Any = file.streams.video[0]
        end = (file.duration or 0) / av.time_base
        if file.format.name == "avi":  # FFmpeg shortens its duration to what is there
            end = video.frames * video.time_base

        shown = 0
        reached = 0.0
        for packet in file.demux():
            stamp = packet.dts if packet.pts is None else packet.pts
            if stamp is not None:
                reached = max(reached, float((stamp + (packet.duration or 0)) * packet.time_base))
            if packet.stream.index == video.index and packet.size and not packet.is_discard:
                shown += 1
        return reached > end - min(0.25, end / 20) and shown - decoded <= max(2, shown / 100)
    return False


def frame_rate(path: str | Path) -> float:
    """The mean rate of the first frames, by their stamps. It serves to choose a rate, never to tell a frame's time."""
    times = []
    with contextlib.suppress(UserError):  # whoever reads the whole video names it
        for time, _ in itertools.islice(read_video(path), 32):
            times.append(time)
    with open_video(path) as video:
        stated = video.get(cv2.CAP_PROP_FPS)

    if len(times) > 2:  # the first frame may wait for the sound
        del times[0]
    measured = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else 30.0
    return stated if abs(stated / measured - 1) < 0.02 else measured  # stamps may be rounded to milliseconds


@contextlib.contextmanager
def video_writer(path: Path) -> Iterator[Callable[[float, np.ndarray], None]]:
    """Gives write(time, image). The file replaces `path` once it is whole; all frames take the first one's size.

    It is H.264, which browsers, notebooks and slides play. OpenCV's wheels cannot write that, nor uneven frames.
    """
    import av

    stream: Any = None
    last = -1
    gap = TICKS // 30

    def store(frame: Any) -> None:
        for packet in stream.encode(frame):
            packet.duration = gap  # counts only for the last frame
            video.mux(packet)

    def write(time: float, image: np.ndarray) -> None:
        nonlocal stream, last, gap
        tick = max(round(time * TICKS), last + 1)
        if stream is None:
            stream = video.add_stream("libx264", 30, options=dict(ENCODER))
            codec = stream.codec_context
            codec.thread_type = "FRAME"  # it then encodes while we read and draw the next frames
            codec.height, codec.width = (side + side % 2 for side in image.shape[:2])
            stream.time_base = codec.time_base = Fraction(1, TICKS)
        else:
            gap = tick - last

        size = stream.codec_context.width, stream.codec_context.height
        frame = av.VideoFrame.from_ndarray(cv2.resize(image, size), format="bgr24")
        frame.pts = last = tick
        store(frame)

    with common.replacing(path) as file:
        try:
            with av.open(os.path.abspath(file.name), "w", "mp4", options={"movflags": "faststart"}) as video:
                yield write
                if stream is None:
                    raise UserError(f"{path}: there is no frame to write")
                store(None)
        except av.FFmpegError as error:
            raise UserError(f"{path} cannot be written: {error.strerror}; check its disk and the frame size") from None


def write_video(path: Path, frames: Iterable[Timed]) -> None:
    with video_writer(path) as write:
        for time, image in frames:
            write(time, image)
