"""The events' data. The HDF5 files here are built to the sets' descriptions; no real one has been read."""

import gzip
import json
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import GOLDEN, write_flow_pairs

import common
import train_flow
from prediction.flows import write_flow
from projects import event_data as ed
from projects import train_events as te
from readers import mvsec, pairs
from readers.events import checked, read_recording

VOXEL = dict(np.load(GOLDEN / "events/voxel.npz"))
MVSEC = dict(np.load(GOLDEN / "events/mvsec.npz"))
UNIX = 1_504_645_177.0
SIZE = (24, 32)


def grid_of(events, size=(6, 8), bins=5, signed=False):
    return ed.voxel_grid(checked(events, size, "test"), size, bins, signed)


def random_events(seed, count, size=SIZE):
    rng = np.random.default_rng(seed)
    x, y = rng.integers(0, size[::-1], (count, 2)).T
    return np.column_stack([x, y, np.sort(rng.random(count)).round(6), rng.integers(0, 2, count)])


def loaded(*flags):
    args = te.parse_args([str(flag) for flag in flags])
    return te.load_data(args, None)[:2]


def write_chairs2(root, train=range(7), val=range(2)):
    """Pair n moves by (n, 1), and back by (-n, -2). Its first frame is white just where its events are."""
    for part, numbers in {"train": train, "val": val}.items():
        (root / f"events_{part}").mkdir(parents=True)
        for n in numbers:
            events = random_events(n, 50)
            frame = np.zeros((*SIZE, 3), np.uint8)
            frame[events[:, 1].astype(int), events[:, 0].astype(int)] = 255
            for i, (way, flow) in enumerate({"01": (n, 1), "10": (-n, -2)}.items()):
                common.write_image(root / part / f"{n:07d}-img_{i}.png", frame)
                write_flow(root / part / f"{n:07d}-flow_{way}.flo", np.full((*SIZE, 2), flow))
            with h5py.File(root / f"events_{part}/{n:07d}-event.hdf5", "w") as file:
                file.update(zip("xytp", (events + [0, 0, UNIX, 0]).T, strict=True))
    return root


def write_mvsec(root, name, frames=12):
    """Frames at 40 Hz and truth at 20 Hz, of (1, -0.5) px a frame. Frame i has i + 1 in its grey and one event."""
    folder = root / name[:-1]
    folder.mkdir(parents=True, exist_ok=True)
    stamps = UNIX + np.arange(frames) / 40
    events = np.column_stack([100 + np.arange(frames), np.full(frames, 50), stamps + 0.01, -np.ones(frames)])
    with h5py.File(folder / f"{name}_data.hdf5", "w") as file:
        left = file.create_group("davis/left")
        left.update(events=events, image_raw_ts=stamps, image_raw_event_inds=np.arange(frames))
        left["image_raw"] = np.ones((frames, 260, 346), np.uint8) * np.arange(1, frames + 1, dtype="u1")[:, None, None]
    with h5py.File(folder / f"{name}_gt.hdf5", "w") as file:
        file["davis/left/flow_dist_ts"] = stamps[::2]
        file["davis/left/flow_dist"] = np.ones((frames // 2, 2, 260, 346), "f") * np.float32([2, -1])[:, None, None]
    return root


def write_recording(folder, frames=4):
    folder.mkdir(parents=True)
    events = random_events(0, 300)
    np.savetxt(folder / "events.txt", events[:, [2, 0, 1, 3]], "%.6f %d %d %d")
    for i in range(frames):
        common.write_image(folder / f"images/{i}.png", train_flow.generate_texture(np.random.default_rng(i), *SIZE))
    (folder / "images.txt").write_text("".join(f"{i / 4} images/{i}.png\n" for i in range(frames)))
    return events


@pytest.fixture
def short_mvsec(monkeypatch):
    monkeypatch.setattr(mvsec, "FRAMES", {"indoor_flying1": (1, 10), "outdoor_day1": (1, 10)})
    write_mvsec(Path("data/MVSEC_HDF5"), "indoor_flying1")
    return write_mvsec(Path("data/MVSEC_HDF5"), "outdoor_day1")


# ---- the grid


@pytest.mark.parametrize("darker", [-1, 0])
@pytest.mark.parametrize(
    ("name", "events", "options"),
    [
        ("voxel", "events", {}),
        ("voxel_signed", "events", {"signed": True}),
        ("voxel_3_bins", "events", {"bins": 3}),
        ("voxel_epoch", "events_epoch", {}),
    ],
)
def test_the_grid_and_its_reverse_are_the_originals(name, events, options, darker):
    events = VOXEL[events].copy()
    events[events[:, 3] < 0, 3] = darker
    grid = grid_of(events, **options)
    np.testing.assert_allclose(grid.transpose(2, 0, 1), VOXEL[name], atol=1e-5)
    assert (grid.any(2) == VOXEL["event_mask"]).all()

    if f"{name}_reversed" in VOXEL:
        batch = dict.fromkeys(["grid", "flow", "valid", "backward_flow", "backward_valid"], torch.tensor(grid[None]))
        backward = te.both_ways(batch, signed="signed" in options)["grid"][1]
        np.testing.assert_allclose(backward.permute(2, 0, 1), VOXEL[f"{name}_reversed"], atol=1e-5)


@given(st.integers(0, 99), st.integers(0, 5), st.integers(1, 6), st.sampled_from([0, 1e-3, 1e9]))
def test_each_event_counts_once_at_its_pixel_whatever_the_stamps(seed, count, bins, duration):
    events = random_events(seed, count, (6, 8)) * [1, 1, duration, 1] + [0, 0, UNIX, 0]
    expected = np.zeros((6, 8, 2))
    for x, y, _, p in events.astype(int):
        expected[y, x, 1 - p] += 1
    np.testing.assert_allclose(grid_of(events, bins=bins).reshape(6, 8, 2, bins).sum(3), expected, atol=1e-6)


@pytest.mark.parametrize("event", [[8, 0, 0, 1], [0, -0.5, 0, 1], [0, 0, np.nan, 1], [0, 0, 0, 255], [0, 0, 0]])
def test_events_that_cannot_be_the_sensors_are_refused(event):
    with pytest.raises(common.UserError, match="test: "):
        grid_of([event])


# ---- simulation


@pytest.mark.parametrize("u", [-5.5, 4])
def test_a_moving_ramp_fires_at_the_times_of_the_formula(u):
    """Log brightness rises by 0.05 a column, so it changes by -0.05 u in all, at an even pace."""
    ramp = 255 * (0.1 * np.exp(0.05 * np.arange(40)) - ed.DARK)
    events = ed.simulate(np.tile(ramp[:, None], (3, 1, 3)), np.full((3, 40, 2), (u, 0), np.float32), 0.03)
    _, _, t, p = events[(events[:, 0] == 20) & (events[:, 1] == 1)].T
    np.testing.assert_allclose(t, np.arange(0.03, 0.05 * abs(u), 0.03) / (0.05 * abs(u)), atol=0.01)
    assert set(p) == {-np.sign(u)}


@pytest.mark.parametrize("seed", range(5))
def test_simulated_events_add_up_to_the_change_in_brightness(seed):
    pair = train_flow.GeneratedPairs(range(5), SIZE)[seed]
    frame, flow = pair["frames"][0].astype(np.float32), pair["flow"]
    before, after = (np.log(image @ [0.299, 0.587, 0.114] / 255 + ed.DARK) for image in (frame, ed.move(frame, flow)))

    events = ed.simulate(frame, flow, 0.02)
    assert len(events) > 100 and 0 <= events[:, 2].min() < events[:, 2].max() <= 1.001
    assert np.abs(0.02 * grid_of(events, SIZE, signed=True).sum(2) - (after - before)).max() < 0.0201
    assert len(ed.simulate(frame, 0 * flow, 0.02)) == 0


def test_any_flow_set_gets_events_also_between_sparse_truth(capsys):
    write_flow_pairs(Path("pairs"), [3], SIZE)
    write_flow(Path("pairs/3_flow.flo"), np.full((*SIZE, 2), (3, 0)))
    Path("events_val").mkdir()  # beside the set, and nothing to do with it
    flags = ["--data", "pairs", "--test", "--threshold", 0.02, 0.02]
    dense = loaded(*flags)[1]["own"][0]
    assert "do not compare with published" in capsys.readouterr().out

    cv2.imwrite("pairs/3_valid.png", 255 * np.eye(*SIZE, dtype=np.uint8))
    sparse = loaded(*flags)[1]["own"][0]
    assert sparse["valid"].sum() == 24 and dense["grid"].any() and (sparse["grid"] == dense["grid"]).all()


def test_a_gap_takes_its_nearest_vector():
    flow = np.zeros((5, 9, 2), np.float32)
    flow[4, 0], flow[0, 8] = 1, 2
    filled = ed.fill_gaps(flow, flow.any(2))
    assert (filled[:, :3] == 1).all() and (filled[:, 6:] == 2).all()


# ---- FlyingChairs2


def test_the_split_has_the_published_counts_and_a_missing_pair_moves_no_other(monkeypatch):
    def listed(part, numbers):
        monkeypatch.setattr(pairs, "list_named", lambda _: [(f"{n:07d}-img_0.png", "", "") for n in numbers])
        return [int(pair[0][:7]) for pair in ed.list_chairs2(Path(), part)]

    assert [len(listed(part, range(22_232))) for part in ("train", "trainval")] == [21_562, 635]
    assert listed("trainval", range(1, 50)) == [5, 17, 42, 45]
    assert listed("val", range(106, 109)) == [106, 108]


def test_event_files_stay_aligned_with_frames_and_both_flows_in_crops_and_flips():
    write_chairs2(Path("data/FlyingChairs2"))
    train_set, val_sets = loaded("--stage", "chairs2", "--crop_size", 16, 24)
    assert len(train_set) == 6 and len(val_sets["chairs2trainval"]) == 1
    np.testing.assert_allclose(val_sets["chairs2trainval"][0]["grid"], grid_of(random_events(5, 50), SIZE), atol=1e-5)

    whole = grid_of(random_events(3, 50), SIZE).any(2)
    seen = set()
    for seed in range(40):
        common.seed_everything(seed)
        sample = train_set[3]
        fired = sample["grid"].any(2)
        assert (fired == (sample["frame"][..., 0] > 100)).all()

        right, down = (sample["flow"][0, 0] / (3, 1)).astype(int)
        assert (sample["backward_flow"] == (-3 * right, -2 * down)).all()
        crops = np.lib.stride_tricks.sliding_window_view(whole, (16, 24))
        assert (crops == fired[::down, ::right]).all((2, 3)).any()
        seen.add((right, down))
    assert {(1, 1), (-1, 1)} < seen


@pytest.mark.parametrize(("stage", "name", "count"), [("chairs2", "val", 2), ("chairs2train", "train", 6)])
def test_a_stage_names_what_is_tested(stage, name, count):
    write_chairs2(Path("data/FlyingChairs2"))
    assert {key: len(found) for key, found in loaded("--test", "--stage", stage)[1].items()} == {
        f"chairs2{name}": count
    }


def test_faults_of_chairs2_are_named():
    root = write_chairs2(Path("chairs"))
    with pytest.raises(common.UserError, match="0000000-img_0.png is 32x24.*--crop_size"):
        loaded("--data", root)[0][0]
    with pytest.raises(common.UserError, match="--threshold is for simulated"):
        loaded("--data", root, "--threshold", 1, 1)

    (root / "events_train/0000001-event.hdf5").write_text("half a download")
    with pytest.raises(common.UserError, match="0000001-event.hdf5: damaged"):
        loaded("--data", root)[0][1]
    (root / "events_train/0000001-event.hdf5").unlink()
    with pytest.raises(common.UserError, match="0000001-event.hdf5"):
        loaded("--data", root)


# ---- MVSEC


def test_truth_between_two_stamps_is_the_originals():
    for (start, end), truth in zip(MVSEC["spans"], MVSEC["truth"], strict=True):
        found = mvsec.flow_between(MVSEC["flow_dist"], MVSEC["flow_dist_ts"], start, end).transpose(2, 0, 1)
        np.testing.assert_allclose(found, truth, atol=1e-5)
        assert ((found == 0) == (truth == 0)).all()


@pytest.mark.parametrize("share", [0.5, 1])
def test_a_span_from_a_truth_stamp_takes_the_map_once(share):
    start, end = MVSEC["flow_dist_ts"][1:3]
    found = mvsec.flow_between(MVSEC["flow_dist"], MVSEC["flow_dist_ts"], start, start + share * (end - start))
    np.testing.assert_allclose(found.transpose(2, 0, 1), share * MVSEC["flow_dist"][1], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "counts"),
    [("indoor_flying2", [1883, 470, 1881]), ("outdoor_day1", [2753, 687, 2751]), ("outdoor_day2", [2625, 655, 2623])],
)
def test_sequences_have_the_originals_counts(name, counts):
    assert [len(mvsec.starts_of(name, *mode)) for mode in ((1, False), (4, False), (4, True))] == counts


@pytest.mark.parametrize("dt", [1, 4])
def test_a_sample_is_the_central_square_of_its_frame_events_and_truth(dt, short_mvsec):
    indoors, outdoors = loaded("--test", "--stage", "mvsec", "--skip_num", dt, "--skip_mode", "c")[1].values()
    sample = indoors[2]  # frame 3
    assert sample["frame"].shape == (256, 256, 3) and (sample["frame"] == 4).all()
    assert np.argwhere(sample["grid"][..., 5:].any(2)).tolist() == [[48, 58 + i] for i in range(dt)]
    np.testing.assert_allclose(sample["flow"][2:], np.full((254, 256, 2), (dt, -dt / 2)), atol=1e-3)
    assert sample["valid"][2:].all() and np.flatnonzero(outdoors[2]["valid"].any(1))[-1] == 189


def test_a_sequence_that_is_cut_short_is_refused():
    with pytest.raises(common.UserError, match="has 4 frames, and frame 2197 is scored"):
        loaded("--test", "--data", write_mvsec(Path("mvsec"), "indoor_flying1", 4))


@pytest.mark.parametrize(("name", "rows"), [("indoor_flying1", 200), ("outdoor_day1", mvsec.ROWS_ABOVE_BONNET)])
def test_scores_are_the_originals_and_a_sample_without_truth_changes_none(name, rows):
    flow, truth = (MVSEC[key].transpose(0, 2, 3, 1)[:, :rows] for key in ("score_flow", "score_truth"))
    valid = truth.any(3) & (np.abs(truth) < 1000).all(3)
    expected = json.loads(str(MVSEC["scores"]))[name]

    for prefix, masks in {"": valid, "emasked_": valid & MVSEC["score_event_mask"][:, :rows]}.items():
        found = te.flow_metrics([*map(train_flow.score_pair, flow, truth, masks), {}])
        theirs = [expected[prefix + key] for key in ("epe", "F1", "ol", "1px", "3px", "5px")]
        ours = [found[key] for key in ("epe", "fl_all", "ol", "px1", "px3", "px5")]
        np.testing.assert_allclose(np.divide(ours, [1, 1, 1, 100, 100, 100]), theirs, rtol=1e-5)


# ---- a plain recording

SAVED_AS = {
    "clean": lambda text: text.encode(),
    "windows": lambda text: text.replace("\n", "\r\n").replace("/", "\\").encode("utf-8-sig"),
    "utf16": lambda text: text.encode("utf-16"),
    "loose": lambda text: ("# header\n\n" + text.replace(" ", "\t").replace("\n", " \n\n")).encode(),
}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("form", SAVED_AS)
def test_a_recording_as_people_save_it_gives_each_frame_its_events(form, packed):
    events = write_recording(folder := Path("my recording"))
    for path in list(folder.glob("*.txt")):
        path.write_bytes(SAVED_AS[form](path.read_text()))
    if packed:
        (folder / "Events.TXT.gz").write_bytes(gzip.compress((folder / "events.txt").read_bytes()))
        (folder / "events.txt").unlink()

    spans = list(read_recording(folder, 1))
    assert [span[:3] for span in spans] == [(folder / f"images/{i}.png", i / 4, (i + 1) / 4) for i in range(3)]
    for _, start, end, found in spans:
        np.testing.assert_array_equal(found, events[(start <= events[:, 2]) & (events[:, 2] < end)])


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("events.txt", "", "four numbers"),
        ("events.txt", "240 180\n0.1 1 2 1\n", "240x180 sensor"),
        ("events.txt", "a,b,c,d\n0.1,1,2,1\n", "a,b,c,d"),
        ("events.txt", "1,2,1,100\n3,4,0,200\n", "order of the columns"),
        ("events.txt", "0.1 1 2 1\n0.5 ?? 3\n0.6 1 2 1\n", "events.txt.*row 2"),
        ("events.txt", "0.1,1,2,1\n#VALUE!,1,2,1\n", "events.txt.*#value!"),
        ("events.txt", "0.1 1 2 1\n0.2 1 2 1 0.3 1 2 1\n", "events.txt.*row 2"),
        ("events.txt", "0 0.1 1 2 1\n", "four numbers"),
        ("events.txt", "0,1 1 2 1\n", "four numbers"),
        ("events.txt", "0.1 ? 2\n0.6 1 2 1\n", "0.1 . 2"),
        ("events.txt", "0 1 2 1\n50000 1 2 1\n", "one clock and one unit"),
        ("events.txt", "".join(f"{7 * i % 9} 2 0.{i} 1\n" for i in range(9)), "`t x y p`"),
        ("events.txt", "0.1 32 2 1\n", "the frame is 32x24"),
        ("events.txt", "100000 1 2 1\n200000 1 2 1\n", "one clock and one unit"),
        ("images.txt", "images/0.png\n", "not `t file`"),
        ("images.txt", "1 images/0.png\n0 images/1.png\n", "rising times"),
    ],
)
def test_a_recording_that_would_be_misread_is_refused(name, text, cause):
    write_recording(Path("recording"))
    Path("recording", name).write_text(text)
    with pytest.raises(common.UserError, match=cause):
        list(read_recording(Path("recording"), 1))


TABLES = {  # the lines above the events, and an event's line
    "csv": ("timestamp,x,y,polarity", "{t:.6f},{x},{y},{p}"),
    "size line": ("32 24", "{t:.6f} {x} {y} {p}"),
    "named in a comment": ("% camera 7\n# x, y, p, t [s]", "{x} {y} {p} {t:.6f}"),
    "pandas": (",y,x,on,t", "7,{y},{x},{on},{t:.6f}"),
    "spreadsheet": ('My events;;;\n"X";"Y";"Time (s)";"P"', "{x};{y};{comma};{p}\n;;;"),
    "tabs": ("pol\tevent id\tt_s\ty\tx", "{p}\t9\t{t:.6f}\t{y}\t{x}"),
    "microseconds": ("t,x,y,p", "{ticks},{x},{y},{p}"),
}


@pytest.mark.parametrize("form", TABLES)
def test_events_may_be_any_table_that_says_what_it_holds(form):
    events = write_recording(folder := Path("recording"))
    expected = [found for *_, found in read_recording(folder, 1)]
    head, line = TABLES[form]

    lines = [head]
    for x, y, t, p in events.tolist():
        spelt = dict(on=p > 0, comma=f"{t:.6f}".replace(".", ","), ticks=round(t * 1e6))
        lines.append(line.format(x=int(x), y=int(y), t=t, p=int(p), **spelt))
    (folder / "events.txt").unlink()
    (folder / "events.csv").write_text("\n".join(lines))

    for (*_, found), wanted in zip(read_recording(folder, 1), expected, strict=True):
        np.testing.assert_allclose(found, wanted * [1, 1, 1e6 if form == "microseconds" else 1, 1])


def test_a_record_array_has_its_fields_in_any_order_also_as_a_file():
    events = write_recording(folder := Path("recording"))
    records = np.rec.fromarrays(events[:, [0, 1, 3, 2]].T, [("x", "u2"), ("y", "u2"), ("p", "?"), ("t", "f8")])
    np.testing.assert_array_equal(grid_of(records, SIZE), grid_of(events, SIZE))

    (folder / "events.txt").unlink()
    np.save(folder / "events.npy", records)
    np.testing.assert_array_equal(next(read_recording(folder, 3))[3], events[events[:, 2] < 0.75])
