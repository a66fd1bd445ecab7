"""Export a trained model to ONNX, with a free batch size, and check it with onnxruntime against the Predictor.

python tools/export.py work_dirs/RUN/best.pth model.onnx
python tools/export.py raft-things.pth raft.onnx --size 436 1024 --iters 12
"""

import argparse
import contextlib
import io
import json
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common  # first: it sets what torch and OpenCV read as they load
from common import Args, Record, UserError, log

# isort: split
import numpy as np
import torch

from compat import flow_weights, forks, skeleton_weights
from compat.onnx_graphs import BATCH, SKELETON_FLAGS, TASKS, Graph
from readers import files

OPSET = 17
TOLERANCE = 0.005
MAX_BYTES = 2**31 - 2**24  # an ONNX file holds 2 GiB, and the nodes need some of it
ZOOS: Record = {"flow": flow_weights.WEIGHTS, "skeleton": skeleton_weights.WEIGHTS}

# Of the names of other projects' tensors. The first that is found decides: DCEIFlow has RAFT's parts too.
TELLING_PARTS = dict(
    enet="events", fnet="flow", feature_encoder="flow", cls_head="skeleton", hm_hp="pose", landmarks="faces"
)


def find_task(source: str) -> str:
    if common.is_name(source):
        task = next((task for task, zoo in ZOOS.items() if source in zoo), "cls")
    elif (checkpoint := common.read_checkpoint(source))["ours"]:
        if checkpoint["task"] not in TASKS:
            fix = f"give --script, and as --task the one of {', '.join(TASKS)} that it is a fork of"
            raise UserError(f"{source} is of train_{checkpoint['task']}.py; {fix}")
        return checkpoint["task"]
    else:
        parts = {part for name in checkpoint["state_dict"] for part in name.split(".")}
        task = next((task for part, task in TELLING_PARTS.items() if part in parts), "cls")
    log(f"by its names, {source} is for train_{task}.py; --task overrides that")
    return task


def build_graph(args: Args) -> tuple[Graph, torch.nn.Module]:
    """The graph, and a module that has its weights and its forward."""
    task = args.task or find_task(args.weights)
    build, flags = TASKS[task]
    for name in ("size", "iters", "classes", *SKELETON_FLAGS):
        if getattr(args, name) and name not in flags:
            raise UserError(f"--{name} does not apply to a {task} model; leave it out")

    script = forks.load_script(task, args.script)
    checkpoint = script.read_checkpoint(args.weights)
    if args.edited:
        checkpoint.pop("answer", None)
    elif not args.script:
        forks.refuse_unknown_code(checkpoint, args.model)
    predictor = script.Predictor(checkpoint, "cpu", model_file=args.model)
    if sum(value.nbytes for value in predictor.model.state_dict().values()) > MAX_BYTES:
        raise UserError(f"{args.weights} is too large: an ONNX file holds 2 GiB")

    graph = build(script, predictor, args)
    graph.metadata["task"] = task
    if args.classes:
        names, count = common.read_lines(args.classes), len(graph.metadata["names"])
        if len(names) != count:
            raise UserError(f"{args.classes}: {len(names)} names for {count} classes; give one a line, in label order")
        graph.metadata["names"] = names

    module = torch.nn.ModuleDict({"model": predictor.model})
    module.forward = graph.forward  # type: ignore[method-assign]
    return graph, module.eval().requires_grad_(False)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """The exporter warns of each size that becomes a constant, and when it fails its C++ prints the whole graph."""
    sys.stdout.flush()
    with warnings.catch_warnings(), open(os.devnull, "wb") as nowhere, open(os.dup(1), "wb") as stdout:
        warnings.simplefilter("ignore")
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(stdout.fileno(), 1)


def trace(graph: Graph, module: torch.nn.Module, args: Args) -> bytes:
    """With the TorchScript exporter: the one built on torch.export is far slower, and fails on RAFT in torch 2.13."""
    inputs = tuple(torch.from_numpy(array[:-1]) for array in graph.example.values())  # the check has another batch size
    axes = dict.fromkeys(graph.example, {0: "N"} | graph.free_axes) | {graph.output: {0: "N"}}
    names: Any = dict(input_names=list(graph.example), output_names=[graph.output], dynamic_axes=axes)

    file: Any = io.BytesIO()
    try:
        with silenced():
            torch.onnx.export(module, inputs, file, dynamo=False, opset_version=OPSET, **names)
    except torch.onnx.OnnxExporterError as error:
        raise UserError(f"ONNX cannot express this model ({error!s:.200}); rewrite that operation") from None
    except (RuntimeError, AssertionError, ValueError) as error:
        if not args.size:  # some models, such as vision transformers, take only the size that they were trained at
            raise
        raise UserError(
            f"--size: the model fails at that size ({error!s:.200}); leave it out, or give another"
        ) from None
    return file.getvalue()


def check(onnxruntime: Any, graph: Graph, data: bytes) -> np.ndarray:
    """The output for the example, if it is the Predictor's."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors come as exceptions too
    options.intra_op_num_threads = torch.get_num_threads()

    fix = "the model's forward must not branch on values, nor turn the batch size into a Python number as len() does"
    try:
        session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        (output,) = session.run(None, {entry.name: graph.example[entry.name] for entry in session.get_inputs()})
    except Exception as error:  # its errors share no base class
        raise UserError(f"onnxruntime fails on a batch of {BATCH} ({error!s:.200}); {fix}") from None

    difference = graph.difference(graph.answers(), output) if len(output) == BATCH else np.inf
    if not difference <= TOLERANCE:
        raise UserError(f"the exported model differs from the Predictor by {difference:.2g}, so is not written; {fix}")
    log(f"on a batch of {BATCH}, onnxruntime differs from the Predictor by {difference:.1g}")
    return output


def parse_args(argv: list[str] | None) -> Args:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    side = common.number(int, 1, common.MAX_SIDE)
    add("weights", help="anything that --checkpoint takes")
    add("out", type=Path, help="the .onnx file to write")
    add("--size", nargs=2, type=side, metavar=("H", "W"), help="of the pictures that go in")
    add("--iters", type=common.number(int, 1, 100), help="flow: refinements; otherwise as --predict")
    add("--model", help="the file of a model of your own")
    add("--script", type=Path, help=forks.HELP)
    add("--edited", action="store_true", help="export them although other code trained them")
    add("--task", choices=TASKS, help="for another project's weights; otherwise recognised")
    add("--classes", help="a file of class names in label order, for weights that have none")
    for name in SKELETON_FLAGS:
        add(f"--{name}", nargs="+" if name == "feats" else 1, help="as in train_skeleton.py")
    args = parser.parse_args(argv)

    if args.out.suffix.lower() != ".onnx" or args.out.is_dir():
        raise UserError(f"{args.out} is to be written, so it must be a file whose name ends in .onnx")
    if args.model and not (args.model.endswith(".py") and os.path.isfile(args.model)):
        raise UserError(f"--model {args.model} is no Python file; only a model of your own needs the flag")
    if args.weights.lower().endswith(".onnx"):
        raise UserError(f"{args.weights} is ONNX already; export a model that was trained from it")
    if os.path.isdir(args.weights):
        raise UserError(f"{args.weights} is a folder; name the weights, such as its best.pth")
    return args


def as_text(name: str, array: np.ndarray) -> str:
    return f"{name} (N, {', '.join(map(str, array.shape[1:]))})"


@common.command()
def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    import onnx
    import onnxruntime

    graph, module = build_graph(args)
    data = trace(graph, module, args)
    output = check(onnxruntime, graph, data)

    model = onnx.load_from_string(data)
    for axis, size in zip(model.graph.output[0].type.tensor_type.shape.dim[1:], output.shape[1:], strict=True):
        axis.dim_value = size  # the exporter leaves some of them unknown
    onnx.helper.set_model_props(model, {name: json.dumps(value) for name, value in graph.metadata.items()})
    files.write_keeping(args.out, model.SerializeToString())

    inputs = " and ".join(as_text(*entry) for entry in graph.example.items())
    log(f"wrote {args.out}: {inputs} -> {as_text(graph.output, output)}")


if __name__ == "__main__":
    main()
