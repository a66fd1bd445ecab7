"""train_skeleton.py's flags, stored runs, model files and predictions."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import GOLDEN, ROOT, call, load, read_json, refused, save_pickle, skeleton_data
from test_skeleton_data import QUICK, changed, configured

import train_skeleton as ts
from compat import pyskl

CLIPS = [entry["keypoint"] for entry in skeleton_data()["annotations"]]
MINE = re.findall(r"```python\n(.*?)```", (ROOT / "docs/skeleton.md").read_text(), re.S)[-1]  # the docs' model file


def weights(folder):
    return load(Path(folder, "latest.pth"))["state_dict"]


def scores(answer):
    return {top["label"]: top["score"] for top in answer}


def predicted(*flags):
    call("skeleton", *flags, "--work_dir", "out")
    return read_json(Path("out/predictions.json"))


@pytest.fixture
def best(finished):
    return finished("skeleton") / "best.pth"


# ---- stored runs


def test_a_configs_run_resumes_from_its_folder_alone():
    call("skeleton", configured(), "--seed", 0)
    shutil.copytree("out/b", "stopped", ignore=shutil.ignore_patterns("latest.pth", "test.json"))
    Path("b.py").unlink()
    call("skeleton", "--resume", "--work_dir", "stopped")
    torch.testing.assert_close(weights("stopped"), weights("out/b"), rtol=0, atol=0)
    assert load("stopped/latest.pth")["spec"] == load("out/b/latest.pth")["spec"]


def test_so_does_one_of_the_first_release():
    for folder in ("out/b", "alone"):
        shutil.copytree(GOLDEN / "format1", folder)
    call("skeleton", configured())
    call("skeleton", "--resume", "--work_dir", "alone")
    torch.testing.assert_close(weights("alone"), weights("out/b"), rtol=0, atol=0)
    after = load("alone/latest.pth")
    assert after["step"] == 10 and after["spec"] == load(GOLDEN / "format1/latest.pth")["spec"] | {"dims": 2}


def test_typed_sampling_and_names_are_honoured_with_our_weights(best, tiny, capsys):
    flags = ["--checkpoint", best, "--data", tiny["skeleton"][-3], "--test", "--work_dir", "out"]
    call("skeleton", *flags, "--clip_len", 12, "--num_person", 3, "--test_clips", 2, "--layout", "coco")
    assert "input: 2 views, 3 persons, 12 frames, 17 joints, 6 channels" in capsys.readouterr().out

    Path("names.txt").write_text("sit\nwave\nwalk\n")
    np.save("clip.npy", CLIPS[0])
    (row,) = predicted("--checkpoint", best, "--predict", "clip.npy", "--classes", "names.txt")
    assert {top["label"]: top["name"] for top in row["top"]} == {0: "sit", 1: "wave", 2: "walk"}


@pytest.mark.parametrize(
    "flags", ["--feats b j jm", "--model stgcn", "--layout openpose", "--edges 0-16", "--dims 3", "--normalize_2d fix"]
)
def test_a_typed_flag_against_what_was_learned_is_refused(flags, best, capsys):
    np.save("clip.npy", CLIPS[0])
    line = refused(capsys, "skeleton", "--checkpoint", best, "--predict", "clip.npy", *flags.split())
    assert flags.split()[0] in line and "these weights" in line


def test_fine_tuning_keeps_the_streams_of_the_weights_and_takes_typed_flags(best):
    data = changed(lambda index, _: {"label": index % 4})
    flags = ["--total_iter", 1, "--batch_size", 4, "--clip_len", 6, "--num_person", 2, "--work_dir", "run"]
    call("skeleton", "--checkpoint", best, "--data", data, *flags)
    spec = load("run/latest.pth")["spec"]
    found = [ts.option(spec["pipelines"]["train"], name) for name in ("feats", "clip_len", "num_person")]
    assert found == [["j", "b", "jm"], 6, 2] and spec["model"]["num_classes"] == 4


def test_a_test_set_that_numbers_the_classes_otherwise_is_refused(capsys):
    call("skeleton", *QUICK, "--data", changed(lambda *_: {}, names=["sit", "wave", "walk"]))
    other = changed(lambda *_: {}, names=["sit", "walk", "wave"])
    assert "walk is class 1 in" in refused(capsys, "skeleton", "--work_dir", "run", "--test", "--data", other)


def test_the_checksum_follows_the_clips_and_not_their_file():
    def checksum(path, data):
        return ts.load_data(ts.parse_args(["--data", str(save_pickle(Path(path), data))]), None)[0].checksum

    moved = skeleton_data()
    moved["annotations"][3]["keypoint"][0, 5, 5, 0] += 1
    assert checksum("a.pkl", skeleton_data()) == checksum("b.pkl", skeleton_data()) != checksum("a.pkl", moved)


# ---- flags


def test_each_setting_has_a_flag_that_reaches_the_run():
    flags = "--rotation 0.1 --scale 0.3 --shortest 0.5 --test_clips 2 --repeat 3 --batch_per_process 5"
    flags += ' --momentum 0.5 --no_nesterov --backbone {"base_channels":12,"num_stages":2} --test_split train'
    call("skeleton", *QUICK, "--data", changed(lambda *_: {}), *flags.split())
    saved = load("run/latest.pth")
    train, test = (saved["spec"]["pipelines"][role] for role in ("train", "test"))
    assert [ts.option(train, name) for name in ("theta", "scale", "p_interval")] == [0.1, 0.3, [0.5, 1]]
    assert ts.option(test, "num_clips") == 2 and saved["batch_size"] == 5
    assert [saved["optimizer"]["param_groups"][0][name] for name in ("momentum", "nesterov")] == [0.5, False]
    assert saved["state_dict"]["cls_head.fc_cls.weight"].shape == (3, 12)
    assert read_json(Path("run/test.json"))["train"]["samples"] == 20


def test_pyskls_flags_are_accepted_or_refused_with_advice(capsys):
    args = ts.parse_args([configured(), *"-C j.pth --test --average-clips score --local-rank -1".split()])
    assert (args.checkpoint, args.average_clips, args.local_rank) == ("j.pth", "score", None)
    for flags, advice in {"--out a.pkl": "scores.npz", "--eval top_k": "top1", "--fuse-conv-bn": "no result"}.items():
        assert advice in refused(capsys, "skeleton", "b.py", *flags.split())
    assert "--batch_per_process" in refused(capsys, "skeleton", "--batch_per_process", 2, "--batch_size", 4)
    assert "decides that" in refused(capsys, "skeleton", "b.py", "--rotation", 0.2)


def test_the_papers_batch_for_one_gpu_is_known():
    assert ts.parse_args(["--data", "ntu.pkl"]).gpu_batch == 16 and ts.parse_args([configured()]).gpu_batch == 8


def test_numpy_numbers_in_a_config_do_not_reach_the_checkpoint():
    call("skeleton", configured("total_epochs = 2", "import numpy as np\ntotal_epochs = np.int64(1)"))
    assert load("out/b/latest.pth")["settings"]["epochs"] == 1


# ---- model files


@pytest.mark.slow
def test_dgstgcn_learns_with_the_small_recipe():
    entries = ts.generate_annotations(150)["annotations"]
    for entry in entries:
        entry["label"] %= 2
        entry["keypoint"][:, :, [7, 9], 1] -= 150 * entry["label"]  # one arm is raised
    flags = ["-n", "small", "--model", "dgstgcn", "--seed", 0, "--warmup", 5, "--batch_size", 8]
    flags += ["--total_iter", 90]
    data = save_pickle(Path("clips.pkl"), entries)
    call("skeleton", *flags, "--clip_len", 8, "--test_clips", 1, "--amp", "off", "--data", data, "--work_dir", "run")
    assert read_json(Path("run/test.json"))["val"]["top1"] >= 90
    assert type(ts.load_model("run/best.pth")).__name__ == "DGSTGCN"


def test_dgstgcn_trains_from_a_config():
    config = Path(configured("'STGCN'", "'DGSTGCN', gcn_ratio=0.125, gcn_ctr='T', gcn_ada='T'"))
    text = config.read_text().replace("mode='spatial'", "mode='random', num_filter=4, init_off=0.04, init_std=0.02")
    config.write_text(text.replace("'UniformSample'", "'UniformSampleDecode'"))
    call("skeleton", config, "--epochs", 1)
    state = weights("out/b")
    assert state["backbone.gcn.1.gcn.A"].shape == (4, 17, 17) and state["backbone.gcn.1.gcn.alpha"][0] != 0


def test_a_model_file_of_ones_own_trains_predicts_and_gets_a_new_head(capsys):
    Path("mine.py").write_text(MINE)
    call("skeleton", *QUICK, "--model", "mine.py", "--data", changed(lambda *_: {}), "--test_best")
    assert load("run/latest.pth")["spec"]["model"]["arch"] == "mine"
    answer = ts.Predictor("run/latest.pth", "cpu", model_file="mine.py")(CLIPS[20])
    assert scores(answer) == pytest.approx(dict(enumerate(np.load("run/scores.npz")["scores"][0])), abs=1e-6)
    assert "mine.py" in refused(capsys, "skeleton", "--work_dir", "run", "--test")

    flags = ["--model", "mine.py", "--checkpoint", "run/latest.pth", "--lr", 0, "--work_dir", "tuned"]
    call("skeleton", *QUICK, *flags, "--data", changed(lambda index, _: {"label": index % 5}))
    assert torch.equal(weights("tuned")["mix.weight"], weights("run")["mix.weight"])
    assert len(weights("tuned")["out.weight"]) == 5


def test_a_config_names_a_further_model_by_its_file():
    backbone = dict(type="Other", graph_cfg=dict(layout="coco", mode="binary_adj"), gcn_attention=False)
    model = dict(type="RecognizerGCN", backbone=backbone, cls_head=dict(type="GCNHead", num_classes=3))
    options = pyskl.read_model_config(model, "config", ["other"])["backbone"]
    Path("other.py").write_text("def build(**keywords):\n    return keywords\n")
    keywords = ts.build_model(options, "other.py")
    assert keywords.pop("A").shape == (1, 17, 17)
    assert keywords == dict(in_channels=3, gcn_attention=False, num_classes=3, dropout=0)


# ---- prediction


def test_the_predictor_gives_the_answers_of_the_command(best, capsys):
    clips = [{"keypoint": CLIPS[0]}, {"keypoint": 0 * CLIPS[1]}, {"keypoint": CLIPS[2][0].tolist()}, {"keypoint": []}]
    rows = predicted("--checkpoint", best, "--predict", save_pickle(Path("clips.pkl"), clips))
    output = capsys.readouterr().out
    assert f"0: {rows[0]['top'][0]['name']} (" in output and "warning: 1 shows nobody" in output
    assert [len(row["top"]) for row in rows] == [3, 0, 3, 0]

    predict = ts.Predictor(best)
    np.random.seed(5)
    for row, clip in zip(rows[::-1], clips[::-1], strict=True):
        assert scores(predict(clip)) == scores(predict(clip["keypoint"]))
        assert scores(predict(clip)) == pytest.approx(scores(row["top"]), abs=1e-6)
    assert np.random.rand() == np.random.RandomState(5).rand()  # the caller's generator is left alone
    np.testing.assert_array_equal(CLIPS[0], skeleton_data(1)["annotations"][0]["keypoint"])  # and so is the input


def test_the_predictor_takes_pyskls_weights():
    torch.save(ts.Recognizer(4, "handmp", in_channels=2, **ts.NARROW, graph="stgcn_spatial").state_dict(), "theirs.pth")
    np.save("hand.npy", np.random.default_rng(0).uniform(0, 99, (12, 21, 2)))
    (row,) = predicted("--checkpoint", "theirs.pth", "--predict", "hand.npy")
    predict = ts.Predictor("theirs.pth")
    assert predict(np.zeros((12, 21, 2))) == []
    assert scores(predict(np.load("hand.npy"))) == pytest.approx(scores(row["top"]), abs=1e-7)


def test_a_clip_without_img_shape_gets_the_size_of_the_training_set(capsys):
    data = changed(lambda *_: {"img_shape": (480, 640)})
    call("skeleton", *QUICK, "--data", data, "--normalize_2d", "fix")
    predict = ts.Predictor("run/latest.pth")
    assert predict(CLIPS[0]) == predict({"keypoint": CLIPS[0], "img_shape": (480, 640)})
    assert predict(CLIPS[0]) != predict({"keypoint": CLIPS[0], "img_shape": (1080, 1920)})
    assert "taken to be (480, 640)" in capsys.readouterr().out


def test_bad_files_and_clips_are_named_and_the_others_kept(best, capsys):
    Path("empty.npy").touch()
    mixed = [{"keypoint": x} for x in (CLIPS[0], [[1], [1, 2]], CLIPS[1][:, :, :9], CLIPS[2])]
    inputs = ["empty.npy", save_pickle(Path("mixed.pkl"), mixed), save_pickle(Path("one.pkl"), mixed[0])]
    with pytest.raises(SystemExit) as stop:
        predicted("--checkpoint", best, "--predict", *inputs)
    said = "".join(capsys.readouterr())
    assert stop.value.code and all(name in said for name in ("empty.npy", "mixed.pkl: clip 1", "mixed.pkl: clip 2"))
    assert [row["input"] for row in read_json(Path("out/predictions.json"))] == ["0", "3", "one.pkl"]


def test_an_interrupted_prediction_goes_on_where_it_was(best, monkeypatch):
    data = save_pickle(Path("clips.pkl"), [{"keypoint": x} for x in CLIPS[:6]])
    flags = ["--checkpoint", best, "--predict", data, "--test_batch_size", 20]  # two clips of ten views
    expected = predicted(*flags)
    shutil.rmtree("out")

    batches = []

    def third_one_fails(*arguments, real=ts.probabilities):
        batches.append(len(arguments[1]))
        if len(batches) == 3:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(ts, "probabilities", third_one_fails)
    with pytest.raises(SystemExit):
        predicted(*flags)
    assert predicted(*flags) == expected and batches == [2, 2, 2, 2]
