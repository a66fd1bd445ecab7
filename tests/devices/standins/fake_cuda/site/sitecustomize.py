"""With this folder on PYTHONPATH, every Python process has the stand-in GPUs, also those that a launcher starts."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))
import fake_cuda  # noqa: F401
