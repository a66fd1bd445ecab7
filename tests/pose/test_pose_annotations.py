"""What train_pose.py makes of users' annotation files: which is which, left and right, poor labels, limits."""

import json
import shutil
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import call, load, read_json, refused

import train_pose as tp
from readers import keypoints, sides

QUICK = ["-n", "demo", "--total_iter", 1, "--batch_size", 2, "--input_res", 32, "--seed", 0, "--work_dir", "run"]
BODY = [70, 30, 2, 40, 30, 2, 75, 70, 2, 35, 70, 2]  # two pairs: hips and knees


def noise(name, size=(96, 128)):
    return np.random.default_rng(zlib.crc32(str(name).encode())).integers(0, 255, (*size, 3), np.uint8)


def write_set(objects, names="abcd", path="set.json", images=10, categories=()):
    """`objects(i)` gives the annotations of image i."""
    coco = {"images": [], "annotations": [], "categories": [*categories, {"id": 1, "keypoints": list(names)}]}
    for i in range(images):
        name = f"{Path(path).stem}{i}.png"
        cv2.imwrite(str(Path(path).with_name(name)), noise(name))
        coco["images"].append({"id": i, "file_name": name, "height": 96, "width": 128})
        coco["annotations"] += [{"image_id": i, "category_id": 1} | one for one in objects(i)]
    Path(path).write_text(json.dumps(coco))
    return path


def scored_ids(folder):
    return {result["image_id"] for result in read_json(next(Path(folder).rglob("results.json")))}


def bodies(i):
    return [{"keypoints": BODY}]


def training_set(*flags):
    return tp.load_data(tp.parse_args([str(flag) for flag in flags]), None)[0]


def warnings(capsys):
    return [line for line in "".join(capsys.readouterr()).splitlines() if line.startswith("warning")]


# ---- which file is which


def touch(files):
    for file in files.split():
        Path("set", file).parent.mkdir(parents=True, exist_ok=True)
        Path("set", file).touch()


@pytest.mark.parametrize(
    ("train", "val", "others"),
    [
        ("crowdpose_trainval.json", "crowdpose_test.json", ""),
        ("crowdpose_train.json", "crowdpose_val.json", "crowdpose_trainval.json crowdpose_test.json"),
        ("train.JSON", "val.JSON", ""),
        ("Training/_annotations.coco.json", "valid/_annotations.coco.json", "test/_annotations.coco.json"),
        ("keypoints_train.json", "Validation.json", ""),
        ("a/person_keypoints_train2017.json", "a/person_keypoints_val2017.json", "a/captions_val2017.json"),
        ("train.json", None, "interval.json latest.json"),
        ("festival.json", None, ""),
        ("trainval.json", None, ""),
    ],
)
def test_which_json_is_which(train, val, others, capsys):
    touch(f"{train} {val or ''} {others}")
    chosen = [path for path, _ in keypoints.find_labels(tp.parse_args(["--data", "set"])).values()]
    assert chosen == [Path("set", name) for name in (train, val) if name]
    said = capsys.readouterr().out
    assert "--val_json" in said and all(f"{name} (unused)" in said for name in others.split() if "cap" not in name)


@pytest.mark.parametrize(
    "files", ["train_a.json train_b.json val.json", "one.json two.json", "val_a.json val_b.json train.json"]
)
def test_several_candidates_are_refused_by_name(files, capsys):
    touch(files)
    line = refused(capsys, "pose", "--data", "set")
    assert all(name in line for name in files.split()[:2]) and "--train_json" in line


def test_one_image_or_one_file_for_both_splits_is_refused(capsys):
    assert "--val_json" in refused(capsys, "pose", *QUICK, "--data", write_set(bodies, images=1))
    assert "set.json" in refused(capsys, "pose", *QUICK, "--train_json", write_set(bodies), "--val_json", "set.json")


def test_an_image_in_both_splits_is_not_trained_on():
    flags = ["--train_json", write_set(bodies), "--val_json", write_set(bodies, path="val.json", images=3)]
    shutil.copy("set4.png", "val1.png")
    train, scored, _ = tp.load_data(tp.parse_args(flags), None)
    assert [record["id"] for record in train.records] == [0, 1, 2, 3, 5, 6, 7, 8, 9] and len(scored["val"]) == 3


def test_a_lone_test_file_is_scored_but_does_not_choose_the_best():
    Path("set").mkdir()
    write_set(bodies, path="set/train.json"), write_set(bodies, path="set/test.json", images=3)
    call("pose", *QUICK, "--data", "set", "--metric", "pixel_error")
    figures = read_json(Path("run/test.json"))
    assert (figures["val"]["samples"], figures["test"]["samples"]) == (2, 3)
    assert load("run/best.pth")["score"] == -figures["val"]["pixel_error"] != -figures["test"]["pixel_error"]
    assert {result["image_id"] for result in read_json(Path("run/results_test.json"))} == {0, 1, 2}


def test_moved_data_keeps_its_held_out_images_and_added_images_are_scored():
    Path("one").mkdir()
    call("pose", *QUICK, "--data", write_set(bodies, path="one/set.json"))
    Path("one").rename("two")
    flags = ["--test", "--checkpoint", "run/best.pth", "--data", "two/set.json", "--work_dir"]
    call("pose", *flags, "moved")
    assert scored_ids("moved") == scored_ids("run") and len(scored_ids("run")) == 2

    write_set(bodies, path="two/set.json", images=12)
    call("pose", *flags, "grown")
    assert scored_ids("grown") == scored_ids("run") | {10, 11}


@pytest.mark.parametrize("change", [dict(images=15), dict(names="wxyz")])
def test_repeating_the_command_learns_changed_data_and_keeps_the_old_run(change):
    call("pose", *QUICK, "--data", write_set(bodies))
    old = Path("run/latest.pth").read_bytes()
    call("pose", *QUICK, "--data", write_set(bodies, **change))
    assert Path("run.old1/latest.pth").read_bytes() == old
    new = load("run/latest.pth")
    assert new["spec"]["names"] == list(change.get("names", "abcd"))
    assert len(new["split"]["learnt"]) == 0.8 * change.get("images", 10)


@pytest.mark.parametrize("held_out_itself", [True, False])
def test_a_run_that_recorded_no_split_is_scored_on_what_its_release_held_out(held_out_itself):
    """That was the first fifth of numpy's permutation under seed 0. Images with no object were not counted."""
    path = write_set(lambda i: bodies(i) * (i not in (0, 1)))
    val = [] if held_out_itself else ["--val_json", write_set(bodies, path="val.json", images=3)]
    call("pose", *QUICK, "--train_json", path, *val)

    fifth = set(np.random.default_rng(0).permutation(10)[:2].tolist()) if held_out_itself else set()
    records = [
        record | {"file": f"set{record['id']}.png"} for record in keypoints.read_labels(path, None, tp.read_coco)[0][2:]
    ]
    learnt = [record for record in records if record["id"] not in fifth]
    old = load("run/latest.pth") | {"checksums": {"data": [len(learnt), tp.checksum_of(learnt)]}}
    torch.save({name: value for name, value in old.items() if name not in ("split", "answer")}, "old.pth")
    call("pose", "--test", "--checkpoint", "old.pth", "--work_dir", "tested")
    assert scored_ids("tested") == (fifth or {0, 1, 2})


def test_a_runs_test_scores_the_fifth_that_it_held_out():
    call("pose", *QUICK, "--data", write_set(bodies))
    during_training = read_json(Path("run/results.json"))
    call("pose", "--test", "--work_dir", "run")
    assert read_json(Path("run/test.json"))["val"]["samples"] == 2
    assert read_json(Path("run/results.json")) == during_training


def test_a_validation_file_with_other_category_ids_is_refused(capsys):
    val = write_set(lambda i: [{"keypoints": BODY, "category_id": 0}], path="val.json")
    Path(val).write_text(Path(val).read_text().replace('"id": 1, "keypoints"', '"id": 0, "keypoints"'))
    line = refused(capsys, "pose", *QUICK, "--train_json", write_set(bodies), "--val_json", val)
    assert "no category id in common" in line


def test_the_checksum_follows_labels_and_pixels_but_not_the_path():
    def checksum(path="set.json"):
        return training_set("--train_json", path, "--val_json", "val.json").checksum

    write_set(bodies), write_set(bodies, path="val.json")
    first = checksum()
    assert checksum(Path("set.json").absolute()) == first
    write_set(lambda i: [{"keypoints": BODY, "bbox": [1, 1, 90, 90]}])
    assert checksum() != first
    write_set(bodies)
    cv2.imwrite("set3.png", np.ones((96, 128, 3), np.uint8))
    assert checksum() != first


# ---- left and right


@pytest.mark.parametrize(
    "pair",
    ["LKnee Rknee", "lknee rknee", "kneel kneer", "left_knee R-knee", "FL_paw FR_paw", "LF_paw RF_paw", "LEAR REAR"],
)
def test_a_pair_in_another_spelling_is_swapped_too(pair):
    assert sides.mirror_order(["LHip", "RHip", *pair.split(), "tail", "lower_lip"]) == [1, 0, 3, 2, 4, 5]


def test_a_name_with_two_sides_swaps_both():
    names = [f"{eye}_eye_{corner}" for eye in ("left", "right") for corner in ("left", "right")]
    assert sides.mirror_order(names) == [3, 2, 1, 0]


@given(st.lists(st.text("lrLR_e", min_size=1, max_size=3), min_size=1, max_size=8))
def test_mirroring_twice_restores_any_joints(names):
    order = sides.mirror_order(names)
    assert [order[joint] for joint in order] == list(range(len(names)))


def mirrored_share(dataset):
    np.random.seed(0)
    return np.mean([np.linalg.det(dataset[0]["matrix"][:, :2]) < 0 for _ in range(20)])


def test_a_side_without_a_twin_turns_mirroring_off_unless_it_is_asked_for(capsys):
    flags = ["--input_res", 32, "--data", write_set(bodies, ["left_hip", "right_hip", "left_knee", "rigth_knee"])]
    assert mirrored_share(training_set(*flags)) == 0
    assert "left_knee" in warnings(capsys)[0]
    assert mirrored_share(training_set(*flags, "--flip", 1)) == 1


@pytest.mark.parametrize("last", [BODY[9:], [0, 0, 0]], ids=["a pair", "one joint"])
def test_joints_whose_side_only_the_labels_reveal_are_not_mirrored(last, capsys):
    path = write_set(lambda i: [{"keypoints": BODY[:9] + last}], ["left_hip", "right_hip", "genou_g", "genou_d"])
    assert mirrored_share(training_set("--data", path, "--input_res", 32)) == 0
    assert "genou_g" in warnings(capsys)[-1]

    upright = [*BODY[:6], 56, 10, 2, 54, 70, 2], [*BODY[:6], 54, 10, 2, 56, 70, 2]
    path = write_set(lambda i: [{"keypoints": upright[i % 2]}], ["left_hip", "right_hip", "head", "tail"])
    assert 0 < mirrored_share(training_set("--data", path, "--input_res", 32)) < 1
    assert warnings(capsys) == []


def test_a_run_that_stored_no_pairs_keeps_those_that_it_began_with():
    call("pose", *QUICK, "--data", write_set(bodies, ["lhip", "rhip", "lknee", "rknee"]))
    saved = load("run/latest.pth")
    assert saved["spec"].pop("mirror") == [1, 0, 3, 2]
    torch.save(saved, "old.pth")
    assert tp.Predictor("old.pth").spec["mirror"] == [0, 1, 2, 3]


# ---- labels that teach nothing

NAN = float("nan")


@pytest.mark.parametrize(
    ("poor", "said"),
    [
        ({"keypoints": [NAN, 30, 2, *BODY[3:]]}, "3 of 13 objects have NaN"),
        ({"keypoints": [70, 30, 0] * 4, "bbox": [1, 1, 50, 50]}, "3 of 13 objects are ignored"),
        ({"keypoints": BODY, "num_keypoints": 0}, "3 of 13 objects are ignored"),
        ({"keypoints": BODY, "bbox": [35, 30, 40, 0]}, "3 of 13 objects have a box with a side of 0"),
        ({"keypoints": [70, 30, 2] + [0] * 9, "bbox": [70, 30, 0, 0]}, "3 of 13 objects have no box and joints in one"),
        ({"keypoints": [700, 30, 2, *BODY[3:]]}, "3 of 13 objects have labelled joints outside"),
        ({"keypoints": [0.1, 0.2, 2, 0.5, 0.9, 2] * 2}, "3 of 13 objects lie within the first pixel"),
        ({"category_id": 0, "bbox": [1, 1, 50, 50]}, "3 of 13 objects count as background"),
    ],
)
def test_poor_labels_are_counted(poor, said, capsys):
    path = write_set(lambda i: bodies(i) + [poor] * (i < 3), categories=[{"id": 0, "name": "animal"}])
    training_set("--data", path)
    (line,) = warnings(capsys)
    assert said in line


def test_clean_labels_give_no_warning_and_a_joint_that_nobody_has_one(capsys):
    training_set("--data", write_set(bodies))
    assert warnings(capsys) == []
    training_set("--data", write_set(lambda i: [{"keypoints": [*BODY[:9], 0, 0, 0]}]))
    assert warnings(capsys) == ["warning: set.json: no object has a label for d"]


@pytest.mark.parametrize(
    "useless",
    [
        {"keypoints": [NAN] * 12},
        {"keypoints": [70, 30, 0] * 4},
        {"keypoints": BODY, "iscrowd": 1},
        {"keypoints": BODY, "bbox": [35, 30, 40, 0]},
    ],
)
@pytest.mark.parametrize("flag", ["--train_json", "--val_json"])
def test_a_file_without_one_usable_object_is_refused(useless, flag, capsys):
    good, bad = write_set(bodies), write_set(lambda i: [useless], path="bad.json")
    line = refused(capsys, "pose", *QUICK, "--train_json", good, "--val_json", good, flag, bad)
    assert "bad.json has no usable object" in line


def test_coordinates_that_are_all_shares_of_the_picture_are_refused(capsys):
    path = write_set(lambda i: [{"keypoints": [0.1, 0.2, 2, 0.5, 0.9, 2] * 2}])
    assert "pixels" in refused(capsys, "pose", *QUICK, "--data", path)


def test_repeated_image_ids_are_refused(capsys):
    coco = read_json(Path(write_set(bodies)))
    coco["images"].append(coco["images"][0] | {"id": 1})
    Path("set.json").write_text(json.dumps(coco))
    assert "same id" in refused(capsys, "pose", *QUICK, "--data", "set.json")


# ---- limits and growth


@pytest.mark.parametrize(
    ("objects", "names", "said"),
    [
        ([{"keypoints": [5, 5, 2] * 1001}], range(1001), "1,001 joints, over the limit of 1,000"),
        ([{"keypoints": BODY}] * 10_001, "abcd", "10,001 objects in one image"),
        ([{"keypoints": BODY, "category_id": i} for i in range(100_001)], "abcd", "100,001 categories"),
        ([{"keypoints": BODY, "category_id": 10**30}], "abcd", "as a category id"),
        ([{"keypoints": BODY, "bbox": [1, 2, 3]}], "abcd", "not COCO keypoint annotations"),
    ],
    ids=["joints", "objects", "categories", "id", "box"],
)
def test_a_file_past_a_limit_is_refused(objects, names, said, capsys):
    assert said in refused(capsys, "pose", *QUICK, "--data", write_set(lambda i: objects, names, images=1))


@pytest.mark.parametrize("text", ["[" * 100_000, '{"annotations": 3}', "[]", "null", ""], ids=range(5))
def test_json_of_another_shape_is_refused(text, capsys):
    Path("odd.json").write_text(text)
    assert "odd.json" in refused(capsys, "pose", *QUICK, "--data", "odd.json")
    scoring = ["--test", "--results", "odd.json", "--val_json", write_set(bodies)]
    assert text == "[]" or "odd.json" in refused(capsys, "pose", *scoring)


@pytest.mark.parametrize("flag", ["--input_res", "--input_h", "--head_conv", "--K"])
def test_a_size_past_its_limit_is_refused(flag, capsys):
    assert flag in refused(capsys, "pose", flag, 320_000)


def test_an_image_too_large_to_keep_its_size_is_refused():
    with pytest.raises(tp.UserError, match="9,000"):
        tp.test_input(np.zeros((2, 9000, 3)), {"zoom": None}, tp.parse_args(["--keep_res"]))


def test_only_the_step_with_a_crowded_image_pays_for_it_and_learns_the_same(monkeypatch):
    def spy(features, cells, real=tp.neighbourhoods):
        windows.append(cells.shape[1])
        return real(features, cells)

    path = write_set(lambda i: bodies(i) * (1000 if i == 4 else 1))
    flags = [
        *QUICK,
        "--total_iter",
        5,
        "--lr",
        1e-4,
        "--train_json",
        path,
        "--val_json",
        write_set(bodies, path="val.json"),
    ]
    windows = []
    monkeypatch.setattr(tp, "neighbourhoods", spy)
    call("pose", *flags)
    assert sorted(windows[::2]) == [32, 32, 32, 32, 1000]

    monkeypatch.setattr(tp.Poses, "trimmed", lambda self, batch: batch)
    call("pose", *flags, "--work_dir", "padded")
    trimmed, padded = (load(f"{run}/latest.pth")["state_dict"]["hps.2.weight"] for run in ("run", "padded"))
    np.testing.assert_allclose(trimmed, padded, atol=1e-6)
