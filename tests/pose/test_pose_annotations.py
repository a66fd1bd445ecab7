"""What train_pose.py makes of users' annotation files: which is which, left and right, poor labels, limits."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import call, load, read_json, refused

import common
import train_pose as tp

QUICK = ["-n", "demo", "--total_iter", 1, "--batch_size", 2, "--input_res", 32, "--seed", 0, "--work_dir", "run"]
BODY = [70, 30, 2, 40, 30, 2, 75, 70, 2, 35, 70, 2]  # two pairs: hips and knees


def write_set(objects, names="abcd", path="set.json", images=10, categories=()):
    """`objects(i)` gives the annotations of image i."""
    coco = {"images": [], "annotations": [], "categories": [*categories, {"id": 1, "keypoints": list(names)}]}
    for i in range(images):
        name = f"{Path(path).stem}{i}.png"
        cv2.imwrite(name, np.full((96, 128, 3), 20 * i, np.uint8))
        coco["images"].append({"id": i, "file_name": name, "height": 96, "width": 128})
        coco["annotations"] += [{"image_id": i, "category_id": 1} | one for one in objects(i)]
    Path(path).write_text(json.dumps(coco))
    return path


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
    assert tp.find_json(tp.parse_args(["--data", "set"])) == (Path("set", train), val and Path("set", val))
    said = capsys.readouterr().out
    assert "--val_json" in said and all(f"{name} (unused)" in said for name in others.split() if "cap" not in name)


@pytest.mark.parametrize("files", ["train_a.json train_b.json val.json", "one.json two.json"])
def test_several_candidates_are_refused_by_name(files, capsys):
    touch(files)
    line = refused(capsys, "pose", "--data", "set")
    assert all(name in line for name in files.split()[:2]) and "--train_json" in line


def test_of_several_validation_files_the_first_is_taken_with_a_warning(capsys):
    touch("train.json val_a.json val_b.json")
    assert tp.find_json(tp.parse_args(["--data", "set"]))[1].name == "val_a.json"
    assert "val_b.json" in warnings(capsys)[0]


def test_one_image_is_refused_unless_it_is_named_twice(capsys):
    path = write_set(bodies, images=1)
    assert "has one image" in refused(capsys, "pose", *QUICK, "--data", path)
    call("pose", *QUICK, "--train_json", path, "--val_json", path)
    assert read_json(Path("run/test.json"))["val"]["samples"] == 1
    assert "1 images of set.json are also trained on" in warnings(capsys)[0]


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
        return training_set("--train_json", path, "--val_json", path).checksum

    write_set(bodies)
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
    assert tp.mirror_order(["LHip", "RHip", *pair.split(), "tail", "lower_lip"]) == [1, 0, 3, 2, 4, 5]


def test_a_name_with_two_sides_swaps_both():
    names = [f"{eye}_eye_{corner}" for eye in ("left", "right") for corner in ("left", "right")]
    assert tp.mirror_order(names) == [3, 2, 1, 0]


@given(st.lists(st.text("lrLR_e", min_size=1, max_size=3), min_size=1, max_size=8))
def test_mirroring_twice_restores_any_joints(names):
    order = tp.choose_mirror(tp.common.Args(flip=None), names)
    assert [order[joint] for joint in order] == list(range(len(names)))


def mirrored_share(dataset):
    np.random.seed(0)
    return np.mean([np.linalg.det(dataset[0]["matrix"][:, :2]) < 0 for _ in range(20)])


def test_a_side_without_a_twin_turns_mirroring_off_unless_it_is_asked_for(capsys):
    flags = ["--input_res", 32, "--data", write_set(bodies, ["left_hip", "right_hip", "left_knee", "rigth_knee"])]
    assert mirrored_share(training_set(*flags)) == 0
    assert "left_knee" in warnings(capsys)[0]
    assert mirrored_share(training_set(*flags, "--flip", 1)) == 1


def test_a_pair_that_only_the_labels_reveal_is_named(capsys):
    training_set("--data", write_set(bodies, ["left_hip", "right_hip", "genou_g", "genou_d"]))
    assert "genou_g, genou_d keep to one side" in warnings(capsys)[0]

    upright = [*BODY[:6], 56, 10, 2, 54, 70, 2], [*BODY[:6], 54, 10, 2, 56, 70, 2]
    path = write_set(lambda i: [{"keypoints": upright[i % 2]}], ["left_hip", "right_hip", "head", "tail"])
    assert 0 < mirrored_share(training_set("--data", path, "--input_res", 32)) < 1
    assert warnings(capsys) == []


def test_a_run_that_stored_no_pairs_keeps_those_that_it_began_with():
    args = tp.parse_args(["--data", write_set(bodies, ["lhip", "rhip", "lknee", "rknee"]), "--input_res", "32"])
    new, _, spec = tp.load_data(args, None)
    del spec["mirror"]
    assert mirrored_share(tp.load_data(args, None, spec)[0]) == 0 < mirrored_share(new)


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
        ({"category_id": 0, "bbox": [1, 1, 50, 50]}, "3 objects count as background, since their categories have no "),
    ],
)
def test_poor_labels_are_counted(poor, said, capsys):
    tp.read_coco(write_set(lambda i: bodies(i) + [poor] * (i < 3), categories=[{"id": 0, "name": "animal"}]))
    (line,) = warnings(capsys)
    assert said in line


def test_clean_labels_give_no_warning_and_a_joint_that_nobody_has_one(capsys):
    tp.read_coco(write_set(bodies))
    assert warnings(capsys) == []
    tp.read_coco(write_set(lambda i: [{"keypoints": [*BODY[:9], 0, 0, 0]}]))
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
    with pytest.raises(common.UserError, match="9,000 pixels a side"):
        tp.test_window(tp.parse_args(["--keep_res"]), np.zeros((2, 9000, 3)), None)


def test_only_the_step_with_a_crowded_image_pays_for_it_and_learns_the_same(monkeypatch):
    def spy(features, cells, kernel, real=tp.neighbourhoods):
        windows.append(cells.shape[1])
        return real(features, cells, kernel)

    path = write_set(lambda i: bodies(i) * (1000 if i == 4 else 1))
    flags = [*QUICK, "--total_iter", 5, "--lr", 1e-4, "--train_json", path, "--val_json", path]
    windows = []
    monkeypatch.setattr(tp, "neighbourhoods", spy)
    call("pose", *flags)
    assert sorted(windows[::2]) == [32, 32, 32, 32, 1000]

    monkeypatch.setattr(tp.Poses, "trimmed", lambda self, batch: batch)
    call("pose", *flags, "--work_dir", "padded")
    trimmed, padded = (load(f"{run}/latest.pth")["state_dict"]["hps.2.weight"] for run in ("run", "padded"))
    np.testing.assert_allclose(trimmed, padded, atol=1e-6)
