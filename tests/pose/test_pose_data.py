"""train_pose.py on json as tools export it, and on other people's checkpoints."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from support import call, load, metrics, read_json, real_data, refused, write_coco

import train_pose as tp
from readers import keypoints, sides

QUICK = ["-n", "demo", "--total_iter", 1, "--batch_size", 2, "--input_res", 64, "--seed", 0, "--work_dir", "run"]


def read(path):
    return keypoints.read_labels(Path(path), None, tp.read_coco)


def edited(change=lambda coco: None):
    coco = write_coco(Path("set"), "train", range(6))
    change(coco)
    Path("set/train.json").write_text(json.dumps(coco))
    return ["--data", "set"]


@pytest.mark.parametrize("name", ["crowdpose", "aic", "ap10k", "deepfasion2", "zebra"])
def test_real_dialects_train_and_keep_their_category_ids(name):
    (path,) = real_data(f"pose/dialects/{name}").glob("*.json")
    val = read_json(path)  # the same labels on blank pictures: some of these sets have just one
    for image in val["images"]:
        image["file_name"] = Path(image["file_name"]).name
        cv2.imwrite(image["file_name"], np.zeros((image["height"], image["width"], 3), np.uint8))
    Path("val.json").write_text(json.dumps(val))
    call("pose", *QUICK, "--train_json", path, "--val_json", "val.json")
    found, categories = read_json(Path("run/results.json")), read_json(path)["categories"]
    assert found and {result["category_id"] for result in found} <= {category["id"] for category in categories}
    assert len(found[0]["keypoints"]) == len(read_json(path)["annotations"][0]["keypoints"])


@pytest.mark.parametrize("name", ["cvat_excerpt", "datumaro", "no_bbox"])
def test_real_exports_give_boxes_and_areas(name):
    records, _ = read(real_data(f"pose/dialects/{name}.json"))
    areas = np.concatenate([record["areas"][~record["ignored"]] for record in records])
    assert len(areas) and (areas > 0).all()


@pytest.mark.parametrize(("name", "named"), [("cvat_no_annotations", "no annot"), ("roboflow_boxes_only", "boxes")])
def test_real_exports_without_keypoints_are_refused(name, named, capsys):
    assert named in refused(capsys, "pose", "--data", real_data(f"pose/dialects/{name}.json"))


def test_what_a_file_leaves_out_is_derived_and_results_score_the_same_again(capsys):
    def sparse(coco):
        coco["categories"] = [coco["categories"][0] | {"id": number} for number in (0, 7)]
        for image in coco["images"]:
            image["file_name"] = f"train\\{image['file_name']}"
        for number, annotation in enumerate(coco["annotations"]):
            del annotation["bbox"], annotation["iscrowd"], annotation["num_keypoints"]
            annotation |= {"id": number, "area": 0, "category_id": 7 * (number % 2)}
            annotation["keypoints"][:3] = [-50, 900, 0.0]  # unlabelled, but with coordinates

    edited(sparse)
    val = write_coco(Path("set"), "val", range(6, 9))
    val["categories"][0]["id"] = 7
    val["annotations"] = [annotation | {"category_id": 7} for annotation in val["annotations"]]
    Path("set/val.json").write_text(json.dumps(val))
    files = ["--train_json", "set/train.json", "--val_json", "set/val.json"]
    call("pose", *QUICK, *files, "--input_h", 32, "--total_iter", 3, "--flip_test")
    assert all(record["boxes"].min() >= 0 for record in read("set/train.json")[0])
    assert {result["category_id"] for result in read_json(Path("run/results.json"))} <= {0, 7}
    assert COCO("set/val.json").loadRes("run/results.json").anns
    call("pose", "--test", "--results", "run/results.json", *files[2:], "--sigmas", 0.1)
    folders = ("run", "work_dirs/pose_results")
    trained, again = (read_json(Path(run, "test.json"))["val"] | {"weights": "", "settings": ""} for run in folders)
    assert trained == again


@pytest.mark.parametrize(
    ("change", "flags", "named"),
    [
        (lambda coco: coco["images"][2].update(file_name="gone.png"), [], "gone.png"),
        (lambda coco: coco["images"][2].update(width=640), [], "2.png"),
        (lambda coco: coco["annotations"].clear(), [], "no annotations"),
        (lambda coco: [a.pop("keypoints") for a in coco["annotations"]], [], "boxes but no keypoints"),
        (lambda coco: coco["annotations"][0]["keypoints"].pop(), [], "triples"),
        (lambda coco: None, ["--sigmas", *tp.COCO_SIGMAS], "17 values for 7 joints"),
        (lambda coco: None, ["--input_res", 100], "multiples of 32"),
    ],
)
def test_bad_input_stops_before_training(change, flags, named, capsys):
    assert named in refused(capsys, "pose", *QUICK, *edited(change), *flags)


def test_numbers_written_as_text_and_a_box_of_nan():
    edited()
    text = Path("set/train.json").read_text()
    Path("quoted.json").write_text(json.dumps(json.loads(text, parse_int=str, parse_float=str)))
    (clean, skeleton), (quoted, same) = map(read, ("set/train.json", "quoted.json"))
    np.testing.assert_equal(([record | {"id": int(record["id"])} for record in quoted], same), (clean, skeleton))

    one = dict(image_id=0, category_id=1, keypoints=[1, 2, 2, 4, 7, 2], bbox=[None, 0, 9, float("nan")], area=None)
    Path("nan.json").write_text(json.dumps({"images": [{"id": 0}], "annotations": [one, one | {"area": float("inf")}]}))
    assert read("nan.json")[0][0]["areas"].tolist() == [15, 15]


def test_every_one_of_40_people_is_a_target():
    edited(lambda coco: coco.update(annotations=[coco["annotations"][0]] * 40))
    write_coco(Path("set"), "val", range(6, 8))
    args = tp.parse_args(["--train_json", "set/val.json", "--val_json", "set/train.json", "--metric", "loss"])
    assert tp.load_data(args, None)[1]["val"][0]["reg_mask"].sum() == 40


@pytest.mark.parametrize(
    "names", ["left_eye right_eye", "L_Ear R_Ear", "forelegL1 forelegR1", "LeftHip RightHip", "wrist-l wrist-r"]
)
def test_left_and_right_come_from_the_names(names):
    assert sides.mirror_order(["tail", *names.split(), "ear"]) == [0, 2, 1, 3]


@pytest.mark.slow
def test_the_originals_flags_a_checkpoint_at_each_drop_and_a_resume_from_its_file(capsys):
    flags = "multi_pose --dataset coco_hp --arch res_18 --head_conv 8 --input_res 32 --batch_size 4 --lr_step 1,3 "
    flags += "--num_workers 0 --val_intervals 1 --metric loss --K 5 --not_cuda_benchmark --data set --exp_id"
    edited()
    call("pose", *flags.split(), "one", "--num_epochs", 2)
    assert [path.name for path in Path("work_dirs/one").glob("epoch*")] == ["epoch_1.pth"]
    ours = load("work_dirs/one/epoch_1.pth")
    losses = [row["loss"] for row in metrics(Path("work_dirs/one")) if row["split"] == "val"]
    assert load("work_dirs/one/best.pth")["score"] == -min(losses)
    torch.save({name: ours[name] for name in ("epoch", "state_dict", "optimizer")}, "model_last.pth")
    call("pose", *flags.split(), "two", "--num_epochs", 2, "--resume", "--load_model", "model_last.pth")
    assert "resuming from step 1, with the optimiser" in capsys.readouterr().out
    assert metrics(Path("work_dirs/two")) == metrics(Path("work_dirs/one"))[2:]


def test_an_imagenet_trunk_starts_the_model_with_its_channels_turned(capsys):
    trunk = {name: value for name, value in tp.CenterNet("res_18").state_dict().items() if name[:2] in "co bn la"}
    torch.save(trunk | {"fc.weight": torch.ones(1000, 512)}, "resnet18.pth")
    flags = ["-n", "small", *QUICK[2:], *edited(), "--checkpoint", "resnet18.pth"]
    call("pose", *flags, "--lr", 0)
    assert torch.equal(load("run/latest.pth")["state_dict"]["conv1.weight"], trunk["conv1.weight"].flip(1))
    assert "reinitialised deconv_layers, hm, hm_hp" in capsys.readouterr().out
    assert "resnet18.pth holds no trained heads" in refused(capsys, "pose", *flags, "--test")


@pytest.mark.parametrize(("key", "named"), [("kps.0.up1.weight", "hourglass.py"), ("landmarks.0.weight", "CenterFace")])
def test_other_models_are_refused_by_name(key, named, capsys):
    torch.save({"state_dict": {key: torch.ones(1)}}, "other.pth")
    assert named in refused(capsys, "pose", "--checkpoint", "other.pth", "--predict", "photo.jpg")
