"""--fit_head of train_cls.py: a class-balanced linear probe, which is all of -n probe and the start of -n finetune."""

import copy
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import UserError, log

PENALTY = 2.0  # of the ridge regression on features of length 1; near the best from 1 to 300 pictures a class
MAX_PICTURES = 50_000  # their features are held in memory
CALIBRATED_ON = 2000


def start(run: common.Run, heads: list[str], train_set: Any, val_set: Any, to_input: Any) -> Tensor:
    """Fit the head of a new run. Returns the classes' log shares: added to the logits, they balance the loss."""
    args = run.args
    model = run.models[""]
    labels = np.array([label for _, label in train_set.items])
    counts = np.bincount(labels, minlength=len(run.spec["names"]))
    prior = torch.tensor(counts.clip(1) / counts.max(), dtype=torch.float32).log().to(run.device)

    layers = last_layers(model, heads)
    is_probe = not (args.epochs or args.total_iter)
    if is_probe and not (run.checkpoint and layers):
        raise UserError("-n probe needs pretrained weights in --checkpoint, and a linear last layer in head_name")
    if run.continues or not run.checkpoint:
        return prior

    if args.recipe == "finetune":
        adapt_settings(run, len(labels), len(counts), bool(layers))
    if not layers:
        log("the model names no linear last layer in head_name, so none is fitted")
        return prior

    # Weights that may know these classes already keep their own head, unless the new one beats it.
    competes = run.has_all_weights and not is_probe and run.checkpoint["spec"]["names"] in (None, run.spec["names"])
    to_beat = mean_recall(run, val_set, to_input) if competes else 0
    fit(run, layers, train_set, in_turns(labels)[: max(MAX_PICTURES, len(counts))], to_input)
    if competes and mean_recall(run, val_set, to_input) <= to_beat:
        log("the checkpoint's own last layer is as good on val, so it stays")
        model.load_state_dict(run.checkpoint["state_dict"], strict=False)  # it may lack batch norm's counters

    for average in run.models.values():
        average.load_state_dict(model.state_dict())
    run.has_all_weights = True  # so step 0 is scored, and is best.pth until it is beaten
    return prior


def adapt_settings(run: common.Run, pictures: int, classes: int, is_fitted: bool) -> None:
    """Settings that build on the fitted head, where the recipe's own would undo it."""
    args = run.args
    settings = dict(lr=args.lr, min_area=0.5, freeze_bn=not args.precise_bn)  # other statistics would move its features
    if pictures < 50 * classes:
        settings |= dict(lr=1e-4, batch_size=min(32, max(8, pictures // 8)))  # one update an epoch is too few
    if any(isinstance(module, nn.LayerNorm) for module in run.models[""].modules()):
        settings["lr"] = 1e-5  # a transformer forgets much sooner than a ResNet
    if is_fitted:
        settings["head_lr"] = 1 if "lr" in args.typed else max(1, round(args.lr / settings["lr"]))  # so 3e-4

    run.adopt(settings)
    log(f"for this model and data: {common.as_text({name: getattr(args, name) for name in settings})}")


def last_layers(model: nn.Module, heads: list[str]) -> list[Any]:
    """The layer that ends each head, if all are linear. A 1x1 convolution is."""
    modules = dict(model.named_modules())
    layers = []
    for name in heads:
        parts = modules[name].modules() if name in modules else ()
        layer: Any = next((part for part in reversed(list(parts)) if list(part.parameters(recurse=False))), None)
        if not (isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1))):
            return []
        layers.append(layer)
    return layers


def in_turns(labels: np.ndarray) -> list[int]:
    """The samples' indices with the classes taking turns, so that any first part is as balanced as it can be."""
    order = np.random.default_rng(0).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    turns = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return order[np.argsort(turns, kind="stable")].tolist()


def collect(run: common.Run, dataset: Any, indices: Any, to_input: Any, layers: list[Any]) -> list[Tensor]:
    """For the readable pictures: the labels, the model's guesses, and what each of `layers` is given, (N, features)."""
    given = {}

    def keep(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].movedim(1, -1) if isinstance(layer, nn.Conv2d) else inputs[0]
        given[layer] = x.float().reshape(len(x), -1, x.shape[-1]).mean(1)  # a model may pool after its head

    hooks = [layer.register_forward_pre_hook(keep) for layer in layers]
    found = {}
    for batch in run.eval_batches(torch.utils.data.Subset(dataset, indices)):
        dataset.count_skipped(batch)
        with run.autocast(), torch.no_grad():  # in this order, it is training's precision
            guesses = run.models[""](to_input(run, batch["image"], dataset.style)).argmax(1)
        columns = [column.cpu().numpy() for column in (batch["label"], guesses, *map(given.__getitem__, layers))]
        for index, skipped, *row in zip(batch["index"], batch["skipped"], *columns, strict=True):
            if not skipped:
                found[index] = row
    for hook in hooks:
        hook.remove()
    return [torch.from_numpy(np.stack(column)) for column in zip(*run.gather(found), strict=True)]


def mean_recall(run: common.Run, dataset: Any, to_input: Any) -> float:
    labels, guesses = collect(run, dataset, range(len(dataset)), to_input, [])
    return float((torch.bincount(labels, (labels == guesses).double()) / torch.bincount(labels)).nanmean())


def fit(run: common.Run, layers: list[Any], train_set: Any, indices: list[int], to_input: Any) -> None:
    plain = copy.copy(train_set)
    plain.args = None  # not augmented
    labels, _, *features = collect(run, plain, indices, to_input, layers)

    for layer, x in zip(layers, features, strict=True):
        if not x.isfinite().all():
            raise UserError("the model's features are not finite; check --checkpoint, or add --amp off")
        weight, bias = run.from_rank_0(partial(ridge, x, labels, len(layer.weight), layer.bias is not None))
        layer.load_state_dict({"weight": weight.reshape(layer.weight.shape), "bias": bias}, strict=False)
    log(f"fitted a class-balanced last layer to the features of {common.plural(len(labels), 'picture')}")


def ridge(x: Tensor, labels: Tensor, classes: int, has_bias: bool) -> tuple[Tensor, Tensor]:
    """Ridge regression on one-hot labels, in which every class weighs the same, scaled to give logits."""
    shares = 1 / torch.bincount(labels)[labels]
    shares = (shares / shares.sum())[:, None]  # (N, 1)
    centre = has_bias * (shares * x).sum(0)
    base = has_bias * torch.bincount(labels, shares[:, 0], classes)  # the answer at the centre
    x = x - centre

    gram = x.T @ (shares * x)
    penalty = PENALTY / len(x) * x.square().sum(1).mean() + 1e-12
    inverse = torch.linalg.inv(gram.double() + penalty * torch.eye(len(gram))).float()
    weight = torch.zeros(classes, len(gram)).index_add_(0, labels, shares * x) @ inverse

    # The scale is the one that best predicts each picture from all the others, which has a closed form.
    x, labels, shares = x[:CALIBRATED_ON], labels[:CALIBRATED_ON], shares[:CALIBRATED_ON]
    leverage = shares * (((x @ inverse) * x).sum(1, keepdim=True) + has_bias)
    left_out = (x @ weight.T + base - leverage * F.one_hot(labels, classes)) / (1 - leverage).clamp(1e-3)
    scales = np.geomspace(2, 128, 25).tolist()
    scale = min(scales, key=lambda s: float(F.cross_entropy(s * left_out, labels, label_smoothing=1 / (len(x) + 1))))
    return scale * weight, scale * (base - weight @ centre)
