"""--predict of train_skeleton.py."""

import contextlib
from collections.abc import Iterator
from typing import Any

import common
from common import Record, UserError
from prediction.results import Predictions, batches
from readers import clip_checks, clips

# isort: split
import torch


def label_clips(run: common.Run, describe: Any, make_predictor: Any) -> None:
    """With the script's describe and Predictor. PYSKL's weights learn from the first clips what their input is."""
    args = run.args
    with Predictions(run, args.predict, [args.classes, args.config]) as out:
        files: dict[str, Record] = {}  # the first that shows somebody; it is not read twice
        for path in args.predict:
            with contextlib.suppress(UserError, OSError):  # it is named below
                if len(clip_checks.sample_poses((first := read_file(path))["clips"])):
                    files[path] = first
                    break

        predictor: Any = None
        if files or (run.checkpoint["ours"] and not args.config):
            data: Record = next(iter(files.values()), {"clips": []})
            spec = describe(args, run.checkpoint, data, data["clips"])
            predictor = make_predictor(run.checkpoint, run.device, args.model_file, spec)
            predictor.average = args.average_clips

        def read(path: str) -> Iterator[tuple[str, Record]]:
            data = files.pop(path, None) or read_file(path)
            for error in data["errors"]:
                out.skip(error)
            if predictor:
                clip_checks.check_run(args, spec, data["clips"], path)
            return ((entry["id"], entry) for entry in data["clips"])

        def samples() -> Iterator[tuple[Any, Any]]:
            for item, entry in out.items(read):
                with out.skipping():
                    yield item, predictor.sample(entry, item.path) if predictor else None

        views = clip_checks.options_of(spec["pipelines"]["test"]).get("num_clips", 1) if predictor else 1
        for batch in batches(samples(), max(1, args.test_batch_size // views)):
            items, inputs = zip(*batch, strict=True)
            with torch.no_grad(), run.autocast():  # in this order, or it is training's precision
                answers = predictor.answer(inputs) if predictor else [[]] * len(items)

            for item, top in zip(items, answers, strict=True):
                out.add(item, {"top": top}, f"{top[0]['name']} ({top[0]['score']:.0%})" if top else "")
                if not top:
                    common.log(f"warning: {item.name} shows nobody, so it gets no label")


def read_file(path: str) -> Record:
    """A file's contents, with its sound "clips" and the "errors" of the others."""
    data: Record = clips.read_annotations(path) | {"clips": [], "errors": []}
    clips.unpack_rows(data["annotations"])
    for entry in data["annotations"]:
        try:
            data["clips"].append(clip_checks.tidy(entry, path))
        except UserError as error:
            data["errors"].append(error)
    return data
