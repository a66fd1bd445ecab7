"""These checks need `torch.cuda`, so pytest takes them only by name: see tests/test_cuda.py and `make test-gpu`."""

import json

import cv2
import numpy as np
import pytest
from support import save_pickle, write_coco, write_flow_pairs


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A batch or more of each recipe's data. Pictures may be small, as the scripts resize them."""
    root = tmp_path_factory.mktemp("full_size")

    keypoint = np.random.default_rng(0).normal(size=(2, 30, 25, 3)).astype(np.float32)
    clips = [dict(frame_dir=str(i), label=i % 60, keypoint=keypoint) for i in range(60)]
    split = {"train": [clip["frame_dir"] for clip in clips], "val": ["0"]}
    save_pickle(root / "skeleton", {"annotations": clips, "split": split})

    for part, count in {"train": 20, "val": 1}.items():
        write_flow_pairs(root / "flow" / part, range(count))

    for part, count in {"train": 1024, "val": 2}.items():
        for i in range(count):
            (folder := root / "cls" / part / f"class{i % 2}").mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(folder / f"{i}.png"), np.full((32, 32, 3), i % 256, np.uint8))

    for part, count in {"train": 32, "val": 1}.items():
        coco = write_coco(root / "pose", part, range(count))
        coco["categories"][0]["keypoints"] = [f"joint{i}" for i in range(17)]
        for annotation in coco["annotations"]:
            annotation["keypoints"] = (annotation["keypoints"] * 3)[: 17 * 3]
        (root / "pose" / f"{part}.json").write_text(json.dumps(coco))
    return root
