"""The ten OKS figures against pycocotools, and the pixel error against sums by hand."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support import call, read_json, real_data, refused

NAMES = ["AP", "AP50", "AP75", "APm", "APl", "AR", "AR50", "AR75", "ARm", "ARl"]


def ours(truth, results, *flags):
    Path("truth.json").write_text(json.dumps(truth))
    Path("results.json").write_text(json.dumps(results))
    call("pose", "--test", "--results", "results.json", "--val_json", "truth.json", "--work_dir", "out", *flags)
    figures = read_json(Path("out/test.json"))["val"]
    return [-1 if figures[name] is None else figures[name] / 100 for name in NAMES]


def theirs(truth, results):
    coco = COCO()
    coco.dataset = copy.deepcopy(truth) | {"info": {}}
    coco.createIndex()
    scorer = COCOeval(coco, coco.loadRes(copy.deepcopy(results)), "keypoints")
    scorer.params.kpt_oks_sigmas = np.full(3, 0.1)
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    return scorer.stats.tolist()


def scene(seed, with_boxes=True):
    """Crowds, unlabelled and duplicate objects, tied scores, areas on a range's edge, over 20 detections."""
    rng, annotations, results = np.random.default_rng(seed), [], []
    for image in range(4):
        for _ in range(rng.integers(image == 0, 6)):
            points = rng.integers(0, 3) * 40 + rng.integers(0, 2, (3, 2)) * 60
            seen = rng.integers(0, 3, 3) * (rng.random() < 0.85)
            known = dict(image_id=image, category_id=int(rng.choice([3, 7])))
            area = float(rng.choice([500, 32**2, 4000, 96**2, 20000]))
            annotations.append(
                known
                | dict(id=len(annotations) + 1, keypoints=np.c_[points, seen].flatten().tolist(), area=area)
                | dict(
                    bbox=[*points.min(0).tolist(), 60, 60],
                    iscrowd=int(rng.random() < 0.15),
                    num_keypoints=int((seen > 0).sum()),
                )
            )
            for _ in range(rng.choice([1, 1, 2, 25])):
                guess = np.c_[points + rng.normal(0, rng.choice([1, 8, 40]), (3, 2)), [1] * 3].flatten().tolist()
                box = {"bbox": [0, 0, *rng.uniform(20, 140, 2)]} if with_boxes else {}
                results.append(
                    known
                    | box
                    | dict(keypoints=guess, score=round(rng.random(), 1), image_id=int(rng.choice([image] * 5 + [3])))
                )
    images, categories = [{"id": i} for i in (2, 0, 3, 1)], [{"id": i, "keypoints": list("abc")} for i in (3, 7)]
    return {"images": images, "annotations": annotations, "categories": categories}, results


@given(st.integers(0, 10**6), st.booleans())
def test_random_scenes(seed, with_boxes):
    truth, results = scene(seed, with_boxes)
    assert ours(truth, results, "--sigmas", 0.1) == pytest.approx(theirs(truth, results), abs=1e-11)


@pytest.mark.parametrize("name", ["xtcoco", "crowded", "with_bbox", "bbox_removed"])
def test_real_results(name):
    root, generated = real_data("pose/results"), "bbox" in name
    stem = "generated" if generated else name
    truth = (
        real_data("pose/coco_people/annotations/person_keypoints_val2017.json")
        if generated
        else root / f"{name}_gt.json"
    )
    results, expected = read_json(root / f"{stem}_results.json"), read_json(root / f"{stem}_expected.json")
    if name == "bbox_removed":
        results = [{key: value for key, value in result.items() if key != "bbox"} for result in results]
    expected = expected.get(name, expected)
    assert ours(read_json(truth), results) == pytest.approx([expected[key] for key in NAMES], abs=1e-11)


def test_cases_that_pycocotools_gets_wrong():
    person = dict(id=0, image_id=0, category_id=1, keypoints=[10, 10, 2, 60, 50, 2], area=0)  # no box, no iscrowd
    truth = {"images": [{"id": 0}], "annotations": [person], "categories": [{"id": 1}]}
    found = dict(image_id=0, category_id=1, keypoints=[10.5, 10, 1, 60, 50, 1], score=1)
    assert ours(truth, [found])[0] == pytest.approx(1)
    assert ours(truth, [])[0] == 0


def test_results_for_other_images_or_joints_are_refused(capsys):
    truth, results = scene(0)
    ours(truth, results)
    flags = ["--test", "--results", "results.json", "--val_json", "truth.json"]
    assert "17 values for 3 joints" in refused(capsys, "pose", *flags, "--sigmas", *[0.1] * 17)
    for wrong in ({"image_id": 99}, {"keypoints": [1, 2, 1]}):
        Path("results.json").write_text(json.dumps([results[0] | wrong]))
        assert "results.json" in refused(capsys, "pose", *flags)


def pixel_errors(objects, found):
    known = dict(image_id=0, category_id=1)
    categories = [{"id": 1, "keypoints": ["head", "tail"]}]
    truth = {"images": [{"id": 0}], "annotations": [known | one for one in objects], "categories": categories}
    ours(truth, [known | dict(score=score, keypoints=joints) for score, joints in found])
    figures = read_json(Path("out/test.json"))["val"]
    return [figures["pixel_error" + ending] for ending in ("", "_head", "_tail")]


def test_the_pixel_error_is_a_mean_over_labelled_joints_of_the_best_detections():
    objects = [{"keypoints": [10, 10, 2, 50, 50, 1]}, {"keypoints": [200, 10, 2, 0, 0, 0]}]
    found = [(0.9, [206, 18, 1, 900, 900, 1]), (0.5, [13, 14, 1, 50, 62, 0]), (0.1, [10, 10, 1, 50, 50, 1])]
    assert pixel_errors(objects, found) == pytest.approx([(10 + 5 + 12) / 3, (10 + 5) / 2, 12])


def test_an_object_without_a_detection_is_off_by_its_diagonal():
    objects = [{"keypoints": [10, 10, 2, 0, 0, 0]}, {"keypoints": [200, 10, 2, 0, 0, 0], "bbox": [190, 0, 30, 40]}]
    assert pixel_errors(objects, [(0.9, [10, 12, 1, 0, 0, 1])]) == [(2 + 50) / 2, (2 + 50) / 2, None]


def test_objects_of_no_size_are_named_and_have_a_pixel_error(capsys):
    point = {"keypoints": [30, 40, 2, 0, 0, 0], "bbox": [30, 40, 0, 0], "area": 0}
    assert pixel_errors([point], [(0.9, [30.5, 40, 1, 0, 0, 1])])[0] == 0.5
    assert "warning: truth.json: 1 of 1 objects have no box" in capsys.readouterr().out
