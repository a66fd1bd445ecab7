"""readers/splits.py and files.py. tests/cls drives more layouts through the script."""

from pathlib import Path

import pytest

import common
from readers import files, splits


def make(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


@pytest.mark.parametrize("suffix, types", [(".png", common.IMAGE_TYPES), (".MP4", files.VIDEO_TYPES)])
@pytest.mark.parametrize("layout", ["{split}/{name}", "{name}/{split}", "zip/v1/{split}/{name}/deeper"])
@pytest.mark.parametrize("folders", [("train", "val", "test"), ("Training", "valid_2024", "myTestSet")])
def test_splits_lie_above_or_below_the_classes(suffix, types, layout, folders):
    expected = {}
    for kind, split in zip(("train", "val", "test"), folders, strict=True):
        expected[kind] = [(f"set/{layout.format(split=split, name=name)}/1{suffix}", name) for name in ("clap", "wave")]
        make(*(path for path, _ in expected[kind]))
    assert splits.find_classes(Path("set"), types) == (["clap", "wave"], expected)


def test_a_class_may_be_named_like_a_split():
    make("set/train/1.mp4", "set/training/1.mp4", "set/bus/1.mp4")
    names, found = splits.find_classes(Path("set"), files.VIDEO_TYPES)
    assert names == ["bus", "train", "training"] == [name for _, name in found.pop("train")] and not found


def test_a_test_folder_without_labels_is_no_split():
    make("set/train/a/1.png", "set/train/b/1.png", "set/test/1.png")
    assert list(splits.find_classes(Path("set"))[1]) == ["train"]


def test_the_plain_name_wins_and_a_tie_is_refused():
    paths = [Path(name) for name in ("train", "train_old", "notes", "person_val2017.json")]
    assert splits.find_splits(paths) == {"train": paths[0], "val": paths[3]}
    with pytest.raises(common.UserError, match="val_a and val_b"):
        splits.find_splits([Path("val_a"), Path("val_b")])


def test_files_are_listed_in_natural_order_and_unread_ones_counted(capsys):
    make("set/10.png", "set/2.png", "set/.hidden.png", "set/sub/1.HEIC", "set/notes.txt")
    Path("set/sub/up").symlink_to("..")
    assert list(common.list_files(Path("set"), (".png", ".heic"))) == ["set/2.png", "set/10.png", "set/sub/1.HEIC"]
    files.log_unread(Path("set"))
    assert "1 of 3 pictures are .heic" in "".join(capsys.readouterr())
    with pytest.raises(common.UserError, match=r"\.heic"):
        files.log_unread(Path("set/sub"))


@pytest.mark.parametrize(
    ("split", "names"),
    [
        ("train", "train Training TRAIN seg_train train2017 trainset myTrainData crowdpose_trainval train_val"),
        ("val", "val Valid validation val2017 person_keypoints_val2017 minival valdata"),
        ("test", "test Testing test-dev2017 TestSet"),
        (None, "cat trainer restraint valley interval contest latest"),
    ],
)
def test_splits_however_they_are_spelt(split, names):
    assert {name: splits.split_of(name) for name in names.split()} == dict.fromkeys(names.split(), split)
