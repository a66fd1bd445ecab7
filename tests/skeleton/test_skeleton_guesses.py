"""What train_skeleton.py makes of users' pickles: 2D or 3D, the skeleton, the splits and the names."""

from pathlib import Path

import numpy as np
import pytest
from support import call, load, real_data, refused, save_pickle, skeleton_data
from test_skeleton_data import QUICK, changed, configured

import common
import train_skeleton as ts
from readers import clip_checks

RNG = np.random.default_rng(0)
NOT_COCO = [11, 12, 14, 16, 11, 13, 15, 5, 6, 0, 1, 5, 7, 9, 6, 8, 10]  # COCO's joints in the order of Human3.6M


def loaded(*flags):
    """The training set, the other sets and the spec."""
    return ts.load_data(ts.parse_args([*map(str, flags)]), None)


def with_third(values, scale=1, **fields):
    """A change for `changed`: a third channel of values(shape)."""

    def change(_, entry):
        xy = entry["keypoint"] * scale
        return {"keypoint": np.concatenate([xy, values((*xy.shape[:3], 1))], -1)} | fields

    return change


def depth(shape):
    return RNG.normal(0, 30, shape)


@pytest.mark.parametrize(
    ("change", "dims", "doubted"),
    [
        (with_third(RNG.random), 2, False),
        (with_third(RNG.random, img_shape=(480, 640)), 2, False),
        (with_third(lambda shape: RNG.integers(0, 3, shape)), 2, False),
        (with_third(lambda shape: RNG.choice([-1, 0.7], shape)), 2, False),
        (with_third(depth), 3, False),
        (with_third(depth, img_shape=(480, 640)), 3, True),
        (with_third(lambda shape: 3 + RNG.random(shape), 0.01), 3, False),
        (with_third(RNG.random, 0.002), 3, True),
    ],
)
def test_2d_or_3d_is_read_from_the_values_and_a_flag_overrides_it(change, dims, doubted, capsys):
    flags = ["--data", changed(change), "--layout", "coco"]
    assert loaded(*flags)[2]["pipelines"]["test"][0]["type"] == f"PreNormalize{dims}D"
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "--dims" in line)
    assert f"read as {dims}D" in line and line.startswith("warning") == doubted
    assert loaded(*flags, "--dims", 5 - dims)[2]["pipelines"]["test"][0]["type"] == f"PreNormalize{5 - dims}D"


def test_a_score_in_the_third_channel_equals_one_in_its_own_field():
    together = loaded("--data", changed(with_third(lambda shape: np.full(shape, 0.5))))[1]["val"]
    apart = loaded("--data", changed(lambda _, e: {"keypoint_score": np.full(e["keypoint"].shape[:3], 0.5)}))[1]["val"]
    np.testing.assert_array_equal(together[0]["clips"], apart[0]["clips"])


def test_img_shape_leaves_z_alone_under_a_3d_config():
    config = configured("dict(type='PreNormalize2D')", "dict(type='PreNormalize3D'), dict(type='RandomRot')")
    samples = []
    for fields in ({}, {"img_shape": (480, 640)}):
        changed(with_third(lambda shape: np.full(shape, -5.0), **fields))
        np.random.seed(0)
        samples.append(loaded(config)[0][0]["clips"])
    np.testing.assert_array_equal(*samples)


def test_the_bones_of_a_3d_skeleton_subtract_z_whatever_its_layout():
    data = changed(with_third(depth))
    sample = loaded("--data", data, "--layout", "coco", "--feats", "j", "b")[1]["val"][0]["clips"]
    np.testing.assert_allclose(sample[..., 9, 3:], sample[..., 9, :3] - sample[..., 7, :3], atol=1e-4)


def test_a_2d_config_on_3d_clips_needs_the_flag(capsys):
    config = configured()
    changed(with_third(depth))
    assert "look 3D" in refused(capsys, "skeleton", config)
    assert "does not go with" in refused(capsys, "skeleton", config, "--dims", 3)
    assert loaded(config, "--dims", 2)[2]["dims"] == 2


@pytest.mark.parametrize("scale", [1 / 640, 20])
def test_joints_that_do_not_fit_img_shape_are_refused_where_it_scales_them(scale, capsys):
    data = changed(lambda _, entry: {"keypoint": entry["keypoint"] * scale, "img_shape": (480, 640)})
    assert "img_shape" in refused(capsys, "skeleton", "--data", data)
    assert loaded("--data", data, "-n", "small")[2]["pipelines"]["test"][0]["mode"] == "auto"


def test_3d_clips_get_no_answer_from_2d_weights(finished):
    with pytest.raises(common.UserError, match="3D"):
        ts.Predictor(finished("skeleton") / "best.pth")(depth((1, 8, 17, 3)))


def test_a_joint_count_alone_does_not_settle_the_layout(capsys):
    loaded("--data", changed(lambda *_: {}))
    assert "warning" not in capsys.readouterr().out

    loaded("--data", changed(lambda _, entry: {"keypoint": entry["keypoint"][:, :, NOT_COCO]}))
    assert "warning: the layout is taken to be coco, for its 17 joints, but its edges" in capsys.readouterr().out

    lift = with_third(lambda shape: np.full(shape, -5.0))
    loaded("--data", changed(lift))
    assert "warning: the layout is taken to be coco, for its 17 joints, but that" in capsys.readouterr().out

    data = changed(lambda _, entry: lift(_, {"keypoint": entry["keypoint"][:, :, NOT_COCO]}))
    assert "--layout or --edges" in refused(capsys, "skeleton", "--data", data)
    assert loaded("--data", data, "--edges", "0-1,0-16")[2]["model"]["layout"] == "0-1,0-16"


@pytest.mark.parametrize(("name", "dims", "layout"), [("nwucla", 3, "nturgb+d"), ("jhmdb14", 2, "coco")])
def test_real_skeletons_fit_their_layout_and_no_shuffled_one(name, dims, layout):
    entries = common.read_pickle(real_data(f"skeleton/{name}/{name}.pkl"))["annotations"]
    assert clip_checks.guess_dims(entries)[::2] == (dims, True)
    poses = clip_checks.sample_poses(entries)
    edges = ts.edges_of(layout)
    assert clip_checks.edges_are_bones(poses, edges)
    assert not any(clip_checks.edges_are_bones(poses[:, RNG.permutation(poses.shape[1])], edges) for _ in range(20))


def test_a_config_with_a_layout_of_its_own_takes_the_edges(capsys):
    config = configured("'coco'", "'mine'")
    changed(lambda _, entry: {"keypoint": entry["keypoint"][:, :, :4], "img_shape": (480, 640)})
    sample = loaded(config, "--edges", "0-1,1-2,1-3")[1]["val"][0]["clips"]
    assert not sample[..., 0, :2].any() and sample[0, 0, :, 1:, :2].all()  # bones, of which the centre has none

    Path(config).write_text(Path(config).read_text().replace("PreNormalize2D", "PreNormalize3D"))
    changed(lambda _, entry: {"keypoint": RNG.normal(size=(1, 9, 4, 3))}, edges=np.array([(0, 1), (1, 2), (1, 3)]))
    assert "align_spine=False" in refused(capsys, "skeleton", config)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--edges 0-1,1-5000", "limit is 1000 joints"),
        ("--edges 0-" + "9" * 50, "as in 0-1"),
        ("--edges 1-2,2-17", "--edges"),
        ("--edges 0-16 --layout coco", "not both"),
        ("--dims 3 --layout coco", "--dims"),
        ("--clip_len 100000", "--clip_len"),
        ("--num_person 1000000", "limit of 16,777,216"),
        ("--test_clips 1000000", "limit of 16,777,216"),
        ('--backbone {"depth":3}', "'depth'"),
        ('--backbone {"num_stages":1000000}', "num_stages"),
        ('--backbone {"base_channels":"wide"}', "base_channels"),
        pytest.param("--backbone " + "[" * 100_000, "--backbone", id="nested"),
    ],
)
def test_flags_past_a_limit_or_against_the_data_are_refused(flags, named, capsys):
    assert named in refused(capsys, "skeleton", "--data", changed(lambda *_: {}), *flags.split())


def ids_of(dataset):
    return [clip["id"] for clip in dataset.clips]


def test_clips_that_share_an_id_stay_on_one_side(capsys):
    entries = [entry | {"frame_dir": f"video_{i // 2}"} for i, entry in enumerate(skeleton_data(40)["annotations"])]
    train, sets, _ = loaded("--data", save_pickle(Path("bare.pkl"), entries))
    assert len(train.clips) + len(sets["val"]) == 40 and 4 <= len(sets["val"]) <= 8
    assert not set(ids_of(train)) & set(ids_of(sets["val"]))

    split = {"train": [f"video_{i}" for i in range(16)], "val": ["video_15", "video_16"]}
    listed = save_pickle(Path("listed.pkl"), {"annotations": entries, "split": split})
    assert "video_15, which 2 clips have" in refused(capsys, "skeleton", "--data", listed)


def test_a_clip_in_two_splits_and_a_class_without_training_clips_are_named(capsys):
    split = {"train": [str(i) for i in range(20)], "val": ["19", "20"]}
    train, sets, _ = loaded("--data", changed(lambda i, entry: {"label": 5} if i == 20 else {}, split=split))
    assert ids_of(train) == split["train"][:-1] and ids_of(sets["val"]) == split["val"]
    output = capsys.readouterr().out
    assert "such as 19" in output and "train has no clip of 3 classes, such as 3" in output


@pytest.mark.parametrize(
    ("names", "val"),
    [
        ("Training Validation", "Validation"),
        ("train test validation", "validation"),
        ("train1 val2 val1", "val1"),
        ("xsub_train xview_val xsub_val", "xsub_val"),
    ],
)
def test_splits_are_recognised_and_the_unused_ones_named(names, val, capsys):
    names = names.split()
    split = {name: [str(i) for i in range(9 * k, 9 * k + 9)] for k, name in enumerate(names)}
    train, sets, _ = loaded("--data", changed(lambda *_: {}, split=split))
    assert ids_of(train) == split[names[0]] and ids_of(sets["val"]) == ids_of(sets["test"]) == split[val]
    output = capsys.readouterr().out
    assert all(f"not used: {name}" in output for name in names[1:] if name != val)


def test_a_whole_pickle_without_a_split_can_be_tested():
    data = save_pickle(Path("bare.pkl"), skeleton_data()["annotations"])
    assert len(loaded("--data", data, "--test", "--test_split", "all")[1]["test"]) == 27


def test_one_clip_without_a_field_does_not_decide_for_the_others():
    def change(index, entry):
        return {"img_shape": (480, 640, 3)} if index == 0 else {"keypoint_score": np.ones(entry["keypoint"].shape[:3])}

    spec = loaded("--data", changed(change))[2]
    assert spec["model"]["in_channels"] == 3 and spec["pipelines"]["test"][0]["mode"] == "auto"


@pytest.mark.parametrize("form", [np.array, lambda names: list(np.array(names)), lambda names: dict(enumerate(names))])
def test_numpy_strings_do_not_reach_the_checkpoint(form):
    call("skeleton", *QUICK, "--data", changed(lambda *_: {}, names=form(["sit", "wave", "walk"])))
    assert load("run/best.pth")["spec"]["names"] == ["sit", "wave", "walk"]


def test_a_labels_file_of_another_length_is_not_ignored_in_silence(capsys):
    Path("labels.txt").write_text("sit\nwave\n")
    assert loaded("--data", changed(lambda *_: {}))[2]["names"] == ["0", "1", "2"]
    assert "warning: labels.txt has 2 names for 3 classes" in capsys.readouterr().out
