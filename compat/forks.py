"""Which script a tool runs for a checkpoint: the stock one, or a fork that the user names. A file never decides."""

from __future__ import annotations

import importlib
import sys
import zlib
from pathlib import Path
from typing import Any

import common
from common import Record, UserError

# checksums["script"] of the releases that stored no "answer": the crc32 of common.py and then the script.
RELEASED = {
    "cls": (0xC8AB96CE, 0xBBCD1F33),
    "flow": (0xD97A293B, 0x13DB4159),
    "pose": (0x74D25344, 0x6E440F3A),
    "skeleton": (0x44B89098, 0xFD104F33),
    "events": (0xAFA2C0B4,),
    "faces": (0xCA5093EB,),
}
HELP = "the fork that trained the weights, such as the copy in their run folder"


def load_script(task: str, file: Path | None) -> Any:
    if not file and task in ("events", "faces"):
        return importlib.import_module(f"projects.train_{task}")
    if not file:
        return importlib.import_module(f"train_{task}")
    if file.suffix != ".py" or not file.is_file():
        raise UserError(f"--script {file} is no Python file; name {HELP}")

    sys.path.append(str(file.resolve().parent))  # for the fork's own modules
    try:
        script = common.import_path(file.resolve())
        script.read_checkpoint  # noqa: B018
    except (ImportError, AttributeError) as error:
        fix = "use the tools of the fork's own checkout, or carry its edits over to this release's script"
        raise UserError(f"--script {file} does not fit this release ({error}); {fix}") from None
    return script


def refuse_unknown_code(checkpoint: Record, model_file: str | None) -> None:
    """The script tests a checkpoint's "answer" as it loads. One that has none must come from an unedited release."""
    if not checkpoint["ours"] or checkpoint.get("answer") is not None:
        return
    stock = list(RELEASED.get(checkpoint["task"], ()))
    if model_file:
        stock += [zlib.crc32(common.read_bytes(model_file), checksum) for checksum in stock]
    if checkpoint["checksums"].get("script") not in stock:
        raise UserError(
            f"{checkpoint['source']} was trained by edited code, or with a --model file, and the stock network may "
            f"answer differently; give that file, or --script FILE: the fork, or train_{checkpoint['task']}.py itself "
            "if the edits do not touch the network and its input"
        )
