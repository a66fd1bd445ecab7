"""What train_skeleton.py learns and what it scores: the hold-out, empty clips, added clips, and class names."""

from pathlib import Path

import numpy as np
import pytest
from support import call, load, metrics, read_json, refused, save_pickle, skeleton_data
from test_skeleton_data import QUICK, changed, configured
from test_skeleton_guesses import ids_of, loaded

import train_skeleton as ts

RUN = [*QUICK, "--test_clips", 1, "--batch_size", 4, "--data", "clips.pkl"]
CLIPS = skeleton_data(45)["annotations"]


def saved(clips, name="clips.pkl", **top):
    return save_pickle(Path(name), {"annotations": clips} | top)


def numbered(*bounds):
    return [str(number) for number in range(*bounds)]


def scored(folder="run"):
    return set(np.load(Path(folder, "scores.npz"))["ids"])


@pytest.mark.parametrize("top", [{}, {"split": {"train": numbered(45)}}])
def test_a_fifth_of_each_class_is_held_out_without_a_validation_split(top):
    train, sets, _ = loaded("--data", saved(CLIPS, **top))
    assert sorted(ids_of(train) + ids_of(sets["val"]), key=int) == numbered(45)
    counts = np.bincount([clip["label"] for clip in CLIPS])
    assert np.bincount([clip["label"] for clip in sets["val"].clips]).tolist() == (counts // 5).tolist()


@pytest.mark.parametrize("flags", [[], ["--group_by", r"person\d+"]])
def test_a_group_stays_on_one_side(flags):
    clips = [clip | {"frame_dir": f"person{i // 5}_take{i}"} for i, clip in enumerate(CLIPS)]
    if not flags:
        clips = [clip | {"group": i // 5} for i, clip in enumerate(clips)]
    train, sets, _ = loaded("--data", saved(clips), *flags)
    people = [{name.split("_")[0] for name in ids_of(part)} for part in (train, sets["val"])]
    assert people[1] and not people[0] & people[1]


def test_a_copy_of_a_validation_clip_is_not_trained_on():
    clips = [*CLIPS, CLIPS[44] | {"frame_dir": "copy"}]
    train, _, _ = loaded("--data", saved(clips, split={"train": [*numbered(40), "copy"], "val": numbered(40, 45)}))
    assert ids_of(train) == numbered(40)


def test_a_lone_test_split_is_tested_and_does_not_choose_the_best_weights():
    saved(CLIPS, split={"train1": numbered(36), "test1": numbered(36, 45)})
    call("skeleton", *RUN)
    assert {row["split"] for row in metrics(Path("run"))} == {"train", "val"}
    assert list(read_json(Path("run/test.json"))) == ["val", "test1"] and scored() == set(numbered(36, 45))
    call("skeleton", "--test", "--work_dir", "run")
    assert list(read_json(Path("run/test.json"))) == ["test1"]


def test_a_benchmark_under_its_recipe_keeps_the_published_protocol():
    clips = [CLIPS[0] | {"keypoint": 0 * CLIPS[0]["keypoint"]}, *CLIPS[1:]]
    data = saved(clips, "ucf101_hrnet.pkl", split={"train1": numbered(36), "test1": numbered(36, 45)})
    train, sets, _ = loaded("--data", data)
    assert (ids_of(train), ids_of(sets["val"])) == (numbered(36), numbered(36, 45))
    assert len(loaded("--data", data, "-n", "small")[0]) < 35


def test_a_test_scores_no_learnt_clip_after_clips_are_added_and_renamed():
    saved(CLIPS[1:])
    call("skeleton", *RUN)
    unseen = scored() | {"0"}
    saved([clip | {"frame_dir": "x" + clip["frame_dir"]} for clip in CLIPS[::-1]])
    call("skeleton", "--test", "--work_dir", "run")
    assert scored() == {"x" + name for name in unseen}


def test_a_videos_clip_is_known_again_when_another_pose_model_has_made_it():
    clips = [clip | {"source": f"{index:08x}"} for index, clip in enumerate(CLIPS)]
    saved(clips, from_videos={})
    call("skeleton", *RUN)
    unseen = scored()
    saved([clip | {"keypoint": clip["keypoint"] + 1} for clip in clips], from_videos={})
    call("skeleton", "--test", "--work_dir", "run")
    assert scored() == unseen


@pytest.mark.parametrize("label", [0, 3])
def test_the_repeated_command_learns_added_clips_and_keeps_the_old_run(label):
    saved(CLIPS[:35])
    call("skeleton", *RUN)
    before = Path("run/best.pth").read_bytes()
    saved(CLIPS[:35] + [clip | {"label": label} for clip in CLIPS[35:]])
    call("skeleton", *RUN)

    assert Path("run.old1/best.pth").read_bytes() == before
    old, new = load("run.old1/latest.pth"), load("run/latest.pth")
    assert new["checksums"]["data"][0] > old["checksums"]["data"][0]
    assert len(new["spec"]["names"]) == max(3, label + 1)


def test_a_clip_that_shows_nobody_is_a_miss_and_is_not_trained_on(capsys):
    def change(index, entry):
        x = entry["keypoint"]
        return (
            {"keypoint": 0 * x, "keypoint_score": 0 * x[..., 0], "label": index % 3}
            if index in (0, 1) or index > 20
            else {}
        )

    call("skeleton", *RUN, "--data", changed(change))
    assert load("run/latest.pth")["checksums"]["data"][0] == 18
    figures = read_json(Path("run/test.json"))["val"]
    scores = np.load("run/scores.npz")
    right = scores["scores"][0].argmax() == scores["labels"][0]
    assert figures["samples"] == 7 and figures["top1"] == pytest.approx(100 * right / 7)

    call("skeleton", "--test", "--work_dir", "run")
    assert read_json(Path("run/test.json"))["val"]["samples"] == 7
    data = changed(lambda _, entry: {"keypoint": entry["keypoint"] * (entry["label"] != 2)})
    assert "class 2" in refused(capsys, "skeleton", "--data", data)


def test_the_pickles_own_names_beat_a_labels_file():
    Path("labels.txt").write_text("walk\nwave\nsit\n")
    assert loaded("--data", saved(CLIPS, names=["sit", "wave", "walk"]))[2]["names"] == ["sit", "wave", "walk"]
    assert loaded("--data", "clips.pkl", "--classes", "labels.txt")[2]["names"] == ["walk", "wave", "sit"]


def test_a_layout_that_the_pickle_states_is_not_guessed(capsys):
    assert loaded("--data", saved(CLIPS, layout="coco"))[2]["model"]["layout"] == "coco"
    assert "taken to be" not in capsys.readouterr().out


def test_other_projects_files_get_the_right_pointer(finished, capsys):
    config = configured(more="_base_ = 'runtime.py'\ntrain_dataloader = dict(dataset=_base_.dataset)\n")
    assert "MMAction2" in refused(capsys, "skeleton", config)

    Path("raw").mkdir()
    Path("raw/S001C001P001R001A001.skeleton").write_text("0\n")
    assert "convert_ntu.py" in refused(capsys, "skeleton", "--data", "raw")
    with pytest.raises(SystemExit):
        call("skeleton", "--checkpoint", finished("skeleton") / "best.pth", "--predict", *Path("raw").iterdir())
    assert "convert_ntu.py" in capsys.readouterr().err


def test_weights_know_the_code_that_trained_them(finished, monkeypatch):
    best = finished("skeleton") / "best.pth"
    assert ts.Predictor(best)(CLIPS[0])
    monkeypatch.setattr(ts, "motion", lambda x, scored: 0 * x)  # preprocessing: no tensor changes
    with pytest.raises(ts.UserError, match="--edited"):
        ts.Predictor(best)
