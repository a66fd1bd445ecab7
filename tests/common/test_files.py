"""Pictures, text and folders as people really have them."""

import os
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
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


def test_half_a_jpeg_is_refused_although_its_thumbnail_is_whole():
    photo = cv2.imencode(".jpg", cv2.resize(PICTURE, (200, 200)))[1].tobytes()
    thumbnail = cv2.imencode(".jpg", PICTURE)[1].tobytes()
    whole = photo[:2] + b"\xff\xe1" + struct.pack(">H", len(thumbnail) + 2) + thumbnail + photo[2:]
    Path("whole.jpg").write_bytes(whole + b"a phone's trailer")
    Path("half.jpg").write_bytes(whole[: -len(photo) // 2])
    assert common.read_image("whole.jpg").shape == (200, 200, 3)
    with pytest.raises(common.UserError, match="half.jpg: truncated"):
        common.read_image("half.jpg")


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

    env = {"PYTHONPATH": f"{ROOT}{os.pathsep}site", "CUDA_VISIBLE_DEVICES": ""}
    lines = python("-c", LIMITED, env=env).splitlines()
    assert all("over the limit of 134,217,728 pixels" in line for line in lines[:2]), lines
    assert "torch_npu" in lines[2] and "no driver" in lines[2] and lines[-1] in ("cpu", "mps:0")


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
