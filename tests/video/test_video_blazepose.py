"""BlazePose: its geometry, its download from a local server, and Google's real files on real videos."""

import functools
import hashlib
import http.server
import itertools
import sys
import threading
from pathlib import Path

import cv2
import numpy as np
import pytest
from support import read_json, real_data

import common
from prediction import videos
from tools import video_to_clips
from video import blazepose, mediapipe, poses


def test_the_crop_has_the_hips_in_its_middle_and_the_top_straight_above():
    lying = np.array([[300.0, 200], [380, 200]])  # with the head to the right
    _, matrix = mediapipe.crop(np.zeros((8, 8), np.uint8), lying, 256)
    in_crop = np.array([[128, 128, 1], [128, 128 - 256 / 2.5, 1], [256, 128, 1]])
    np.testing.assert_allclose(in_crop @ matrix.T, [[300, 200], [380, 200], [300, 300]])


def test_a_point_moves_to_a_sure_peak_nearby_and_otherwise_stays():
    heatmaps = np.full((64, 64, 39), -50.0)
    heatmaps[1, 10:12, 0] = 5
    heatmaps[1, 10, 5] = -1
    heatmaps[30, 30, 2] = 5
    points = np.array([[37.0, 2]] * 6 + [[-9, 300]] * 33)
    np.testing.assert_allclose(blazepose.refine(points, heatmaps), [[42, 4], *points[1:]])


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder on a local server, in the place of Google's."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(mediapipe, "ADDRESS", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield tmp_path
        server.shutdown()


def test_a_download_is_checked_sought_where_it_has_moved_and_kept(served, monkeypatch):
    monkeypatch.setitem(mediapipe.FILES, "model.tflite", (hashlib.sha256(b"right").hexdigest(), {"": 1, "new/": 2}))
    (served / "model.tflite").write_bytes(b"replaced")
    with pytest.raises(common.UserError, match=r"invalid hash.*--pose"):
        mediapipe.fetch("model.tflite", None)

    (served / "new").mkdir()
    (served / "new/model.tflite").write_bytes(b"right")
    assert mediapipe.fetch("model.tflite", None).read_bytes() == b"right"
    (served / "new/model.tflite").unlink()
    assert mediapipe.fetch("model.tflite", None).read_bytes() == b"right"


def test_missing_and_damaged_files_and_the_missing_extra_are_named(monkeypatch):
    Path("files/deep").mkdir(parents=True)
    with pytest.raises(common.UserError, match=r"--pose files holds no pose_detection\.tflite"):
        blazepose.BlazePose("files")

    for name in mediapipe.FILES:
        Path("files/deep", name).write_text("<html>an error page</html>")
    with pytest.raises(common.UserError, match=r"pose_detection\.tflite: damaged"):
        blazepose.BlazePose("files")

    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    with pytest.raises(ImportError) as error:
        blazepose.BlazePose("files")
    assert "pip install ai_edge_litert" in common.explain(error.value)


@pytest.mark.slow
def test_two_who_embrace_keep_their_tracks_with_downloaded_files(served):
    for path in real_data("pose/blazepose").iterdir():
        (served / path.name).symlink_to(path.resolve())
    video = str(real_data("video/two_people/ntu_sample.avi"))
    left, right = poses.track_video(video, blazepose.BlazePose(None), 15, Path("poses")).tracks

    assert [left.seconds_seen, right.seconds_seen] == pytest.approx([2.4, 2.4], abs=0.01)
    hips = [track.at(np.arange(36) / 15)[:, 11:13, 0].mean(1) for track in (left, right)]
    assert (hips[0] + 80 < hips[1]).all()


@pytest.mark.slow
def test_the_joints_are_those_that_coco_marks():
    folder = real_data("pose/coco_people")
    coco = read_json(next(folder.rglob("*val*.json")))
    model = blazepose.BlazePose(str(real_data("pose/blazepose")))
    by_image = itertools.groupby(sorted(coco["annotations"], key=lambda a: a["image_id"]), lambda a: a["image_id"])
    groups = [list(group) for _, group in by_image]
    alone = [group[0] for group in groups if len(group) == 1 and group[0]["num_keypoints"] >= 12]

    misses = []
    for truth in alone:
        name = next(image["file_name"] for image in coco["images"] if image["id"] == truth["image_id"])
        for person in model(cv2.imread(str(next(folder.rglob(name)))), [], True)[:1]:
            joints, marked = (np.reshape(one["keypoints"], (17, 3)) for one in (person, truth))
            distances = np.linalg.norm(joints[:, :2] - marked[:, :2], axis=1)[marked[:, 2] > 0]
            misses.append(distances.mean() / max(truth["bbox"][2:]))
    assert len(misses) >= 5 and np.median(misses) < 0.04


@pytest.mark.slow
def test_the_joints_of_hands_lie_on_them_in_either_mirror_image():
    """The signer's board is black, so only a hand is bright."""
    frames = list(videos.read_video(real_data("video/signs/train/doctor/doctor_001_01.mp4")))
    videos.write_video(Path("v/a/plain.mp4"), frames)
    videos.write_video(Path("v/b/mirrored.mp4"), [(time, image[:, ::-1].copy()) for time, image in frames])
    video_to_clips.main(["v", "clips.pkl", "--joints", "hands", "--pose", str(real_data("pose/blazehand"))])

    data = common.read_pickle("clips.pkl")
    assert data["layout"] == "handmp"
    for clip, sign in zip(data["annotations"], (1, -1), strict=True):
        bright = []
        for frame, (_, image) in enumerate(frames):
            x, y = clip["keypoint"][:, frame][clip["keypoint_score"][:, frame] > 0].astype(int).clip(0, (455, 255)).T
            bright += list(image[:, ::sign][y, x, 0] > np.median(image) + 20)
        assert len(bright) > 21 * len(frames) and np.mean(bright) > 0.85
