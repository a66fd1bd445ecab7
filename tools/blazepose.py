"""Google's BlazePose (Bazarevsky et al., 2020): COCO's 17 joints of the people in a picture, with no training.

A person is located by a circle, given as two points: the centre of the hips, and a point on the rim above the head.
The detector proposes circles. The landmark model reads the crop around one, and gives the joints and the next circle.
"""

import hashlib
import os
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common  # first: it sets what torch and OpenCV read as they load
from common import Record, UserError

# isort: split
import cv2
import numpy as np
import torch

ADDRESS = "https://storage.googleapis.com/mediapipe-assets"
FILES = {  # the revision in Google's store, since files there are replaced under the same name, and the sha256
    "pose_detection.tflite": (1678737489600422, "9ba9dd3d42efaaba86b4ff0122b06f29c4122e756b329d89dca1e297fd8f866c"),
    "pose_landmark_full.tflite": (1661875894245786, "e9a5c5cb17f736fafd4c2ec1da3b3d331d6edbe8a0d32395855aeb2cdfd64b9f"),
}
BY_HAND = "pip download --no-deps mediapipe==0.10.21, unzip that wheel, and give its folder as --pose"

COCO_JOINTS = [0, 2, 5, 7, 8, 11, 12, 13, 14, 15, 16, 23, 24, 25, 26, 27, 28]  # among the model's 39 points
NEXT_CIRCLE = [33, 34]
DETECTOR_SIDE = 224
CROP_SIDE = 256


def require(module: str) -> Any:
    return common.require(module, "BlazePose", "ai-edge-litert")


def download(name: str) -> Path:
    revision, sha256 = FILES[name]
    try:
        return common.download(f"{ADDRESS}/{name}?generation={revision}", sha256=sha256)
    except UserError as error:
        raise UserError(f"{error}: {BY_HAND}") from None


def find_file(folder: str, name: str) -> Path:
    for path in common.list_files(Path(folder)):
        if os.path.basename(path) == name:
            return Path(path)
    raise UserError(f"--pose {folder} holds no {name}; leave the flag out to download BlazePose, or {BY_HAND}")


def pruned(content: bytes, outputs: list[str]) -> bytes:
    """A TFLite model with only these outputs. The landmark model spends a quarter of its time on a mask."""
    model = require("ai_edge_litert.schema_py_generated").ModelT.InitFromPackedBuf(content, 0)
    graph = model.subgraphs[0]
    by_name = {graph.tensors[index].name.decode(): index for index in graph.outputs}
    graph.outputs = [by_name[name] for name in outputs]

    needed = set(graph.outputs)
    for operator in reversed(graph.operators):
        if needed.intersection(operator.outputs):
            needed.update(operator.inputs)
    graph.operators = [operator for operator in graph.operators if needed.intersection(operator.outputs)]

    builder = require("flatbuffers").Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


class Network:
    """One .tflite file, as a function from a float32 RGB picture of (side, side, 3) to the named `outputs`."""

    def __init__(self, path: Path, side: int, outputs: list[str]) -> None:
        content = common.read_bytes(path)
        self.checksum = hashlib.sha256(content).hexdigest()
        litert = require("ai_edge_litert.interpreter")
        threads = min(torch.get_num_threads(), 4)
        try:
            self.interpreter = litert.Interpreter(model_content=pruned(content, outputs), num_threads=threads)
            self.interpreter.allocate_tensors()
            self(np.zeros((side, side, 3), np.float32))
        except Exception:  # damaged bytes can raise almost anything
            raise UserError(f"{path}: damaged, or another model than BlazePose's; {BY_HAND}") from None

    def __call__(self, picture: np.ndarray) -> list[np.ndarray]:
        self.interpreter.set_tensor(self.interpreter.get_input_details()[0]["index"], picture[None])
        self.interpreter.invoke()
        return [self.interpreter.get_tensor(output["index"])[0] for output in self.interpreter.get_output_details()]


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(logits / 2)) / 2  # exp would overflow on the detector's logits


def anchors() -> np.ndarray:
    """(2254, 2): the centres of the detector's cells, in its input's pixels."""
    centres = []
    for cells, each in ((28, 2), (14, 2), (7, 6)):
        y, x = (np.mgrid[:cells, :cells] + 0.5) * DETECTOR_SIDE / cells
        centres.append(np.stack([x.ravel(), y.ravel()], 1).repeat(each, 0))
    return np.concatenate(centres)


def crop_matrix(circle: np.ndarray) -> np.ndarray:
    """The 2x3 map from the crop to the picture. The crop is 2.5 radii wide, and the person stands upright in it."""
    hips, top = circle
    down = (hips - top) * 2.5 / CROP_SIDE
    right = np.array([down[1], -down[0]])
    return np.stack([right, down, hips - (right + down) * CROP_SIDE / 2], 1)


def refine(points: np.ndarray, heatmaps: np.ndarray) -> np.ndarray:
    """Move each of the (P, 2) points to the centre of mass of its (64, 64, P) heat map nearby, where that is sure."""
    refined = points.copy()
    for index, (column, row) in enumerate((points // 4).astype(int).tolist()):
        if not (0 <= column < 64 and 0 <= row < 64):
            continue
        rows = np.arange(max(row - 3, 0), min(row + 4, 64))
        columns = np.arange(max(column - 3, 0), min(column + 4, 64))
        weights = sigmoid(heatmaps[rows[:, None], columns, index])
        if weights.max() >= 0.5:
            refined[index] = 4 * np.array([weights.sum(0) @ columns, weights.sum(1) @ rows]) / weights.sum()
    return refined


class BlazePose:
    """`folder` holds Google's two files, at any depth. Without it they are downloaded, once."""

    name = "BlazePose"
    joints = 17
    edges = None  # train_skeleton.py has a layout for COCO's joints

    def __init__(self, folder: str | None = None) -> None:
        require("ai_edge_litert.interpreter")  # before any download
        detector, landmarks = (find_file(folder, name) if folder else download(name) for name in FILES)
        self.detector = Network(detector, DETECTOR_SIDE, ["Identity", "Identity_1"])
        self.landmarks = Network(landmarks, CROP_SIDE, ["Identity", "Identity_1", "Identity_3"])
        self.checksum = self.detector.checksum + self.landmarks.checksum
        self.anchors = anchors()

    def __call__(self, image: np.ndarray, previous: list[Record], search: bool) -> list[Record]:
        """Follow the people of the `previous` frame. Look for others if `search` says so, or if somebody is lost."""
        followed = [self.read(image, np.array(person["circle"])) for person in previous]
        people = [person for person in followed if person]
        if people and len(people) == len(previous) and not search:
            return people

        for circle in self.detect(image):
            rough = self.read(image, circle) if is_new(circle, people) else None
            if rough and is_new(np.array(rough["circle"]), people):
                # The detector's circle is rough, so a newcomer is read again in the landmark model's own.
                people.append(self.read(image, np.array(rough["circle"])) or rough)
        return people

    def detect(self, image: np.ndarray) -> np.ndarray:
        """(people, 2, 2) circles in the picture's pixels."""
        size = np.array([image.shape[1], image.shape[0]])
        scale = DETECTOR_SIDE / size.max()
        width, height = np.maximum(size * scale, 1).round().astype(int).tolist()
        left, top = (DETECTOR_SIDE - width) // 2, (DETECTOR_SIDE - height) // 2

        canvas = np.zeros((DETECTOR_SIDE, DETECTOR_SIDE, 3), np.float32)
        small = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
        canvas[top : top + height, left : left + width] = small[..., ::-1]
        offsets, logits = self.detector(canvas / 127.5 - 1)

        offsets = offsets.reshape(-1, 6, 2)  # the centre and the size of a face's box, the circle, two more points
        faces = np.hstack([self.anchors + offsets[:, 0] - offsets[:, 1] / 2, offsets[:, 1]])
        kept = np.array(cv2.dnn.NMSBoxes(faces, sigmoid(logits[:, 0]), 0.5, 0.3), int)
        return (self.anchors[kept, None] + offsets[kept, 2:4] - (left, top)) / scale

    def read(self, image: np.ndarray, circle: np.ndarray) -> Record | None:
        """The person in the circle, if there is one: as train_pose.py's Predictor gives it, and the next "circle"."""
        matrix = crop_matrix(circle)
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        crop = cv2.warpAffine(image, matrix, (CROP_SIDE, CROP_SIDE), flags=flags, borderMode=cv2.BORDER_REPLICATE)
        crop = cv2.cvtColor(crop, cv2.COLOR_BGR2RGB).astype(np.float32) / 255
        rows, presence, heatmaps = self.landmarks(crop)
        if presence[0] <= 0.5:
            return None

        rows = rows.reshape(39, 5).astype(float)  # x, y, z, and the logits of visibility and presence
        points = (refine(rows[:, :2], heatmaps) @ matrix[:, :2].T + matrix[:, 2]).round(2)
        joints = points[COCO_JOINTS]
        visibility = sigmoid(rows[COCO_JOINTS, 3]).round(3)
        return {
            "bbox": np.concatenate([joints.min(0), np.ptp(joints, axis=0)]).round(2).tolist(),
            "score": round(float(visibility.mean() * presence[0]), 3),
            "keypoints": np.column_stack([joints, visibility]).ravel().tolist(),
            "circle": points[NEXT_CIRCLE].tolist(),
        }


def is_new(circle: np.ndarray, people: list[Record]) -> bool:
    known = np.reshape([person["circle"] for person in people], (-1, 2, 2))
    distances = np.linalg.norm(known - circle, axis=2).mean(1)
    return bool((distances > 0.15 * np.linalg.norm(circle[1] - circle[0])).all())
