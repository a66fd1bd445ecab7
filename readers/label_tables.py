"""Pictures whose classes are in csv or tsv tables, as from a spreadsheet, Kaggle, Roboflow or Label Studio."""

import os
import re
import unicodedata
import urllib.parse
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import common
from common import Args, UserError, log
from readers import masks
from readers.holdout import Sample
from readers.splits import split_of
from readers.tables import TABLE_TYPES, Table

LABEL = "label labels label_name class class_name class_id category target choice kind species breed diagnosis".split()
SPLIT = "split set subset partition dataset phase".split()
GROUP = "group group_id subject subject_id patient patient_id".split()
TICKED = {"1", "true", "yes", "x"}
TICKS = TICKED | {"0", "false", "no", ""}
NO_LABEL = r"|NA|nan|NaN|[Nn]/[Aa]|Unlabeled|#N/A|#[A-Z/0]+[!?]"  # the last are a spreadsheet's errors
SUFFIXES = tuple(".csv .tsv .xlsx .xls .ods .json .jsonl .parquet .txt".split())  # of what may be a table
BY_FOLDERS = "--no_find_table takes the folders for the classes"


def read(args: Args, root: Path) -> tuple[list[str], list[Sample]] | None:
    """The class names, and the samples with such a name for a label. None where folders tell the classes."""
    samples = []
    if root.is_file():
        samples = read_tables(args, [root], Pictures(args, root.parent))
        if not samples:
            raise UserError(f"{root} gives a class for no picture beside it; give --data a folder that holds both")
    elif args.find_table:
        samples = read_folder(args, root)

    if idle := args.typed & ({"train_folder", "val_folders"} if samples else {"file_column", "label_column"}):
        raise UserError(f"--{min(idle)} has no effect, as {'a' if samples else 'no'} table gives the classes of {root}")

    names = sorted({sample.label for sample in samples}, key=lambda name: name.zfill(20) if name.isdigit() else name)
    spellings: dict[str, str] = {}
    for name in names:
        first = spellings.setdefault(" ".join(plain(name).split()), name)
        if first != name:
            raise UserError(f"{root}: the table has the classes {first!r} and {name!r}; spell them in one way")
    return (names, samples) if samples else None


def plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()  # macOS spells accents apart


# ---- which tables


def near_the_top(root: Path) -> list[Path]:
    """The files that may be tables, those for training first. A run's own results and Kaggle's form are left out."""
    found = []
    for path in map(Path, common.list_files(root, SUFFIXES)):
        is_result = "submission" in path.name.lower() or (path.parent / "metrics.jsonl").exists()
        is_note = re.fullmatch(r"(?i)(?!.*(label|annot|train|val|test|list)).*\.txt", path.name)
        if len(path.relative_to(root).parts) <= 3 and not (is_result or is_note):
            found.append(path)
    return sorted(found, key=lambda path: table_split(path, root) not in (None, "train"))


def why_unread(root: Path) -> str:
    """The end of a message about folders that give no classes."""
    paths = near_the_top(root)
    return f" ({paths[0]} is not used: a table is a csv with these pictures' names and their classes)" if paths else ""


def read_folder(args: Args, root: Path) -> list[Sample]:
    """The samples of the tables that lie in `root`, unless those only repeat what its class folders say."""
    found = near_the_top(root)
    samples = []
    if paths := [path for path in found if path.suffix.lower() in TABLE_TYPES]:
        pictures = Pictures(args, root)
        has_classes = len(pictures.classes) > 1
        try:
            samples = read_tables(args, paths, pictures)
        except UserError as error:
            raise UserError(f"{error} ({BY_FOLDERS})" if has_classes else error) from None

    if not samples:
        are_batches = re.search(r"(?i)images|imgs|(batch|part)\W?_?\d", "/".join(common.list_subfolders(root)))
        for path in sorted(set(found) - set(paths)):
            if re.match(r"(?i)\.(xls|ods)", path.suffix) or (are_batches and path.parent == root):
                raise UserError(f"{path} may hold the classes, and is not read; save it as csv, or {BY_FOLDERS}")
    elif not args.label_column:
        says_more = any(s.group or s.split != (pictures.split(s.name) or "train") for s in samples)
        if not says_more and all(s.label in Path(s.name).parts for s in samples):
            return []
        if has_classes and 2 * len(samples) < pictures.count:
            cause = f"{paths[0]} gives classes for only {len(samples)} of {pictures.count} pictures"
            raise UserError(f"{cause}; give it as --data to train on those, or {BY_FOLDERS}")
    return samples


def first_split(names: Iterable[str]) -> str | None:
    return next(filter(None, map(split_of, names)), None)


def table_split(path: Path, root: Path) -> str | None:
    """By the table's name, or else by a folder that it lies in."""
    return first_split(reversed(path.relative_to(root).parts))


# ---- which pictures


class Pictures:
    """The pictures under a folder, found by the names that a table has for them."""

    def __init__(self, args: Args, root: Path) -> None:
        self.root = root
        paths = list(map(os.path.normpath, common.list_files(root, common.IMAGE_TYPES)))
        folders = set(map(os.path.dirname, paths))
        self.splits = {folder: first_split(os.path.relpath(Path(folder), root).split(os.sep)) for folder in folders}
        self.folders = set(map(os.path.basename, folders))
        self.classes = {name for name in self.folders if not split_of(name)}

        self.by_name = defaultdict(list)
        self.count = 0  # of those that should have a class
        for path in sorted(set(paths) - masks.find(args, paths)):
            self.by_name[plain_name(path)].append(path)
            self.count += self.split(path) != "test"

    def split(self, path: str) -> str | None:
        return self.splits.get(os.path.dirname(path))

    def find(self, row: list[str], column: int, folder: Path, split: str | None = None) -> list[str]:
        """The pictures that fit this cell best, of a table in `folder`."""
        text = row[column].replace("\\", "/")
        if is_picture(text) and os.path.isfile(folder / text):
            return [os.path.normpath(folder / text)]
        if plain_name(text) not in self.by_name:  # Label Studio quotes a name, and puts a hash before it
            text = re.sub(r"(?<=/)[0-9a-f]{8}-", "", urllib.parse.unquote(text))

        *parents, name = text.split("/")
        found = self.by_name.get(plain_name(name), [])
        if parents and parents[-1] in self.folders:
            found = [path for path in found if Path(path).parent.name == parents[-1]]
        if split == "train":  # competitions number their unlabelled pictures as they do the others
            found = [path for path in found if self.split(path) != "test"]

        def fit(file: str) -> tuple[int, ...]:
            path = Path(file)
            shared = len(os.path.commonprefix([path.parent.parts[::-1], tuple(parents[::-1])]))
            in_split = (self.split(file) or "train") == (split or "train")
            return (
                shared,
                path.is_relative_to(folder),
                in_split,
                path.parent.name in row,
                name in (path.name, path.stem),
            )

        if len(found) < 2:
            return found
        best = max(map(fit, found))
        return [path for path in found if fit(path) == best]


def is_picture(name: str) -> bool:
    return name.lower().endswith(common.IMAGE_TYPES)


def plain_name(path: str) -> str:
    """Without the folder and the suffix, and without the leading zeros that a spreadsheet drops."""
    name = plain(os.path.basename(path))
    name = os.path.splitext(name)[0] if is_picture(name) else name
    return name.lstrip("0").zfill(1) if name.isdigit() else name


# ---- which columns


def named(table: Table, flag: str, name: str) -> int:
    if not table.find(name):
        raise UserError(f"--{flag} {name}: {table.path} has the columns {table.header}")
    return table.find(name)[0]


def file_column(args: Args, table: Table, pictures: Pictures) -> int | None:
    """The column that names the most pictures. A table without a header gets one: 1, 2 and so on."""
    folder = Path(table.path).parent
    rows = table.rows[:: 1 + len(table.rows) // 200]
    found = {}  # for each column that may be the one, each row's pictures
    merits = {}
    for column, header in enumerate(table.header):
        found[column] = [pictures.find(row, column, folder)[:1] for row in rows]
        count = len(set().union(*found[column]))
        are_numbers = all(row[column].isdigit() for row in rows)  # which may be of rows or classes
        is_chance = are_numbers and (2 * count < len(rows) or len(table.rows) <= len(pictures.classes))
        if count and header and not is_chance:
            merits[column] = any(is_picture(row[column]) for row in rows), count

    best = [column for column in merits if merits[column] == max(merits.values())]
    if best and pictures.find(table.header, best[0], folder):
        table.rows.insert(0, table.header)
        table.lines.insert(0, 1)
        table.header = [str(column + 1) for column in found]

    if args.file_column and (best or table.find(args.file_column)):
        return named(table, "file_column", args.file_column)
    if any(found[column] != found[best[0]] for column in best):
        names = [table.header[column] for column in best]
        raise UserError(f"{table.path}: any of the columns {names} may name the pictures; choose with --file_column")
    return best[0] if best else None


def label_columns(table: Table, free: list[int], folders: list[str]) -> list[int]:
    """The class column, or one column a class; none if only the pictures' `folders` can tell the class."""
    cells = {i: table.texts(i) for i in free}
    if len(set(folders)) > 1 and (same := [i for i in free if cells[i] == folders]):
        return same[:1]

    known = [i for i in table.find(*LABEL) if i in free]
    candidates = known or [i for i in free if 1 < len(set(cells[i])) < max(3, len(table.rows))]
    ticks = [i for i in free if set(map(str.lower, cells[i])) <= TICKS]
    if len(ticks) > 1 and set(known) <= set(ticks):
        one_each = all(sum(row[i].lower() in TICKED for i in ticks) == 1 for row in table.rows)
        if one_each or (not known and set(candidates) <= set(ticks)):
            return ticks

    # A class's number and its name are one choice, and the name is the better.
    choices = {tuple(row[i] for i in candidates) for row in table.rows}
    folders_compete = not known and len({folder for folder in set(folders) if not split_of(folder)}) > 1
    if any(folders_compete or len(set(cells[i])) < len(choices) for i in candidates):
        names = [table.header[i] for i in candidates]
        raise UserError(f"{table.path}: the class may be in any of the columns {names}; choose with --label_column")
    return sorted(candidates, key=lambda i: cells[i][0].isdigit())[:1]


def labels_of(table: Table, columns: list[int]) -> list[str]:
    """Each row's class, or nothing."""
    if len(columns) == 1:
        labels = table.texts(columns[0])
        known = set(labels)
        for line, label in enumerate(labels):
            parts = re.split(r"[\s,/+&]+", label)
            if re.search(r"[|;\n]|[\[(].*['\"],|^\[.*,", label) or (len(parts) > 1 and set(parts) <= known):
                raise UserError(f"{table.where(line)}: {label!r} is several labels; give each picture one class")
        return labels

    labels = []
    for line, row in enumerate(table.rows):
        if odd := {row[i].lower() for i in columns} - TICKS:
            raise UserError(f"{table.where(line)}: a class's column has {min(odd)!r}; write 0 or 1")
        names = [table.header[i] for i in columns if row[i].lower() in TICKED]
        if len(names) > 1:
            fix = "give each picture one class, or choose a column with --label_column"
            raise UserError(f"{table.where(line)} has several labels, {names}; {fix}")
        labels.append("".join(names))
    if labels.count("") > len(labels) / 10:
        raise UserError(f"{table.where(labels.index(''))} and many more tick no class; add a column for theirs")
    return labels


# ---- the samples


def read_tables(args: Args, paths: list[Path], pictures: Pictures) -> list[Sample]:
    """The first table with classes tells their columns. Another that lacks those, as a test.csv may, is passed over."""
    samples: dict[str, Sample] = {}
    headers = args.label_column or []
    for path in paths:
        table = Table(path)
        names = file_column(args, table, pictures)
        if names is None:
            continue
        table.rows = [[re.sub(r"^(\d+)[.,]0+$", r"\1", cell) for cell in row] for row in table.rows]  # pandas's 1.0

        split = [i for i in table.find(*SPLIT) if i in table.find("split") or first_split(set(table.texts(i)))]
        kinds = splits_of(table, split[0]) if split else [table_split(path, pictures.root)] * len(table.rows)
        found = [pictures.find(row, names, path.parent, kind) for row, kind in zip(table.rows, kinds, strict=True)]
        folders = [Path(its[0]).parent.name if its else "" for its in found]

        columns = table.find(*headers)
        group = [i for i in table.find(*GROUP) if i not in columns]
        free = [i for i, name in enumerate(table.header) if name and i not in (names, *split, *group)]
        if not headers or (len(headers) > 1 and columns and not args.label_column):  # each split may tick other classes
            columns = label_columns(table, free, folders)
        elif not samples:
            columns = [named(table, "label_column", name) for name in headers]
        if not columns and (headers or len(set(folders) & pictures.classes) < 2):
            continue

        headers = headers or [table.header[i] for i in columns]
        roles = {"picture": [names], "class": columns, "split": split, "group": group}
        taken = ", ".join(f"{role} {[table.header[i] for i in its]}" for role, its in roles.items() if its)
        log(f"{path}: {taken}; --file_column and --label_column choose other columns")

        for line, label in enumerate(labels_of(table, columns) if columns else folders):
            if re.fullmatch(NO_LABEL, label):
                continue
            row, where = table.rows[line], table.where(line)
            if not found[line]:
                raise UserError(f"{where}: {row[names]!r} names no picture; add the picture, or remove the row")
            file, *others = found[line]
            if others:
                raise UserError(f"{where}: {row[names]!r} may be {file} or {others[0]}; write its folder and suffix")

            kind = kinds[line] or (not split and pictures.split(file)) or "train"
            sample = Sample(file, [file], label, kind, row[group[0]] if group else None)
            samples[file] = joined(samples.get(file, sample), sample, where)

    if samples and (missing := pictures.count - len(samples)) > 0:
        log(f"data: no table gives a class for {common.plural(missing, 'picture')} in {pictures.root}")
    return [samples[file] for file in sorted(samples)]


def splits_of(table: Table, column: int) -> list[str | None]:
    texts = table.texts(column)
    for line, text in enumerate(texts):
        if text and not split_of(text):
            raise UserError(f"{table.where(line)}: the split is {text!r}; write train, val or test")
    return list(map(split_of, texts))


def joined(earlier: Sample, sample: Sample, where: str) -> Sample:
    """A picture may be listed again with the same class. If it is in two splits, it is not trained on."""
    if earlier.label != sample.label:
        found = f"{where}: {sample.name} has several labels, {earlier.label!r} and {sample.label!r}"
        raise UserError(f"{found}; give each picture one class, or give one table as --data")
    scored = sample if earlier.split == "train" else earlier
    return scored._replace(group=earlier.group or sample.group)
