"""PYSKL's flags in train_skeleton.py, and those that its weights do not record."""

import re

import common
from common import Args, log


def add_flags(parser: common.Parser) -> None:
    parser.group("training")("--batch_per_process", "in place of --batch_size: videos_per_gpu", None, common.COUNT)

    add = parser.group("PYSKL")
    add("--test_last", "always done", False)
    add("--validate", "always done", False)
    parser.settings("PYSKL", notes=[])
    parser.alias(C="checkpoint")
    parser.refuse(
        out="the scores go to scores.npz in --work_dir",
        eval="leave it out: top1, top5 and mean_class are always reported",
        tmpdir="leave it out: the processes exchange their results in memory",
        fuse_conv_bn="leave it out: it changes no result",
    )


def guess_feats(args: Args, source: str, channels: int) -> list[str]:
    """The streams that weights with this many input channels were trained on."""
    feats = args.feats if channels / len(args.feats) in (2, 3) else ["j"]
    if named := re.search(r"(?:^|/|_3dkp_|_hrnet_)([jb]m?|limb)(\.pth)?$", source):  # as in the zoo
        feats = [named[1].replace("limb", "b")]
    assumed = f"--feats {' '.join(feats)} and --clip_len {args.clip_len} are assumed"
    log(f"warning: {source} does not record its input, so {assumed}; give its config, or those flags")
    return feats
