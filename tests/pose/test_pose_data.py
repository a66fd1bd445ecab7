"""train_pose.py on json as tools export it, on other people's checkpoints, and from video to action."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from support import call, load, metrics, read_json, real_data, refused, write_coco, write_video

import common
import train_pose as tp
from tools import link_poses

QUICK = ["-n", "demo", "--total_iter", 1, "--batch_size", 2, "--input_res", 64, "--seed", 0, "--work_dir", "run"]


def edited(change=lambda coco: None):
    coco = write_coco(Path("set"), "train", range(6))
    change(coco)
    Path("set/train.json").write_text(json.dumps(coco))
    return ["--data", "set"]


@pytest.mark.parametrize("name", ["crowdpose", "aic", "ap10k", "deepfasion2", "zebra"])
def test_real_dialects_train_and_keep_their_category_ids(name):
    (path,) = real_data(f"pose/dialects/{name}").glob("*.json")
    call("pose", *QUICK, "--train_json", path, "--val_json", path)
    found, categories = read_json(Path("run/results.json")), read_json(path)["categories"]
    assert found and {result["category_id"] for result in found} <= {category["id"] for category in categories}
    assert len(found[0]["keypoints"]) == len(read_json(path)["annotations"][0]["keypoints"])


@pytest.mark.parametrize("name", ["cvat_excerpt", "datumaro", "no_bbox"])
def test_real_exports_give_boxes_and_areas(name):
    records, _ = tp.read_coco(real_data(f"pose/dialects/{name}.json"))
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
    files = ["--train_json", "set/train.json", "--val_json", "set/train.json"]
    call("pose", *QUICK, *files, "--input_h", 32, "--total_iter", 3, "--flip_test")
    assert all(record["boxes"].min() >= 0 for record in tp.read_coco("set/train.json")[0])
    assert {result["category_id"] for result in read_json(Path("run/results.json"))} <= {0, 7}
    assert COCO("set/train.json").loadRes("run/results.json").anns
    call("pose", "--test", "--results", "run/results.json", *files[2:], "--sigmas", 0.1)
    folders = ("run", "work_dirs/pose_results")
    trained, again = (read_json(Path(run, "test.json"))["val"] | {"weights": ""} for run in folders)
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
    (clean, skeleton), (quoted, same) = map(tp.read_coco, ("set/train.json", "quoted.json"))
    np.testing.assert_equal(([record | {"id": int(record["id"])} for record in quoted], same), (clean, skeleton))
    annotation = {"keypoints": [1, 2, 2, 4, 7, 2], "category_id": 1, "bbox": [None, 0, 9, float("nan")], "area": None}
    assert tp.read_objects([annotation, annotation | {"area": float("inf")}], 2)["areas"].tolist() == [15, 15]


def test_every_one_of_40_people_is_a_target():
    edited(lambda coco: coco.update(annotations=[coco["annotations"][0]] * 40))
    args = tp.parse_args(["--train_json", "set/train.json", "--val_json", "set/train.json", "--metric", "loss"])
    assert tp.load_data(args, None)[1][0]["reg_mask"].sum() == 40


@pytest.mark.parametrize(
    "names", ["left_eye right_eye", "L_Ear R_Ear", "forelegL1 forelegR1", "LeftHip RightHip", "wrist-l wrist-r"]
)
def test_left_and_right_come_from_the_names(names):
    assert tp.mirror_order(["tail", *names.split(), "ear"]) == [0, 2, 1, 3]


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


def test_people_keep_their_track_when_their_order_changes_or_they_vanish():
    def person(x):
        return {"keypoints": [x, 10, 1.0, x, 30, 1.0], "bbox": [x, 10, 20, 20], "score": 0.9}

    places = [[0, 100], [103, 2], [106], [109, 6]]
    clip = link_poses.link([{"detections": list(map(person, xs))} for xs in places], 2, 2)
    assert clip[:, :, 0, 0].tolist() == [[100, 103, 106, 109], [0, 2, 0, 6]]


def test_linking_looks_at_each_detection_a_bounded_number_of_times():
    class Counted(dict):
        reads = 0

        def __getitem__(self, key):
            Counted.reads += 1
            return super().__getitem__(key)

    def reads(length):  # one person stays; each frame also has a false detection somewhere new
        def person(x, score):
            return Counted(keypoints=[x, 10, 1.0], bbox=[x, 10, 20, 20], score=score)

        Counted.reads = 0
        frames = [{"detections": [person(5, 0.9), person(100 * (time + 1), 0.4)]} for time in range(length)]
        assert (link_poses.link(frames, 1, 1)[0, :, 0, 0] == 5).all()
        return Counted.reads

    assert reads(800) < 2.1 * reads(400)


@pytest.mark.parametrize(("gap", "tracks"), [(29, 1), (30, 2)])
def test_a_track_ends_after_a_long_absence(gap, tracks):
    seen = {"detections": [{"keypoints": [5, 10, 1.0], "bbox": [0, 0, 20, 20], "score": 0.9}]}
    assert len(link_poses.link([seen, *[{"detections": []}] * gap, seen], 1, 2)) == tracks


def test_videos_become_labelled_clips_and_an_empty_one_is_named(capsys):
    person = {"keypoints": [5, 10, 0.5, 7, 30, 1.0], "bbox": [0, 0, 20, 20], "score": 0.9}
    frames = {"wave/a.mp4#0": [person], "wave/a.mp4#1": [], "sit/b.mp4#0": []}
    known = {"height": 40, "width": 60, "edges": [[0, 1]]}
    Path("found.json").write_text(json.dumps([known | {"input": k, "detections": v} for k, v in frames.items()]))
    link_poses.main(["found.json", "clips.pkl", "--label_by_folder"])

    data = common.read_pickle("clips.pkl")
    assert [data["names"][clip["label"]] for clip in data["annotations"]] == ["wave", "sit"]
    assert data["annotations"][0]["keypoint"].tolist() == [[[[5, 10], [7, 30]], [[0, 0], [0, 0]]]]
    assert data["annotations"][0]["keypoint_score"][0, 0].tolist() == [0.5, 1] and data["edges"] == [[0, 1]]
    assert "1 of 2 clips, such as sit/b.mp4" in capsys.readouterr().out


@pytest.mark.slow
def test_from_video_to_action():
    call("pose", "--total_iter", 500, "--eval_steps", 500, "--seed", 0, "--work_dir", "pose")
    for record in tp.generate_figures(range(5000, 5040))[0]:  # figures that drift up, or down
        way, step = [("rise", -1), ("sink", 1)][record["id"] % 2]
        Path("videos", way).mkdir(parents=True, exist_ok=True)
        moves = [np.array([[1.0, 0, 0], [0, 1, step * (time - 6)]]) for time in range(12)]
        frames = [cv2.warpAffine(record["pixels"], move, (96, 96)) for move in moves]
        write_video(Path(f"videos/{way}/{record['id']}.avi"), frames)
    call("pose", "--work_dir", "pose", "--vis_thresh", 0.2, "--predict", *sorted(Path().glob("videos/*/*.avi")))
    link_poses.main(["pose/predictions.json", "clips.pkl", "--label_by_folder"])
    assert len(common.read_pickle("clips.pkl")["annotations"]) == 40
    call("skeleton", "-n", "demo", "--data", "clips.pkl", "--total_iter", 100, "--seed", 0, "--work_dir", "action")
    call("skeleton", "--checkpoint", "action/latest.pth", "--predict", "clips.pkl", "--work_dir", "action")
    found = read_json(Path("action/predictions.json"))
    assert sum(entry["top"][0]["name"] == Path(entry["input"]).parent.name for entry in found) >= 36
