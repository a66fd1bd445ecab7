"""train_flow.py's file formats, layouts, augmentation and flags."""

import re
import shutil
import struct
import tracemalloc
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, call, load, metrics, python, read_json, refused, write_flow_pairs

import common
import train_flow as tf
from prediction.flows import write_flow

FLOW = np.random.default_rng(0).integers(-200, 200, (24, 32, 2)).astype(np.float32) / 64
QUICK = ["--small", "--total_iter", 1, "--batch_size", 2, "--crop_size", 32, 32, "--iters", 1, "--work_dir", "run"]


def frame_for(path):
    """Another for each file name, wherever it lies."""
    return np.random.default_rng(zlib.crc32(Path(path).name.encode())).integers(0, 256, (24, 32, 3), np.uint8)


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
            cv2.imwrite(str(path), frame_for(path))


@pytest.fixture
def datasets():
    """RAFT's datasets/ in miniature."""
    for n in (1, 2, 3):
        write(*(f"datasets/FlyingChairs_release/data/0000{n}_{end}" for end in ("img1.ppm", "img2.ppm", "flow.flo")))
        for number, split in enumerate(("train", "val")):
            ends = "img_0.png", "img_1.png", "flow_01.flo", "flow_10.flo"
            write(*(f"datasets/FlyingChairs2/{split}/00000{number}{n}-{end}" for end in ends))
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
    write_flow(Path("ours.flo"), flow)
    assert np.array_equal(cv2.readOpticalFlow("ours.flo"), FLOW)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("huge.flo", b"PIEH" + struct.pack("<ii", 2**30, 2**30) + bytes(64)),
        ("negative.flo", b"PIEH" + struct.pack("<ii", -2, -4) + bytes(64)),
        ("huge.pfm", b"PF\n99999999 99999999\n-1\n" + bytes(64)),
        ("empty.flo", b""),
        ("picture.png", cv2.imencode(".png", frame_for("a"))[1].tobytes()),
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


ALONE = """
import contextlib, sys, train_flow
quick = "--model raft_small --batch_size 2 --crop_size 32 32 --iters 1 --eval_iters 1 --seed 0 --total_iter".split()
for stage in ("chairs", "things", "sintel", "kitti"):
    train_flow.main(["--stage", stage, "--work_dir", stage, *quick, "1"])
train_flow.main(["--resume", "--work_dir", "kitti", "--total_iter", "2"])
train_flow.main(["--test", "--checkpoint", "kitti/best.pth", "--data", "datasets/HD1k", "--work_dir", "tested"])
frame = "datasets/KITTI/training/image_2/0_10.png"
print("shape", train_flow.Predictor("kitti/best.pth")(frame, frame).shape)

for flags in (["--stage", "chairs", "--data", "datasets/FlyingChairs2"], ["--checkpoint", "raft_large_C_T_V2"],
              ["--small"], ["--work_dir", "kitti", "--predict", frame, frame], ["--stage", "kitti", "--group_by", "0"]):
    with contextlib.suppress(SystemExit):
        train_flow.main(flags)
"""


@pytest.mark.slow
def test_two_files_alone_train_on_rafts_five_sets_and_name_the_folder_for_all_else(datasets):
    for name in ("train_flow.py", "common.py"):
        shutil.copy(ROOT / name, name)
    output = python("-c", ALONE, env={"PYTHONPATH": ""})
    assert "shape (24, 32, 2)" in output and read_json(Path("tested/test.json"))["hd1k"]["samples"] == 2
    errors = re.findall(r"(?m)^error:.*?(readers|compat|prediction)", output)
    assert errors == ["readers", "compat", "compat", "prediction", "readers"]

    call("flow", "--stage", "sintel", *QUICK, "--eval_iters", 1, "--seed", 0)
    torch.testing.assert_close(*(load(f"{run}/latest.pth")["state_dict"] for run in ("run", "sintel")), rtol=0, atol=0)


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
    write_flow_pairs(Path("pairs/val"), [4])
    holes = FLOW.copy()
    holes[:5], holes[9, 9, 1] = np.nan, 1e10
    write_flow(Path("pairs/0_flow.flo"), holes)
    write_flow(Path("pairs/1_flow.flo"), FLOW * np.nan)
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


def write_pair(stem, valid=None, truth="flow.flo", flow=FLOW):
    """One pair in the layout for a user's own, with its truth known where `valid`."""
    write(f"{stem}_img1.png", f"{stem}_img2.png")
    valid = np.ones(flow.shape[:2], bool) if valid is None else valid
    if truth.lower().endswith(".png"):
        stored = np.dstack([valid, flow[..., ::-1] * 64 + 32768]).astype(np.uint16)
        Path(f"{stem}_{truth}").write_bytes(cv2.imencode(".png", stored)[1].tobytes())
    else:
        cv2.writeOpticalFlow(f"{stem}_{truth}", np.where(valid[..., None], flow, np.float32(1e10)))


def loaded(*flags):
    return tf.load_data(tf.parse_args([str(flag) for flag in flags]), None)


def enlarged(folder, *flags):
    """A training sample at three times the pair's size."""
    train_set = loaded("--data", folder, "--crop_size", 72, 96, *flags)[0]
    np.random.seed(0)
    return train_set[0]


BELOW_THE_SKY = np.tile(np.arange(24)[:, None] >= 10, 32)
LASER = np.random.default_rng(1).random((24, 32)) < 0.25


@pytest.mark.parametrize("name", ["flow.png", "flow.PNG"])
@pytest.mark.parametrize(("valid", "share"), [(BELOW_THE_SKY, 14 / 24), (LASER, 0.25 / 9)], ids=["dense", "sparse"])
def test_truth_is_resized_as_dense_or_sparse_by_its_content_not_its_format(name, valid, share, capsys):
    write_pair("png/0", valid, name)
    write_pair("flo/0", valid)
    np.testing.assert_equal(enlarged("png"), enlarged("flo"))
    assert enlarged("png")["valid"].mean() == pytest.approx(share, rel=0.2)
    assert ("sparse truth" in capsys.readouterr().out) == (valid is LASER)


def test_the_truth_flag_overrides_the_guess():
    write_pair("png/0", None, "flow.png")
    write_pair("flo/0")
    for folder, setting, share in [("flo", "sparse", 1 / 9), ("png", "by_format", 1 / 9), ("flo", "by_format", 1)]:
        assert enlarged(folder, "--truth", setting)["valid"].mean() == pytest.approx(share, rel=0.15)
    write_pair("laser/0", LASER)
    assert enlarged("laser", "--truth", "dense")["valid"].mean() < 0.8 * enlarged("laser")["valid"].mean()


@pytest.mark.parametrize(
    ("known", "unknown", "dtype"),
    [
        ([255], [0], np.uint8),
        ([1], [0], np.uint8),
        ([1], [0], np.uint16),
        ([255], [0], np.uint16),
        ([0, 0, 255], [0, 0, 0], np.uint8),
        ([0, 1, 0], [0, 0, 0], np.uint16),
        ([0, 0, 255, 255], [0, 0, 0, 255], np.uint8),
        ([255, 255, 255, 255], [255, 255, 255, 0], np.uint8),
        ([0, 0, 0, 255], [0, 0, 0, 0], np.uint8),
    ],
    ids=str,
)
def test_masks_of_any_depth_and_colour(known, unknown, dtype):
    write_pair("pairs/a")
    cv2.imwrite("pairs/a_valid.png", np.where(BELOW_THE_SKY[..., None], known, unknown).astype(dtype))
    assert np.array_equal(loaded("--data", "pairs", "--test")[1]["own"][0]["valid"], BELOW_THE_SKY)


def test_a_mask_of_another_format_is_refused_and_a_picture_of_the_flow_is_ignored(capsys):
    write_pair("pairs/a")
    write("pairs/a_flow.png")
    assert np.array_equal(loaded("--data", "pairs", "--test")[1]["own"][0]["flow"], FLOW)
    write("pairs/a_valid.jpg")
    assert "a_valid.jpg: a mask must be a png" in refused(capsys, "flow", "--data", "pairs")


@pytest.mark.parametrize(
    "fault",
    [dict(valid=LASER & False), dict(valid=LASER & False, truth="flow.png"), dict(flow=FLOW + 500)],
    ids=["unknown", "png", "too long"],
)
def test_truth_that_teaches_nothing_is_counted(fault, capsys):
    write_pair("pairs/val/v")
    for name in "abc":
        write_pair(f"pairs/{name}", **fault)
    assert "pairs/a_flow" in refused(capsys, "flow", "--data", "pairs")

    write_pair("pairs/d")
    write_pair("pairs/e", flow=0 * FLOW)
    loaded("--data", "pairs")
    said = capsys.readouterr().out
    assert re.search(r"warning: 3 of the 5 pairs .* no valid vector .* pairs/a_flow", said)
    assert re.search(r"warning: 1 of the 5 pairs .* zero everywhere", said)


def test_a_pair_that_cannot_be_scored_is_not_counted_as_a_sample():
    for stem in ("train/a", "val/b", "val/c"):
        write_pair(f"pairs/{stem}")
    cv2.imwrite("pairs/val/b_valid.png", np.zeros((24, 32), np.uint8))
    call("flow", "--data", "pairs", *QUICK, "--eval_iters", 1)
    assert read_json(Path("run/test.json"))["own"]["samples"] == 1


def test_a_mask_of_another_size_is_named(capsys):
    write_pair("pairs/a")
    cv2.imwrite("pairs/a_valid.png", np.ones((5, 5), np.uint8))
    assert "a_valid.png" in refused(capsys, "flow", "--data", "pairs")


def names_of(dataset):
    return [Path(pair[0]).name.removesuffix("_img1.png") for _, pair in dataset.pairs]


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("train", "val"),
        ("train", "Validation"),
        ("Training/scene", "Dev"),
        ("TRAIN", "valid"),
        ("train_set", "val_set"),
        ("release/Training", "release/val"),
        ("train/scene1", "val/scene2"),
        (".", "Val"),
    ],
)
def test_splits_however_spelt_or_nested(train, val):
    write_pair(f"data/{train}/a")
    write_pair(f"data/{val}/b")
    train_set, val_sets, _ = loaded("--data", "data")
    assert names_of(train_set) == ["a"] and names_of(val_sets["own"]) == ["b"]


def test_a_test_split_beside_val_is_scored_by_test_only(capsys):
    for split in ("train", "val", "Test"):
        write_pair(f"data/{split}/{split}")
    assert list(loaded("--data", "data")[1]) == ["own"]
    assert "left for --test" in capsys.readouterr().out
    scored = loaded("--data", "data", "--test")[1]
    assert {name: names_of(dataset) for name, dataset in scored.items()} == {"own": ["val"], "own_test": ["Test"]}

    Path("data/Test/Test_flow.flo").unlink()
    assert list(loaded("--data", "data", "--test")[1]) == ["own"]
    assert "data/Test are ignored" in capsys.readouterr().out


def test_two_folders_for_one_split(capsys):
    for folder in ("Training", "train_old", "val"):
        write_pair(f"data/{folder}/{folder}")
    assert "both look like the train split" in refused(capsys, "flow", "--data", "data")
    Path("data/Training").rename("data/train")
    assert names_of(loaded("--data", "data")[0]) == ["Training"]
    assert "data/train_old are ignored" in capsys.readouterr().out


def test_a_set_named_like_a_split_among_other_sets(datasets):
    write_pair("datasets/my_test_pairs/a")
    assert {"own", "sintel", "chairs"} <= tf.find_sets("datasets").keys()


@pytest.mark.parametrize("changed", ["b_img1.png", "b_img2.png", "b_flow.flo", "b_valid.png"])
def test_the_checksum_follows_the_content_and_not_the_place(changed):
    for name in "abc":
        write_pair(f"here/{name}")
    write_pair("here/val/v")
    cv2.imwrite("here/b_valid.png", np.uint8(255) * BELOW_THE_SKY)
    shutil.copytree("here", "there")
    before = loaded("--data", "here")[0].checksum
    assert loaded("--data", "there")[0].checksum == before

    if changed.endswith(".flo"):
        cv2.writeOpticalFlow(f"there/{changed}", -FLOW)
    else:
        cv2.imwrite(f"there/{changed}", cv2.imread(f"there/{changed}")[::-1])
    assert loaded("--data", "there")[0].checksum != before


def test_a_run_does_not_go_on_with_other_pairs_of_equal_size(capsys):
    write_pair("one/a")
    write_pair("other/a", flow=-FLOW)
    write_pair("one/val/v")
    write_pair("other/val/v")
    call("flow", "--data", "one", *QUICK, "--eval_iters", 1)
    assert "--data one" in refused(capsys, "flow", "--data", "other", *QUICK, "--eval_iters", 1, "--total_iter", 2)


@pytest.mark.parametrize("header", [b"PIEH" + struct.pack("<ii", 2**14, 2**14), b"PF\n16384 16384\n-1.0\n"])
def test_a_flow_file_past_the_limit_is_refused_unread(header):
    with open("huge.flo", "wb") as file:  # a hole of 2 or 3 GiB, which takes no disk
        file.write(header)
        file.truncate(len(header) + 2**28 * (8 if header.startswith(b"PIEH") else 12))
    tracemalloc.start()
    with pytest.raises(common.UserError, match="over the limit"):
        tf.read_flow("huge.flo")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**20


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--crop_size 100000 100000", "to 8192"),
        ("--crop_size 8000 8000", "over the limit of 4,194,304"),
        ("--iters 1000000000", "to 1000"),
        ("--zoom 0 500", "to 4"),
        ("--mix kitti=1000000000", "to 10000"),
        ('--network {"width":1000000}', "1 to 512"),
        ('--small --network {"levels":1000000}', "levels"),
        ('--small --network {"thin":2.0}', "not thin"),
        ('--network {"depth":3}', "depth"),
        pytest.param("--network " + "[" * 100_000, "no JSON object", id="nested json"),
        ("--zoom 0 1", "generated pairs"),
        ("--loss l1 l1", "each with one of --loss_weights"),
        ("--dropout 0.1", "nn.Dropout2d"),
        ("--pad 32", "multiples of 8"),
        ("--path frames", "--predict"),
        ("--warm_start", "flow_submission.py"),
        ("--backbone BasicEncoder", "--model FILE.py"),
        ("--isbi", "event cameras"),
    ],
)
def test_flags_past_a_limit_or_left_out_are_refused_with_the_reason(flags, reason, capsys):
    assert reason in refused(capsys, "flow", *flags.split())


def test_the_originals_defaults_are_accepted():
    flags = "--stage chairs --dropout 0.0 --alternate_corr --pad 8 --local_rank -1 --test_batch_size -1 "
    args = tf.parse_args((flags + "--loss_gamma 0.7 --dataset kitti --model RAFT --small").split())
    assert (args.gamma, args.validation, args.model) == (0.7, ["kitti"], "raft_small")


def test_every_setting_of_a_recipe_can_be_typed():
    def typed(name, value):
        if isinstance(value, bool):
            return [f"--{name}" if value else f"--no_{name}"]
        if isinstance(value, dict):
            return [f"--{name}", ",".join(f"{key}={times}" for key, times in value.items())]
        return [f"--{name}", *map(str, value if isinstance(value, list) else [value])]

    for recipe in tf.RECIPES.values():
        args = tf.parse_args([word for name, value in recipe.items() for word in typed(name, value)])
        assert {name: getattr(args, name) for name in recipe} == recipe


def test_a_typed_mix_is_honoured_or_refused(datasets, capsys):
    assert len(loaded("--stage", "sintel", "--mix", "kitti=3,hd1k")[0]) == 3 * 1 + 2
    assert len(loaded("--stage", "sintel", "--data", datasets / "Sintel", "--mix", "sintel_final=5")[0]) == 5 * 2
    assert "no kitti" in refused(capsys, "flow", "--data", datasets / "Sintel", "--mix", "kitti")


def test_a_resumed_run_keeps_its_mix_and_validation_set(datasets):
    flags = ["--stage", "sintel", "--mix", "sintel_final=2", "--validation", "sintel_final"]
    call("flow", *flags, *QUICK, "--eval_iters", 1)
    call("flow", "--resume", "--work_dir", "run", "--total_iter", 2)
    assert load("run/latest.pth")["step"] == 2
    assert {row["split"] for row in metrics(Path("run"))} == {"train", "sintel_final"}


@pytest.mark.parametrize(("key", "named"), [("other.weight", "not a RAFT"), ("enet.conv1.weight", "DCEIFlow")])
def test_other_models_are_refused_by_name(key, named, capsys):
    torch.save({"fnet.conv1.weight": torch.ones(64), key: torch.ones(1)}, "other.pth")
    assert named in refused(capsys, "flow", "--checkpoint", "other.pth")
