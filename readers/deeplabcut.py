"""A DeepLabCut project as it lies: config.yaml, and labeled-data/VIDEO/CollectedData_SCORER.csv beside its frames."""

from pathlib import Path

import common
from common import Record, UserError, log
from readers import keypoints, tables

# isort: split
import numpy as np

MARGIN = 0.1  # of an animal's longer side, round its joints: they alone can lie in a line


def read_project(root: Path) -> Record:
    """Its labels in COCO's form. `root` may also be the folder of one video."""
    project = root if (root / "labeled-data").is_dir() else root.absolute().parent.parent
    config = keypoints.read_yaml(project / "config.yaml") if (project / "config.yaml").is_file() else {}
    folders = [root]
    if project == root:
        folders = [root / "labeled-data" / name for name in common.list_subfolders(root / "labeled-data")]

    frames = {}
    for folder in folders:
        if table := find_table(folder, config.get("scorer")):
            frames |= read_table(table)
    if not frames:
        raise UserError(f"{root} has no labelled frame in a CollectedData csv; label some in DeepLabCut and save them")

    labelled = dict.fromkeys(part for animals in frames.values() for parts in animals.values() for part in parts)
    stated = config.get("multianimalbodyparts" if config.get("multianimalproject") else "bodyparts")
    names = list(map(str, stated if isinstance(stated, list) else labelled))
    if others := [part for part in labelled if part not in names]:
        raise UserError(f"{project / 'config.yaml'} does not list the labelled {others[:8]}; add them to its bodyparts")
    if config.get("uniquebodyparts"):
        log(f"warning: {config['uniquebodyparts']!s:.200} belong to no animal, and are not learnt")

    images, annotations = [], []
    for number, (file, animals) in enumerate(frames.items(), 1):
        images.append({"id": number, "file_name": str(file.absolute())})
        for parts in animals.values():
            points = np.array([parts.get(name, (np.nan, np.nan)) for name in names])
            low, high = np.nanmin(points, 0), np.nanmax(points, 0)
            margin = max(MARGIN * (high - low).max(), 8)
            joints = np.c_[np.nan_to_num(points), 2 * np.isfinite(points[:, 0])].flatten().tolist()
            box = [*low - margin, *high - low + 2 * margin]
            annotations.append({"image_id": number, "category_id": 1, "keypoints": joints, "bbox": box})

    pairs = [list(map(str, pair)) for pair in config.get("skeleton") or [] if isinstance(pair, list)]
    edges = [[names.index(name) for name in pair] for pair in pairs if len(pair) == 2 and {*pair} <= {*names}]
    individuals = len({animal for animals in frames.values() for animal in animals})
    log(f"{root}: a DeepLabCut project with {common.plural(individuals, 'individual')}")
    return {
        "images": images,
        "annotations": annotations,
        "categories": [{"id": 1, "keypoints": names}],
        "of_the_skeleton": {"edges": edges, "individuals": individuals},
    }


def find_table(folder: Path, scorer: str | None) -> Path | None:
    found = sorted(folder.glob("CollectedData*.csv"))
    found = [path for path in found if path.stem == f"CollectedData_{scorer}"] or found
    if len(found) > 1:
        raise UserError(f"{found[0]} and {found[1]} both label {folder.name}; name one as the scorer in config.yaml")
    if not found and any(folder.glob("CollectedData*.h5")):
        raise UserError(f"{folder} has its labels only as .h5; save them in DeepLabCut again, which writes the csv too")
    return found[0] if found else None


def read_table(path: Path) -> dict[Path, Record]:
    """{frame: {individual: {body part: (x, y)}}}. A frame without a label has not been looked at, and is left out."""
    table = tables.Table(path)
    heads = {tables.plain(row[0]): row for row in [table.header, *table.rows[:3]]}
    axes = [axis.lower() for axis in heads.get("coords", [])]
    if "bodyparts" not in heads or "x" not in axes:
        raise UserError(f"{path} lacks DeepLabCut's header rows bodyparts and coords; save it in DeepLabCut again")
    start = table.rows.index(heads["coords"]) + 1
    first = axes.index("x")  # a frame's path takes one column, or three

    frames: dict[Path, Record] = {}
    files = [path.parent / row[first - 1].replace("\\", "/").split("/")[-1] for row in table.rows[start:]]
    for column in range(first, len(axes), 2):
        part = heads["bodyparts"][column]
        animal = heads["individuals"][column] if "individuals" in heads else ""
        if axes[column : column + 2] != ["x", "y"] or heads["bodyparts"][column + 1] != part:
            raise UserError(f"{path}: {part} has not one column x and then one column y; give labels, not predictions")

        points = zip(table.numbers(column, start), table.numbers(column + 1, start), strict=True)
        for file, point in zip(files, points, strict=True):
            if animal != "single" and np.isfinite(point).all():  # "single" holds the parts of no animal
                frames.setdefault(file, {}).setdefault(animal, {})[part] = point
    return {file: frames[file] for file in files if file in frames}
