"""The models in models/pose/, against CenterNet's."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from devices.test_devices import needs_stand_in, on
from golden.fill import fill
from support import GOLDEN, assert_same_gradients, call, load, refused, with_golden_weights
from test_pose_models import ARGS, HEADS, LOSS, golden_samples

import common
import train_pose as tp

NARROW = {"dlav0_34": {"head_conv": 8}, "hourglass": {"head_conv": 6, "width": 16}}


def built(arch, joints=17, **keywords):
    return common.import_model("pose", arch).build(tp.head_channels(joints, 1), **keywords)


def as_centernets(model):
    return {"epoch": 3, "state_dict": {f"module.{name}": value for name, value in model.state_dict().items()}}


# ---- the networks


@pytest.mark.parametrize("arch", ["dlav0_34", pytest.param("hourglass", marks=pytest.mark.slow)])
def test_names_order_and_outputs_are_centernets(arch):
    golden = np.load(GOLDEN / f"pose/{arch}.npz")
    with torch.device("meta"):  # spares the initialisation
        model = built(arch)
    model = with_golden_weights(model.to_empty(device="cpu"), golden)
    assert [name for name, _ in model.named_parameters()] == list(golden["parameter_order"])

    with torch.no_grad():
        stacks = tp.stacks(model(torch.from_numpy(golden["input"])))
    for name in HEADS:
        np.testing.assert_allclose(stacks[-1][name], golden[f"output_{name}"], atol=2e-4)
    np.testing.assert_allclose(stacks[0]["hm"], golden.get("output_first_hm", golden["output_hm"]), atol=2e-4)


def test_dlav0_starts_as_centernets():
    for name, value in built("dlav0_34").state_dict().items():
        part = name.split(".")[0]
        if ".up_" in name:
            assert (value == torch.tensor([1, 3, 3, 1]).outer(torch.tensor([1, 3, 3, 1])) / 16).all()
        elif part in ("base", "dla_up") and value.dim() == 4:
            assert value.std() == pytest.approx(math.sqrt(2 / value[:, 0].numel()), rel=0.1), name
        elif part in ("wh", "hps", "reg", "hp_offset"):
            assert value.std() == pytest.approx(0.001 if value.dim() == 4 else 0, rel=0.15), name
        elif name in ("hm.2.bias", "hm_hp.2.bias"):
            assert (value == -2.19).all()


def test_hourglass_starts_as_centernets():
    state = built("hourglass", width=16).state_dict()
    for name, value in state.items():
        if value.dim() == 4:  # torch's default
            assert value.std() == pytest.approx(1 / math.sqrt(3 * value[0].numel()), rel=0.15), name
    assert all((state[f"{name}.{stack}.1.bias"] == -2.19).all() for name in ("hm", "hm_hp") for stack in (0, 1))


@pytest.mark.parametrize("arch", NARROW)
def test_heads_at_supervised_cells_give_the_same_gradients(arch):
    model, batch = built(arch, **NARROW[arch]).eval(), golden_samples()
    model.load_state_dict(fill(model.state_dict()))
    batch["ind"][0, 0], batch["hp_ind"][1, 0] = 0, 32 * 32 - 1  # corners, where the padding counts
    images = torch.from_numpy(LOSS["input"])
    fast = tp.compute_loss(model(images, only_at=(batch["ind"], batch["hp_ind"].flatten(1))), batch, ARGS)[0]
    assert_same_gradients(model, fast, tp.compute_loss(model(images), batch, ARGS)[0])


@pytest.mark.slow
@pytest.mark.parametrize("arch", NARROW)
def test_a_training_pass_compiles_into_one_graph(arch):
    model, images, cells = built(arch, **NARROW[arch]), torch.randn(2, 3, 128, 128), torch.randint(1024, (2, 3))
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(images, only_at=(cells, cells)), model(images, only_at=(cells, cells)))


# ---- in the script


@pytest.mark.parametrize(("arch", "keywords"), [*NARROW.items(), ("dlav0_34", {"head_conv": 0})])
@pytest.mark.parametrize("flags", ["", "--model {}", "--model mine.py"])
def test_centernets_weights_tell_their_model_and_its_sizes(arch, keywords, flags):
    Path("mine.py").write_text(common.model_files("pose")[arch].read_text())
    with torch.device("meta"):
        checkpoint = {
            "state_dict": built(arch, joints=5, **keywords).state_dict(),
            "source": "theirs.pth",
            "ours": False,
        }
    found = tp.read_checkpoint(checkpoint, tp.parse_args(["-n", "coco", *flags.format(arch).split()]))["spec"]["model"]
    assert found == {"arch": "mine" if "mine" in flags else arch, "joints": 5, "classes": 1} | keywords


def test_a_copy_without_the_file_says_which_to_copy(tmp_path, monkeypatch):
    with torch.device("meta"):
        checkpoint = {"state_dict": built("dlav0_34").state_dict(), "source": "theirs.pth", "ours": False}
    monkeypatch.setattr(common, "HERE", tmp_path)
    with pytest.raises(common.UserError, match=r"dlav0_34\.py, into models/pose/"):
        tp.load_model(checkpoint)


@pytest.mark.slow
def test_centernets_hourglass_predicts_at_any_size_and_both_stacks_are_fine_tuned(tiny, capsys):
    model = built("hourglass", **NARROW["hourglass"])
    torch.save(as_centernets(model), "theirs.pth")
    found = tp.Predictor("theirs.pth", keep_res=True, vis_thresh=0)(np.zeros((40, 150, 3), np.uint8))
    assert len(found[0]["keypoints"]) == 3 * 17

    flags = [*tiny["pose"], "--checkpoint", "theirs.pth", "--total_iter", 1, "--schedule", "cosine", "--workers", 0]
    assert "multiples of 128" in refused(capsys, "pose", *flags)
    call("pose", *flags, "--input_res", 128, "--work_dir", "run")
    trained = load("run/latest.pth")["state_dict"]
    for name, start in model.state_dict().items():
        if name.split(".")[0] in ("hm", "wh", "reg", "hp_offset"):  # the other two are new, for 7 joints
            assert 0 < (trained[name] - start).abs().max() < 0.01, name


@pytest.mark.slow
def test_dlav0_takes_imagenets_trunk(tiny, monkeypatch):
    trunk = built("dlav0_34").base.state_dict()
    torch.save({name: value for name, value in trunk.items() if "level3.project" not in name}, "trunk.pth")
    monkeypatch.setattr(common, "download", lambda source, *_: {"hf:timm/dla34.in1k": Path("trunk.pth")}[source])
    flags = ["--model", "dlav0_34", "--pretrained", "--total_iter", 1, "--lr", 0, "--workers", 0]
    call("pose", *tiny["pose"], *flags, "--work_dir", "run")
    assert torch.equal(tp.load_model("run/best.pth").base.base_layer[0].weight, trunk["base_layer.0.weight"].flip(1))


@pytest.mark.parametrize("flags", ['--network {"depth":2}', '--network {"width":8}', "--head_conv 0", "--pretrained"])
def test_what_hourglass_cannot_do_is_refused(flags, tiny, capsys):
    line = refused(capsys, "pose", *tiny["pose"], "--model", "hourglass", "--input_res", 128, *flags.split())
    assert "hourglass" in line and flags.split()[0] in line


@needs_stand_in
@pytest.mark.slow
def test_dlav0_in_bf16_avoids_what_the_npu_lacks(tiny):
    flags = ["--amp", "bf16", "--total_iter", 1, "--batch_size", 2, "--workers", 0]
    assert "device: npu" in on("npu", "pose", *tiny["pose"], "--model", "dlav0_34", *flags)
    assert load("run/latest.pth")["chosen"]["precision"] == "bf16"


@pytest.mark.parametrize("width", [4, 12])
def test_narrow_networks_train_on_a_cpu(width, tiny):
    """In channels_last their strided 1x1 layers would crash torch: under 8 channels with AVX2, and 16 with AVX-512."""
    flags = ["--input_res", 256, "--network", f'{{"stages": 2, "width": {width}, "up_width": 8}}', "--workers", 0]
    call("pose", *tiny["pose"], *flags, "--total_iter", 2, "--work_dir", "run")
    assert load("run/latest.pth")["step"] == 2
