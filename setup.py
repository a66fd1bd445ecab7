"""The checkout is flat and imports by plain names. The wheel puts it in a package, so its imports get that prefix."""

import re
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

MODULES = ["common", "train_cls", "train_flow", "train_pose", "train_skeleton"]
FOLDERS = ["compat", "models", "prediction", "projects", "readers", "tools", "video"]
OURS = "|".join(MODULES + FOLDERS)


def in_package(text: str) -> str:
    text = re.sub(rf"(?m)^( *)from (({OURS})(\.\w+)* import )", r"\1from plainvision.\2", text)
    text = re.sub(rf"(?m)^( *)(import ({OURS})\b)", r"\1from plainvision \2", text)
    text = re.sub(rf'(import_module\(f?")(?=({OURS})\b|train_\{{)', r"\1plainvision.", text)
    return re.sub(r"(?m)^sys\.path\b.*", "", text)  # our `models` and `tools` would hide the user's own


class Build(build_py):
    def run(self) -> None:
        super().run()
        for path in Path(self.build_lib).rglob("*.py"):
            if path.name == "setup.py":
                path.unlink()
            else:
                path.write_text(in_package(path.read_text("utf-8")), "utf-8")


editable = "editable_wheel" in sys.argv  # pip install -e runs the checkout itself, which needs its plain names
setup(
    cmdclass={"build_py": Build},
    package_dir={"plainvision": "."},
    packages=["plainvision", *FOLDERS] if editable else ["plainvision"],
    py_modules=MODULES if editable else [],
    package_data={"plainvision": [f"{folder}/**/*.{kind}" for folder in FOLDERS for kind in ("py", "json")]},
)
