"""train_pose.py's models, targets, losses and decoding against CenterNet's outputs."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import GOLDEN, assert_same_gradients, with_golden_weights

import train_pose as tp
from readers import keypoints, sides

HEADS = ["hm", "wh", "hps", "reg", "hm_hp", "hp_offset"]
LOSS, DECODE = np.load(GOLDEN / "pose/loss.npz"), np.load(GOLDEN / "pose/decode.npz")
ARGS = tp.parse_args(["multi_pose", "--input_res", "128", "--metric", "loss"])


@pytest.mark.parametrize("arch", ["res_18", "resdcn_18", "dla_34"])
def test_models_load_from_a_bare_checkpoint(arch):
    golden = np.load(GOLDEN / f"pose/{arch}.npz")
    state = with_golden_weights(tp.CenterNet(arch), golden).state_dict()
    torch.save({"epoch": 3, "state_dict": {f"module.{name}": value for name, value in state.items()}}, "model.pth")
    model = tp.load_model("model.pth").to(memory_format=torch.channels_last)
    assert [name for name, _ in model.named_parameters()] == list(golden["parameter_order"])
    for name, found in model(torch.from_numpy(golden["input"])).items():
        np.testing.assert_allclose(found.detach(), golden[f"output_{name}"], atol=1e-4)


@pytest.mark.parametrize(
    "options", [dict(arch="res_50", head_conv=0, joints=5), dict(arch="resdcn_34", head_conv=32, joints=2)]
)
def test_architecture_is_read_from_the_shapes(options):
    with torch.device("meta"):
        state = tp.CenterNet(**options).state_dict()
    assert tp.read_checkpoint({"state_dict": state, "source": "file", "ours": False})["spec"]["model"] == options | {
        "classes": 1
    }


def golden_samples():
    Path("coco.json").write_text(json.dumps({"categories": [{"id": 1}]} | json.loads(str(LOSS["coco_json"]))))
    records, skeleton = keypoints.read_labels(Path("coco.json"), None, tp.read_coco)
    records = [record | {"pixels": LOSS[f"image_{i}"]} for i, record in enumerate(records)]
    dataset = tp.Poses(records, skeleton | {"zoom": None, "mirror": [], "multiple": 32}, ARGS, train=False)
    return torch.utils.data.default_collate([dataset[0], dataset[1]])


def test_input_and_targets():
    batch = golden_samples()
    with tp.common.Run(tp.parse_args(["--test"]), needs_weights=False) as run:
        assert (tp.normalise(run.images(batch["image"])) - torch.from_numpy(LOSS["input"])).abs().mean() < 0.01
    slots = batch["ind"].shape[1]
    golden = {
        name: LOSS[f"target_{name}"].reshape(2, 32, *batch[name].shape[2:])[:, :slots]
        for name in ("ind", "wh", "reg", "hps", "hp_ind", "hp_offset", "reg_mask", "hp_mask")
    }
    for mask, names in {"reg_mask": ["ind", "wh", "reg"], "hp_mask": ["hps", "hp_ind", "hp_offset"]}.items():
        np.testing.assert_array_equal(batch[mask], golden[mask])
        for name in names:
            np.testing.assert_allclose(batch[name][batch[mask]], golden[name][batch[mask]], atol=1e-4)
    np.testing.assert_allclose(batch["hm_hp"], LOSS["target_hm_hp"], atol=1e-6)
    # the original has peaks for the crowd and the unlabelled person; we ignore their boxes
    ignored = batch["ignore"].numpy()
    np.testing.assert_allclose(batch["hm"][~ignored], LOSS["target_hm"][~ignored], atol=1e-6)
    dropped = (LOSS["target_hm"] == 1) & (batch["hm"].numpy() < 1)
    assert dropped.sum() == 2 and ignored[dropped].all()


@pytest.mark.parametrize("prefix", ["", "empty_"])
def test_losses(prefix):
    shapes = dict(
        hm=(1, 32, 32), hm_hp=(17, 32, 32), hps=(32, 17, 2), hp_ind=(32, 17), hp_mask=(32, 17), hp_offset=(32, 17, 2)
    )
    batch = {key[7:]: torch.from_numpy(LOSS[key]) * (not prefix) for key in LOSS if key.startswith("target_")}
    batch = {name: value.reshape(2, *shapes.get(name, value.shape[1:])) for name, value in batch.items()}
    maps = {name: torch.from_numpy(LOSS[f"head_{name}"]) for name in HEADS}
    loss, terms = tp.compute_loss(maps, batch | {"ignore": torch.tensor(False)}, ARGS)
    for name, value in (terms | {"loss": loss}).items():
        assert float(value) == pytest.approx(float(LOSS[prefix + name]), rel=1e-4), name


def test_the_loss_of_stacks_is_their_mean():
    batch = golden_samples()
    first = {name: torch.from_numpy(LOSS[f"head_{name}"]) for name in HEADS}
    second = {name: value.flip(3) for name, value in first.items()}
    one, other, both = (tp.compute_loss(maps, batch, ARGS)[0] for maps in (first, second, [first, second]))
    assert one != other and both == pytest.approx((one + other) / 2)


def test_a_badly_missed_peak_has_a_gradient_and_an_ignored_cell_none():
    logits = torch.tensor([-12.0, 2, 2], requires_grad=True)
    tp.focal_loss(logits, torch.tensor([1.0, 0, 0]), torch.tensor([False, True, False])).backward()
    assert logits.grad[0] < -0.9 and logits.grad[1] == 0 and logits.grad[2] > 0


def decoded(maps):
    rows = tp.decode(maps, int(DECODE["K"])).numpy()
    joints = rows[..., 6:].reshape(*rows.shape[:2], 17, 3)
    assert ((joints[..., 2] >= 0) & (joints[..., 2] <= 1)).all() and joints[..., 2].std() > 0
    return rows, in_golden_form(rows)


def in_golden_form(rows):
    joints = np.delete(rows[..., 6:], np.s_[2::3], -1)
    return np.concatenate([rows[..., :2], rows[..., :2] + rows[..., 2:4], rows[..., 4:5], joints], -1)


def golden_maps():
    maps = {name: torch.from_numpy(DECODE[name]) for name in HEADS}
    return maps | {name: maps[name].sigmoid() for name in ("hm", "hm_hp")}


def test_decoding_and_the_way_back_to_the_picture():
    rows, found = decoded(golden_maps())
    np.testing.assert_allclose(found, DECODE["dets"][..., :39], atol=1e-4)
    for mode, flags in {"keep_res": ["--keep_res"], "fix_res": ["--input_h", "96", "--input_w", "128"]}.items():
        image = np.zeros(DECODE[f"{mode}_image_hw"])
        pixels, matrix = tp.test_input(image, {"zoom": None, "multiple": 32}, tp.parse_args(flags))
        assert pixels.shape == (96, 128)
        np.testing.assert_allclose(
            in_golden_form(tp.to_picture(torch.tensor(rows[0]), matrix, [1])), DECODE[f"{mode}_dets"], atol=0.02
        )


@pytest.mark.parametrize(("margin", "x"), [(0, 12), (3, 12), (5, 14)])
def test_a_joint_snaps_to_a_peak_within_the_margin_of_its_box(margin, x):
    """The box ends at cell 13, the regressed joint is at 12, and its peak at 14: four pixels outside."""
    maps = {name: torch.zeros(1, channels, 16, 16) for name, channels in tp.head_channels(1, 1).items()}
    maps["hm"][0, 0, 8, 8] = maps["hm_hp"][0, 0, 8, 14] = 0.9
    maps["wh"] += 10
    maps["hps"][:, 0] = 4
    assert tp.decode(maps, 1, margin)[0, 0, tp.JOINTS] == x


def scene(centres, peaks, size=0.0):
    """Scores and joints for centres (x, y, score) and peaks (joint, x, y, heat), with nothing else learnt yet."""
    maps = {name: torch.zeros(1, channels, 32, 32) for name, channels in tp.head_channels(3, 1).items()}
    maps["wh"] += size
    maps["hp_offset"] += 0.5
    for x, y, score in centres:
        maps["hm"][0, 0, y, x] = score
    for joint, x, y, heat in peaks:
        maps["hm_hp"][0, joint, y, x] = heat
    rows = tp.decode(maps, 4, tp.RECIPES["small"]["snap_margin"])[0]
    return rows[:, tp.SCORE].tolist(), rows[:, tp.JOINTS :].view(4, 3, 3)[..., :2].tolist()


BODY = [(0, 2, 8, 0.6), (1, 8, 2, 0.6), (2, 14, 9, 0.6)]


def test_a_short_run_gives_its_peaks_although_its_boxes_are_empty_and_its_joints_at_the_centre():
    assert scene([(8, 8, 0.5)], BODY)[1][0] == [[2.5, 8.5], [8.5, 2.5], [14.5, 9.5]]


def test_a_hidden_joint_does_not_take_a_neighbours_peak_even_for_the_better_object():
    scores, joints = scene([(8, 8, 0.5), (24, 8, 0.6)], [*BODY, (0, 20, 8, 0.9), (1, 24, 2, 0.9)], size=10)
    assert joints[0] == [[20.5, 8.5], [24.5, 2.5], [24, 8]] and joints[1][2] == [14.5, 9.5] and scores[1] > 0.3


def test_a_second_centre_of_one_object_scores_below_a_weak_other_object():
    other = [(joint, x + 16, y + 16, 0.3) for joint, x, y, _ in BODY]
    scores, joints = scene([(8, 8, 0.5), (10, 7, 0.45), (24, 24, 0.2)], BODY + other, size=10)
    assert joints[0] == joints[2] and joints[1][0] == [18.5, 24.5] and scores[2] < 0.1 < scores[1] < scores[0]


def test_a_peak_between_two_cells_lies_between_them():
    assert scene([(8, 8, 0.5)], [(0, 6, 8, 0.6), (0, 7, 8, 0.599)])[1][0][0] == pytest.approx([7, 8.5], abs=0.01)


def test_flip_test_is_the_originals_less_its_bias():
    one, other = ({name: value[i : i + 1] for name, value in golden_maps().items()} for i in (0, 1))
    maps = tp.average_mirrored(one, other, sides.mirror_order(tp.COCO_NAMES))
    maps["hps"][:, 0::2] -= 0.375
    np.testing.assert_allclose(decoded(maps)[1], DECODE["dets_flip"][..., :39], atol=1e-4)


def test_flip_test_leaves_a_perfect_network_perfect():
    def perfect(x):  # for a joint at input pixel x, in an input 32 wide
        hps = torch.stack([x / 4 - torch.arange(8.0), torch.zeros(8)]).view(1, 2, 1, 8)
        return {"hps": hps, "hm": hps[:, :1], "hm_hp": hps[:, :1], "wh": hps}

    torch.testing.assert_close(tp.average_mirrored(perfect(9), perfect(31 - 9), [0])["hps"], perfect(9)["hps"])


@pytest.mark.parametrize("head_conv", [0, 8])
def test_heads_at_supervised_cells_give_the_same_gradients(head_conv):
    model, batch = tp.CenterNet("res_18", head_conv=head_conv, width=8, up_width=8), golden_samples()
    batch["ind"][0, 0], batch["hp_ind"][1, 0] = 0, 32 * 32 - 1  # corners, where the padding counts
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    images = torch.from_numpy(LOSS["input"])
    fast = tp.compute_loss(model(images, only_at=(batch["ind"], batch["hp_ind"].flatten(1))), batch, ARGS)[0]
    assert_same_gradients(model, fast, tp.compute_loss(model(images), batch, ARGS)[0])


def test_deformable_convolution_equals_its_definition():
    layer, x = tp.DeformConv(3, 4), torch.randn(2, 3, 5, 6, requires_grad=True)
    torch.nn.init.normal_(layer.conv_offset_mask.weight, std=0.4)
    layer.input = torch.nn.Parameter(x)
    moves, plain = layer.conv_offset_mask(layer.input), layer.bias[:, None, None]
    for tap in range(9):  # bilinear sampling is a sum over all pixels with tent weights
        ys = moves[:, 2 * tap] + torch.arange(5)[:, None] + tap // 3 - 1
        xs = moves[:, 2 * tap + 1] + torch.arange(6) + tap % 3 - 1
        down, across = (F.relu(1 - (at[..., None] - torch.arange(side)).abs()) for at, side in ((ys, 5), (xs, 6)))
        sampled = torch.einsum("nhwy,nhwx,ncyx->nchw", down, across, layer.input) * moves[:, 18 + tap, None].sigmoid()
        plain = plain + torch.einsum("oc,nchw->nohw", layer.weight[:, :, tap // 3, tap % 3], sampled)
    assert_same_gradients(layer, layer(layer.input).square().mean(), plain.square().mean())


@pytest.mark.parametrize("seed", range(8))
def test_targets_follow_the_picture_through_rotation_and_mirror(seed):
    joints = np.array([[[60, 40, 2], [100, 70, 2]]], float)
    pixels = np.zeros((120, 160, 3), np.uint8)
    pixels[32:49, 52:69, 0] = pixels[62:79, 92:109, 1] = 255
    labels = dict(keypoints=joints, num_keypoints=2, bbox=[60, 40, 40, 30], area=1200, iscrowd=0, category_id=5)
    record = tp.read_objects([labels], 2) | {"pixels": pixels}
    args = tp.parse_args("--input_h 96 --input_w 160 --rotate 60 --flip 0.5".split())
    np.random.seed(seed)
    sample = tp.Poses([record], dict(mirror=[1, 0], categories=[5], zoom=0.3), args, train=True)[0]
    mirrored = np.linalg.det(sample["matrix"][:, :2]) < 0
    assert sample["image"].shape == (96, 160, 3) and sample["hm"].shape == (1, 24, 40) and sample["hm"].max() == 1
    for joint in np.flatnonzero(sample["hp_mask"][0]):
        cell = np.array(divmod(sample["ind"][0], 40)[::-1])
        x, y = (4 * (cell + sample["hps"][0, joint])).round().astype(int).clip(0, (159, 95))
        assert sample["image"][y, x, joint ^ mirrored] > 128
    assert sample["hp_mask"].all()
