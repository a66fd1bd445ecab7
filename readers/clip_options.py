"""What the options of a skeleton model may be, in --backbone or in a config. A wrong one is refused by name."""

import math
import numbers
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

import common
from common import Record, UserError


class Rule(NamedTuple):
    fits: Callable[[Any], bool]
    fix: str


def amount(low: float = 0, high: float = math.inf, kind: Any = numbers.Real) -> Rule:
    return Rule(lambda value: isinstance(value, kind) and low <= value <= high, f"use {low} to {high:,}")


def whole(low: int, high: int) -> Rule:
    return amount(low, high, numbers.Integral)


def one_of(*choices: Any) -> Rule:
    return Rule(lambda value: value in choices, f"use one of {list(choices)}")


def several(rule: Rule, least: int = 0, most: float = math.inf) -> Rule:
    def fits(value: Any) -> bool:
        return isinstance(value, list | tuple) and least <= len(value) <= most and all(map(rule.fits, value))

    return Rule(fits, f"give a list of {least if least == most else f'{least} to {most}'} values; for each {rule.fix}")


def pair(rule: Rule) -> Rule:
    return several(rule, 2, 2)


def either(one: Rule, other: Rule) -> Rule:
    return Rule(lambda value: one.fits(value) or other.fits(value), f"{one.fix}; or {other.fix}")


ANY = Rule(lambda value: True, "")
UNKNOWN = Rule(lambda value: False, "remove it")
BOOLEAN = one_of(False, True)
SHARE = amount(0, 1)
COUNT = whole(1, 10**9)
STAGE = whole(1, 100)
SCALES = whole(1, 64)
SIDE = whole(8, 512)  # of a heatmap

MODEL = dict(
    num_classes=whole(1, common.MAX_CLASSES),
    in_channels=whole(1, 4096),
    num_person=COUNT,
    base_channels=whole(6, 1024),
    ch_ratio=amount(1, 4),
    num_stages=STAGE,
    inflate_stages=several(STAGE, 0, 5),
    down_stages=several(STAGE),
    data_bn_type=one_of("VC", "MVC"),
    graph=one_of("spatial", "stgcn_spatial", "binary_adj"),
    max_hop=whole(1, 16),
    gcn_adaptive=one_of("importance", "init", "offset", None),
    gcn_with_res=BOOLEAN,
    tcn_type=one_of("unit_tcn", "mstcn"),
    tcn_dropout=SHARE,
    dropout=SHARE,
    # DG-STGCN and MS-G3D
    gcn_ratio=SHARE,
    num_filter=SCALES,
    init_off=amount(-1),
    init_std=amount(),
    tcn_num_joints=whole(1, common.MAX_JOINTS),
    num_gcn_scales=SCALES,
    num_g3d_scales=SCALES,
    # PoseC3D
    stage_blocks=several(whole(1, 26), 3, 3),
    temporal_strides=several(whole(1, 4), 3, 3),
    sizes=pair(SIDE),
)


def take(section: Any, where: str, free: Any = "", rules: Record = MODEL, /, **others: Any) -> Record:
    """The `free` options of a section, each within its rule if it has one. `free` is a list, or words.

    The section may also have `others`: each with a rule of its own, or with the only value that it may have.
    """
    if not isinstance(section, dict):
        raise UserError(f"{where} must be a dict, as in PYSKL's configs")
    free = free.split() if isinstance(free, str) else free
    allowed = {name: rules.get(name, ANY) for name in free} | others

    for name in sorted(section, key=lambda name: name != "type"):  # a wrong type explains the other keys
        rule = allowed.get(name, UNKNOWN)
        fits, fix = rule if isinstance(rule, Rule) else one_of(rule)
        if not fits(section[name]):
            raise UserError(f"{where}: {name}={reprlib.repr(section[name])} is not supported; {fix}")
    return {name: value for name, value in section.items() if name in free}
