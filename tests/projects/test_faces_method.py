"""CenterFace's model, targets, loss, decoding and AP against the originals' outputs, and other people's weights."""

import json
from argparse import Namespace

import cv2
import numpy as np
import onnx
import pytest
import torch
from golden.fill import fill
from hypothesis import given
from hypothesis import strategies as st
from support import GOLDEN, real_data, with_golden_weights

import common
import train_pose
from compat import centerface
from projects import train_faces, wider
from readers.faces import SKELETON

ARGS = train_faces.parse_args(["-n", "wider", "--input_res", "128"])
WHOLE = {"zoom": None, "makers_heads": False}
POINTS = [column for column in range(6, 21) if column % 3 != 2]  # of a detection row, less the confidences


def golden(name):
    return np.load(GOLDEN / f"face/{name}.npz")


def record_of(faces):
    """A picture with these faces. Another has one more, as a list must."""
    annotations = [face | {"image_id": 0} for face in faces] + [{"image_id": 1, "bbox": [0, 0, 9, 9]}]
    return wider.as_records({"images": [{"id": 0}, {"id": 1}], "annotations": annotations}, "list")[0]


def as_theirs(rows):
    """Detection rows as x1, y1, x2, y2, score, 5 x (x, y)."""
    return np.concatenate([rows[..., :2], rows[..., :2] + rows[..., 2:4], rows[..., 4:5], rows[..., POINTS]], -1)


# ---------------------------------------------------------------- model, targets and loss


def test_the_model_has_the_ports_names_order_and_outputs():
    expected = golden("mobilev2_10")
    model = with_golden_weights(train_faces.CenterFace(), expected)
    assert [name for name, _ in model.named_parameters()] == list(expected["parameter_order"])
    with torch.no_grad():
        maps = model(torch.from_numpy(expected["input"]))
    for name in train_faces.HEADS:
        np.testing.assert_allclose(maps[name], expected[f"output_{name}"], atol=5e-4)


def golden_batch():
    expected = golden("loss")
    samples = []
    for number, record in enumerate(wider.as_records(json.loads(str(expected["coco_json"])), "golden")):
        pixels, matrix = train_faces.test_input(expected[f"image_{number}"], WHOLE, ARGS)
        targets = train_pose.make_targets(record, matrix, (128, 128), [1], 32)
        samples.append(train_faces.as_face_targets(targets, record) | {"image": pixels})
    return torch.utils.data.default_collate(samples), expected


def test_input_and_targets_are_the_ports():
    batch, expected = golden_batch()
    np.testing.assert_allclose(
        train_pose.normalise(common.to_images(batch["image"], "cpu")), expected["input"], atol=0.02
    )
    np.testing.assert_allclose(batch["hm"], expected["target_hm"], atol=1e-6)
    np.testing.assert_array_equal(batch["ind"], expected["target_ind"])
    assert not batch["ignore"].any()

    faces = expected["target_reg_mask"] > 0
    points = expected["target_hps_mask"] > 0
    np.testing.assert_array_equal(batch["reg_mask"], faces)
    np.testing.assert_array_equal(batch["hp_mask"].repeat_interleave(2, 2), points)
    np.testing.assert_allclose(batch["wh"], expected["target_wh"], atol=1e-5)
    np.testing.assert_allclose(batch["reg"][faces], expected["target_hm_offset"][faces], atol=1e-5)
    np.testing.assert_allclose(batch["hps"].flatten(2)[points], expected["target_landmarks"][points], atol=1e-5)


@pytest.mark.parametrize("prefix", ["", "empty_"])
def test_the_loss_is_the_ports(prefix):
    batch, expected = golden_batch()
    if prefix:
        batch = {name: torch.zeros_like(value) for name, value in batch.items()}
    maps = {name: torch.from_numpy(expected[f"head_{name}"]) for name in train_faces.HEADS}
    loss, terms = train_faces.compute_loss(maps, batch, ARGS)
    for name, value in (terms | {"loss": loss}).items():
        assert float(value) == pytest.approx(float(expected[prefix + name]), rel=1e-4), name


def test_a_sure_mistake_has_a_finite_loss_and_plain_l1_works():
    batch, _ = golden_batch()
    maps = {name: torch.full((2, channels, 32, 32), 30.0) for name, channels in train_faces.HEADS.items()}
    loss, terms = train_faces.compute_loss(maps, batch, Namespace(**vars(ARGS) | {"reg_loss": "l1"}))
    assert loss.isfinite()
    assert float(terms["wh_loss"]) == pytest.approx(30 - float(batch["wh"][batch["reg_mask"]].mean()), rel=1e-4)


def test_a_perfect_network_finds_all_of_a_crowd_in_every_augmentation():
    """Forty faces, past the port's 32, each with a bright left eye. The same seed gives the same sample again."""
    corners = [(10 + 22 * column, 10 + 30 * row) for column in range(8) for row in range(5)]
    layout = np.array([[3, 4], [11, 4], [7, 9], [4, 14], [10, 14]])
    image = np.zeros((170, 200, 3), np.uint8)
    faces = []
    for corner in corners:
        cv2.circle(image, (layout[0] + corner).tolist(), 3, (255, 255, 255), -1)
        faces.append({"bbox": [*corner, 14, 18], "keypoints": np.c_[layout + corner, [1] * 5].flatten().tolist()})
    record = record_of(faces) | {"pixels": image}

    most = 0
    for flip, bright in ((0, 0), (1, 1)):  # in a mirror, the bright eye is on the right
        args = Namespace(**vars(ARGS) | {"input_res": 256, "flip": flip})
        dataset = train_faces.Faces([record], SKELETON | {"zoom": None}, args, train=True)
        for seed in range(6):
            common.seed_everything(seed, 0)
            sample = dataset[0]
            common.seed_everything(seed, 0)
            np.testing.assert_equal(dataset[0], sample)
            learnt = sample["reg_mask"]
            maps = {"hm": torch.from_numpy(sample["hm"])[None]}
            for head, target in {"wh": "wh", "hm_offset": "reg", "landmarks": "hps"}.items():
                maps[head] = torch.zeros(1, train_faces.HEADS[head], 64, 64)
                values = torch.from_numpy(sample[target][learnt]).flatten(1)
                maps[head].flatten(2)[0, :, sample["ind"][learnt]] = values.T

            rows = train_faces.decode(maps, learnt.sum())[0].numpy()
            eyes = 4 * rows[:, POINTS].reshape(-1, 5, 2)[:, :2]
            eyes = eyes[((eyes > 2) & (eyes < 253)).all((1, 2))].round().astype(int)
            assert (rows[:, 4] == 1).all() and (eyes[:, 0, 0] < eyes[:, 1, 0]).all()
            assert (sample["image"][eyes[:, bright, 1], eyes[:, bright, 0]] == 255).all()
            most = max(most, len(eyes))
    assert most > 32


# ---------------------------------------------------------------- decoding


def golden_maps():
    expected = golden("decode")
    maps = {name: torch.from_numpy(expected[name]) for name in train_faces.HEADS}
    return maps | {"hm": maps["hm"].sigmoid()}, expected


def test_decoding_is_the_ports_without_its_shift_of_the_points():
    maps, expected = golden_maps()
    rows = train_faces.decode(maps, 20).numpy()
    shifts = (rows[..., :2] + rows[..., 2:4] / 2) - train_pose.best_peaks(maps["hm"], 20, 1)[3][:, 0].numpy()
    assert abs(shifts).mean() > 0.2
    rows[..., POINTS] += np.tile(shifts, 5)
    np.testing.assert_allclose(as_theirs(rows), expected["dets"][..., :15], atol=1e-4)

    picture = np.zeros((*expected["fix_res_image_hw"], 3), np.uint8)
    _, matrix = train_faces.test_input(picture, WHOLE, Namespace(**vars(ARGS) | {"input_h": 96}))
    found = as_theirs(train_pose.to_picture(torch.tensor(rows[0]), matrix, [1]))
    np.testing.assert_allclose(found, expected["fix_res_dets"], atol=0.02)


def test_the_release_is_decoded_as_by_its_makers():
    maps, expected = golden_maps()
    maps["wh"] += 1.5
    pixels, matrix = centerface.stretch(np.zeros((*expected["released_image_hw"], 3), np.uint8))
    rows = centerface.decode(maps, 0, 1000)
    found = as_theirs(train_pose.to_picture(rows[rows[:, 4] > 0.3], matrix, [1]))
    assert pixels.shape == (96, 128, 3)
    np.testing.assert_allclose(found, expected["released_dets"], atol=0.02)

    assert centerface.decode({name: 0 * value for name, value in maps.items()}, 0, 1000).shape == (0, 21)


def test_the_flip_test_averages_with_the_mirror_image():
    def model(images):  # sees only what lies to a cell's left
        heat = images[:, :1].roll(1, 3)
        return {"hm": heat, "wh": heat.repeat(1, 2, 1, 1), "landmarks": heat}

    images = torch.tensor([0.0, 0, 8, 0, 0]).expand(1, 3, 1, 5)
    maps = train_faces.find_maps(model, images, flip_test=True)
    assert maps["wh"][0, 0, 0].tolist() == [0, 4, 0, 4, 0] and maps["landmarks"].flatten().tolist() == [0, 0, 0, 8, 0]
    assert maps["hm"].flatten().tolist() == pytest.approx([0.5, 0.75, 0.5, 0.75, 0.5], abs=1e-3)


# ---------------------------------------------------------------- AP


@pytest.mark.parametrize("threshold", ["0.5", "0.4"])
def test_ap_is_the_benchmarks(threshold):
    expected = json.loads((GOLDEN / "face/wider_ap.json").read_text())
    records, detections = [], []
    for image in expected["images"]:
        levels = [np.isin(np.arange(len(image["boxes"])), image[level]) for level in wider.HEIGHTS]
        records.append({"boxes": np.reshape(image["boxes"], (-1, 4)), "levels": np.column_stack(levels)})
        detections.append(np.reshape(image["detections"], (-1, 5)))
    figures = wider.average_precision(records, detections, float(threshold))
    assert figures == pytest.approx({level: 100 * value for level, value in expected["ap"][threshold].items()})


@given(st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=1, max_size=5))
def test_with_exact_boxes_ap_is_the_share_of_faces_found(pictures):
    records, detections = [], []
    for count, found in pictures:
        boxes = np.array([[50.0 * face, 0, 30, 35] for face in range(count)]).reshape(-1, 4)
        records.append(record_of({"bbox": box} for box in boxes.tolist()))
        detections.append(np.c_[boxes, np.full(count, 0.7)][: count if found else 0])

    faces = sum(count for count, _ in pictures)
    share = pytest.approx(100 * sum(map(len, detections)) / faces) if faces else None
    assert wider.average_precision(records, detections, 0.5) == {"easy": None, "medium": share, "hard": share}


def test_a_detection_in_a_picture_without_faces_is_false():
    records = [record_of([]), record_of([{"bbox": [0, 0, 60, 60]}])]
    detections = [np.array([[0, 0, 60, 60, score]]) for score in (0.9, 0.8)]
    assert wider.average_precision(records, detections, 0.5)["easy"] == 50


# ---------------------------------------------------------------- other people's weights


def released_keys():
    return dict(line.split("\t") for line in (GOLDEN / "face/released_keys.tsv").read_text().splitlines())


def write_release(path):
    """A file with the release's tensors, names and order of nodes, but generated values."""
    state = fill(train_faces.CenterFace(head_conv=24, released=True).state_dict())
    keys = released_keys()
    nodes = []
    for theirs, ours in keys.items():
        if state[ours].dim() == 4:
            nodes.append(onnx.helper.make_node("ConvTranspose" if ".up." in ours else "Conv", ["x", theirs], [ours]))
        elif theirs.endswith("bn.weight"):
            nodes.append(onnx.helper.make_node("BatchNormalization", [*nodes[-1].output, theirs], [ours], epsilon=1e-3))
        else:
            nodes[-1].input.append(theirs)

    tensors = [onnx.numpy_helper.from_array(state[ours].numpy(), theirs) for theirs, ours in keys.items()]
    outputs = [onnx.helper.make_empty_tensor_value_info(node.output[0]) for node in nodes[-4:]]
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph(nodes, "release", [], outputs, tensors)), path)
    return state


def test_each_tensor_of_the_release_lands_in_its_place():
    state = write_release("release.onnx")
    model = train_faces.load_model("release.onnx")
    loaded = model.state_dict()
    for name in released_keys().values():
        torch.testing.assert_close(loaded[name], state[name])

    for name in ("base.feature_2.0.conv.3", "dla_up.conv.1", "dla_up.conv_last.1"):  # folded: they only add a bias
        norm = model.get_submodule(name)
        x = torch.randn(1, norm.num_features, 2, 2)
        torch.testing.assert_close(norm(x), x + norm.bias[:, None, None], rtol=0, atol=1e-6)


@pytest.mark.slow
def test_the_released_model_gives_opencvs_outputs():
    path = real_data("face/models/centerface_bnmerged.onnx")
    picture = cv2.imread(str(real_data("face/models/000388.jpg")))[300:396, 300:428]
    network = cv2.dnn.readNetFromONNX(str(path))
    network.setInput(cv2.dnn.blobFromImage(picture, swapRB=True))

    images = train_pose.normalise(common.to_images(torch.from_numpy(picture.copy())[None], "cpu"))
    with torch.no_grad():
        maps = train_faces.find_maps(train_faces.load_model(path), images, flip_test=False)
    for found, expected in zip(maps.values(), network.forward(["537", "538", "539", "540"]), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_torchvisions_trunk_is_copied_by_position_and_turned_to_bgr():
    trunk = train_faces.CenterFace().base
    layers = [layer for part in trunk.values() for layer in part] + [torch.nn.Conv2d(320, 8, 1)]
    theirs = torch.nn.ModuleDict({"features": torch.nn.Sequential(*layers), "classifier": torch.nn.Linear(8, 8)})
    checkpoint = {"state_dict": theirs.state_dict(), "ours": False, "source": "imagenet.pth"}

    expected = {f"base.{name}": value for name, value in trunk.state_dict().items()}
    expected["base.feature_1.0.0.weight"] = expected["base.feature_1.0.0.weight"][:, [2, 1, 0]]
    checkpoint = train_faces.read_checkpoint(checkpoint)
    assert checkpoint["spec"]["model"] == {"arch": "mobilev2_10"}
    torch.testing.assert_close(checkpoint["state_dict"], expected, rtol=0, atol=0)
