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
from tools import blazepose, tracking


def test_the_crop_has_the_hips_in_its_middle_and_the_top_straight_above():
    matrix = blazepose.crop_matrix(np.array([[300.0, 200], [380, 200]]))  # lying, with the head to the right
    in_crop = np.array([[128, 128, 1], [128, 128 - 256 / 2.5, 1], [256, 128, 1]])
    np.testing.assert_allclose(in_crop @ matrix.T, [[300, 200], [380, 200], [300, 300]])


def test_a_point_moves_to_a_sure_peak_nearby_and_otherwise_stays():
    heatmaps = np.full((64, 64, 4), -50.0)
    heatmaps[1, 10:12, 0] = 5
    heatmaps[1, 10, 1] = -1
    heatmaps[30, 30, 2] = 5
    points = np.array([[37.0, 2], [37, 2], [37, 2], [-9, 300]])
    np.testing.assert_allclose(blazepose.refine(points, heatmaps), [[42, 4], *points[1:]])


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder on a local server, in the place of Google's."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(blazepose, "ADDRESS", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(common.time, "sleep", lambda seconds: None)
        yield tmp_path
        server.shutdown()


def test_a_download_is_checked_and_kept(served, monkeypatch):
    monkeypatch.setitem(blazepose.FILES, "model.tflite", (1, hashlib.sha256(b"right").hexdigest()))
    (served / "model.tflite").write_bytes(b"replaced")
    with pytest.raises(common.UserError, match=r"invalid hash.*--pose"):
        blazepose.download("model.tflite")

    (served / "model.tflite").write_bytes(b"right")
    assert blazepose.download("model.tflite").read_bytes() == b"right"
    (served / "model.tflite").unlink()
    assert blazepose.download("model.tflite").read_bytes() == b"right"


def test_missing_and_damaged_files_and_the_missing_extra_are_named(monkeypatch):
    Path("files/deep").mkdir(parents=True)
    with pytest.raises(common.UserError, match=r"--pose files holds no pose_detection\.tflite"):
        tracking.load_pose_model("files")

    for name in blazepose.FILES:
        Path("files/deep", name).write_text("<html>an error page</html>")
    with pytest.raises(common.UserError, match=r"pose_detection\.tflite: damaged"):
        tracking.load_pose_model("files")

    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    with pytest.raises(common.UserError, match="pip install ai-edge-litert"):
        tracking.load_pose_model("files")


@pytest.mark.slow
def test_two_who_embrace_keep_their_tracks_with_downloaded_files(served):
    for name in blazepose.FILES:
        (served / name).symlink_to(real_data(f"pose/blazepose/{name}").resolve())
    video = str(real_data("video/two_people/ntu_sample.avi"))
    left, right = tracking.track_video(video, tracking.load_pose_model(None), 15, Path("poses")).tracks

    assert left.seconds_seen == right.seconds_seen == pytest.approx(2.4)
    hips = [track.joints[:, 11:13, 0].mean(1) for track in (left, right)]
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
