"""WIDER's three kinds of list and its truth, as they are published and as people save them."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import scipy.io
from support import call, read_json, real_data, refused

from projects import train_faces, wider
from readers import faces
from readers.keypoints import stacked

SPLITS = {"train": train_faces.generate_faces(range(8)), "val": train_faces.generate_faces(range(8, 12))}
LAYOUTS = {  # where the list and the pictures lie
    "port": ("annotations/{}_wider_face.json", "image"),
    "retinaface": ("{}/label.txt", "{}/images"),
    "wider": ("wider_face_split/wider_face_{}_bbx_gt.txt", "WIDER_{}/images"),
}


def name_of(record):
    return f"0--Some event/{record['id']}.jpg"


def as_text(layout, records):
    lines, coco = [], {"images": [], "annotations": []}
    for record in records:
        coco["images"].append({"id": record["id"], "file_name": name_of(record)})
        lines += [name_of(record), len(record["boxes"])] if layout == "wider" else [f"# {name_of(record)}"]
        for box, joints in zip(record["boxes"].tolist(), record["joints"], strict=True):
            face = {"image_id": record["id"], "category_id": 1, "bbox": box, "keypoints": joints.flatten().tolist()}
            coco["annotations"].append(face)
            rest = [0] * 6 if layout == "wider" else [*np.c_[joints[:, :2], [0, 1, 0, 0, 1]].flat, 0.8]
            lines.append(" ".join(map(str, box + rest)) + " ")
    return json.dumps(coco) if layout == "port" else "\n".join(map(str, lines)) + "\n"


def write_set(root, layout="port"):
    for split, records in SPLITS.items():
        path, folder = (Path(root, name.format(split)) for name in LAYOUTS[layout])
        (folder / "0--Some event").mkdir(parents=True, exist_ok=True)
        for record in records:
            cv2.imwrite(str(folder / name_of(record)), record["pixels"])
        path.parent.mkdir(exist_ok=True)
        path.write_text(as_text(layout, records))
    return path


def write_truth(folder, records):
    """Only the first face of a picture counts, and only as hard."""

    def cells(values):
        column = np.empty((len(values), 1), object)
        for row, value in enumerate(values):
            column[row, 0] = value
        return column

    Path(folder).mkdir()
    for level, numbers in {"easy": [], "medium": [], "hard": [[1]]}.items():
        truth = {
            "event_list": cells(["0--Some event"]),
            "file_list": cells([cells([str(record["id"]) for record in records])]),
            "face_bbx_list": cells([cells([record["boxes"] for record in records])]),
            "gt_list": cells([cells([np.array(numbers)] * len(records))]),
        }
        scipy.io.savemat(f"{folder}/wider_{level}_val.mat", truth)


def read(*flags):
    return wider.read_sets(train_faces.parse_args([str(flag) for flag in flags]), None)[:2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_faces(layout, encoding):
    path = write_set("set", layout)
    if encoding != "utf-8":
        path.write_bytes(path.read_text().replace("\n", "\r\n\r\n").replace("0 ", "0\t ").encode(encoding))

    for found, expected in zip(read("--data", "set"), SPLITS.values(), strict=True):
        assert [Path(record["file"]).stem for record in found] == [str(record["id"]) for record in expected]
        np.testing.assert_allclose(stacked(found, "boxes"), stacked(expected, "boxes"))
        joints = stacked(expected, "joints")
        np.testing.assert_allclose(stacked(found, "joints"), 0 * joints if layout == "wider" else joints)
        assert not stacked(found, "ignored").any()


def records_of(text):
    Path("list.txt").write_text(text)
    return wider.as_records(faces.read_text_list(Path("list.txt")), Path("list.txt"))


def test_an_empty_picture_an_invalid_face_and_one_without_points():
    empty, two = records_of("a.jpg\n0\n0 0 0 0 0 0 0 0 0 0\nb.JPG\n2\n1 2 3 4 2 0 0 1 0 0\n5 6 -7 8 2 1 1 0 2 1\n")
    assert len(empty["boxes"]) == 0
    assert two["ignored"].tolist() == [True, False] and two["boxes"].tolist() == [[1, 2, 3, 4], [5, 6, 0, 8]]

    (record,) = records_of("# a.jpg\n1 2 30 40" + " -1.0" * 15 + " 0.5\n5 6 70 80\n")
    assert not record["joints"][..., 2].any() and not record["ignored"].any()


def test_retinafaces_own_lines():
    path = real_data("face/wider_truth/retinaface_train_excerpt.txt")
    records = wider.as_records(faces.read_text_list(path), path)
    assert [int(record["joints"][..., 2].sum()) for record in records] == [5, 5, 35]


def test_the_truth_says_which_faces_count_and_a_picture_left_out_of_the_list_still_does(capsys):
    path = write_set("set")
    by_height = stacked(read("--data", "set")[1], "levels")
    assert by_height.tolist() == [[h >= 50, h >= 30, True] for h in stacked(SPLITS["val"], "boxes")[:, 3]]
    assert "count by height" in capsys.readouterr().out

    write_truth("set/truth", SPLITS["val"])
    path.write_text(as_text("port", SPLITS["val"][1:]))
    val = read("--data", "set")[1]
    assert len(val) == 4 and stacked(val, "levels").sum(0).tolist() == [0, 0, 4]
    assert all(record["levels"][0, 2] for record in val)


@pytest.mark.slow
def test_the_benchmarks_whole_truth():
    records = wider.read_truth(real_data("face/wider_truth"))
    levels = stacked(records, "levels")
    assert (len(records), len(levels), levels.sum(0).tolist()) == (3226, 39708, [7211, 13319, 31958])


ONE_STEP = "-n demo --head_conv 8 --input_res 32 --total_iter 1 --batch_size 2 --workers 0 --amp off --K 5".split()


def test_one_list_has_a_fifth_held_out_which_only_its_own_run_is_tested_on():
    write_set("set", "retinaface")
    train, val = read("--data", "set/train/label.txt")
    assert (len(train), len(val)) == (7, 1) and len(read("--data", "set/train/label.txt", "--test")[1]) == 8

    call("faces", *ONE_STEP, "--data", "set/train/label.txt", "--work_dir", "run")
    Path("set").rename("moved")
    call("faces", "--test", "--checkpoint", "run/best.pth", "--data", "moved/train/label.txt", "--work_dir", "out")
    assert {face["image_id"] for face in read_json(Path("out/results.json"))} == {val[0]["id"]}


def test_a_picture_in_both_lists_is_not_trained_on():
    write_set("set")
    Path("set/annotations/val_wider_face.json").write_text(as_text("port", SPLITS["train"][5:] + SPLITS["val"]))
    train, val = read("--data", "set")
    assert [[record["id"] for record in part] for part in (train, val)] == [[0, 1, 2, 3, 4], list(range(5, 12))]


def test_a_model_that_learnt_no_points_claims_none():
    write_set("set", "wider")
    call("faces", *ONE_STEP, "--data", "set", "--work_dir", "run")
    found = train_faces.Predictor("run/best.pth", vis_thresh=0)(SPLITS["val"][0]["pixels"])
    assert found[0]["score"] > 0 and not np.any([face["keypoints"][2::3] for face in found])


def test_boxes_of_other_categories_than_faces_are_no_faces():
    coco = json.loads(as_text("port", SPLITS["val"]))
    people = [face | {"category_id": 2} for face in coco["annotations"]]
    kinds = [{"id": 1, "name": "Face"}, {"id": 2, "name": "person"}]
    records = wider.as_records(coco | {"annotations": people + coco["annotations"], "categories": kinds}, "set")
    assert len(stacked(records, "boxes")) == len(people)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("set/val/label.txt", "# a.jpg\n1 2 3\n", "line 2"),
        ("set/val/label.txt", "# a.jpg\n1,5 2 3 4\n", "line 2"),
        ("set/val/label.txt", "1 2 3 4\n", "line 1"),
        ("set/val/label.txt", "a.jpg\n2\n1 2 3 4 0 0 0 0 0 0\n", "count of 2 but 1"),
        ("set/val/label.txt", "", "no face"),
        ("set/val/label.txt", "# a.jpg\n1 2 0 4\nnan 2 3 4\n", "no usable face"),
        ("set/val/label.txt", "# a.jpg\n0.1 0.2 0.3 0.4\n", "in pixels"),
        ("set/val/label.txt", "# a.jpg\n1 2 3 4\n", "a.jpg"),
        ("set/val.json", "[]", "not COCO faces"),
        ("set/val.json", as_text("port", SPLITS["val"]).replace('"keypoints": [', '"keypoints": [1, 1, 1, '), "five"),
        ("set/wider_easy_val.mat", "<html>", "not WIDER's truth"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_named(name, text, message, capsys):
    write_set("set", "retinaface")
    Path(name).write_text(text)
    line = refused(capsys, "faces", "--data", "set")
    assert message in line and name in line


def test_data_that_is_absent_ambiguous_or_not_the_truths(capsys):
    assert "data/wider_face: no such folder" in refused(capsys, "faces", "--dataset", "facehp")
    path = write_set("set")
    write_truth("other", SPLITS["train"])
    assert "lacks pictures" in refused(capsys, "faces", "--data", "set", "--ground_truth", "other")
    shutil.copy(path, "set/val2.json")
    assert "choose with --val_json" in refused(capsys, "faces", "--data", "set")
