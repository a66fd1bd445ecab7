"""An update is that of a plain torch loop on the whole batch, however it is split over micro-steps and ranks."""

import copy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # this file is also the script under test
import common

SAMPLES, STEPS, LR, DECAY = 12, 6, 0.2, 0.01

# ---------------------------------------------------------------- a fifth task, without batch norm


def samples(count):
    generator = torch.Generator().manual_seed(0)
    return 3 * torch.randn(count, 5, generator=generator), torch.randn(count, 2, generator=generator)


def build_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2))


@common.command()
def main(argv=None):
    parser = common.Parser("fit", __doc__, {"demo": dict(total_iter=STEPS, eval_every=0, lr=LR, weight_decay=DECAY)})
    parser.group("data")("--samples", "how many", SAMPLES, int)
    args = parser.resolve(parser.typed(argv), "demo")
    with common.Run(args) as run:
        model = build_model()
        net = run.prepare(model)
        optimizer = run.optimizer(torch.optim.SGD, model.parameters(), momentum=0.9)
        dataset = [{"x": x, "y": y} for x, y in zip(*samples(args.samples), strict=True)]
        for batches in run.rounds(dataset, optimizer, drop_last=False):
            for batch in batches:
                with run.autocast():
                    found = net(batch["x"])
                run.update(F.mse_loss(found.float(), batch["y"]))
            run.report({"val": {"step": run.step}}, "step")


# ---------------------------------------------------------------- tests


def plain_loop(count=SAMPLES, clip=None):
    """The weights after STEPS updates on all samples at once, whose order then does not matter."""
    model, (x, y) = build_model(), samples(count)
    optimizer = torch.optim.SGD(model.parameters(), LR, momentum=0.9, weight_decay=DECAY)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        if clip:
            assert nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        optimizer.step()
        schedule.step()
    return dict(model.state_dict())


def trained(*flags):
    words = [str(word) for word in ("--batch_size", SAMPLES, "--device", "cpu", "--work_dir", "run", *flags)]
    if "--nprocs" in flags:
        from support import python  # here, or each rank would import the four scripts

        python(__file__, *words)
    else:
        main(words)
    return dict(torch.load("run/latest.pth")["state_dict"])


def assert_same(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("accum", [1, 3, 12])
def test_micro_steps_equal_one_large_batch(accum):
    assert_same(trained("--accum", accum), plain_loop())


@pytest.mark.parametrize("count", [2, 7])
def test_a_short_batch_weighs_its_uneven_or_empty_micro_steps(count):
    assert_same(trained("--accum", 3, "--samples", count), plain_loop(count))


@pytest.mark.parametrize("accum", [1, 3])
def test_clip_limits_the_whole_batchs_gradient(accum):
    assert_same(trained("--accum", accum, "--clip", 0.1), plain_loop(clip=0.1))


def test_clip_sees_the_gradient_without_the_loss_scale():
    # fp16 rounds to 1e-3. Clipping the scaled gradient would leave the weights where they began, 0.05 away.
    assert_same(trained("--amp", "fp16", "--accum", 3, "--clip", 0.1), plain_loop(clip=0.1), 1e-3)


@pytest.mark.parametrize("shape", [(1, 1), (4, 1), (2, 2)])
def test_a_strided_convolution_on_a_narrow_map_gets_its_gradient_in_bf16(shape):
    plain = nn.Conv2d(64, 128, 3, 2, 1, bias=False)
    model = copy.deepcopy(plain)
    images = torch.randn(8, *shape, 64)
    plain(images.permute(0, 3, 1, 2)).square().sum().backward()

    parser = common.Parser("fit", "", {"demo": {}})
    with common.Run(parser.resolve(parser.typed(["--amp", "bf16", "--device", "cpu"]), "demo")) as run:
        net = run.prepare(model)
        with run.autocast():
            found = net(run.images(images))
        found.float().square().sum().backward()
    assert (model.weight.grad - plain.weight.grad).norm() < 0.01 * plain.weight.grad.norm()


def test_two_ranks_with_micro_steps_equal_one_process():
    assert_same(trained("--nprocs", 2, "--accum", 2, "--samples", 7), plain_loop(7))


@pytest.mark.slow
def test_three_ranks_of_which_one_has_no_sample_clip_as_one_process():
    assert_same(trained("--nprocs", 3, "--samples", 2, "--clip", 0.1), plain_loop(2, clip=0.1))


if __name__ == "__main__":
    main()
