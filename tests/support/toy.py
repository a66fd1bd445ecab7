"""The smallest task that uses all of `Run`: it fits a line, and predicts a picture's mean. A run takes milliseconds."""

import os
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
import common

# isort: split
import numpy as np
import torch

RECIPES = {
    "demo": dict(total_iter=12, eval_steps=4, batch_size=4, lr=0.05),
    "paper": dict(total_iter=2, eval_every=0, batch_size=10, gpu_batch=4),
}


class Points:
    def __init__(self, folder):
        self.files = [Path(folder, name) for name in common.list_folder(Path(folder))] if folder else []
        self.checksum = common.data_checksum([path.name for path in self.files], self.files)

    def __len__(self):
        return len(self.files) or 16

    def __getitem__(self, index):
        if self.files:
            common.read_bytes(self.files[index])
        x = np.random.randn(3).astype(np.float32)
        return {"x": x, "y": 2 * x[:2]}


def build_model():
    return torch.nn.Linear(3, 2)


def probe(model, spec):
    return model(torch.from_numpy(common.pattern(4, 3)).to(next(model.parameters()).device))


def before_update(run):
    """Tests replace this; TOY_STOP=STEP does it from outside."""
    if os.environ.get("TOY_STOP") == str(run.step + 1):
        signal.raise_signal(signal.SIGTERM)


def mean_of(frame):
    return round(float(frame.image.mean()))


@torch.no_grad()
def evaluate(run, model, dataset):
    errors = {}
    for batch in run.eval_batches(dataset):
        errors.update(zip(batch["index"], (model(batch["x"]) - batch["y"]).abs().mean(1).tolist(), strict=True))
    return {"samples": len(dataset), "error": float(np.mean(run.gather(errors)))}


def predict(run):
    from prediction.results import Predictions

    with Predictions(run) as out:
        for frame in out.frames():
            if frame.time is None:
                common.write_image(out.file_for(frame, ".png"), frame.image)
            out.add(frame, {"mean": mean_of(frame)}, line="done")
        for video in out.videos():
            out.show(video, lambda frame, row: np.full_like(frame.image, row["mean"]))


def parse_args(argv):
    parser = common.Parser("toy", __doc__, RECIPES)
    parser.group("training")("--optimizer", "a class of torch.optim", "SGD")
    parser.add_video_flags()
    return parser.resolve(parser.typed(argv), "demo")


@common.command()
def main(argv=None):
    args = parse_args(argv)
    with common.Run(args) as run:
        model = build_model()
        net = run.prepare(model, {"names": list(np.array(["a", "b"])), "count": np.int64(2)}, probe=probe)
        if args.predict:
            return predict(run)
        dataset = Points(args.data)
        if args.test:
            return run.write_test({"val": evaluate(run, model, dataset)})

        optimizer = run.optimizer(getattr(torch.optim, args.optimizer), model.parameters())
        for batches in run.rounds(dataset, optimizer, score_start=True):
            for batch in batches:
                before_update(run)
                run.update((net(batch["x"]) - batch["y"]).square().mean())
            results = {"val" + ending: evaluate(run, scored, dataset) for ending, scored in run.models.items()}
            run.report(results, "error")


if __name__ == "__main__":
    main()
