"""label_video.py on a stream, which is served on loopback as a network camera serves it."""

import contextlib
import http.server
import itertools
import signal
import socket
import threading
import time
from pathlib import Path

import cv2
import pytest
from support.dots import Dots, label, picture, refused

from prediction import videos
from video import estimators, live, segments, tracks


@pytest.fixture
def stream(monkeypatch):
    """serve(people, seconds) -> an address, and a list that gets the time at which the stream began."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exits = contextlib.ExitStack()

    def serve(people, seconds):
        began = []

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(200)
                self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
                self.end_headers()
                began.append(time.monotonic())
                with contextlib.suppress(ConnectionError):
                    while (now := time.monotonic() - began[0]) < seconds:
                        jpeg = cv2.imencode(".jpg", picture(people, now))[1].tobytes()
                        head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                        self.wfile.write(head.encode() + jpeg + b"\r\n")
                        time.sleep(0.04)

        server = exits.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        exits.callback(server.shutdown)
        return f"http://ann:secret@127.0.0.1:{server.server_port}/video", began

    with exits:
        yield serve


@pytest.mark.slow
def test_an_action_is_told_within_a_second_and_ctrl_c_leaves_whole_files(weights, dots, stream, monkeypatch):
    address, began = stream([(20, [(2, "up")])], 60)
    told = []

    def log(line):
        if line.startswith("person"):
            told.append(time.monotonic() - began[0])
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(live, "log", log)
    (action,) = label(address, weights)
    assert action["name"] == "up" and 3 < told[0] < 5
    assert "secret" not in Path("out/actions.csv").read_text()
    assert list(videos.read_video("out/actions.mp4"))[-1][0] > action["start"] + 1


@pytest.mark.slow
def test_a_slow_model_drops_frames_and_does_not_fall_behind(weights, stream, monkeypatch):
    class Slow(Dots):
        def __call__(self, *arguments, **options):
            time.sleep(0.4)
            return super().__call__(*arguments, **options)

    monkeypatch.setattr(estimators, "load", lambda *_: Slow())
    label(stream([(20, [])], 3)[0], weights)
    times = [time for time, _ in videos.read_video("out/actions.mp4")]
    assert len(times) < 13 and times[-1] > 1.5


def test_a_long_watch_tells_each_action_once_and_forgets_the_joints():
    def name(clip):
        return [{"name": "shake", "score": 1}]

    watcher = live.Watcher(segments.Labeller(name, rate=10, window=10, threshold=0.7, movement={"shake": 0.05}))
    tracker = tracks.Tracker()
    for frame, side in zip(range(300), itertools.cycle((-20, 20))):
        hand = side if frame % 100 >= 40 else 0  # six seconds in ten
        tracker.add(frame / 10, [{"bbox": [0, 0, 10, 100], "keypoints": [50, 0, 1, 50 + hand, 40, 1, 50, 99, 1]}], 100)
        if frame % 4 == 3:
            watcher.tell(tracks.Scene(tracker.tracks, frame / 10, (100, 100)))

    spans = [(action["start"], action["end"]) for action in watcher.actions]
    assert spans == [pytest.approx((start, start + 6), abs=0.9) for start in (4, 14, 24)]
    assert len(tracker.tracks[0].rows) < 30


def test_an_action_is_told_once_also_after_a_long_doubt():
    def fall(clip):
        return [{"name": "fall", "score": 0.9 if clip["keypoint"][0, :, 0, 1].max() > 0 else 0.5}]

    watcher = live.Watcher(segments.Labeller(fall, rate=10, window=10, threshold=0.7, background=["idle"]))
    tracker = tracks.Tracker()
    for frame in range(120):
        head = 30 * (frame >= 60)
        tracker.add(frame / 10, [{"bbox": [0, 0, 10, 100], "keypoints": [50, head, 1, 50, 99, 1]}], 100)
        watcher.tell(tracks.Scene(tracker.tracks, frame / 10, (100, 100)))
    assert [action["name"] for action in watcher.actions] == ["fall"]


def test_a_stream_that_does_not_answer_is_named(weights, dots, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as closed:  # ours, and not listening
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}/video"
        assert address in refused(capsys, label, address, weights)
