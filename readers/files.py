"""Users' files: their types, saying which are not read, and writing over none."""

from pathlib import Path

import common
from common import UserError, list_files

VIDEO_TYPES = tuple(".mp4 .m4v .mov .avi .mkv .webm .wmv .flv .mpg .mpeg .mts .m2ts .ts .3gp .ogv .gif".split())
UNREAD_TYPES = tuple(".gif .heic .heif .avif .jp2 .j2k .jxl .jpe .dcm .nii .exr .hdr .pbm .pnm .tga .psd".split())
UNREAD_TYPES += (".svg", ".ico", ".dng", ".cr2", ".cr3", ".nef", ".arw")


def log_unread(folder: Path) -> None:
    """Say how many pictures have a format that is not read. If that is most of them, stop."""
    paths = list(list_files(folder))
    unread = [path for path in paths if path.lower().endswith(UNREAD_TYPES)]
    if not unread:
        return

    read = sum(path.lower().endswith(common.IMAGE_TYPES) for path in paths)
    suffixes = ", ".join(sorted({Path(path).suffix.lower() for path in unread}))
    found = f"{folder}: {len(unread)} of {len(unread) + read} pictures are {suffixes}"
    if len(unread) > read:
        raise UserError(f"{found}, which cannot be read; convert them to PNG or JPEG")
    common.log(f"warning: {found}, and are ignored; convert them to PNG or JPEG")


def write_keeping(path: Path, data: bytes) -> None:
    """Write a file. Another that has its name becomes NAME.old1."""
    if path.is_dir():
        raise UserError(f"{path} is a folder, and is to be written as a file; choose another name")
    aside = common.unused_name(path) if path.exists() and common.read_bytes(path) != data else None
    with common.replacing(path, aside) as file:
        file.write(data)
    if aside:
        common.log(f"the earlier {path.name} is kept as {aside}")
