"""Pictures whose classes are in csv or tsv tables, as from a spreadsheet, Kaggle, Roboflow or Label Studio."""

import os
import re
import unicodedata
import urllib.parse
from collections import defaultdict
from pathlib import Path

import common
from common import Args, UserError, log
from readers import files, masks
from readers.holdout import Sample
from readers.splits import split_of
from readers.tables import TABLE_TYPES, Table

LABEL = "label labels label_name class class_name class_id category target choice kind species breed diagnosis".split()
SPLIT = "split set subset partition dataset phase".split()
GROUP = "group group_id subject subject_id patient patient_id".split()
TICKS = {"1": True, "true": True, "yes": True, "x": True, "0": False, "false": False, "no": False, "": False}
NO_LABEL = r"|NA|nan|NaN|[Nn]/[Aa]|Unlabeled|#N/A|#[A-Z/0]+[!?]"  # the last are a spreadsheet's errors
OTHER_TABLE = r"(?i)\.(xlsx?|ods|jsonl?|parquet)$|(label|annot|train|val|test|list).*\.(txt|mat)$"
BY_FOLDERS = "--no_find_table takes the folders for the classes"


def read(args: Args, root: Path) -> tuple[list[str], list[Sample]] | None:
    """The class names, and the samples with such a name for a label. None where folders tell the classes."""
    if root.is_file():
        samples = read_tables(args, [root], Pictures(args, root.parent))
        if not samples:
            raise UserError(
                f"{root} gives a class for no picture in {root.parent}; give --data a folder that holds both"
            )
    else:
        samples = read_folder(args, root) if args.find_table else []

    idle = args.typed & ({"train_folder", "val_folders"} if samples else {"file_column", "label_column"})
    if idle:
        raise UserError(f"--{min(idle)} has no effect, as {'a' if samples else 'no'} table gives the classes of {root}")
    if not samples:
        return None

    spellings: dict[str, str] = {}
    for name in sorted({sample.label for sample in samples}):
        if (
            first := spellings.setdefault(" ".join(unicodedata.normalize("NFKC", name).casefold().split()), name)
        ) != name:
            raise UserError(f"{root}: the table has the classes {first!r} and {name!r}; spell them in one way")
    return sorted(spellings.values(), key=lambda name: name.zfill(20) if name.isdigit() else name), samples


# ---- which tables


def near_the_top(root: Path) -> list[Path]:
    """The files that may be tables, those for training first. A run's own results and Kaggle's form are none."""
    found = []
    for path in map(
        Path, files.list_files(root, (*TABLE_TYPES, "xlsx", "xls", "ods", "json", "jsonl", "parquet", "txt"))
    ):
        is_result = "submission" in path.name.lower() or (path.parent / "metrics.jsonl").exists()
        if len(path.relative_to(root).parts) <= 3 and not is_result:
            found.append(path)
    return sorted(found, key=lambda path: split_in(path, root) not in (None, "train"))


def why_unread(root: Path) -> str:
    """The end of a message about folders that give no classes."""
    for path in near_the_top(root):
        if path.suffix.lower() in TABLE_TYPES:
            return f" ({path} is not used: it needs a column of these pictures' names, and one of classes)"
        if re.search(OTHER_TABLE, path.name):
            return f" ({path} is not read; save it as csv)"
    return ""


def read_folder(args: Args, root: Path) -> list[Sample]:
    """The samples of the tables that lie in `root`, unless those only repeat what its class folders say."""
    found = near_the_top(root)
    paths = [path for path in found if path.suffix.lower() in TABLE_TYPES]
    samples = []
    if paths:
        pictures = Pictures(args, root)
        try:
            samples = read_tables(args, paths, pictures)
        except UserError as error:
            raise UserError(f"{error}{f' ({BY_FOLDERS})' if len(pictures.classes) > 1 else ''}") from None

    if not samples:
        are_batches = any(
            re.search(r"(?i)images|imgs|(batch|part)\W?_?\d", name) for name in common.list_subfolders(root)
        )
        for path in found:
            is_workbook = path.suffix.lower() in (".xlsx", ".xls", ".ods")
            if is_workbook or (are_batches and path.parent == root and re.search(OTHER_TABLE, path.name)):
                raise UserError(f"{path} may hold the classes, and is not read; save it as csv, or {BY_FOLDERS}")
        return []

    says_more = any(s.group or s.split != (split_in(s.name, root) or "train") for s in samples)
    if not (says_more or args.label_column) and all(s.label in Path(s.name).parent.parts for s in samples):
        return []
    if len(pictures.classes) > 1 and 2 * len(samples) < pictures.count and not args.label_column:
        found_text = f"{paths[0]} gives classes for only {len(samples)} of {pictures.count} pictures"
        raise UserError(f"{found_text}; give it as --data to train on those, or {BY_FOLDERS}")
    return samples


def split_in(path: str | Path, root: Path) -> str | None:
    """The split that a folder on the way to a file stands for, or else a table's name."""
    parts = Path(os.path.relpath(path, root)).parts
    named = parts[:-1] if str(path).lower().endswith(common.IMAGE_TYPES) else parts[::-1]
    return next(filter(None, map(split_of, named)), None)


# ---- which pictures


class Pictures:
    """The pictures under a folder, found by the names that a table has for them."""

    def __init__(self, args: Args, root: Path) -> None:
        self.root = root
        paths = list(files.list_files(root, common.IMAGE_TYPES))
        self.by_name = defaultdict(list)
        for path in sorted(set(paths) - masks.find(args, paths)):
            self.by_name[plain_name(path)].append(path)

        self.splits = {folder: split_in(f"{folder}/0.png", root) for folder in set(map(os.path.dirname, paths))}
        self.folders = set(map(os.path.basename, self.splits))
        self.classes = {name for name in self.folders if not split_of(name)}
        self.count = sum(self.split(path) != "test" for group in self.by_name.values() for path in group)

    def split(self, path: str) -> str | None:
        return self.splits.get(os.path.dirname(path))

    def find(self, cell: str, row: list[str], table: Path, split: str | None) -> list[str]:
        """The pictures that fit `cell` best."""
        text = cell.replace("\\", "/")
        if text.lower().endswith(common.IMAGE_TYPES) and os.path.isfile(table.parent / text):
            return [os.path.normpath(table.parent / text)]

        found = self.by_name.get(plain_name(text))
        if not found:  # Label Studio quotes a name, and puts a hash before it
            text = re.sub(r"(?<=/)[0-9a-f]{8}-", "", urllib.parse.unquote(text))
            found = self.by_name.get(plain_name(text), [])
        *folders, name = text.split("/")
        if folders and folders[-1] in self.folders:
            found = [path for path in found if Path(path).parent.name == folders[-1]]
        if split == "train":  # competitions number their unlabelled pictures as they do the others
            found = [path for path in found if self.split(path) != "test"]

        def fit(file: str) -> tuple[int, ...]:
            path = Path(file)
            shared = len(os.path.commonprefix([path.parent.parts[::-1], tuple(folders[::-1])]))
            in_split = (self.split(file) or "train") == (split or "train")
            is_near = path.is_relative_to(table.parent)
            return shared, is_near, in_split, path.parent.name in row, name in (path.name, path.stem)

        if len(found) > 1:
            best = max(map(fit, found))
            found = [path for path in found if fit(path) == best]
        return list(map(os.path.normpath, found))


def plain_name(path: str) -> str:
    """Without the folder and the suffix, and without the leading zeros that a spreadsheet drops."""
    name = unicodedata.normalize("NFC", os.path.basename(path)).casefold()  # macOS spells accents apart
    name = os.path.splitext(name)[0] if name.endswith(common.IMAGE_TYPES) else name
    return name.lstrip("0").zfill(1) if name.isdigit() else name


# ---- which columns


def named(table: Table, flag: str, name: str) -> int:
    if not table.find(name):
        raise UserError(f"--{flag} {name}: {table.path} has the columns {table.header}")
    return table.find(name)[0]


def file_column(args: Args, table: Table, pictures: Pictures) -> int | None:
    """The column that names the most pictures. In a table without a header, the columns are named 1, 2 and so on."""
    path = Path(table.path)
    rows = [table.header, *table.rows[:: 1 + len(table.rows) // 200]]
    found = [[pictures.find(row[i], row, path, None) for row in rows] for i in range(len(table.header))]

    def merit(column: int) -> tuple[bool, int]:
        has_suffixes = any(row[column].lower().endswith(common.IMAGE_TYPES) for row in rows)
        count = len({paths[0] for paths in found[column] if paths})
        are_numbers = all(row[column].isdigit() for row in rows[1:])  # which may be of rows or classes
        is_chance = are_numbers and (2 * count < len(rows) - 1 or len(table.rows) <= len(pictures.classes))
        return (has_suffixes, count) if count and table.header[column] and not is_chance else (False, 0)

    best = max(range(len(found)), key=merit)
    if merit(best)[1] and found[best][0]:
        table.rows.insert(0, table.header)
        table.lines.insert(0, 1)
        table.header = [str(number + 1) for number in range(len(found))]
    if args.file_column and (merit(best)[1] or table.find(args.file_column)):
        return named(table, "file_column", args.file_column)
    if not merit(best)[1]:
        return None

    rivals = [i for i in range(len(found)) if merit(i) == merit(best) and found[i][1:] != found[best][1:]]
    if rivals:
        names = [table.header[i] for i in (best, *rivals)]
        raise UserError(f"{path}: any of the columns {names} may name the pictures; choose one with --file_column")
    return best


def cells(table: Table, column: int) -> list[str]:
    """pandas writes 1.0 for 1 where a column has a gap."""
    return [re.sub(r"^(\d+)[.,]0+$", r"\1", text) for text in table.texts(column)]


def is_ticks(table: Table, column: int) -> bool:
    return {text.lower() for text in cells(table, column)} <= TICKS.keys()


def label_columns(table: Table, free: list[int], folders: list[str]) -> list[int]:
    """The class column, or one column a class; none if only the pictures' `folders` can tell the class."""
    for column in free:
        if len(set(folders)) > 1 and cells(table, column) == folders:
            return [column]

    ticks = [i for i in free if is_ticks(table, i)]
    varied = [i for i in free if 1 < len(set(table.texts(i))) < max(3, len(table.rows))]
    known = [i for i in table.find(*LABEL) if i in free]
    counts = {sum(TICKS[text.lower()] for text in row) for row in zip(*(cells(table, i) for i in ticks), strict=True)}
    if len(ticks) > 1 and not set(known) - set(ticks) and (counts == {1} or not known and set(varied) <= set(ticks)):
        return ticks

    # A class's number and its name are one choice, and the name is the better.
    candidates = sorted(known or varied, key=lambda i: cells(table, i)[0].isdigit())
    choices = [table.texts(i) for i in candidates]
    are_one = len(set(zip(*choices, strict=True))) == min((len(set(choice)) for choice in choices), default=0)
    folders_compete = not known and len({folder for folder in folders if not split_of(folder)}) > 1
    if candidates and (folders_compete or not are_one):
        names = [table.header[i] for i in candidates]
        raise UserError(f"{table.path}: the class may be in any of the columns {names}; choose with --label_column")
    return candidates[:1]


def labels_of(table: Table, columns: list[int]) -> list[str]:
    """Each row's class, or nothing."""
    if len(columns) == 1:
        labels = cells(table, columns[0])
        known = set(labels)
        for row, label in enumerate(labels):
            parts = re.split(r"[\s,/+&]+", label)
            if re.search(r"[|;\n]|[\[(].*['\"],|^\[.*,", label) or (len(parts) > 1 and set(parts) <= known):
                raise UserError(f"{table.where(row)}: {label!r} is several labels; give each picture one class")
        return labels

    for column in columns:
        for row, text in enumerate(cells(table, column)):
            if text.lower() not in TICKS:
                raise UserError(f"{table.where(row)}: {table.header[column]} is {text!r}; write 0 or 1")
    labels = []
    for row, texts in enumerate(zip(*(cells(table, i) for i in columns), strict=True)):
        names = [table.header[i] for i, text in zip(columns, texts, strict=True) if TICKS[text.lower()]]
        if len(names) > 1:
            fix = "give each picture one class, or choose a column with --label_column"
            raise UserError(f"{table.where(row)} has several labels, {names}; {fix}")
        labels.append("".join(names))
    if labels.count("") > len(labels) / 10:
        raise UserError(f"{table.where(labels.index(''))} and many more tick no class; add a column for theirs")
    return labels


def splits_of(table: Table, columns: list[int]) -> list[str | None]:
    texts = table.texts(columns[0]) if columns else [""] * len(table.rows)
    for row, text in enumerate(texts):
        if text and not split_of(text):
            raise UserError(f"{table.where(row)}: the split is {text!r}; write train, val or test")
    return list(map(split_of, texts))


# ---- the samples


def read_tables(args: Args, paths: list[Path], pictures: Pictures) -> list[Sample]:
    """The first table with classes tells their columns. Another that lacks those, as a test.csv may, is passed over."""
    samples: dict[str, Sample] = {}
    headers = args.label_column
    for table in map(Table, paths):
        names = file_column(args, table, pictures)
        if names is None:
            continue

        path = Path(table.path)
        split = [i for i in table.find(*SPLIT) if i in table.find("split") or any(map(split_of, set(table.texts(i))))]
        kinds = [kind or (None if split else split_in(path, pictures.root)) for kind in splits_of(table, split)]
        found = [pictures.find(row[names], row, path, kind) for row, kind in zip(table.rows, kinds, strict=True)]
        folders = [Path(paths[0]).parent.name if paths else "" for paths in found]

        group = [i for i in table.find(*GROUP) if not (headers and i in table.find(*headers))]
        free = [i for i, name in enumerate(table.header) if name and i not in (names, *split, *group)]
        if not headers or (samples and len(headers) > 1 and table.find(*headers) and not args.label_column):
            columns = label_columns(table, free, folders)
        elif samples:
            columns = table.find(*headers)
        else:
            columns = [named(table, "label_column", name) for name in headers]
        if not columns and (headers or len(set(folders) & pictures.classes) < 2):
            continue

        headers = headers or [table.header[i] for i in columns]
        told = [f"{what} {[table.header[i] for i in its]}" for what, its in (("split", split), ("group", group)) if its]
        about = ", ".join([f"picture {table.header[names]!r}", f"class {headers or 'by folder'}", *told])
        log(f"{path}: {about}; --file_column and --label_column choose other columns")

        for row, label in enumerate(labels_of(table, columns) if columns else folders):
            if not re.fullmatch(NO_LABEL, label):
                file = the_picture(table, row, names, found[row])
                kind = kinds[row] or (None if split else pictures.split(found[row][0])) or "train"
                sample = Sample(file, [file], label, kind, table.rows[row][group[0]] if group else None)
                add(samples, sample, table.where(row))

    if samples and len(samples) < pictures.count:
        log(f"data: {pictures.count - len(samples)} pictures in {pictures.root} have no class in a table")
    return sorted(samples.values(), key=lambda sample: sample.name)


def the_picture(table: Table, row: int, column: int, found: list[str]) -> str:
    cell = f"{table.where(row)}: {table.rows[row][column]!r}"
    if not found:
        raise UserError(f"{cell} names no picture; add the picture, or remove the row")
    if len(found) > 1:
        raise UserError(f"{cell} may be {found[0]} or {found[1]}; write its folder and its suffix")
    return found[0]


def add(samples: dict[str, Sample], sample: Sample, where: str) -> None:
    """A picture may be listed again with the same class. If it is in two splits, it is not trained on."""
    earlier = samples.setdefault(sample.name, sample)
    if earlier.label != sample.label:
        found = f"{where}: {sample.name} has several labels, {earlier.label!r} and {sample.label!r}"
        raise UserError(f"{found}; give each picture one class, or give one table as --data")
    split = sample.split if earlier.split == "train" else earlier.split
    samples[sample.name] = earlier._replace(split=split, group=earlier.group or sample.group)
