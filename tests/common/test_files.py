"""Pictures, text and folders as people really have them."""

import json
import os
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, python

import common

PICTURE = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
GREY = cv2.cvtColor(PICTURE[..., 0], cv2.COLOR_GRAY2BGR)


def reread(name, pixels):
    assert cv2.imwrite(name, pixels)
    return common.read_image(name)


@pytest.mark.parametrize(
    ("name", "stored", "expected"),
    [
        ("colour.png", PICTURE, PICTURE),
        ("grey.png", PICTURE[..., 0], GREY),
        ("opaque.png", cv2.cvtColor(PICTURE, cv2.COLOR_BGR2BGRA), PICTURE),
        ("unused_alpha.png", np.dstack([PICTURE, np.zeros((6, 8), np.uint8)]), PICTURE),
        ("deep.png", PICTURE.astype(np.uint16) * 257, PICTURE),
        ("deep.tif", PICTURE[..., 0].astype(np.uint16) * 257, GREY),
        ("dark.png", PICTURE.astype(np.uint16) // 32 * 257, PICTURE // 32),
        ("float.tif", PICTURE[..., 0].astype(np.float32) / 255, GREY),
    ],
)
def test_each_pixel_type_gives_the_same_picture(name, stored, expected):
    np.testing.assert_array_equal(reread(name, stored), expected)


@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_drawing_on_a_transparent_ground_stays_visible(ink, ground, dtype):
    drawing = np.full((6, 8, 4), ink, dtype)
    drawing[..., 3] = 0
    drawing[2, :, 3] = 255
    image = reread("drawing.png", drawing * (np.iinfo(dtype).max // 255))
    assert (image[2] == ink).all() and (image[3] == ground).all()


@pytest.mark.parametrize(
    ("name", "stored", "named"),
    [
        ("twelve.png", PICTURE.astype(np.uint16) * 16, "16-bit integer"),
        ("thermal.png", PICTURE.astype(np.uint16) + 7000, "16-bit integer"),
        ("signed.tif", PICTURE[..., 0].astype(np.int16) * 100 - 1000, "16-bit integer"),
        ("metres.tif", PICTURE[..., 0].astype(np.float32), "32-bit float"),
        ("holes.tif", np.full((6, 8), np.nan, np.float32), "32-bit float"),
    ],
)
def test_a_type_that_does_not_tell_its_scale_is_named(name, stored, named):
    with pytest.raises(common.UserError, match=f"{name}: {named} pixels .* convert"):
        reread(name, stored)


def test_an_array_is_checked_like_a_file():
    np.testing.assert_array_equal(common.as_picture(PICTURE[..., 0]), GREY)
    with pytest.raises(common.UserError, match="float64"):
        common.as_picture(PICTURE / 255)


LIMITED = """
import os, resource, common
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
for name in sorted(os.listdir("huge")):
    try:
        common.read_image("huge/" + name)
    except common.UserError as error:
        print(error)
print(common.choose_device())
"""


def test_loading_limits_pixels_of_any_format_and_survives_a_broken_torch_npu():
    small = cv2.imencode(".bmp", PICTURE)[1].tobytes()
    common.write_file(Path("huge/a.bmp"), small[:18] + struct.pack("<ii", 15000, 15000) + small[26:])
    common.write_file(Path("huge/b.ppm"), b"P6 15000 15000 255\n\0\0\0")
    common.write_file(Path("site/torch_npu/__init__.py"), b"raise ImportError('no driver')")
    common.write_file(Path("site/torch_npu-1.dist-info/METADATA"), b"Name: torch_npu\nVersion: 1\n")
    common.write_file(Path("site/torch_npu-1.dist-info/entry_points.txt"), b"[torch.backends]\nnpu = torch_npu:load\n")

    lines = python(
        "-c", LIMITED, env={"PYTHONPATH": f"{ROOT}{os.pathsep}site", "CUDA_VISIBLE_DEVICES": ""}
    ).splitlines()
    assert all("over the limit of 134,217,728 pixels" in line for line in lines[:2]), lines
    assert "torch_npu" in lines[2] and "no driver" in lines[2] and lines[3] in ("cpu", "mps:0")


def test_a_phones_video_is_read_upright():
    writer = cv2.VideoWriter("flat.mp4", cv2.VideoWriter_fourcc(*"mp4v"), 10, (64, 32))
    writer.write(np.zeros((32, 64, 3), np.uint8))
    writer.release()
    data = Path("flat.mp4").read_bytes()
    matrix = data.index(b"tkhd") + 44
    quarter_turn = struct.pack(">9i", 0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30)
    Path("turned.mp4").write_bytes(data[:matrix] + quarter_turn + data[matrix + 36 :])
    assert [frame.shape for frame in common.read_video("turned.mp4")] == [(64, 32, 3)]


@pytest.mark.parametrize("encoding", "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32".split())
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_text_in_any_unicode_encoding(encoding, end):
    Path("names.txt").write_bytes(end.join(["cat", "кошка", "", "猫 ", ""]).encode(encoding))
    assert common.read_lines("names.txt") == ["cat", "кошка", "猫"]


@pytest.mark.parametrize(("text", "encoding"), [("猫和狗", "gbk"), ("кошка", "cp1251"), ("café", "cp1252")])
def test_other_encodings_are_not_guessed(text, encoding):
    Path("names.txt").write_bytes(text.encode(encoding))
    with pytest.raises(common.UserError, match="names.txt.*save it as UTF-8"):
        common.read_text("names.txt")


@pytest.mark.parametrize(("text", "named"), [("[" * 10**6, "nested too deeply"), ('{"a": ', "not valid JSON")], ids=len)
def test_bad_json_is_named(text, named):
    Path("a.json").write_text(text)
    with pytest.raises(common.UserError, match=f"a.json: {named}"):
        common.read_json("a.json")


@given(st.lists(st.dictionaries(st.text(), st.integers() | st.text(), max_size=3), max_size=4))
def test_a_streamed_list_reads_back(rows):
    assert common.write_json_list(Path("rows.json"), iter(rows)) == len(rows)
    assert json.loads(Path("rows.json").read_text()) == rows


def test_links_that_loop_list_a_picture_once_and_a_dangling_one_is_named():
    common.write_image(Path("set/cat/1.png"), PICTURE)
    common.write_image(Path("elsewhere/2.png"), PICTURE)
    os.symlink(".", "set/cat/again")
    os.symlink("..", "set/cat/up")
    os.symlink("../../elsewhere", "set/cat/more")
    assert list(common.list_images(Path("set/cat"))) == ["set/cat/1.png", "set/cat/more/2.png"]

    os.symlink("unmounted", "set/dog")
    with pytest.raises(common.UserError, match="set/dog is a link to unmounted"):
        list(common.list_images(Path("set")))


def test_folders_nested_past_the_limit_are_refused():
    Path(*["a"] * 110).mkdir(parents=True)
    with pytest.raises(common.UserError, match="limit of 100"):
        list(common.list_images(Path("a")))


def test_pictures_in_formats_that_are_not_read_are_counted(capsys):
    for name in ("1.gif", "2.HEIC", "notes.txt"):
        common.write_file(Path("set", name), b"")
    common.log_ignored(Path("set"), 8)
    assert "2 of 10 pictures are .gif, .heic" in capsys.readouterr().out
    with pytest.raises(common.UserError, match="2 of 3"):
        common.log_ignored(Path("set"), 1)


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
    assert {name: common.split_of(name) for name in names.split()} == dict.fromkeys(names.split(), split)
