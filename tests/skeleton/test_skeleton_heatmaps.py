"""PoseC3D's pipeline, drawing and configs, with class_prob and Kinetics' side files."""

import ast
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from support import GOLDEN, assert_same_gradients, call, load, read_json, refused, save_pickle, skeleton_data

import train_skeleton as ts
from compat import pyskl
from models.skeleton import posec3d
from readers import clips

CONFIG = """
model = dict(
    type='Recognizer3D',
    backbone=dict(type='C3D', in_channels=3, base_channels=6, num_stages=3, temporal_downsample=False),
    cls_head=dict(type='I3DHead', num_classes=3))
limbs = dict(with_kp=False, with_limb=True, skeletons=[[5, 9], [6, 10], [11, 16]])
def part(split, side, *more, double=False, **options):
    steps = [
        dict(type='DecompressPose', squeeze=True),
        dict(type='UniformSampleFrames', clip_len=4),
        dict(type='PoseCompact', hw_ratio=1.),
        dict(type='Resize', scale=(side, side), keep_ratio=False),
        *more,
        dict(type='GeneratePoseTarget', **limbs, double=double, left_limb=[0], right_limb=[1]),
        dict(type='FormatShape', input_format='NCTHW_Heatmap')]
    return dict(type='PoseDataset', ann_file='clips.pkl', pipeline=steps, split=split, box_thr=0.5, **options)
flip = dict(type='Flip', left_kp=[5, 9], right_kp=[6, 10])
data = dict(
    videos_per_gpu=16, workers_per_gpu=0,
    train=dict(type='RepeatDataset', times=2, dataset=part('train', 12, flip, class_prob={0: 0.5, 2: 2})),
    val=part('val', 16), test=part('val', 16, double=True))
optimizer = dict(type='SGD', lr=0.1, momentum=0.9, weight_decay=0.0005)
lr_config = dict(policy='CosineAnnealing', min_lr=0, by_epoch=False)
total_epochs = 1
work_dir = 'run'
"""


def golden_cases():
    for file in ("pipeline", "posec3d_pipeline"):
        golden = np.load(GOLDEN / f"skeleton/{file}.npz")
        for name, case in ast.literal_eval(str(golden["cases"])).items():
            if name.startswith("heatmap") or (file != "pipeline" and name != "sparse_kept"):
                yield pytest.param(golden, name, case, id=name)


@pytest.mark.parametrize(("golden", "name", "case"), list(golden_cases()))
def test_golden_heatmaps_and_unpacked_rows(golden, name, case):
    prefix, expected = case["sample"] + "/", golden[f"out/{name}"]
    entry = {key.removeprefix(prefix): golden[key] for key in golden if key.startswith(prefix)} | {"id": name}
    clips.unpack_rows([entry])
    if name.endswith("squeezed"):
        np.testing.assert_array_equal(entry["keypoint"], expected[..., :2])
        np.testing.assert_array_equal(entry["keypoint_score"], expected[..., 2])
        return

    pipeline = pyskl.read_pipeline(case["pipeline"], name, ts.STEPS | posec3d.STEPS)
    pipeline[-1]["num_person"] = len(entry["keypoint"]) + 1  # an empty slot draws nothing
    spec = {"model": {"layout": "coco", "in_channels": 3}, "dims": 2, "pipelines": {"test": pipeline}}
    clip = ts.prepare_clip(entry, spec, name)
    np.random.seed(case["seed"])
    random.seed(case["seed"])
    strokes = torch.from_numpy(ts.make_sample(clip, pipeline, test=case["seed"] is None)["clips"])
    found = posec3d.draw(strokes, expected.shape[-1], limbs=ts.option(pipeline, "feats") == ["b"])
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("limbs", [False, True])
def test_drawing_equals_a_gaussian_at_every_pixel_also_beyond_the_edges(limbs):
    rng = np.random.default_rng(0)
    start = rng.uniform(-6, 26, (200, 2, 1, 1))
    end = start + limbs * rng.uniform(1, 30, start.shape) * rng.choice([-1, 1], start.shape)
    strength = rng.uniform(0, 1, (200, 1, 1))

    pixels = np.stack(np.meshgrid(range(20), range(20)))
    line = end - start
    share = ((pixels - start) * line).sum(1, keepdims=True) / (line**2).sum(1, keepdims=True).clip(1)
    distance = ((pixels - start - share.clip(0, 1) * line) ** 2).sum(1)
    inside = (pixels >= np.trunc(np.minimum(start, end) - 1.8)) & (pixels <= np.trunc(np.maximum(start, end) + 1.8))
    expected = (strength * np.exp(-distance / 0.72) * inside.all(1)).reshape(2, 100, 20, 20).max(0)  # two persons

    for mirrored in (0, 1):
        strokes = np.c_[start[..., 0, 0], end[..., 0, 0], strength[:, 0], np.full(200, mirrored)]
        found = posec3d.draw(torch.tensor(strokes).float().view(1, 2, 1, 100, 6), 20, limbs)[0, :, 0]
        np.testing.assert_allclose(found, expected[..., ::-1] if mirrored else expected, atol=2e-5)


@pytest.mark.parametrize(
    ("kernel", "stride", "groups"),
    [((1, 3), (2, 2), 1), ((3, 1), (1, 1), 1), ((5, 1), (1, 1), 32), ((3, 3), (1, 2), 32)],
)
def test_each_fast_convolution_equals_the_plain_one(kernel, stride, groups):
    unit = torch.nn.Sequential(torch.nn.Conv3d(2, 32, 1), posec3d.Unit(32, 32, kernel, stride, groups))
    x = torch.randn(2, 2, 8, 5, 6)
    fast, plain = unit[1].convolve(unit[0](x)), unit[1].conv(unit[0](x))
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=0)
    assert_same_gradients(unit, fast.pow(3).mean(), plain.pow(3).mean())


# ---- configs


def kinetics(old="", new=""):
    """The tiny set in Kinetics' form, in which each frame shows the figure three times."""
    data = skeleton_data()
    sides = {"a.pkl": {}, "b.pkl": {}}
    for index, entry in enumerate(data["annotations"]):
        x = entry.pop("keypoint")[0]
        entry |= {"frame_inds": np.arange(len(x)).repeat(3) * 2, "raw_file": list(sides)[index % 2]}
        rows = np.concatenate([x, np.ones_like(x[..., :1])], 2).repeat(3, 0)
        sides[entry["raw_file"]][entry["frame_dir"]] = {"keypoint": rows}
    for name, value in (sides | {"clips.pkl": data}).items():
        save_pickle(Path(name), value)
    Path("limb.py").write_text(CONFIG.replace(old, new))
    return "limb.py"


def test_a_config_trains_on_side_files_and_its_weights_predict_and_fine_tune(capsys):
    call("skeleton", kinetics())
    assert "input: 2 views, 3 persons, 4 frames, 3 joints, 6 channels" in capsys.readouterr().out
    assert load("run/latest.pth")["spec"]["model"]["sizes"] == [12, 16]

    call("skeleton", "--checkpoint", "run/latest.pth", "--predict", "clips.pkl", "--work_dir", "out")
    top = read_json(Path("out/predictions.json"))[20]["top"][0]
    assert np.load("run/scores.npz")["scores"][0, top["label"]] == pytest.approx(top["score"], abs=1e-5)

    flags = ["-n", "small", "--data", "clips.pkl", "--total_iter", 1, "--test_clips", 1, "--work_dir", "tuned"]
    call("skeleton", "--checkpoint", "run/latest.pth", *flags)
    assert ts.option(load("tuned/latest.pth")["spec"]["pipelines"]["train"], "skeletons") == [[5, 9], [6, 10], [11, 16]]


def test_class_prob_repeats_training_clips_alone():
    train, others, _ = ts.load_data(ts.parse_args([kinetics()]), None)
    labels = Counter(entry["label"] for entry in skeleton_data()["annotations"][:20])
    assert Counter(sample["label"] for sample in map(train.__getitem__, range(len(train)))) == {
        0: labels[0],
        1: 2 * labels[1],
        2: 4 * labels[2],
    }
    assert len(others["val"]) == 7


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("squeeze=True", "squeeze=False", "squeeze"),
        ("with_kp=False", "with_kp=True", "one of with_kp and with_limb"),
        ("with_kp=False", "sigma=2, with_kp=False", "sigma"),
        ("in_channels=3", "in_channels=17", "in_channels=17"),
        (", keep_ratio=False", "", "square Resize"),
        ("val=part('val', 16)", "val=part('val', 20)", "differ in size"),
        ("(side, side)", "(side, 10**6)", "512"),
        ("right_kp=[6, 10]", "right_kp=[6, 17]", "right_kp"),
        ("right_limb=[1]", "right_limb=[1, 2]", "right_limb"),
        (", temporal_downsample=False", "", "temporal_downsample"),
        ("[11, 16]", "[11, 17]", "skeletons"),
        (", left_limb=[0], right_limb=[1]", "", "left_limb"),
        ("2: 2", "2: -1", "class_prob"),
    ],
)
def test_what_a_heatmap_config_cannot_have_is_named(old, new, named, capsys):
    assert named in refused(capsys, "skeleton", kinetics(old, new))


@pytest.mark.parametrize(
    ("side_file", "named"),
    [(None, "a.pkl"), ({}, "a.pkl: clip 0"), ({"0": {"keypoint": np.ones((2, 17, 3))}}, "each of its frame_inds")],
)
def test_a_bad_side_file_is_named(side_file, named, capsys):
    config = kinetics()
    Path("a.pkl").unlink()
    if side_file is not None:
        save_pickle(Path("a.pkl"), side_file)
    assert named in refused(capsys, "skeleton", config)


@pytest.mark.parametrize("limbs", [False, True])
def test_heatmaps_of_any_number_of_joints_need_no_edges(limbs):
    data = skeleton_data()
    for entry in data["annotations"]:
        entry["keypoint"] = np.concatenate([entry["keypoint"], entry["keypoint"][:, :, :5] + 9], 2)
    save_pickle(Path("clips.pkl"), data)
    text = CONFIG.replace(", double=True", "")
    if not limbs:
        text = text.replace("in_channels=3", "in_channels=22").replace("**limbs, ", "")
    Path("c.py").write_text(text)

    call("skeleton", "c.py")
    assert load("run/latest.pth")["state_dict"]["backbone.conv1a.conv.weight"].shape[1] == (3 if limbs else 22)
    top = ts.Predictor("run/latest.pth")(data["annotations"][20])[0]
    assert np.load("run/scores.npz")["scores"][0, top["label"]] == pytest.approx(top["score"], abs=1e-5)


# ---- without a config


@pytest.mark.parametrize(
    "flags",
    ["--feats j b", "--feats jm", "--normalize_2d fix", '--backbone {"sizes":[8,9999]}', '--backbone {"sizes":8}'],
)
def test_flags_that_heatmaps_cannot_follow_are_refused(flags, tiny, capsys):
    assert flags.split()[0] in refused(capsys, "skeleton", *tiny["skeleton"], "--model", "c3d", *flags.split())


def test_3d_clips_are_refused(capsys):
    data = [{"keypoint": np.random.randn(1, 5, 25, 3), "label": label % 2} for label in range(10)]
    assert "3D" in refused(capsys, "skeleton", "--model", "x3d", "--data", save_pickle(Path("3d.pkl"), data))


def test_pyskls_weights_draw_what_their_name_says_at_any_scale():
    state = posec3d.x3d(torch.eye(17), base_channels=8, stage_blocks=(1, 1, 1)).state_dict()
    clip = skeleton_data(1)["annotations"][0]["keypoint"]
    for name, limbs in (("joint.pth", False), ("limb.pth", True)):
        torch.save(state, name)
        spec = ts.describe(ts.parse_args(["--test", "-n", "pyskl"]), ts.read_checkpoint(name), {}, [{"keypoint": clip}])
        predictor = ts.Predictor(name, spec=spec)
        pixels, shares = (predictor.sample({"id": "0", "keypoint": x}, "a test") for x in (clip, clip / 1000))
        assert pixels.shape == (10, 2, 48, 17, 6) and 0 < pixels[:, 0, ..., :4].min() < pixels.max() < 64
        np.testing.assert_allclose(shares[..., :2], pixels[..., :2], atol=1)
        assert (pixels[..., :2] != pixels[..., 2:4]).any() == limbs


def test_a_clip_whose_scores_are_all_zero_gets_no_answer(tiny):
    spec = ts.load_data(ts.parse_args([*tiny["skeleton"], "--model", "x3d"]), None)[2]
    predict = ts.Predictor({"state_dict": ts.build_model(spec["model"]).state_dict(), "spec": spec, "source": "new"})
    x = skeleton_data(1)["annotations"][0]["keypoint"]
    assert predict({"keypoint": x, "keypoint_score": np.zeros(x.shape[:3])}) == [] and len(predict(x)) == 3
