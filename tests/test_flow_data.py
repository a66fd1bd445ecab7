"""train_flow.py's file formats, layouts, augmentation and prediction."""

import shutil
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import call, load, metrics, read_json, refused, write_flow_pairs, write_video

import common
import train_flow as tf
from tools import flow_submission

FLOW = np.random.default_rng(0).integers(-200, 200, (24, 32, 2)).astype(np.float32) / 64
FRAME = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
QUICK = ["--small", "--total_iter", 1, "--batch_size", 2, "--crop_size", 32, 32, "--iters", 1, "--work_dir", "run"]


def write(*names):
    """Frames and truths, told apart by their names."""
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".flo":
            cv2.writeOpticalFlow(str(path), FLOW)
        elif path.suffix == ".pfm":
            path.write_bytes(b"PF\n32 24\n-1.0\n" + np.dstack([FLOW, FLOW[..., 0]])[::-1].astype("<f4").tobytes())
        elif "flow_occ" in str(path):
            cv2.imwrite(str(path), np.dstack([np.ones((24, 32)), FLOW[..., ::-1] * 64 + 32768]).astype(np.uint16))
        else:
            cv2.imwrite(str(path), FRAME)


@pytest.fixture
def datasets():
    """RAFT's datasets/ in miniature."""
    for n in (1, 2, 3):
        write(*(f"datasets/FlyingChairs_release/data/0000{n}_{end}" for end in ("img1.ppm", "img2.ppm", "flow.flo")))
        for split in ("train", "val"):
            ends = "img_0.png", "img_1.png", "flow_01.flo", "flow_10.flo"
            write(*(f"datasets/FlyingChairs2/{split}/000000{n}-{end}" for end in ends))
        for style in ("clean", "final"):
            write(f"datasets/Sintel/training/{style}/cave/frame_000{n}.png")
            write(f"datasets/FlyingThings3D/frames_{style}pass/TRAIN/A/0000/left/000{n}.png")
        for way in ("Future", "Past"):
            folder = f"datasets/FlyingThings3D/optical_flow/TRAIN/A/0000/into_{way.lower()}/left"
            write(f"{folder}/OpticalFlowInto{way}_000{n}_L.pfm")
        write(*(f"datasets/HD1k/{top}/000000_000{n}.png" for top in ("hd1k_input/image_2", "hd1k_flow_gt/flow_occ")))
    write(*(f"datasets/Sintel/training/flow/cave/frame_000{n}.flo" for n in (1, 2)))
    write(*(f"datasets/KITTI/training/{part}.png" for part in ("image_2/0_10", "image_2/0_11", "flow_occ/0_10")))
    Path("datasets/FlyingChairs_release/FlyingChairs_train_val.txt").write_bytes(b"1\r\n2\r\n1\r\n")
    return Path("datasets")


@pytest.mark.parametrize("name", ["a.flo", "a.pfm", "flow_occ/a.png"])
def test_flow_files(name):
    write(name)
    flow, valid = tf.read_flow(name)
    assert np.array_equal(flow, FLOW) and valid.all()
    tf.write_flow(Path("ours.flo"), flow)
    assert np.array_equal(cv2.readOpticalFlow("ours.flo"), FLOW)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("huge.flo", b"PIEH" + struct.pack("<ii", 2**30, 2**30) + bytes(64)),
        ("negative.flo", b"PIEH" + struct.pack("<ii", -2, -4) + bytes(64)),
        ("huge.pfm", b"PF\n99999999 99999999\n-1\n" + bytes(64)),
        ("empty.flo", b""),
        ("picture.png", cv2.imencode(".png", FRAME)[1].tobytes()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_flow_is_refused(name, content):
    Path(name).write_bytes(content)
    with pytest.raises(common.UserError, match=name):
        tf.read_flow(name)


@pytest.mark.parametrize(
    ("stage", "samples", "scored"),
    [
        ("chairs", 2, {"chairs": 1}),
        ("chairs2", 3, {"chairs2": 3}),
        ("things", 8, {"sintel_clean": 2, "sintel_final": 2}),
        ("sintel", 100 * 4 + 200 * 1 + 5 * 2 + 4, {"sintel_clean": 2, "sintel_final": 2}),
        ("kitti", 1, {"kitti": 1}),
    ],
)
def test_stages_mix_and_score_their_sets(stage, samples, scored, datasets, capsys):
    call("flow", "--stage", stage, *QUICK)
    assert load("run/latest.pth")["checksums"]["data"][0] == samples
    assert {name: figures["samples"] for name, figures in read_json(Path("run/test.json")).items()} == scored
    assert ("on training data" in capsys.readouterr().out) == (stage in ("sintel", "kitti"))


def test_later_stages_freeze_batch_norm(datasets):
    for stage, frozen in {"chairs": False, "kitti": True}.items():
        call("flow", "--stage", stage, *QUICK[1:], "--fresh")
        assert (load("run/latest.pth")["state_dict"]["cnet.norm1.running_var"] == 1).all() == frozen


def test_pairs_go_by_name_and_what_is_missing_is_named(datasets, capsys):
    (datasets / "Sintel/training/flow/cave/frame_0001.flo").unlink()
    sets = tf.find_sets("datasets")
    (pair,) = tf.list_sources(sets, "sintel_clean", "train")["sintel_clean"]
    assert [Path(path).name for path in pair] == ["frame_0002.png", "frame_0003.png", "frame_0002.flo"]
    assert "frame_0001.flo" in capsys.readouterr().out
    backward = tf.list_sources(sets, "things_clean", "train")["things_clean"][-1]
    assert [Path(path).name for path in backward] == ["0002.png", "0001.png", "OpticalFlowIntoPast_0002_L.pfm"]
    for name in ("sintel_albedo", "chairs_train"):
        assert f"no {name}" in refused(capsys, "flow", "--validation", name)
    (datasets / "KITTI/training/image_2/0_11.png").unlink()
    assert "0_11.png" in refused(capsys, "flow", "--stage", "kitti")
    shutil.rmtree(datasets / "KITTI")
    assert "no kitti" in refused(capsys, "flow", "--stage", "sintel")
    (datasets / "FlyingChairs_release/FlyingChairs_train_val.txt").unlink()
    call("flow", "--data", datasets / "FlyingChairs_release", *QUICK)
    assert "not the official split" in capsys.readouterr().out


def test_the_flags_of_rafts_descendants(datasets):
    flags = "--task train --distributed ddp --epoch 1 --jobs 0 --eval_feq 1 --save_feq 1 --batch_size 2 --small "
    flags += "--loss L1Loss matching --loss_weights 1 0.1 --metric px3 --validation kitti chairs --image_size 32 32 "
    call("flow", *flags.split(), "--iters", 2, "--epsilon", 1e-6, "--gamma", 0.5, "--work_dir", "run")
    row, first, second = metrics(Path("run"))
    assert row["loss"] == pytest.approx(row["l1"] + 0.1 * row["matching"]) and Path("run/epoch_1.pth").exists()
    assert (first["split"], second["split"], load("run/best.pth")["score"]) == ("kitti", "chairs", first["px3"])


@pytest.mark.parametrize("crop", [(24, 32), (64, 80), (21, 35)])
def test_any_crop_mixed_sizes_and_unknown_truth_stay_finite(crop):
    write_flow_pairs(Path("pairs"), range(2), (24, 32))
    write_flow_pairs(Path("pairs"), range(2, 4), (50, 37))
    holes = FLOW.copy()
    holes[:5], holes[9, 9, 1] = np.nan, 1e10
    tf.write_flow(Path("pairs/0_flow.flo"), holes)
    tf.write_flow(Path("pairs/1_flow.flo"), FLOW * np.nan)
    call("flow", "-n", "demo", "--data", "pairs", *QUICK, "--crop_size", *crop, "--total_iter", 4, "--batch_size", 1)
    assert np.isfinite([value for row in metrics(Path("run")) for value in row.values() if type(value) is float]).all()


@given(st.integers(0, 10**6), st.booleans())
def test_augmented_flow_still_carries_frame_1_to_frame_2(seed, sparse):
    texture = cv2.resize(np.random.default_rng(seed).integers(0, 256, (50, 60, 3), np.uint8), (600, 500))
    frames, flow = [texture, np.roll(texture, (-4, 6), (0, 1))], np.full((500, 600, 2), (6, -4), np.float32)
    args = tf.parse_args(["--crop_size", "300", "400"])
    np.random.seed(seed)
    sample = tf.augment(frames, flow, np.ones((500, 600), bool), sparse, args.zoom, args)
    u, v = sample["flow"][sample["valid"]].mean(0)
    first, second = (cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY).astype(np.float32) for frame in sample["frames"])

    def likeness(dx, dy):
        back = cv2.warpAffine(second, np.array([[1, 0, -dx], [0, 1, -dy]]), (400, 300))
        return np.corrcoef(first[20:-20, 20:-20].ravel(), back[20:-20, 20:-20].ravel())[0, 1]

    assert likeness(u, v) > max(likeness(u + dx, v + dy) for dx, dy in [(2, 0), (-2, 0), (0, 2), (0, -2)])


def test_dense_truth_with_a_mask_stays_dense_when_enlarged():
    write_flow_pairs(Path("pairs"), range(1), (40, 48))
    cv2.imwrite("pairs/0_valid.png", np.tile(np.uint8(255) * (np.arange(48) >= 12), (40, 1)))
    train_set, _, _ = tf.load_data(tf.parse_args(["--data", "pairs", "--crop_size", "120", "144"]), None)
    np.random.seed(0)
    assert 0.65 < train_set[0]["valid"].mean() < 0.85


def test_png_truth_is_sparse_whatever_the_case_of_its_name():
    samples = []
    for folder, name in {"lower": "0_flow.png", "upper": "0_flow.PNG"}.items():
        write(f"{folder}/0_img1.png", f"{folder}/0_img2.png", "flow_occ/0.png")
        Path("flow_occ/0.png").rename(Path(folder, name))
        train_set, _, _ = tf.load_data(tf.parse_args(["--data", folder, "--crop_size", "72", "96"]), None)
        np.random.seed(0)
        samples.append(train_set[0])
    np.testing.assert_equal(*samples)
    assert samples[0]["valid"].mean() < 0.2


@pytest.mark.parametrize(("key", "named"), [("init_conv.weight", "SEA-RAFT"), ("enet.conv1.weight", "DCEIFlow")])
def test_other_models_are_refused_by_name(key, named, capsys):
    torch.save({"fnet.conv1.weight": torch.ones(64), key: torch.ones(1)}, "other.pth")
    assert named in refused(capsys, "flow", "--checkpoint", "other.pth")


def test_predict_two_images_a_folder_and_a_video(finished, capsys):
    frames = [np.roll(tf.GeneratedPairs(range(1), (50, 70))[0]["frames"][0], 2 * n * n, 1) for n in range(3)]
    Path("frames").mkdir()
    for number, frame in zip((9, 10, 11), frames, strict=True):
        cv2.imwrite(f"frames/{number}.png", frame)
    flags = ["--checkpoint", finished("flow") / "best.pth", "--work_dir", "out", "--predict"]
    call("flow", *flags, "frames/10.png", "frames/11.png")
    (alone,) = read_json(Path("out/predictions.json"))
    images = [torch.from_numpy(frame).flip(2).permute(2, 0, 1)[None].float() for frame in frames[1:]]
    expected = tf.load_model(str(flags[1]))(*images, iters=4)["flows"][-1]  # the recipe's own iterations
    np.testing.assert_allclose(cv2.readOpticalFlow(alone["flow"]), expected[0].permute(1, 2, 0).detach(), atol=1e-3)
    call("flow", *flags, "frames", "--same_scale")
    found = read_json(Path("out/predictions.json"))
    assert [[Path(name).stem for name in entry["input"]] for entry in found] == [["9", "10"], ["10", "11"]]
    for entry in found:
        picture = tf.colour_flow(tf.read_flow(entry["flow"])[0], max(other["max_length"] for other in found))
        assert np.array_equal(cv2.imread(entry["picture"]), picture)
    call("flow", *flags, write_video(Path("clip.avi"), frames))
    assert len(read_json(Path("out/predictions.json"))) == 2
    write("small.png")
    assert "one size" in refused(capsys, "flow", *flags, "frames/9.png", "small.png")
    assert "two frames" in refused(capsys, "flow", *flags, "small.png")


def test_submission_folders():
    torch.save(tf.RAFT(small=True).state_dict(), "raft.pth")
    write(*(f"Sintel/test/{style}/wall/frame_000{n}.png" for style in ("clean", "final") for n in (1, 2, 3)))
    write("KITTI/testing/image_2/000000_10.png", "KITTI/testing/image_2/000000_11.png")
    for data, flags in {"Sintel": ["--warm_start"], "KITTI": []}.items():
        flow_submission.main(["--checkpoint", "raft.pth", "--data", data, "--work_dir", "out", *flags])
    cold, warm = (cv2.readOpticalFlow(f"out/final/wall/frame000{n}.flo") for n in (1, 2))
    assert cold.shape == (24, 32, 2) and not np.array_equal(cold, warm)  # the frames are all the same
    assert tf.read_flow("out/flow/000000_10.png")[1].all()
