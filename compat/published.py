"""What the converters of weights share: fetching them by name, and renaming their tensors."""

import difflib
import re

import common
from common import Record, UserError


def fetch(name: str, addresses: dict[str, str], page: str, sha256: str = "") -> Record:
    """The checkpoint of this name, downloaded once. `page` lists the names."""
    if name not in addresses:
        close = difflib.get_close_matches(name, addresses)
        fix = f"did you mean {', '.join(close)}?" if close else f"{page} lists the names"
        raise UserError(f"{name}: no such file, and no weights of that name; {fix}")
    return common.read_checkpoint(common.download(addresses[name], sha256=sha256)) | {"source": name}


def renamed(state: Record, patterns: Record) -> Record:
    """With each pattern in the tensors' names replaced, in order."""
    for pattern, ours in patterns.items():
        state = {re.sub(pattern, ours, name): value for name, value in state.items()}
    return state
