"""readers/holdout.py, on generated pictures and clips whose kinship is known."""

import pickle
import zlib
from argparse import Namespace
from collections import Counter, namedtuple
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import real_data

import common
from readers import twins
from readers.holdout import Sample, make_sets

Parts = namedtuple("Parts", "train scored split")


def parts_of(samples, start=None, continues=False, test=False, group_by=None, task="pose", checksum=None):
    """The hold-out, with each sample's index for its item."""
    checkpoint = start and (start if isinstance(start, dict) else {"split": start.split})
    args = Namespace(task=task, test=test, continues=continues, data="set", group_by=group_by)
    sets, record = make_sets(args, [sample._replace(item=i) for i, sample in enumerate(samples)], checkpoint, checksum)
    return Parts(sets.pop("train"), sets, record)


def names(samples, indices):
    return {samples[i].name for i in indices}


def clip(number, label=0, **fields):
    return Sample(f"clip{number}", (np.full((1, 2, 3, 2), number, np.float32),), label, **fields)


def scene(seed, side=64):
    blots = np.random.default_rng(seed).integers(30, 190, (5, 5, 3), np.uint8)
    return cv2.resize(blots, (side, side), interpolation=cv2.INTER_CUBIC)


def saved(path, picture, label=0, **fields):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(path, picture)
    return Sample(path, (path,), label, **fields)


def film(seed, count, label=0, name="frame", first=0):
    """A fixed camera, and a small thing that jumps about."""
    places = np.random.default_rng(seed).permutation(48 * 48)[first : first + count].tolist()
    frames = [cv2.circle(scene(seed), (8 + at // 48, 8 + at % 48), 2, (255, 255, 255), -1) for at in places]
    return [Sample(f"{name}{first + i}", (frame,), label) for i, frame in enumerate(frames)]


NEAR_COPIES = {
    "darker": lambda picture: (picture * 0.7).astype(np.uint8),
    "gamma": lambda picture: (255 * (picture / 255) ** 0.8).astype(np.uint8),
    "smaller": lambda picture: cv2.resize(picture, (40, 40), interpolation=cv2.INTER_AREA),
    "encoded": lambda picture: cv2.imdecode(cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, 85])[1], 1),
}

# ---------------------------------------------------------------- the fifth


@given(st.lists(st.integers(2, 40), min_size=1, max_size=5), st.randoms(use_true_random=False))
def test_each_label_gives_a_fifth_whatever_the_order_and_the_names(sizes, random):
    labels = [label for label, size in enumerate(sizes) for _ in range(size)]
    samples = [clip(number, label) for number, label in enumerate(labels)]
    parts = parts_of(samples)
    assert sorted(parts.train + parts.scored["val"]) == list(range(len(samples)))
    assert Counter(labels[i] for i in parts.scored["val"]) == {k: max(size // 5, 1) for k, size in enumerate(sizes)}

    order = random.sample(range(len(samples)), len(samples))
    moved = [samples[i]._replace(name=f"else/{place}") for place, i in enumerate(order)]
    assert sorted(order[i] for i in parts_of(moved).scored["val"]) == parts.scored["val"]


@given(st.lists(st.tuples(st.integers(0, 25), st.integers(0, 9), st.integers(0, 2)), min_size=2, max_size=30))
def test_no_content_and_no_group_is_on_both_sides(rows):
    samples = [clip(content, label, group=group if group < 6 else None) for content, group, label in rows]
    try:
        parts = parts_of(samples)
    except common.UserError as error:
        assert "too few" in str(error)
        return
    train, val = ([samples[i] for i in side] for side in (parts.train, parts.scored["val"]))
    assert not {s.name for s in train} & {s.name for s in val}
    assert {s.group for s in train} & {s.group for s in val} <= {None}
    assert {s.label for s in train} == {s.label for s in samples} and len(train) + len(val) == len(samples)


@pytest.mark.parametrize("change", NEAR_COPIES.values(), ids=NEAR_COPIES)
def test_near_copies_stay_together_and_are_not_trained_on_or_scored_twice(change):
    originals = [saved(f"a/{zlib.crc32(bytes([i]))}.png", scene(i)) for i in range(20)]
    copies = [saved(f"b/{zlib.crc32(bytes([i, 1]))}.png", change(scene(i))) for i in range(20)]
    parts = parts_of(originals + copies)
    assert set(Counter(i % 20 for i in parts.scored["val"]).values()) == {2} and len(parts.train) >= 30

    given_val = [sample._replace(split="val") for sample in copies[:5]]
    assert parts_of(originals + given_val).train == list(range(5, 20))
    assert parts_of(originals + given_val, group_by="none").train == list(range(20))

    run = parts_of(originals)  # and then the originals are gone
    assert parts_of(copies, run, test=True).scored == run.scored


@pytest.mark.parametrize("twin", ["{}.png", "{}_mask.png", "masks/{}.png", "{}.rf." + "0a" * 16 + ".png"])
def test_a_picture_stays_with_its_mask(twin):
    photos = [saved(f"set/{i}.jpg", scene(i)) for i in range(15)]
    masks = [saved("set/" + twin.format(i), scene(100 + i)) for i in range(15)]
    assert list(Counter(i % 15 for i in parts_of(photos + masks).scored["val"]).values()) == [2, 2, 2]


def test_the_frames_of_a_video_stay_together():
    samples = [frame for video in range(10) for frame in film(video, 12, video % 2, first=12 * video)]
    assert list(Counter(i // 12 for i in parts_of(samples).scored["val"]).values()) == [12, 12]


def test_pairs_that_share_a_frame_stay_together():
    pairs = [Sample(f"{v}.{i}", (scene(9 * v + i), scene(9 * v + i + 1))) for v in range(5) for i in range(4)]
    assert list(Counter(i // 4 for i in parts_of(pairs).scored["val"]).values()) == [4]

    sequence = [Sample(str(i), (scene(i), scene(i + 1))) for i in range(10)]
    assert parts_of(sequence)[:2] == (list(range(7)), {"val": [8, 9]})
    run = parts_of(sequence)
    assert parts_of(sequence, run, continues=True)[:2] == run[:2]
    assert parts_of(sequence, run, test=True).scored == run.scored


def test_one_fixed_camera_gives_its_last_frames_and_new_ones_are_scored():
    samples = film(0, 50)
    run = parts_of(samples)
    assert run.scored == {"val": list(range(40, 50))} and len(run.train) >= 36
    assert parts_of(samples, run, test=True).scored == run.scored
    assert len(parts_of(film(0, 20, first=50), run, test=True).scored["val"]) >= 17

    later = [frame._replace(split="val") for frame in film(0, 10, first=50)]
    assert len(parts_of(samples + later).train) >= 46


def test_a_video_is_parted_only_if_it_is_the_only_one():
    assert parts_of([clip(i, video="a") for i in range(20)]).scored["val"] == [16, 17, 18, 19]
    assert parts_of([clip(i, video="ab"[i < 8]) for i in range(20)]).scored["val"] == list(range(8))
    with pytest.raises(common.UserError, match="--val_json"):
        parts_of([clip(i, group="anna") for i in range(20)])


def test_group_by_reads_the_path_below_the_data_folder():
    samples = [clip(i, i % 2)._replace(name=f"/disks1/set/s{i // 6}/{i}") for i in range(60)]
    assert list(Counter(i // 6 for i in parts_of(samples, group_by=r"s\d+").scored["val"]).values()) == [6, 6]
    with pytest.raises(common.UserError, match="has learnt"):  # a run without the flag knows every subject
        parts_of(samples, parts_of(samples), test=True, group_by=r"s\d+")
    for pattern in ("(", "subject"):
        with pytest.raises(common.UserError, match="--group_by"):
            parts_of(samples, group_by=pattern)


def test_similar_real_pictures_stay_apart_and_a_real_camera_gives_a_stretch():
    tubes = sorted(map(str, real_data("pose/glue_tubes/train2017").glob("*.jpg")))
    parts = parts_of([Sample(path, (path,)) for path in tubes])
    assert (len(parts.train), len(parts.scored["val"])) == (89, 22)

    batch = pickle.loads(real_data("cls/cifar10_subset/data_batch_1").read_bytes(), encoding="latin1")
    rows = batch.get("data", batch.get(b"data")).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    samples = [Sample(str(i), (row.copy(),), split="val" if i % 2 else None) for i, row in enumerate(rows)]
    assert len(parts_of(samples).train) >= len(rows) // 2 - 2

    frames = sorted(map(str, real_data("pose/dlc_reaching").rglob("*.png")))
    assert parts_of([Sample(path, (path,), video="one") for path in frames]).scored["val"] == list(range(44, 55))


def test_near_copies_are_found_in_a_set_too_large_to_compare_each_with_each(monkeypatch):
    monkeypatch.setattr(twins, "LEAF", 64)
    rng = np.random.default_rng(0)
    looks = rng.normal(0, 30, (1000, 64))
    looks = np.concatenate([looks, looks[:200] + rng.normal(0, 2, (200, 64))]).clip(-127, 127).astype(np.int8)
    found = {tuple(sorted(pair)) for pair in twins.find_pairs(np.arange(1200), looks)[0].tolist()}
    assert found == {(i, 1000 + i) for i in range(200)}


# ---------------------------------------------------------------- given splits


def test_given_splits_stand_less_what_they_share(capsys):
    train = [clip(i, split="train") for i in (5, 3, 1, 4, 2)]
    samples = [*train, clip(3, split="val"), clip(7, split="val"), clip(4, split="test")]
    assert parts_of(samples)[:2] == ([0, 2, 4], {"val": [5, 6], "test": [7]})
    assert "2 samples not trained on" in capsys.readouterr().out
    with pytest.raises(common.UserError, match="no sample to train on"):
        parts_of(train + [sample._replace(split="test") for sample in train])


def test_a_lone_test_split_is_not_the_validation_set():
    samples = [clip(i, split="train" if i < 20 else "test") for i in range(25)]
    run = parts_of(samples)
    assert run.scored["test"] == list(range(20, 25)) and len(run.scored["val"]) == 4 and len(run.train) == 16
    assert parts_of(samples, run, test=True).scored == run.scored
    assert parts_of(samples, {"ours": False}, test=True).scored == {"test": run.scored["test"]}


# ---------------------------------------------------------------- what a checkpoint knows


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sets(st.integers(0, 40), min_size=5), st.booleans()), min_size=1, max_size=4))
def test_after_any_history_a_test_scores_exactly_what_was_never_trained_on(history):
    run, trained = None, set()
    for step, (numbers, continues) in enumerate(history):
        samples = [clip(number)._replace(name=f"{step}/{number}") for number in sorted(numbers)]
        if numbers <= trained:
            with pytest.raises(common.UserError, match="has learnt"):
                parts_of(samples, run, continues)
            continue
        run = parts_of(samples, run, continues and step > 0)
        assert not {sorted(numbers)[i] for i in run.scored["val"]} & trained
        trained |= {sorted(numbers)[i] for i in run.train}

    everything = [clip(number) for number in range(42)]
    assert set(parts_of(everything, run, test=True).scored["val"]) == set(range(42)) - trained
    with pytest.raises(common.UserError, match="has learnt"):
        parts_of([clip(number, split="val") for number in trained], run, test=True)


def test_a_continued_run_keeps_its_held_out_set_and_learns_what_is_new():
    samples = [Sample(f"{i}", (scene(i),)) for i in range(20)]
    run = parts_of(samples)
    assert parts_of(samples, run, continues=True)[:2] == run[:2]

    twin = Sample("twin", (NEAR_COPIES["darker"](scene(run.scored["val"][0])),))
    grown = parts_of([*samples, twin, *(Sample(f"new{i}", (scene(50 + i),)) for i in range(9))], run, continues=True)
    assert grown.scored == run.scored and grown.train == run.train + list(range(21, 30))


def test_a_new_run_may_learn_what_its_start_held_out():
    samples = [clip(i) for i in range(50)]
    run = parts_of(samples)
    assert len(parts_of([samples[i] for i in run.scored["val"]], run).train) == 8


def test_a_checkpoint_that_recorded_no_split_has_its_releases_or_none():
    samples = [clip(i) for i in range(11)]
    held = sorted(np.random.default_rng(0).permutation(11)[:2].tolist())
    learnt = [i for i in range(11) if i not in held]
    old = {"split": "unrecorded", "checksums": {"data": [9, str(learnt)]}, "settings": {"data": "set"}}
    rule = dict(checksum=lambda items: (len(items), str(items)))

    resumed = parts_of(samples, old, continues=True, **rule)
    assert resumed[:2] == (learnt, {"val": held}) == parts_of(samples, resumed, continues=True)[:2]
    assert parts_of(samples, old, test=True, **rule).scored == {"val": held}

    samples.append(clip(11))
    with pytest.raises(common.UserError, match="--val_json"):
        parts_of(samples, old, test=True, **rule)
    with pytest.raises(common.DataChanged):
        parts_of(samples, old, continues=True, **rule)
    assert parts_of([clip(20, split="val")], old, test=True, **rule).scored == {"val": [0]}


def test_such_a_run_on_a_lone_test_split_goes_on_as_it_was():
    samples = [clip(i, split="train" if i < 9 else "test") for i in range(12)]
    old = {"split": "unrecorded", "checksums": {"data": [9, None]}, "settings": {"data": "set"}}
    resumed = parts_of(samples, old, continues=True)
    assert resumed[:2] == (list(range(9)), {"val": [9, 10, 11]}) == parts_of(samples, resumed, continues=True)[:2]


def test_half_a_jpeg_has_no_look():
    """OpenCV 4 would fill its other half with whatever lies in memory."""
    whole = cv2.imencode(".jpg", np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))[1].tobytes()
    assert twins.decode(whole).shape == (64, 64, 3) and twins.decode(whole[:1500]) is None
