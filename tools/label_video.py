"""Name each person's actions in a video over time: as tables, as a video and on a timeline. See docs/video.md.

python tools/label_video.py new.mp4 --checkpoint best.pth --out labelled
python tools/label_video.py 0 --checkpoint best.pth --out labelled      # the first camera, until Ctrl-C
python tools/label_video.py dog.mp4 --checkpoint best.pth --out labelled --pose work_dirs/dogs/best.pth
"""

import argparse
import contextlib
import os
import sys
from pathlib import Path
from typing import cast

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common
import train_skeleton
from common import Args, Record, UserError, log, plural
from prediction import videos
from video import drawing, estimators, intervals, live, output, poses, scores, segments
from video.keypoint_tables import Tables

USUAL_SECONDS = 2.0  # of a window, for weights that do not record their clips' length


def load_predictor(args: Args) -> train_skeleton.Predictor:
    checkpoint = train_skeleton.read_checkpoint(args.checkpoint)
    if not checkpoint["ours"]:
        fix = "fine-tune it on your clips with train_skeleton.py --checkpoint, and give that run's best.pth"
        raise UserError(f"{args.checkpoint} does not record its input and its classes; {fix}")
    if checkpoint["spec"]["dims"] == 3:
        raise UserError(f"{args.checkpoint} takes 3D joints, and a video gives 2D; train on video_to_clips.py's clips")

    predictor = train_skeleton.Predictor(checkpoint, model_file=args.model)
    train_skeleton.set_option(predictor.spec["pipelines"], "UniformSample", "num_clips", 2)  # the windows overlap
    return predictor


def check_pose_model(model: estimators.Estimator | Tables, spec: Record, source: str) -> None:
    joints = train_skeleton.joint_count(spec["model"]["layout"])
    known = spec.get("from_videos") or {}
    trained_with = known.get("pose")
    if joints != model.joints:
        fix = f"give the --pose that made its clips ({trained_with or 'not recorded'})"
        raise UserError(f"{source} takes {joints} joints, and {model.name} finds {model.joints}; {fix}")
    if "parts" in known and isinstance(model, Tables):  # matched by their names
        return
    if trained_with and Path(trained_with).name != Path(model.name).name:
        log(f"warning: {source} has learnt from the joints of {trained_with}, and gets those of {model.name} (--pose)")


def make_labeller(args: Args, predictor: train_skeleton.Predictor) -> segments.Labeller:
    spec = predictor.spec
    known = spec.get("from_videos") or {}
    if args.is_live and not (args.fps or known):
        raise UserError(f"{args.checkpoint} does not record the frame rate of its clips; give it as --fps")
    rate = args.fps or known.get("fps") or videos.frame_rate(args.video)
    if not (args.fps or known):
        log(f"warning: the training clips are taken to have this video's {rate:.4g} frames a second; see --fps")

    if args.window:
        seconds, reason = args.window, "as typed"
    elif "frames" in spec:
        seconds, reason = spec["frames"] / rate, "the median of the training clips; --window overrides that"
    else:
        seconds, reason = USUAL_SECONDS, "a guess, as the weights do not record their clips' length; give --window"
    log(f"windows of {seconds:.3g} s: {reason}")

    chance = 1 / len(spec["names"])
    return segments.Labeller(
        predictor,
        rate,
        window=max(2, round(seconds * rate)),
        threshold=args.threshold or min(chance + 0.4 * (1 - chance), 0.55),
        persons=train_skeleton.option(spec["pipelines"]["test"], "num_person", 2),
        are_hands=spec["model"]["layout"] == "handmp",
        tolerance=args.tolerance,
        **{name: known[name] for name in ("movement", "rest", "classes", "background", "are_windows") if name in known},
    )


def read_truth(table: Path, video: str, background: list[str]) -> list[intervals.Interval]:
    """The table's intervals in this video."""
    rows = intervals.read(table, video)
    named = intervals.most_alike(str(Path(video).absolute()), sorted({row.video for row in rows}))
    if len(named) != 1:
        cause = f"both {named[0]} and {named[1]}" if named else "no row"
        raise UserError(f"--truth {table} has {cause} for {video}; a row with no label lists a video with no action")
    return [row for row in rows if row.video == named[0] and row.label and row.label not in background]


def parse_args(argv: list[str] | None) -> Args:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("video", help="a file, a camera's number such as 0, or a stream's address")
    add("--checkpoint", required=True, help="weights of train_skeleton.py")
    add("--out", required=True, type=Path, help="the folder to write; the video's poses are kept in its poses/")
    estimators.add_flags(parser)
    add("--truth", type=Path, metavar="TABLE", help="intervals to score the actions against, in scores.json")
    add("--threshold", type=common.number(float, 0.01, 1), help="to reach (default: 0.4 to 0.55, by the classes)")
    text = "how unlike its class's clips a movement may be, as a factor on the limit that they give (default: 1)"
    add("--tolerance", type=common.number(float, 0.1, 100), default=1.0, help=text)
    add("--window", type=common.number(float, 0.1, 600), help="in seconds (default: as long as a training clip)")
    add("--fps", type=common.number(float, 0.1, 1000), help="of training clips that video_to_clips.py has not made")
    add("--model", help="the file of your own model, if the weights are of one")
    args = parser.parse_args(argv)

    args.is_live = live.is_live(args.video) and not os.path.isfile(args.video)
    if args.is_live and args.truth:
        raise UserError("--truth scores a file; record the stream first")
    if not (args.is_live or os.path.isfile(args.video)):
        raise UserError(f"{args.video}: no such file; give one video, a camera's number or a stream's address")
    if Path(args.video).resolve() == (args.out / "actions.mp4").resolve():
        raise UserError(f"{args.video} would be replaced by its labelled copy; give another --out")
    return args


@common.command()
def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    predictor = load_predictor(args)
    labeller = make_labeller(args, predictor)
    model = estimators.load(args, labeller.are_hands, (predictor.spec.get("from_videos") or {}).get("parts"))
    check_pose_model(model, predictor.spec, args.checkpoint)
    if args.is_live and isinstance(model, Tables):
        raise UserError(f"--pose {args.pose} has the tracks of files; a camera or a stream needs a pose model")
    truth = read_truth(args.truth, args.video, labeller.background) if args.truth else None
    painter = drawing.Painter(predictor.spec["names"], train_skeleton.edges_of(predictor.spec["model"]["layout"]))

    with contextlib.ExitStack() as exits:
        draft = exits.enter_context(output.drafting(args.out))
        write = exits.enter_context(videos.video_writer(draft / "actions.mp4"))
        if args.is_live:
            source = live.public(args.video)
            camera = exits.enter_context(contextlib.closing(live.Camera(args.video, labeller.rate)))
            scene, actions = live.watch(camera, cast(estimators.Estimator, model), labeller, painter, write)
        else:
            source = str(Path(args.video).resolve())
            scene = poses.track_video(args.video, model, labeller.rate, args.out / "poses")
            actions = labeller.actions(scene)
            for action in actions[:20]:
                log(segments.LINE.format(**action))
            with contextlib.suppress(UserError) if scene.damage else contextlib.nullcontext():
                for time, image in painter.video(poses.with_progress(args.video, "drawing"), scene, actions):
                    write(time, image)

        common.write_json(draft / "actions.json", actions)
        intervals.write(draft / "actions.csv", source, actions)
        common.write_image(draft / "timeline.png", painter.timeline(scene, actions))
        if truth is not None:
            common.write_json(draft / "scores.json", figures := scores.score(actions, truth, scene.seconds))
            log(f"against {args.truth}: {common.as_text(figures)}")

    if not scene.tracks:
        log(f"warning: {model.name} finds nobody in {source}; docs/video.md says where it fails")
    log(f"wrote {plural(len(actions), 'action')} to {args.out}: actions.json, .csv and .mp4, and timeline.png")
    if scene.damage:
        raise UserError(f"{scene.damage} (those frames are labelled)")


if __name__ == "__main__":
    main()
