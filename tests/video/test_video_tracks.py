"""Tracks and segments, from generated joints and a stand-in for the model."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prediction.linking import Linker
from video import drawing, measures, novelty, poses, segments, tracks

BODY = np.array([[0, 0, 1], [10, 40, 1], [0, 100, 1]], np.float32)  # head, hand, foot


def seen_at(x, clothes=0):
    return {"bbox": [x, 0, 10, 100], "keypoints": (BODY + (x, 0, 0)).ravel(), "clothes": [clothes] * 3}


def track_of(joints, start=0, number=0):
    """At 10 frames a second."""
    track = tracks.Track(number)
    for frame, row in enumerate(joints):
        if row.any():
            track.add(start + frame / 10, row)
        else:
            track.lose(start + frame / 10)
    track.lose(start + len(joints) / 10)
    return track


def tracked(frames):
    tracker = tracks.Tracker()
    for frame, people in enumerate(frames):
        tracker.add(frame / 10, people, width=1000)
    return tracker.finish(len(frames) / 10)


def paths(places):
    """The head's x in each track, for each frame's list of places."""
    found = tracked([list(map(seen_at, xs)) for xs in places])
    return [track.at(np.arange(len(places)) / 10)[:, 0, 0].round(2).tolist() for track in found]


@settings(max_examples=20)
@given(st.integers(3, 30), st.integers(0, 29), st.booleans())
def test_two_who_pass_each_other_do_not_swap(speed, offset, one_is_hidden):
    right = [500 + speed * time for time in range(12)]
    left = [500 + speed * (11 - time) + offset % speed + 0.5 for time in range(12)]
    if one_is_hidden:
        left[5:7] = [0, 0]
    assert paths([sorted(filter(None, pair)) for pair in zip(right, left, strict=True)]) == [right, left]


def test_a_false_detection_neither_counts_nor_takes_over():
    places = [[100]] * 5 + [[100, 112]] + [[100]] * 2 + [[108]] * 5
    assert paths(places) == [[100] * 8 + [108] * 5]


def test_neither_a_double_nor_a_neighbour_takes_the_number_of_one_who_has_left():
    link = Linker()
    numbers = []
    for frame in range(80):
        places = [165] * (frame >= 40) if frame >= 38 else [185] + [215] * (frame < 10) + [168] * (20 <= frame < 24)
        numbers.append(link(frame / 30, list(map(seen_at, places))))
    assert [numbers[frame] for frame in (0, 20, 79)] == [[0, 1], [0, 2], [0]]


@pytest.mark.parametrize(
    ("place", "gap", "back", "count"),
    [
        (500, 30, seen_at(620), 1),
        (500, 110, seen_at(500), 2),  # too long ago
        (500, 30, seen_at(700), 2),  # too far
        (500, 10, seen_at(500, clothes=200), 2),
        (20, 10, seen_at(20), 2),  # gone out of the picture
    ],
)
def test_one_who_is_lost_goes_on_unless_it_must_be_another(place, gap, back, count):
    found = tracked([[seen_at(place)]] * 10 + [[]] * gap + [[back]] * 10)
    assert len(found) == count and sum(track.seconds_seen for track in found) == pytest.approx(2)


def test_many_passers_by_share_the_timeline_and_each_frame_draws_only_its_own(monkeypatch):
    many = tracks.Scene([track_of([BODY] * 10, start=n, number=n) for n in range(1500)], 1500, (480, 640))
    painter = drawing.Painter(["x"], [(0, 1)])
    assert len(painter.timeline(many, [])) < 1000

    drawn = []
    monkeypatch.setattr(painter, "person", lambda image, track, time, name: drawn.append((track.number, name)))
    list(painter.video([(7.5, None), (900.5, None)], many, [{"person": 900, "start": 900, "end": 901, "name": "x"}]))
    assert drawn == [(7, None), (900, "x")]


def test_two_results_on_one_person_are_one():
    assert [person["bbox"][0] for person in poses.distinct(list(map(seen_at, [100, 104, 130])))] == [100, 130]


@pytest.mark.parametrize(("boxed", "expected"), [([], 5), ([True, False], 5), ([True, True], 3)])
def test_the_search_slows_only_while_the_detector_agrees_with_everybody(boxed, expected):
    searches = []

    def model(image, previous, search):
        searches.append(search)
        return [seen_at(100 * number) | {"boxed": flag} for number, flag in enumerate(boxed)]

    last = None
    for frame in range(9):
        last = poses.look(model, frame / 4, np.zeros((8, 8)), last)
    assert sum(searches) == expected


def test_resampling_interpolates_but_never_towards_an_unseen_joint():
    joints = np.array([[[10, 10, 1]], [[20, 30, 1]], [[0, 0, 0]]], np.float32)
    found = track_of(joints, start=1).at(np.array([0.95, 1.0, 1.025, 1.14, 1.2, 1.5]))
    assert found[:, 0, :2].tolist() == [[0, 0], [10, 10], [12.5, 15], [20, 30], [0, 0], [0, 0]]


# ---------------------------------------------------------------- segments


def shaking(axis, frames):
    """The hand goes to and fro along x or y. With no axis, it keeps still."""
    joints = np.tile(BODY + (200, 50, 0), (frames, 1, 1)).astype(np.float32)
    if axis is not None:
        joints[:, 1, axis] += 20 * np.sin(np.arange(frames) * 1.3)
    return joints


def by_axis(clip):
    spread = clip["keypoint"][0, clip["keypoint_score"][0, :, 1] > 0, 1].var(0) + 1e-6
    return [{"name": name, "score": share} for name, share in zip("xy", spread / spread.sum(), strict=True)]


def found(joints, predictor=by_axis, others=(), **options):
    labeller = segments.Labeller(predictor, rate=10, window=20, threshold=0.7, **options)
    track = track_of(joints)
    rows = labeller.segments(track, tracks.Scene([track, *others], track.end, (480, 640)))
    return [(row["name"], pytest.approx(row["start"], abs=0.7), pytest.approx(row["end"], abs=0.7)) for row in rows]


def test_windows_merge_into_one_segment_an_action_with_no_rest_between():
    joints = np.concatenate([shaking(0, 70), shaking(1, 50)])
    assert found(joints) == [("x", 0, 7), ("y", 7, 12)]


def test_an_unsure_model_an_absent_person_and_a_glimpse_give_no_segment():
    assert found(shaking(0, 40), lambda clip: [{"name": "x", "score": 0.6}]) == []
    assert found(shaking(0, 5)) == []
    joints = shaking(0, 100)
    joints[40:60] = 0
    assert found(joints) == [("x", 0, 4), ("x", 6, 10)]


def test_one_who_is_lost_for_less_than_a_window_is_taken_to_move_straight_on():
    def drop(clip):
        heads = clip["keypoint"][0, clip["keypoint_score"][0, :, 0] > 0, 0, 1]
        return [{"name": "fall" if np.ptp(heads) > 40 else "idle", "score": 1}]

    joints = shaking(None, 80)
    joints[48:, :, 1] += 90
    joints[30:48] = 0
    assert found(joints, drop, background=["idle"]) == [("fall", 2.9, 4.9)]


def test_a_still_person_gets_only_a_class_that_is_still():
    least = measures.least_movements({"x": [shaking(0, 20)[None]], "stand": [shaking(None, 20)[None]]})
    assert found(shaking(None, 40), lambda clip: [{"name": "x", "score": 1}], movement=least) == []
    assert found(shaking(None, 40), lambda clip: [{"name": "stand", "score": 1}], movement=least) == [("stand", 0, 4)]


def test_a_pose_of_rest_is_found_only_if_every_class_leaves_it():
    still = shaking(None, 5)
    once = np.concatenate([still, shaking(0, 10), still])[None]
    assert measures.find_rest({"x": [once]})["radius"] == pytest.approx(0.2 * 2 / 3 / 2, abs=0.005)
    assert measures.find_rest({"x": [once], "stand": [still[None]]}) is None
    assert measures.find_rest({"x": [shaking(0, 30)[None, start : start + 20] for start in range(10)]}) is None


def test_a_model_of_pairs_gets_the_nearest_other_person_if_one_is_near():
    def partner(clip):
        return [{"name": str(clip["keypoint"][1:, 0, 0, 0].tolist()), "score": 1}]

    others = [track_of(shaking(None, 20) + (x, 0, 0)) for x in (900, 150, -80)]
    assert found(shaking(0, 20), partner, others, persons=2) == [("[120.0]", 0, 2)]
    assert found(shaking(0, 20), partner, others[:1], persons=2) == [("[]", 0, 2)]


def swing(size=1.0, power=1.0, axis=1, frames=30):
    """(1, T, V, 3): the hand goes out and back once. `power` moves the turning point in time."""
    joints = shaking(None, frames)
    joints[:, 1, axis] -= 40 * size * np.sin(np.pi * np.linspace(0, 1, frames) ** power) ** 2
    return joints[None]


def test_a_class_takes_its_movement_at_any_size_pace_and_place_but_no_other():
    (known,) = novelty.learn({"lift": [swing(), swing(power=1.1)], "once": [swing()]}).values()
    panned = swing() + np.arange(30)[:, None, None] * (3, 0, 0)
    for clip in (swing(size=0.6), swing(power=0.7), swing(frames=12), swing() * (3, 3, 1), panned):
        assert novelty.strangeness([clip], [known]) < 1
    for clip in (swing(axis=0), swing(size=-1), shaking(1, 30)[None], shaking(None, 30)[None]):
        assert novelty.strangeness([clip], [known]) > 1


def test_the_same_movement_in_another_posture_is_unlike():
    (known,) = novelty.learn({"lift": [swing(), swing(power=1.1)]}).values()
    lying = swing() + [[0, 50, 0], [40, 10, 0], [100, -50, 0]]
    assert novelty.strangeness([lying], [known]) > 1


def test_likeness_settles_a_close_call_between_two_classes():
    classes = novelty.learn({"lift": [swing()] * 2, "push": [swing(axis=0)] * 2})
    answers = [{"name": "push", "score": 0.5}, {"name": "lift", "score": 0.3}, {"name": "idle", "score": 0.2}]
    scores = [answer["score"] for answer in novelty.weighed(answers, swing(), classes)]
    assert scores == pytest.approx([0, 0.8, 0.2], abs=0.01)


def test_a_class_of_unlike_clips_has_a_wider_limit():
    known = novelty.learn({"a": [swing()] * 16, "b": [swing()] * 16, "unlike": [swing(), swing(axis=0)]})
    assert known["unlike"]["limit"] > 2 * known["a"]["limit"]


def test_two_hands_far_apart_make_one_sign():
    def count(clip):
        return [{"name": str(len(clip["keypoint"])), "score": 1}]

    both = [track_of(shaking(0, 20) + (900 * number, 0, 0), number=number) for number in (0, 1)]
    labeller = segments.Labeller(count, rate=10, window=20, threshold=0.7, persons=2, are_hands=True)
    assert [action["name"] for action in labeller.actions(tracks.Scene(both, 2, (480, 1280)))] == ["2"]


def test_with_a_background_an_action_may_end_in_stillness_but_must_hold_a_movement():
    def fall(clip):
        return [{"name": "fall", "score": 1}]

    known = dict(movement={"fall": 0.05}, background=["idle"])
    assert found(np.concatenate([shaking(1, 20), shaking(None, 60)]), fall, **known) == [("fall", 0, 8)]
    assert found(shaking(None, 60), fall, **known) == []
