"""train_skeleton.py on PYSKL's configs, on awkward pickles, and with its tools."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import GOLDEN, ROOT, call, load, metrics, python, read_json, real_data, refused, save_pickle, skeleton_data

import common
import train_skeleton as ts
from tools import convert_ntu, fuse_scores

QUICK = ["-n", "demo", "--total_iter", 2, "--clip_len", 8, "--seed", 0, "--work_dir", "run"]
FORMAT = {"type": "FormatGCNInput"}
CONFIG = """
graph = dict(layout='coco', mode='spatial')
model = dict(
    type='RecognizerGCN',
    backbone=dict(type='STGCN', graph_cfg=graph, base_channels=12, num_stages=2),
    cls_head=dict(type='GCNHead', num_classes=3, in_channels=12))
def part(split, views):
    steps = [
        dict(type='PreNormalize2D'),
        dict(type='GenSkeFeat', dataset='coco', feats=['b']),
        dict(type='UniformSample', clip_len=8, num_clips=views),
        dict(type='PoseDecode'),
        dict(type='FormatGCNInput', num_person=2)]
    return dict(type='PoseDataset', ann_file='clips.pkl', pipeline=steps, split=split, memcached=True)
data = dict(
    videos_per_gpu=8, workers_per_gpu=0,
    train=dict(type='RepeatDataset', times=2, dataset=part('train', 1)), val=part('val', 1), test=part('val', 3))
optimizer = dict(type='SGD', lr=0.1, momentum=0.9, weight_decay=0.0005, nesterov=True)
lr_config = dict(policy='CosineAnnealing', min_lr=0, by_epoch=False)
total_epochs = 2
checkpoint_config = dict(interval=1)
work_dir = './out/b'
"""


def configured(old="", new="", more=""):
    save_pickle(Path("clips.pkl"), skeleton_data())
    Path("b.py").write_text(CONFIG.replace(old, new) + more)
    return "b.py"


def changed(change, **top):
    """A pickle in which `change(index, annotation)` has given each annotation new fields."""
    data = skeleton_data()
    for index, entry in enumerate(data["annotations"]):
        entry |= change(index, entry)
    return save_pickle(Path("clips.pkl"), data | top)


def test_pyskls_own_command(capsys):
    flags = "--validate --test-last --test-best --seed 0 --deterministic --launcher pytorch"
    call("skeleton", configured(), *flags.split())
    output, results = capsys.readouterr().out, read_json(Path("out/b/test.json"))
    assert "--lr 0.0125" in output and "memcached is not needed" in output and "3 views" in output
    assert [figures["weights"] for figures in results.values()] == ["latest.pth", "best.pth"]
    assert load("out/b/epoch_1.pth")["step"] == 5  # 20 clips twice, 8 at a time
    call("skeleton", "b.py", "--data", Path("clips.pkl").rename("moved.pkl"), "--test")
    (moved,) = Path("out/b").glob("*/test.json")  # a test on another file leaves the run's own figures alone
    assert read_json(moved)["val"] | {"weights": "best.pth"} == results["val_best"]


def test_load_from_resume_from_and_auto_resume(capsys):
    call("skeleton", configured())
    ours = load("out/b/epoch_1.pth")
    theirs = {"meta": {"epoch": 1, "iter": 5}, "state_dict": ours["state_dict"], "optimizer": ours["optimizer"]}
    torch.save(theirs, "epoch_1.pth")
    call("skeleton", configured(more="load_from = 'epoch_1.pth'"), "--work_dir", "loaded")
    assert "from epoch_1.pth" in capsys.readouterr().out
    assert [row["step"] for row in metrics(Path("loaded"))[:2]] == [0, 1]
    call("skeleton", configured(more="resume_from = 'epoch_1.pth'"), "--work_dir", "resumed")
    assert "step 5, with the optimiser" in capsys.readouterr().out
    assert metrics(Path("resumed"))[0]["lr"] == pytest.approx(0.05)
    call("skeleton", configured(more="auto_resume = False"))
    assert Path("out/b.old1/latest.pth").exists()


def test_a_stored_run_of_format_1_opens_and_goes_on(capsys):
    shutil.copytree(GOLDEN / "format1", "out/b")
    call("skeleton", configured())
    assert "resuming from step 5, with the optimiser" in capsys.readouterr().out
    assert [row["step"] for row in metrics(Path("out/b")) if row["split"] == "train"] == list(range(1, 11))
    assert ts.load_model(str(GOLDEN / "format1/latest.pth"))(torch.ones(1, 2, 8, 17, 3)).shape == (1, 3)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        *(("'STGCN'", repr(name), name) for name in ("ResNet3dSlowOnly", "SGN")),
        ("'STGCN'", "'MSG3D'", "num_stages"),
        ("'PoseDecode'", "'MMDecode'", "MMDecode reads RGB video"),
        ("'PoseDecode'", "'Flip'", "Flip"),
        ("num_stages=2", "gcn_conv_pos='post'", "gcn_conv_pos"),
        ("memcached=True", "class_prob=[1, 0.3, 1]", "class_prob"),
        ("memcached=True", "valid_ratio=0.5", "valid_ratio"),
        ("'SGD'", "'Adam'", "Adam"),
        ("min_lr=0", "min_lr=0, warmup='linear'", "warmup"),
        ("total_epochs = 2", "fp16 = dict(loss_scale=512)", "fp16"),
        ("total_epochs = 2", "", "total_epochs"),
        ("total_epochs = 2", "total_epochs = (", "b.py"),
        ("'coco'", "'nturgb+d'", "--layout"),
        ("num_classes=3", "num_classes=2", "num_classes"),
        ("'STGCN'", "'DGSTGCN'", "mode='spatial'"),
        ("dataset='coco'", "dataset='openpose'", "bones of openpose"),
        ("'coco'", "'mine'", "--edges"),
        ("num_stages=2", "data_bn_type='MVC', num_person=1", "num_person=2"),
        ("clip_len=8, ", "", "needs clip_len"),
        ("lr=0.1", "lr='0.1'", "lr='0.1'"),
        ("'PreNormalize2D'", "'PreNormalize3D'", "--dims 2"),
        # past the limits
        ("num_classes=3", "num_classes=10**9", "100,000"),
        ("clip_len=8", "clip_len=10**9", "10,000"),
        ("num_clips=views", "num_clips=10**8", "limit"),
        ("num_stages=2", "num_stages=10**9", "num_stages"),
        ("times=2", "times=10**12", "times"),
        pytest.param("times=2", "times=" + "[" * 5000 + "]" * 5000, "b.py", id="nested"),
        ("graph = dict(", "x = 1\nfor _ in range(5000): x = [x, x]\ngraph = dict(max_hop=x, ", "max_hop=[["),
    ],
)
def test_what_a_config_cannot_have_is_named(old, new, named, capsys):
    assert named in refused(capsys, "skeleton", configured(old, new))


def test_awkward_clips_train_and_score_in_2d_and_3d(capsys):
    for channels in (2, 3):

        def awkward(index, entry, channels=channels):
            x = np.concatenate([entry["keypoint"]] * 2, -1)[..., :channels]
            late, unseen = x.copy(), x.copy()
            late[:, 0], unseen[0, 3:9, 5] = 0, np.nan
            kinds = [late, unseen, 0 * x, x[:0], x[:, :1], np.concatenate([x] * 4), x[0], x.astype(np.float16)]
            return {"keypoint": kinds[index % 8], "img_shape": None, "keypoint_score": None}

        call("skeleton", *QUICK, "--data", changed(awkward), "--fresh")
        output = capsys.readouterr().out
        assert "--num_person 2 in 3 clips" in output and "7 of 27 clips, such as 2, show nobody" in output
        assert np.isfinite(np.load("run/scores.npz")["scores"]).all()


def test_an_unseen_joint_is_a_zero_one():
    entry, zeroed = ({"id": "a", "keypoint": np.ones((1, 4, 17, 2))} for _ in range(2))
    entry["keypoint"][0, 1, 3, 0], zeroed["keypoint"][0, 1, 3] = np.nan, 0
    spec = {"model": {"layout": "coco", "in_channels": 3}, "dims": 2, "pipelines": {"test": []}}
    np.testing.assert_equal(ts.prepare_clip(entry, spec, ""), ts.prepare_clip(zeroed, spec, ""))


def test_a_bare_list_is_split_and_lost_ids_and_labels_from_1_are_told(capsys):
    call("skeleton", *QUICK, "--data", save_pickle(Path("bare.pkl"), skeleton_data()["annotations"]))
    assert "22 clips in train, 5 clips in val; 3 classes, layout coco" in capsys.readouterr().out
    split = {"xsub_train": [*map(str, range(20)), "ghost"], "xsub_val": ["25", "26"]}
    call("skeleton", *QUICK, "--fresh", "--data", changed(lambda _, e: {"label": e["label"] + 1}, split=split))
    assert "such as ghost" in (output := capsys.readouterr().out) and "labels start at 1" in output
    config = configured()
    changed(lambda _, entry: {"label": entry["label"] + 1})
    assert "subtract 1" in refused(capsys, "skeleton", config)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda i, e: {"label": 0}, "single class"),
        (lambda i, e: {"label": "wave"}, "'wave'"),
        (lambda i, e: {"keypoint": e["keypoint"][:, :, :13]}, "--edges"),
        (lambda i, e: {"keypoint": e["keypoint"][:, :, : 17 - (i == 5)]}, "clip 5"),
        (lambda i, e: {"keypoint": e["keypoint"][0, 0]}, "(M, T, V, 2 or 3)"),
        (lambda i, e: {"keypoint": [e["keypoint"][0], e["keypoint"][0, 1:]]}, "clip 0: 'keypoint' is missing, ragged"),
        (lambda i, e: {"keypoint": np.array([e["keypoint"][0], None], object)}, "ragged"),
        (lambda i, e: {"keypoint_score": [[1, 1], [1]]}, "'keypoint_score' is missing, ragged"),
        (lambda i, e: {"keypoint_score": np.ones(e["keypoint"].shape[2::-1])}, "keypoint_score must be (1, "),
        (lambda i, e: {"keypoint_score": np.zeros(e["keypoint"].shape[:3])}, "score of about 0"),
        (lambda i, e: {"keypoint": e["keypoint"] * np.nan}, "NaN"),
        (lambda i, e: {"keypoint": np.full((1, 2, 5000, 2), i + 1)}, "limit is 1000 joints"),
        (lambda i, e: {"img_shape": (0, 0)}, "img_shape [0, 0]"),
        (lambda i, e: {"label": int(i >= 20)}, "single class in train"),
        (lambda i, e: {"label": i * 10**9}, "100,000 classes"),
        (lambda i, e: {"label": float("nan")}, "label nan"),
        (lambda i, e: {"keypoint": e["keypoint"] + (900, 0), "img_shape": (1280, 720)}, "(height, width)"),
    ],
)
def test_bad_annotations_stop_before_training(change, named, capsys):
    assert named in refused(capsys, "skeleton", "--data", changed(change))


def test_own_edges_and_predictions_from_a_pickle_or_an_array():
    data = changed(lambda _, entry: {"keypoint": entry["keypoint"][:, :, 5:9]})
    Path("labels.txt").write_bytes("\ufeffsit\r\nwave\r\nwalk\r\n".encode())
    call("skeleton", *QUICK, "--data", data, "--edges", "0-1,0-2,1-3")
    clips = [entry["keypoint"] for entry in pickle.loads(data.read_bytes())["annotations"][-7:]]
    np.save("one.npy", clips[0][0])
    unlabelled = save_pickle(Path("new.pkl"), [{"keypoint": clip} for clip in clips])
    call("skeleton", "--checkpoint", "run/latest.pth", "--predict", unlabelled, "one.npy", "--work_dir", "out")
    found, scores = read_json(Path("out/predictions.json")), np.load("run/scores.npz")["scores"]
    assert found[-1]["input"] == "one.npy"
    for entry, row in zip(found, [*scores, scores[0]], strict=True):
        assert [top["score"] for top in entry["top"]] == pytest.approx(sorted(row, reverse=True), abs=1e-5)
        assert entry["top"][0]["name"] == ["sit", "wave", "walk"][row.argmax()]


def test_a_pyskl_checkpoint_predicts_with_no_config(capsys):
    model = ts.Recognizer(5, **ts.MODELS["ctrgcn"], **ts.NARROW)
    torch.nn.init.normal_(model.cls_head.fc_cls.weight)
    torch.save({"meta": {}, "state_dict": model.state_dict()}, "theirs.pth")
    np.save("clip.npy", np.random.default_rng(0).normal(size=(1, 20, 25, 3)))
    call("skeleton", "--checkpoint", "theirs.pth", "--predict", "clip.npy", "--clip_len", 8, "--work_dir", "out")

    clip = {"x": np.load("clip.npy").astype(np.float32), "dims": 3, "label": 0}
    steps = [{"type": "PreNormalize3D"}, {"type": "UniformSample", "clip_len": 8, "num_clips": 10}, FORMAT]
    views = ts.make_sample(clip, steps, test=True)["clips"]
    expected = model.eval()(torch.from_numpy(views)).softmax(1).mean(0).tolist()
    found = {top["label"]: top["score"] for top in read_json(Path("out/predictions.json"))[0]["top"]}
    assert found == pytest.approx(dict(enumerate(expected)), abs=1e-5) and np.ptp(expected) > 0.01
    assert "--feats j and --clip_len 8 are assumed" in capsys.readouterr().out


def test_fusion_aligns_clips_by_id(capsys):
    np.savez("j.npz", ids=["a", "b"], labels=[0, 1], scores=[[0.7, 0.3], [0.6, 0.4]])
    np.savez("b.npz", ids=["b", "a"], labels=[1, 0], scores=[[0.35, 0.65], [0.5, 0.5]])
    np.savez("c.npz", ids=["b", "c"], labels=[1, 0], scores=[[0.35, 0.65], [0.5, 0.5]])
    for weights, top1 in {"1 1": 100, "2 1": 50}.items():
        fuse_scores.main(["j.npz", "b.npz", "--weights", *weights.split()])
        assert json.loads(capsys.readouterr().out)["top1"] == top1
    with pytest.raises(SystemExit):
        fuse_scores.main(["j.npz", "c.npz"])
    assert "c.npz scored other clips" in capsys.readouterr().err


def test_fusion_tells_clips_with_one_id_apart(capsys):
    np.savez("j.npz", ids=["a", "a"], labels=[0, 1], scores=[[0.9, 0.1], [0.6, 0.4]])
    np.savez("b.npz", ids=["a", "a"], labels=[1, 0], scores=[[0.1, 0.9], [0.4, 0.6]])
    fuse_scores.main(["j.npz", "b.npz"])
    assert json.loads(capsys.readouterr().out)["top1"] == 100


def test_the_converter_refuses_a_clip_that_is_there_twice(capsys):
    for folder, suffix in (("ntu/60", "skeleton"), ("ntu/120", "SKELETON")):
        Path(folder).mkdir(parents=True)
        Path(folder, f"S001C001P001R001A001.{suffix}").write_text("0\n")
    with pytest.raises(SystemExit):
        convert_ntu.main(["ntu", "ntu.pkl"])
    assert "the same clip" in capsys.readouterr().err


def test_raw_ntu_files_convert_as_in_pyskl():
    folder = real_data("skeleton/ntu_raw")
    Path("ntu.pkl").write_text("somebody's")
    convert_ntu.main([str(folder), "ntu.pkl"])
    found, expected = (common.read_pickle(path)["annotations"] for path in ("ntu.pkl", folder / "expected.pkl"))
    np.testing.assert_equal(found, sorted(expected, key=lambda entry: entry["frame_dir"]))
    assert Path("ntu.pkl.old1").read_text() == "somebody's"


SHARING = """
import gc, re, numpy as np, torch, common
class Reader:
    def __len__(self):
        return 2
    def __getitem__(self, _):
        sum(len(item["x"]) for item in items)
        return int(re.search(r"Private_Dirty: *(\\d+)", open("/proc/self/smaps_rollup").read())[1])
items = common.Packed({"x": np.ones(500, np.float32)} for _ in range(100_000))
gc.freeze()  # a full collection in a worker would copy the imported modules, whatever holds the clips
print(max(torch.utils.data.DataLoader(Reader(), None, num_workers=2, multiprocessing_context="fork")))
"""


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/smaps_rollup").exists(), reason="reads memory as Linux reports it")
def test_a_worker_that_reads_200_mb_of_clips_copies_none():
    assert int(python("-c", SHARING, env={"PYTHONPATH": str(ROOT)}).split()[-1]) < 40_000
