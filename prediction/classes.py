"""--predict of train_cls.py."""

from typing import Any

import common
from prediction.results import Predictions, batches


def label_pictures(run: common.Run, predictor: Any) -> None:
    predictor.autocast = run.autocast
    classes = run.args.classes if "classes" in run.args.typed else None
    with Predictions(run, side_files=[classes]) as out:
        # cropped as they come: a batch of whole photos would take gigabytes
        for frames in batches(out.frames(predictor.crop), run.args.test_batch_size):
            answers = predictor.classify([frame.image for frame in frames])
            for frame, top in zip(frames, answers, strict=True):
                out.add(frame, {"top": top}, "; ".join(f"{entry['name']} {entry['score']:.0%}" for entry in top[:3]))
