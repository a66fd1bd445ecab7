"""Telling a photo's segmentation mask from a photo."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable

import common
from common import Args, UserError, log

MARK = r"(?i)[/_. -](masks?(_\d)?|gt|seg|segmentation|labels?|images?)(?=/|$)"  # X_mask.png, or masks/X.png


def find(args: Args, files: Iterable[str]) -> set[str]:
    """The files that are named as a photo is, and consist of flat areas."""
    namesakes = defaultdict(list)
    for file in files if args.skip_masks else []:
        namesakes[re.sub(MARK, "", os.path.splitext(file)[0])].append(file)

    masks: set[str] = set()
    for group in namesakes.values():
        flat = list(filter(is_flat, group)) if len(group) > 1 else []
        if len(flat) < len(group):
            masks.update(flat)
    if masks:
        log(f"data: {common.plural(len(masks), 'mask')} left out, such as {min(masks)}; --no_skip_masks keeps them")
    return masks


def is_flat(file: str) -> bool:
    if file.lower().endswith((".jpg", ".jpeg")) and "mask" not in file.lower():  # spares decoding the photos
        return False
    try:
        image = common.read_image(file)
    except (UserError, OSError):  # the loader reports it
        return False
    return image.shape[1] > 1 and (image[:, 1:] == image[:, :-1]).mean() > 0.85
