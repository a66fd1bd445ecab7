"""train_pose.py's flags, model files, tests on other data and predictions."""

import copy
import json
import shutil
import tracemalloc
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from support import ROOT, call, in_standard_layout, load, python, read_json, refused, script, write_coco, write_video

import common
import train_pose as tp

# ---- flags

CENTERNET_DEFAULTS = """multi_pose --dataset coco --exp_id default --debug 0 --demo= --load_model= --gpus 0
--num_workers 4 --seed 317 --print_iter 0 --metric loss --vis_thresh 0.3 --debugger_theme white --arch dla_34
--head_conv -1 --down_ratio 4 --input_res -1 --input_h -1 --input_w -1 --lr 1.25e-4 --lr_step 90,120 --num_epochs 140
--batch_size 32 --master_batch_size -1 --num_iters -1 --val_intervals 5 --test_scales 1 --K 100 --shift 0.1 --scale 0.4
--rotate 0 --flip 0.5 --aug_rot 0 --reg_loss l1 --hm_weight 1 --off_weight 1 --wh_weight 0.1 --hp_weight 1
--hm_hp_weight 1 --task multi_pose --world_size -1 --bin_mode 0 --start_step 90 --stop_step 100"""


def test_centernets_defaults_are_the_coco_recipe():
    spelt_out, recipe = tp.parse_args(CENTERNET_DEFAULTS.split()), tp.parse_args(["-n", "coco"])
    different = {name for name in recipe.group_of if getattr(spelt_out, name) != getattr(recipe, name)}
    assert different <= set("centernet_task dataset name gpus workers metric flip aug_rot world_size".split())
    assert tp.input_size(spelt_out) == (512, 512) and spelt_out.checkpoint is None


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--debug 2", "preview.png"),
        ("--demo video.mp4", "--predict"),
        ("--master_batch 9", "equal shares"),
        ("--num_iters 100", "--total_iter"),
        ("--test_scales 0.5,1", "--keep_res"),
        ("--mse_loss", "compute_loss"),
        ("--not_hm_hp", "--hm_hp_weight"),
        ("--lm_weight 0.1", "--hp_weight"),
        ("--task ctdet", "multi_pose"),
        ('--network {"stages":5}', "stages of 5"),
        ('--network {"depth":2}', "no depth"),
        ('--network {"width":8} --model dla_34', "no width"),
        ("--network [1]", "--network"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_with_advice(flags, advice, tiny, capsys):
    line = refused(capsys, "pose", *tiny["pose"], *flags.split())
    assert flags.split()[0] in line and advice in line


def test_the_recipes_sizes_have_flags(tiny):
    args = tp.parse_args([*tiny["pose"], "--network", '{"stages": 2, "width": 8}', "--object_size", "20"])
    train, _, spec = tp.load_data(args, None)
    sizes = [box[2:].max() for record in train.records for box in record["boxes"]]
    assert spec["zoom"] * np.median(sizes) == pytest.approx(20) and args.keep_res
    model = tp.build_model(spec["model"])
    assert model.layer2[0].conv1.out_channels == 16 and not hasattr(model, "layer3")


def test_the_papers_recipe_gives_a_gpu_the_papers_batch():
    with common.Run(tp.parse_args(["-n", "coco", "--batch_size", "128"])) as run:
        assert run.args.accum == 8


def test_describing_changes_neither_the_flags_nor_the_checkpoint(tiny):
    trunk = {name: value for name, value in tp.CenterNet("res_18").state_dict().items() if name[:2] in "co bn la"}
    given = {"state_dict": trunk, "source": "trunk.pth", "ours": False}
    args = tp.parse_args(["--data", tiny["pose"][tiny["pose"].index("--data") + 1]])
    flags_before, stem = copy.deepcopy(vars(args)), trunk["conv1.weight"].clone()

    checkpoint = tp.read_checkpoint(given, args)
    assert tp.load_data(args, checkpoint)[2]["model"]["arch"] == "res_18"
    assert torch.equal(tp.read_checkpoint(checkpoint)["state_dict"]["conv1.weight"], stem.flip(1))
    assert vars(args) == flags_before and torch.equal(given["state_dict"]["conv1.weight"], stem)


# ---- a test on other data


def relabelled(change):
    coco = write_coco(Path("other"), "val", range(30, 37))
    change(coco)
    Path("other/val.json").write_text(json.dumps(coco))
    return ["--test", "--val_json", "other/val.json", "--work_dir", "out"]


def renumber(coco, ids):
    coco["categories"] = [coco["categories"][0] | {"id": number} for number in ids]
    for i, annotation in enumerate(coco["annotations"]):
        annotation["category_id"] = ids[i % len(ids)]


@pytest.mark.parametrize("origin", ["ours", "CenterNet's"])
def test_a_test_takes_the_datas_category_ids(origin, finished):
    weights = finished("pose") / "latest.pth"
    if origin != "ours":
        torch.save({"state_dict": tp.CenterNet("res_18", joints=7).state_dict()}, weights := "model_last.pth")
    flags = relabelled(lambda coco: renumber(coco, [7]))
    call("pose", *flags, "--checkpoint", weights, "--sigmas", 50, "--input_res", 64)  # any detection is close enough
    (results,) = Path("out").rglob("results.json")
    assert {result["category_id"] for result in read_json(results)} == {7}
    assert read_json(results.with_name("test.json"))["val"]["AR"] == 100


@pytest.mark.parametrize(
    ("change", "flags", "said"),
    [
        (lambda coco: renumber(coco, [7, 8]), [], "[7, 8]"),
        (lambda coco: coco["categories"][0]["keypoints"].reverse(), [], "another order"),
        (lambda coco: None, ["--object_size", 30], "--object_size"),
        (lambda coco: None, ["--head_conv", 8], "does not fit"),
        (lambda coco: None, ["--model", "dla_34"], "does not fit"),
    ],
)
def test_a_test_that_could_not_be_right_is_refused(change, flags, said, finished, capsys):
    assert said in refused(capsys, "pose", *relabelled(change), "--checkpoint", finished("pose") / "best.pth", *flags)


def test_detections_do_not_pile_up_in_memory(monkeypatch):
    def detect(model, images, spec, args):
        return torch.ones(len(images), 40, 6 + 3 * 133)  # as for COCO-WholeBody

    def peak(images):
        labels = dict(keypoints=[5, 5, 2] * 133, num_keypoints=133, bbox=[5, 5, 1, 1], area=1, iscrowd=0, category_id=1)
        person = tp.read_objects([labels], 133)
        records = [person | {"id": i, "pixels": np.zeros((32, 32, 3), np.uint8)} for i in range(images)]
        spec = dict(names=list(map(str, range(133))), edges=[], categories=[0, 1], sigmas=[0.1] * 133)
        with common.Run(tp.parse_args("--test --vis_thresh 1 --input_res 32".split()), needs_weights=False) as run:
            run.prepare(model := torch.nn.Linear(1, 1))
            tracemalloc.start()
            tp.evaluate(run, model, tp.Poses(records, spec, run.args, False))
            size = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert len(read_json(run.dir / "results.json")) == images * 40
        return size

    monkeypatch.setattr(tp, "detect", detect)
    monkeypatch.setattr(tp, "as_results", lambda rows, lowest=0: [] if lowest else [{}] * len(rows))
    monkeypatch.setattr(common.Run, "preview", lambda *_, **__: None)
    assert peak(96) - peak(32) < 0.1 * 64 * 40 * 405 * 8  # a tenth of the further rows


@pytest.mark.slow
def test_three_processes_write_the_results_of_one(finished):
    write_coco(Path("many"), "val", range(70))
    flags = ["--test", "--val_json", "many/val.json", "--checkpoint", finished("pose") / "latest.pth", "--K", 5]
    call("pose", *flags, "--sigmas", 5, "--work_dir", "one")
    python(*script("pose"), *flags, "--sigmas", 5, "--work_dir", "three", "--nprocs", 3)
    for name in ("results.json", "test.json"):
        assert read_json(Path("three", name)) == read_json(Path("one", name))


# ---- a model of one's own


def documented_model(name="mine.py"):
    (text,) = [part for part in (ROOT / "docs/pose.md").read_text().split("```") if "def build(" in part]
    Path(name).write_text(text.removeprefix("python"))
    return name


def test_the_documented_model_file_trains_tests_predicts_and_is_fine_tuned(tiny, capsys):
    flags = [*tiny["pose"], "--model", documented_model(), "--total_iter", 2]
    call("pose", *flags, "--network", '{"width": 12}', "--work_dir", "run")
    saved = load("run/latest.pth")
    assert saved["spec"]["model"] == {"arch": "mine", "width": 12, "joints": 7, "classes": 1}

    call("pose", "--test", "--checkpoint", "run/latest.pth", "--model", "mine.py", "--work_dir", "tested")
    assert read_json(next(Path("tested").rglob("results.json"))) == read_json(Path("run/results.json"))
    assert "mine" in refused(capsys, "pose", "--test", "--work_dir", "run")

    torch.testing.assert_close(tp.load_model("run/latest.pth", "mine.py").state_dict(), saved["state_dict"])
    found = tp.Predictor("run/latest.pth", model_file="mine.py", vis_thresh=0, K=1)(np.zeros((40, 50, 3), np.uint8))
    assert len(found[0]["keypoints"]) == 21

    relabelled(lambda coco: renumber(coco, [7, 8]))
    call("pose", *flags, "--data", "other", "--checkpoint", "run/latest.pth", "--lr", 0, "--work_dir", "tuned")
    tuned = load("tuned/latest.pth")["state_dict"]
    assert len(tuned["heads.hm.bias"]) == 2
    assert torch.equal(tuned["trunk.0.weight"], saved["state_dict"]["trunk.0.weight"])


def test_a_file_in_the_models_folder_is_found_by_its_name(tiny, tmp_path, monkeypatch):
    Path("models/pose").mkdir(parents=True)
    documented_model("models/pose/mine.py")
    monkeypatch.setattr(common, "HERE", tmp_path)
    call("pose", *tiny["pose"], "--model", "mine", "--total_iter", 1, "--work_dir", "run")
    assert type(tp.load_model("run/latest.pth")).__name__ == "Mine"


TWO_STACKS = """
from torch import nn
SIDE_MULTIPLE = 128

class Stacks(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.kps = nn.Conv2d(3, 4, 4, 4)
        self.names = list(heads)
        for name, channels in heads.items():
            self.add_module(name, nn.ModuleList(nn.Conv2d(4, channels, 1) for _ in range(2)))

    def forward(self, images):
        assert images.shape[2] % 128 == images.shape[3] % 128 == 0
        return [{name: getattr(self, name)[s](self.kps(images)) for name in self.names} for s in range(2)]

def build(heads, head_conv=0):
    return Stacks(heads)
"""


def test_a_model_of_two_stacks_trains_both_and_decodes_the_last(tiny, capsys):
    Path("stacks.py").write_text(TWO_STACKS)
    state = tp.build_model({"arch": "stacks", "joints": 7, "classes": 1}, "stacks.py").state_dict()
    state["hm.0.bias"][:], state["hm.1.bias"][:] = -3, 3
    torch.save({"epoch": 1, "state_dict": state}, "theirs.pth")
    found = tp.Predictor("theirs.pth", model_file="stacks.py", keep_res=True)(np.full((40, 150, 3), 110, np.uint8))
    assert found[0]["score"] > 0.8 and len(found[0]["keypoints"]) == 21

    flags = [
        *tiny["pose"],
        "--model",
        "stacks.py",
        "--checkpoint",
        "theirs.pth",
        "--total_iter",
        1,
        "--work_dir",
        "run",
    ]
    assert "multiples of 128" in refused(capsys, "pose", *flags)
    call("pose", *flags, "--input_res", 128, "--schedule", "cosine")
    trained = load("run/latest.pth")["state_dict"]
    assert all((trained[name] != state[name]).any() for name in state)


def test_a_model_with_another_stride_is_refused(tiny, capsys):
    Path("coarse.py").write_text(TWO_STACKS.replace("(3, 4, 4, 4)", "(3, 4, 8, 8)"))
    line = refused(capsys, "pose", *tiny["pose"], "--model", "coarse.py", "--input_res", 128)
    assert "hm is (1, 1, 32, 32)" in line


def test_weights_of_an_edited_network_or_preprocessing_are_refused(finished, monkeypatch, capsys):
    weights = finished("pose") / "latest.pth"
    monkeypatch.setattr(tp, "MEAN", (0.1, 0.2, 0.3))
    with pytest.raises(common.UserError, match="--edited"):
        tp.Predictor(weights)
    assert "--edited" in refused(capsys, "pose", "--test", "--checkpoint", weights)
    call(
        "pose", "--checkpoint", weights, "--edited", "--predict", finished("pose") / "preview.png", "--work_dir", "out"
    )
    assert len(read_json(Path("out/predictions.json"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["folders", "flags"])
def test_two_files_alone_train_on_cocos_layout_as_the_clone_does(layout):
    Path("coco/annotations").mkdir(parents=True)
    files = []
    for split, numbers in {"train": range(8), "val": range(8, 11)}.items():
        write_coco(Path("coco"), f"{split}2017", numbers)
        path = Path(f"coco/{split}2017.json").rename(f"coco/annotations/person_keypoints_{split}2017.json")
        files += [f"--{split}_json", path]
    for name in ("common.py", "train_pose.py"):
        shutil.copy(ROOT / name, ".")

    flags = "-n demo --total_iter 2 --input_res 64 --seed 0 --workers 0".split()
    flags += files if layout == "flags" else ["--data", "coco"]
    python("train_pose.py", *flags, "--work_dir", "alone", env={"PYTHONPATH": ""})
    call("pose", *flags, "--work_dir", "clone")
    alone, clone = (load(f"{run}/latest.pth") for run in ("alone", "clone"))
    torch.testing.assert_close(alone["state_dict"], clone["state_dict"], rtol=0, atol=0)
    assert alone["spec"] == clone["spec"] and not isinstance(alone.get("split"), dict)


@pytest.mark.slow
def test_two_files_alone_give_every_figure_and_name_the_folder_for_looser_labels(tiny):
    for name in ("common.py", "train_pose.py"):
        shutil.copy(ROOT / name, ".")
    flags = ["train_pose.py", *in_standard_layout("pose", tiny), "--workers", 0]
    python(*flags, "--flip_test", "--total_iter", 1, "--work_dir", "run", env={"PYTHONPATH": ""})
    assert read_json(Path("run/test.json"))["val"]["pixel_error"] > 0

    loose = relabelled(lambda coco: coco["annotations"][0].pop("bbox"))[1:3]
    output = python(*flags, *loose, env={"PYTHONPATH": ""}, ok=False)
    assert "other/val.json" in output and "readers/" in output


# ---- predicting


@pytest.fixture
def photos(tiny):
    return shutil.copytree(Path(tiny["pose"][tiny["pose"].index("--data") + 1], "val"), "photos")


def predicted(finished, *inputs):
    flags = ["--checkpoint", finished("pose") / "latest.pth", "--vis_thresh", 0, "--K", 3, "--work_dir", "out"]
    call("pose", *flags, "--predict", *inputs)
    return read_json(Path("out/predictions.json"))


def numbers(detections):
    return np.array([[*found["bbox"], found["score"], *found["keypoints"]] for found in detections])


def test_the_predictor_the_command_and_the_validation_agree(finished, photos, capsys):
    rows = predicted(finished, photos)
    assert "photos/20.png: 3 found, scoring 0." in capsys.readouterr().out
    predict = tp.Predictor(finished("pose") / "latest.pth", "cpu", vis_thresh=0, K=3)
    call("pose", "--test", "--checkpoint", finished("pose") / "latest.pth", "--K", 3, "--work_dir", "tested")
    results = read_json(Path("tested/results.json"))
    assert len(rows) == 7
    for row in rows:
        validated = [result for result in results if result["image_id"] == int(Path(row["input"]).stem)]
        for other in (predict(row["input"]), predict(cv2.imread(row["input"])), validated):
            np.testing.assert_allclose(numbers(row["detections"]), numbers(other), atol=0.011)


def test_predictions_have_mixed_precision_only_if_it_is_typed(finished, photos, monkeypatch):
    def detect(*arguments, real=tp.detect):
        mixed.append(torch.is_autocast_enabled("cpu"))
        return real(*arguments)

    mixed = []
    monkeypatch.setattr(tp, "detect", detect)
    predicted(finished, "photos/20.png")
    predicted(finished, "photos/20.png", "--amp", "bf16")
    assert mixed == [False, True]


def test_pictures_of_equal_size_share_a_batch_and_keep_their_order(finished):
    predict = tp.Predictor(finished("pose") / "latest.pth", vis_thresh=0, K=2, keep_res=True)
    rng = np.random.default_rng(0)
    pictures = [rng.integers(0, 255, (40, width, 3), np.uint8) for width in (40, 50, 90, 40)]
    singly = [numbers(predict(picture)) for picture in pictures]

    sizes = []
    predict.model.register_forward_pre_hook(lambda model, inputs: sizes.append(len(inputs[0])))
    np.testing.assert_allclose([numbers(found) for found in predict.batch(pictures)], singly, atol=0.011)
    assert sizes == [2, 1, 1]


def test_a_stopped_prediction_goes_on_where_it_was(finished, photos, monkeypatch, capsys):
    def batch(self, pictures, real=tp.Predictor.batch):
        seen.append(len(pictures))
        if len(seen) == 3:
            raise KeyboardInterrupt
        return real(self, pictures)

    inputs = [photos, write_video(Path("clip.avi"), [cv2.imread("photos/20.png")] * 3), "--test_batch_size", 2]
    whole = predicted(finished, *inputs)
    shutil.rmtree("out")

    seen = []
    monkeypatch.setattr(tp.Predictor, "batch", batch)
    with pytest.raises(SystemExit):
        predicted(finished, *inputs)
    begun = len(seen)

    assert predicted(finished, *inputs) == whole
    assert "going on after 4" in capsys.readouterr().out
    assert sum(seen[begun:]) == 10 - 4
    assert all(Path(row["picture"]).exists() for row in whole if "time" not in row)


@pytest.mark.parametrize("fault", ["empty", "too large"])
def test_a_bad_picture_is_named_and_the_others_are_kept(fault, finished, photos, capsys):
    Path("photos/22.png").write_bytes(b"")
    if fault == "too large":
        cv2.imwrite("photos/22.png", np.zeros((4, 9000, 3), np.uint8))
    with pytest.raises(SystemExit) as stop:
        predicted(finished, photos, "--keep_res")
    assert stop.value.code and "22.png" in "".join(capsys.readouterr())
    assert len(read_json(Path("out/predictions.json"))) == 6


def test_joints_and_edges_are_drawn_where_they_are():
    spec = {"names": ["a", "b", "unsure"], "edges": [[0, 1], [1, 2]]}
    drawn = tp.draw(np.zeros((400, 400, 3), np.uint8), [{"keypoints": [100, 200, 1, 300, 200, 1, 50, 350, 0]}], spec)
    ys, xs = np.nonzero(drawn.any(2))
    assert 95 <= xs.min() < 100 and 300 < xs.max() <= 305 and 195 <= ys.min() <= ys.max() <= 205
    assert drawn[200, 200].argmax() == 1 and drawn[200, 100].tolist() != drawn[200, 300].tolist()
