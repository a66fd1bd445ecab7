"""A DeepLabCut project as it lies: config.yaml, and labeled-data/VIDEO/CollectedData_SCORER.csv beside its frames."""

import itertools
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

    frames: dict[Path, Record] = {}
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
    if config.get("multianimalproject") and isinstance(config.get("individuals"), list):
        individuals = max(individuals, len(config["individuals"]))  # some may be in no labelled frame
    log(f"{root}: a DeepLabCut project with {common.plural(individuals, 'individual')}")
    return {
        "images": images,
        "annotations": annotations,
        "categories": [{"id": 1, "keypoints": names}],
        "of_the_skeleton": {"edges": edges, "individuals": individuals},
    }


def find_table(folder: Path, scorer: str | None) -> Path | None:
    found = sorted(folder.glob("CollectedData*.[cC][sS][vV]"))
    found = [path for path in found if path.stem == f"CollectedData_{scorer}"] or found
    if len(found) > 1:
        raise UserError(f"{found[0]} and {found[1]} both label {folder.name}; name one as the scorer in config.yaml")
    if not found and any(folder.glob("CollectedData*.h5")):
        raise UserError(f"{folder} has its labels only as .h5; save them in DeepLabCut again, which writes the csv too")
    return found[0] if found else None


def read_table(path: Path) -> dict[Path, Record]:
    """{frame: {individual: {body part: (x, y)}}}. A frame without a label has not been looked at, and is left out."""
    rows = tables.read_rows(path)
    heads = {row[0].lower(): row for row in list(rows.values())[:20]}
    axes = [axis.lower() for axis in heads.get("coords", [])]
    if "bodyparts" not in heads or "x" not in axes:
        raise UserError(f"{path} lacks DeepLabCut's header rows bodyparts and coords; save it in DeepLabCut again")

    first = axes.index("x")  # a frame's path takes one column, or three
    end = first + 2 * axes.count("x")
    parts = heads["bodyparts"][first:end]
    animals = heads.get("individuals", [""] * end)[first:end:2]
    if axes[first:end] != ["x", "y"] * len(animals) or parts[::2] != parts[1::2] or len(parts) != end - first:
        raise UserError(f"{path}: each body part needs a column x and then a column y; give labels, not predictions")

    frames: dict[Path, Record] = {}
    for line, row in itertools.dropwhile(lambda item: item[1] != heads["coords"], rows.items()):
        if row[0].lower() in ("scorer", "individuals", "bodyparts", "coords"):
            continue
        try:
            cells = (row + [""] * end)[first:end]
            points = np.array([cell.replace(",", ".") or "nan" for cell in cells], float).reshape(-1, 2)
            if any(row[end:]):
                raise ValueError("more cells than the header has")
        except ValueError as error:
            raise UserError(f"{path}, line {line}: {error}; give numbers, or empty cells") from None

        for animal, part, point in zip(animals, parts[::2], points, strict=True):
            if animal != "single" and np.isfinite(point).all():  # "single" holds the parts of no animal
                file = path.parent / row[first - 1].replace("\\", "/").split("/")[-1]
                frames.setdefault(file, {}).setdefault(animal, {})[part] = point
    return frames
