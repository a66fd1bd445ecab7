"""What Google's models of bodies and of hands share: their files, a detector, and crops.

Whatever is followed lies in a circle, given as two points: the centre, and the point of the rim that is "up". A
detector proposes circles. A landmark model reads the crop around one, and gives the joints and the next frame's circle.
"""

import hashlib
from pathlib import Path

import common
from common import UserError

# isort: split
import cv2
import numpy as np
import torch

ADDRESS = "https://storage.googleapis.com/mediapipe-assets"
FILES = {  # the sha256, and the places in Google's store, which moves files and replaces them under the same name
    "pose_detection.tflite": (
        "9ba9dd3d42efaaba86b4ff0122b06f29c4122e756b329d89dca1e297fd8f866c",
        {"": 1678737489600422, "tasks/testdata/vision/": 1782185215901406},
    ),
    "pose_landmark_full.tflite": (
        "e9a5c5cb17f736fafd4c2ec1da3b3d331d6edbe8a0d32395855aeb2cdfd64b9f",
        {"": 1661875894245786, "modules/pose_landmark/": 1782183658450386},
    ),
    "palm_detection_full.tflite": (
        "1b14e9422c6ad006cde6581a46c8b90dd573c07ab7f3934b5589e7cea3f89a54",
        {"tasks/testdata/vision/": 1782185042117966},
    ),
    "hand_landmark_full.tflite": (
        "11c272b891e1a99ab034208e23937a8008388cf11ed2a9d776ed3d01d0ba00e3",
        {"tasks/testdata/vision/": 1782184776133771},
    ),
}
WHEEL = "pip download --no-deps --python-version 3.12 --platform win_amd64 mediapipe==0.10.21"
BY_HAND = f"on any system, {WHEEL}, unzip that wheel, and give its folder as --pose"


def fetch(name: str, folder: str | None) -> Path:
    """The file in `folder`, at any depth. Without a folder it is downloaded, once."""
    if folder:
        for path in Path(folder).rglob(name):
            return path
        raise UserError(f"--pose {folder} holds no {name}; leave the flag out to download it, or {BY_HAND}")

    sha256, places = FILES[name]
    errors = []
    for place, revision in places.items():
        try:
            return common.download(f"{ADDRESS}/{place}{name}?generation={revision}", sha256=sha256)
        except UserError as error:
            errors.append(error)
    raise UserError(f"{errors[0]}: {BY_HAND}")


def pruned(content: bytes, outputs: list[str]) -> bytes:
    """A TFLite model with only these outputs. The body's landmark model spends a quarter of its time on a mask."""
    import flatbuffers
    from ai_edge_litert.schema_py_generated import ModelT

    model = ModelT.InitFromPackedBuf(content, 0)
    graph = model.subgraphs[0]
    by_name = {graph.tensors[index].name.decode(): index for index in graph.outputs}
    graph.outputs = [by_name[name] for name in outputs]

    needed = set(graph.outputs)
    for operator in reversed(graph.operators):
        if needed.intersection(operator.outputs):
            needed.update(operator.inputs)
    graph.operators = [operator for operator in graph.operators if needed.intersection(operator.outputs)]

    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


class Network:
    """One .tflite file, as a function from a BGR picture of (side, side, 3) to `outputs`. Black is `low`, white 1."""

    def __init__(self, name: str, folder: str | None, side: int, outputs: list[str], low: float = 0) -> None:
        from ai_edge_litert.interpreter import Interpreter

        self.side = side
        self.low = low
        path = fetch(name, folder)
        content = common.read_bytes(path)
        self.checksum = hashlib.sha256(content).hexdigest()
        try:
            threads = min(torch.get_num_threads(), 4)
            self.interpreter = Interpreter(model_content=pruned(content, outputs), num_threads=threads)
            self.interpreter.allocate_tensors()
            self(np.zeros((side, side, 3), np.uint8))
        except Exception:  # damaged bytes can raise almost anything
            raise UserError(f"{path}: damaged, or another model than MediaPipe's; {BY_HAND}") from None

    def __call__(self, picture: np.ndarray) -> list[np.ndarray]:
        rgb = cv2.cvtColor(picture, cv2.COLOR_BGR2RGB).astype(np.float32) * ((1 - self.low) / 255) + self.low
        self.interpreter.set_tensor(self.interpreter.get_input_details()[0]["index"], rgb[None])
        self.interpreter.invoke()
        return [self.interpreter.get_tensor(output["index"])[0] for output in self.interpreter.get_output_details()]


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(logits / 2)) / 2  # exp would overflow on a detector's logits


def detect(network: Network, grids: dict[int, int], image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(N, 2) sizes of boxes, and (N, P, 2) points, of which the first is the box's centre. In the picture's pixels.

    `grids` gives the anchors: for each grid, its cells along a side and the anchors in a cell.
    """
    side = network.side
    anchors = []
    for cells, each in grids.items():
        y, x = (np.mgrid[:cells, :cells] + 0.5) * side / cells
        anchors.append(np.stack([x.ravel(), y.ravel()], 1).repeat(each, 0))

    scale = side / max(image.shape[:2])
    height, width = (max(1, round(length * scale)) for length in image.shape[:2])
    left, top = (side - width) // 2, (side - height) // 2
    canvas = np.zeros((side, side, 3), np.uint8)
    canvas[top : top + height, left : left + width] = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
    offsets, logits = network(canvas)

    offsets = offsets.reshape(len(logits), -1, 2)
    sizes = offsets[:, 1]
    points = np.delete(offsets, 1, axis=1) + np.concatenate(anchors)[:, None]
    boxes = np.hstack([points[:, 0] - sizes / 2, sizes])
    kept = np.array(cv2.dnn.NMSBoxes(boxes, sigmoid(logits[:, 0]), 0.5, 0.3), int)
    return sizes[kept] / scale, (points[kept] - (left, top)) / scale


def crop(image: np.ndarray, circle: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """The upright square of 2.5 radii around the circle, and the 2x3 map from it to the picture."""
    centre, top = circle
    down = (centre - top) * 2.5 / side
    right = np.array([down[1], -down[0]])
    matrix = np.stack([right, down, centre - (right + down) * side / 2], 1)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, matrix, (side, side), flags=flags, borderMode=cv2.BORDER_REPLICATE), matrix


def as_person(joints: np.ndarray, scores: np.ndarray, presence: float, circle: np.ndarray) -> common.Record:
    """As train_pose.py's Predictor gives it, and the next "circle"."""
    joints = joints.round(2)
    return {
        "bbox": np.concatenate([joints.min(0), np.ptp(joints, axis=0)]).round(2).tolist(),
        "score": round(float(scores.mean() * presence), 3),
        "keypoints": np.column_stack([joints, scores.round(3)]).ravel().tolist(),
        "circle": circle.round(2).tolist(),
    }
