"""What finds the joints in a frame: the choice that both tools offer with --pose."""

import argparse
import os
from pathlib import Path
from typing import Protocol

import common
from common import Args, Record, UserError

# isort: split
import numpy as np

from video import blazepose, detr, everybody, hands
from video.keypoint_tables import Tables


class Estimator(Protocol):
    name: str
    checksum: str  # of all that decides the answers
    joints: int
    skeleton: Record  # the "layout" or the "edges", for a pickle of clips

    def __call__(self, image: np.ndarray, previous: list[Record], search: bool) -> list[Record]:
        """The people in a BGR frame. Those of the `previous` one may be followed, unless it is time to `search`."""


def skeleton_of(joints: int, edges: list[list[int]]) -> Record:
    """train_skeleton.py has a layout for COCO's joints, and needs the edges of any others."""
    is_coco = joints == 17 and [0, 1] in edges and [13, 15] in edges
    return {"layout": "coco"} if is_coco else {"edges": edges}


class TrainedPose:
    """A checkpoint of train_pose.py."""

    def __init__(self, source: str) -> None:
        import train_pose

        self.predict = train_pose.Predictor(source)
        weights = {"state_dict": self.predict.model.state_dict()}
        self.name = source
        self.checksum = f"{common.weights_checksum(weights)} {self.predict.spec}"
        self.joints = len(self.predict.spec["names"])
        self.skeleton = skeleton_of(self.joints, np.array(self.predict.spec["edges"]).tolist())

    def __call__(self, image: np.ndarray, previous: list[Record], search: bool) -> list[Record]:
        return self.predict(image)


def add_flags(parser: argparse.ArgumentParser) -> None:
    text = "a train_pose.py checkpoint, a folder of csv tracks, or of MediaPipe's files (default: download those)"
    parser.add_argument("--pose", metavar="SRC", help=text)
    text = f"what finds people for BlazePose: DETR's weights, or none for a few large faces (default: {detr.DEFAULT})"
    parser.add_argument("--detector", metavar="SRC", help=text)


def load_detector(source: str) -> detr.Detector:
    fix = "--detector none does without, but finds only a few large people"
    try:
        return detr.Detector(source)
    except ImportError:
        raise UserError(f"the person detector needs: pip install huggingface_hub safetensors; {fix}") from None
    except UserError as error:
        raise UserError(f"{error} ({fix})") from None


def load(args: Args, of_hands: bool = False, parts: list[str] | None = None) -> Estimator | Tables:
    """`parts` are the names of the joints that are wanted of tables."""
    if args.pose and args.pose.lower().endswith(".tflite"):
        raise UserError(f"--pose {args.pose}: MediaPipe's models are two files, so give the folder that holds them")
    is_mediapipe = args.pose is None or any(Path(args.pose).rglob("*.tflite"))

    if is_mediapipe and not of_hands:
        if args.detector == "none":
            return blazepose.BlazePose(args.pose)
        return everybody.Everybody(args.pose, load_detector(args.detector or detr.DEFAULT))

    if args.detector not in (None, "none"):
        raise UserError("--detector serves only BlazePose, not hands or another --pose; leave it out")
    if is_mediapipe:
        return hands.Hands(args.pose)
    if os.path.isdir(args.pose) or args.pose.lower().endswith(".csv"):
        return Tables(args.pose, parts)
    if args.pose.lower().endswith((".h5", ".slp")):
        raise UserError(f"--pose {args.pose}: tracks are read from csv, which DeepLabCut and SLEAP both export")
    return TrainedPose(args.pose)
