"""These checks need `torch.cuda`, so pytest takes them only by name: see ../test_cuda.py and `make test-gpu`."""

import json

import cv2
import numpy as np
import pytest
from support import save_pickle, write_coco, write_flow_pairs


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A batch or more of each recipe's data. Pictures may be small, as the scripts resize them."""
    root = tmp_path_factory.mktemp("full_size")

    rng = np.random.default_rng(0)
    keypoints = rng.normal(size=(61, 2, 30, 25, 3)).astype(np.float32)
    clips = [dict(frame_dir=str(i), label=i % 60, keypoint=keypoint) for i, keypoint in enumerate(keypoints)]
    split = {"train": [clip["frame_dir"] for clip in clips[1:]], "val": ["0"]}
    save_pickle(root / "skeleton", {"annotations": clips, "split": split})

    for part, numbers in {"train": range(20), "val": [20]}.items():
        write_flow_pairs(root / "flow" / part, numbers)

    for part, count in {"train": 1024, "val": 2}.items():
        for i in range(count):
            (folder := root / "cls" / part / f"class{i % 2}").mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(folder / f"{i}.png"), rng.integers(256, size=(32, 32, 3), dtype=np.uint8))

    for part, numbers in {"train": range(32), "val": range(32, 33)}.items():
        coco = write_coco(root / "pose", part, numbers)
        coco["categories"][0]["keypoints"] = [f"joint{i}" for i in range(17)]
        for annotation in coco["annotations"]:
            annotation["keypoints"] = (annotation["keypoints"] * 3)[: 17 * 3]
        (root / "pose" / f"{part}.json").write_text(json.dumps(coco))
    return root
