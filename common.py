"""What every task needs to train: flags, a device and its processes, checkpoints, and the run folder.

It opens with five functions that also work pasted alone, and then `Run`, which is all that a training loop sees.
You can stop reading there.

One rule makes a resume exact: all randomness is a function of the seed and a position, never of history.
Sample order follows (seed, epoch), augmentation (seed, epoch, index), on-device draws (seed, step, micro-step, rank).
So a data set or a model may draw from the global generators of random, numpy and torch as it likes.
"""

from __future__ import annotations

import argparse
import atexit
import collections
import contextlib
import copy
import ctypes
import datetime
import errno
import functools
import hashlib
import importlib.util
import inspect
import io
import itertools
import json
import math
import multiprocessing
import os
import pickle
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import types
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

# torch and OpenCV read these only as they load, so the scripts import this file first.
LOAD_OPTIONS = {
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # a torch_npu without its driver would fail inside `import torch`
    "PYTORCH_ENABLE_MPS_FALLBACK": "1",  # before 2.13, MPS lacks grid_sample's backward; torch warns when it uses this
    "OMP_WAIT_POLICY": "PASSIVE",  # a thread that spins while its partner waits for a core makes a busy machine crawl
    "OPENCV_IO_MAX_IMAGE_PIXELS": str(2**27),
}
with mock.patch.dict(os.environ, LOAD_OPTIONS | dict(os.environ)):
    import cv2
    import filelock  # comes with torch
    import numpy as np
    import torch
    import torch.distributed as dist
    from torch import Tensor, nn
    from tqdm import tqdm

Args = argparse.Namespace
Record = dict[str, Any]  # a sample, a batch, a checkpoint, a table of flag values
Job = tuple[tuple[int, ...], list[int], float]  # what seeds its samples, their indices, and their share of the batch

FORMAT = 1  # of our checkpoints
SAVE_SECONDS = 600
LOCK_SECONDS = 10  # a run that was just stopped may still be saving
STALL_SECONDS = 30  # a longer wait for data is reported

# Limits, far above real use. Input past one is refused before memory is spent on it.
MAX_PIXELS = int(LOAD_OPTIONS["OPENCV_IO_MAX_IMAGE_PIXELS"])
MAX_SIDE = 8192
MAX_CLASSES = 100_000
MAX_JOINTS = 1000
MAX_FRAMES = 10_000
MAX_FOLDER_DEPTH = 100

HERE = Path(__file__).resolve().parent
FOLDERS = ("readers", "compat", "prediction", "models", "video", "tools")  # beside it, unless a fork left them behind
IDENTITY = ("data", "model", "training")  # the groups of flags that make a run what it is
IMAGE_TYPES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]

# ---------------------------------------------------------------- five functions that also work pasted alone


def seed_everything(*position: int) -> None:
    """Seed random, numpy and torch from any number of integers, such as (seed, epoch, index)."""
    # needs: import hashlib, random, torch, numpy as np
    text = repr([int(number) for number in position])
    seed = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=4).digest(), "big")

    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would queue a call for every unused device
    for device in (torch.cuda, getattr(torch, "npu", None)):
        if device and device.is_initialized():
            device.manual_seed(seed)
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)


def init_distributed(
    device: torch.device, rank: int = -1, world_size: int = -1, url: str = "env://", store: dist.Store | None = None
) -> str:
    """Join the processes at `url` (by default torchrun's), or in `store`. Returns the backend: nccl, hccl or gloo."""
    # needs: import os, socket, torch, torch.distributed as dist
    if store is None:
        store, rank, world_size = next(dist.rendezvous(url, rank, world_size))
    # torchrun keeps its store over a restart, with the addresses of the dead processes in it
    store = dist.PrefixStore("attempt" + os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)

    backend = "hccl" if device.type == "npu" else "gloo"
    if device.type == "cuda" and dist.is_nccl_available():
        # NCCL refuses two ranks on one GPU. Ids cannot tell, as each rank may see its own GPU as number 0.
        store.set(f"card{rank}", f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}")
        gpus = {store.get(f"card{other}") for other in range(world_size)}
        if len(gpus) == world_size:
            backend = "nccl"

    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
    return backend


def grad_scaler(device: torch.device, fp16: bool) -> torch.amp.GradScaler:
    """The device's loss scaler. Without fp16, one with the same methods that does nothing."""
    # needs: import torch
    if not fp16:
        return torch.amp.GradScaler("cpu", enabled=False)
    if device.type == "npu":  # only its own sees overflow on chips that clamp
        return torch.get_device_module("npu").amp.GradScaler()
    return torch.amp.GradScaler(device.type)


def lr_schedule(
    name: str, step: int, total: int, warmup: int = 0, drops: Sequence[int] = ()
) -> tuple[float, float | None]:
    """For update `step` (from 0) of `total`: the share of the peak learning rate, and the momentum if it cycles."""
    # needs: import math; from collections.abc import Sequence
    step = min(step, total - 1)  # past its end, a schedule stays where it is
    warmed = min(1, (step + 1) / (warmup + 1))
    if name == "cosine":
        return (1 + math.cos(math.pi * step / total)) / 2 * warmed, None
    if name == "step":
        passed = [drop for drop in drops if step >= drop]
        return 0.1 ** len(passed) * warmed, None

    # torch's OneCycleLR, which however divides by zero when the rise is one step long
    peak = {"onecycle": 0.3, "onecycle_linear": 0.05}[name] * total - 1
    rising = step <= peak and peak > 0
    if rising:
        start, end = 1 / 25, 1.0
        done = step / peak
    else:
        start, end = 1.0, 1 / 25e4
        done = (step - peak) / (total - 1 - peak)
    if name == "onecycle_linear":
        return (start + (end - start) * done) * warmed, None

    done = (1 - math.cos(math.pi * done)) / 2
    momentum = 0.95 - 0.1 * done if rising else 0.85 + 0.1 * done
    return (start + (end - start) * done) * warmed, momentum


def load_state(source: str | os.PathLike | dict) -> dict[str, torch.Tensor]:
    """The weights in a checkpoint (a path, or what torch.load returned), without DDP's and compile's prefixes."""
    # needs: import os, re, torch
    state = source if isinstance(source, dict) else torch.load(source, map_location="cpu", weights_only=True)
    inner = {key: value for key, value in state.items() if isinstance(value, dict)}
    usual = [key for key in ("state_dict", "model_state_dict", "model_state", "model") if key in inner]
    others = [key for key, value in inner.items() if value and all(map(torch.is_tensor, value.values()))]
    if usual or len(others) == 1:
        state = inner[(usual or others)[0]]
    elif others or not any(map(torch.is_tensor, state.values())):
        raise ValueError(f"cannot tell which of {list(state)[:9]} holds the weights")

    prefix = re.compile(r"^(module\.|_orig_mod\.)+|_orig_mod\.")
    return {prefix.sub("", str(name)): value for name, value in state.items() if torch.is_tensor(value)}


# ---------------------------------------------------------------- the run


class Run:
    """Device, processes, seed and run folder of one command. The script drives; see any script's `main`.

    If the checkpoint is ours, and the run continues, tests or predicts, `args` takes its settings from there.
    `read` stands in for `read_checkpoint`, in a script that knows more kinds of weights.
    """

    def __init__(self, args: Args, read: Callable[[Any], Record] | None = None, needs_weights: bool = True) -> None:
        self.args = args
        self.training = not (args.test or args.predict)
        caller = inspect.stack(0)[1].frame.f_globals
        self._script = Path(caller.get("__file__", "this notebook"))
        self.sources = [path for path in map(Path, (__file__, self._script, args.model_file or "")) if path.is_file()]
        self._code = zlib.crc32(b"".join(map(read_bytes, self.sources)))
        log_to(None)

        self.device, self.rank, self.world = start_processes(args, caller)
        self._side = dist.new_group(backend="gloo") if self.world > 1 else None  # never waits for the device

        self.dir: Path = self.from_rank_0(lambda: find_folder(args))
        self.checkpoint: Any = None  # the weights to load, if any
        self.continues = False  # whether their run goes on
        self.spec: Any = None
        with contextlib.ExitStack() as self._exits:  # an error here frees the folder's lock
            if needs_weights:
                self.checkpoint, self.continues = self.from_rank_0(lambda: self._open(read or read_checkpoint))
            args.continues = self.continues  # for the readers
            ours = self.checkpoint if self.checkpoint and self.checkpoint["ours"] else {}
            if ours:
                check_task(ours, args.task)
            self._has_stored_settings = bool(ours) and (self.continues or not self.training)
            if self._has_stored_settings:
                take_settings(args, ours, self.continues)
                self.spec = ours["spec"]
            if args.test:
                self.dir = self.from_rank_0(lambda: folder_for_test(args, self.dir, self.checkpoint, self._exits))
            self._exits = self._exits.pop_all()

        if args.edited:
            ours.pop("answer", None)
        if args.seed is None:
            args.seed = self.from_rank_0(lambda: random.SystemRandom().randrange(10**6))
        seed_everything(args.seed)
        self._settings = settings_of(args, *IDENTITY)

        saved = ours.get("chosen", {}) if self.continues else {}
        self._chosen = choose_for_speed(args, self.device, self.world, self._count_cores(), saved)
        torch.set_num_threads(self._chosen["threads"])

        # `prepare` fills these in
        self.models: dict[str, nn.Module] = {}  # to score, by the ending of their sets' names: "", and "_ema"
        self._net: Any = None  # the model, wrapped for training
        self._probe: Any = None
        self.has_all_weights = False
        self._average_rate: Callable[[int], float] | None = None

        # and `rounds` these
        self.step = 0  # updates done
        self.batch_size = self.epoch_steps = self.total_steps = 1
        self._validated = 0  # updates done at the last validation
        self._optimizer: Any = None
        self._scaler = grad_scaler(self.device, self._chosen["precision"] == "fp16")
        self._modules: dict[str, nn.Module] = {}  # saved beside the model
        self._learning: list[nn.Module] = []  # those of them that follow it between train and eval mode
        self._data: Record = {}  # the training set's length, checksum and split
        self._share = 1.0  # of the current micro-step in its batch
        self._last_micro = True
        self._losses = Losses()
        self._board: Any = None
        self._best_score: float | None = None
        self._resumed_from = self.checkpoint.get("resumed_from") if self.continues else None
        self._saved_at = time.monotonic()
        self._watch = Watch()

        self._set_mode(training=False)
        if args.predict:
            self._watch.start(self._exits)

    def __enter__(self) -> Run:
        return self

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        args = self.args
        with self._exits:
            if isinstance(error, Exception):
                with contextlib.suppress(OSError):  # the error may be a full disk
                    log(f"error: {error}", show=False)
            if not error:
                self._from_all(None)  # rank 0 may hold the store

        is_repeated = isinstance(error, DataChanged) and self.continues and args.own_data and not args.resume
        if is_repeated and resolved(args.data) == resolved(self.checkpoint["settings"]["data"]):
            log(f"{args.data or 'the data'} has changed since this run was saved, so a new run learns it")
            self.from_rank_0(lambda: move_run_aside(self.dir, args))
            raise StartOver from error
        if self.world > 1 and not error:
            let_gloo_finish()
            dist.destroy_process_group()

    def _open(self, read: Callable[[Any], Record]) -> tuple[Record | None, bool]:
        """The weights to load, if any, and whether their run continues."""
        args = self.args
        if not self.training:
            if not args.checkpoint and not (self.dir / "best.pth").exists():
                raise UserError(f"{self.dir / 'best.pth'} does not exist: give --checkpoint, or the run's --work_dir")
            return read(args.checkpoint or str(self.dir / "best.pth")), False

        given = None
        restarted = any(int(os.environ.get(f"{name}_RESTART_COUNT", 0)) for name in ("TORCHELASTIC", "SLURM"))
        if args.fresh and not restarted and (holds_run(self.dir) or is_our_test(self.dir / "test.json")):
            given = args.checkpoint and read(args.checkpoint)  # first: it may lie in the folder
            move_run_aside(self.dir, args)
        self._exits.enter_context(locked(self.dir / ".lock"))
        refuse_foreign_files(self.dir, self.sources)

        if latest := find_latest(self.dir):
            own = read(latest)
            if not args.resume or args.checkpoint in (None, own.get("resumed_from")):
                return own, True
            if not lies_in(args.checkpoint, self.dir):
                raise UserError(f"{self.dir} already holds a run; {START_OVER}")

        if args.resume and not args.checkpoint:
            raise UserError(f"--resume: {self.dir} has no latest.pth; give --checkpoint or the run's --work_dir")
        if args.checkpoint:
            given = (given or read(args.checkpoint)) | {"resumed_from": args.checkpoint}
        return given, args.resume

    # ---- between processes

    def from_rank_0(self, function: Callable[[], Any]) -> Any:
        """Call `function` on rank 0 alone, and give every rank the result, or its UserError."""
        try:
            box = [function() if self.rank == 0 else None]
        except UserError as error:
            box = [error]
        if self.world > 1:
            dist.broadcast_object_list(box, group=self._side)
        if isinstance(box[0], UserError):
            raise box[0]
        return box[0]

    def gather(self, found: dict[int, Any]) -> list[Any]:
        """Each rank's {sample index: result}, merged and in order, on every rank."""
        merged = collections.ChainMap(*self._from_all(found))
        return [merged[index] for index in sorted(merged)]

    def _from_all(self, value: Any) -> list[Any]:
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value, group=self._side)
        return values

    def _count_cores(self) -> int:
        """This rank's share of the cores that it may use."""
        mine = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        place = (socket.gethostname(), mine)
        return max(1, len(mine) // self._from_all(place).count(place))

    # ---- set-up

    def adopt(self, values: Record) -> None:
        """Settings that only the data or the model can tell. They beat the recipe, but no flag or saved run."""
        args = self.args
        if not self._has_stored_settings:
            vars(args).update({name: value for name, value in values.items() if name not in args.explicit})
            self._settings = settings_of(args, *IDENTITY)
            self._chosen |= choose_accum(args, self.world, {})

    def prepare(
        self, model: nn.Module, spec: Record | None = None, fresh: str = "", probe: Any = None, large: bool = False
    ) -> nn.Module:
        """Load the weights and move `model` to the device; return it wrapped for training (DDP, compile).

        `spec` goes into each checkpoint: what the script needs to rebuild the model. So does `probe(model, spec)`, the
        answer to a fixed input, which tells this network from an edited one. When training starts from other weights,
        tensors whose names match `fresh` (the head) may be reinitialised. `large` is for inputs of 256 px or more.
        """
        args = self.args
        self.spec = spec
        self._probe = probe
        if self.checkpoint:
            is_new_run = self.training and not self.continues
            self.has_all_weights = load_weights(model, self.checkpoint, fresh if is_new_run else None)

        self.models[""] = model.to(self.device)
        if self._chosen.setdefault("channels_last", suits_channels_last(self.device, large and self.training)):
            use_channels_last(model)
        if self.training and self.device.type == "cpu":
            avoid_cpu_faults(model)
        if probe and self._has_stored_settings:
            check_answer(model, self.checkpoint, probe)
        if self.training and args.ema:
            self.average(lambda step: 1 - args.ema)

        size = sum(parameter.numel() for parameter in model.parameters())
        processes = f"{self.world} processes over {dist.get_backend()}" if self.world > 1 else "1 process"
        helpers = f"{plural(self._chosen['threads'], 'thread')}, {plural(args.workers, 'worker')}"
        log(f"model: {type(model).__name__}, {size:,} parameters")
        log(f"device: {self.device}, {processes}, {helpers}")

        self._net = model
        if self.training and self.world > 1:
            # the option also fixes the order of the sums, for an exact resume on 3 ranks; npu has run only without it
            self._net = nn.parallel.DistributedDataParallel(model, find_unused_parameters=self.device.type != "npu")
        return torch.compile(self._net) if self.training and args.compile else self._net  # type: ignore[return-value]

    def average(self, rate: Callable[[int], float]) -> None:
        """Keep a moving average of the weights. After update `step` (from 0) it moves by the share `rate(step)`."""
        self.models["_ema"] = self._modules["val_ema"] = copy.deepcopy(self.models[""]).requires_grad_(False)
        self._average_rate = rate

    def optimizer(self, kind: Any, params: Iterable[Any], **options: Any) -> torch.optim.Optimizer:
        """kind(params, lr, weight_decay, **options), in its fused form where the device has one."""
        options.setdefault("lr", self.args.lr)
        if "weight_decay" in inspect.signature(kind).parameters or self.args.weight_decay:
            options.setdefault("weight_decay", self.args.weight_decay)

        fp16 = self._chosen["precision"] == "fp16"
        if fp16 and self.device.type == "npu" and kind is torch.optim.Adam:
            from torch_npu.optim import NpuFusedAdam

            return NpuFusedAdam(params, **options)

        # fused SGD leaves its momentum uninitialised when the loss scaler skips the first step
        fusable = kind in (torch.optim.Adam, torch.optim.AdamW) or (kind is torch.optim.SGD and not fp16)
        if fusable and self._chosen["fused"]:
            options.setdefault("fused", True)
        return kind(params, **options)

    def autocast(self) -> Any:
        """Mixed precision as chosen. Without gradients, that is in evaluation, only if --amp was typed."""
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self._chosen["precision"])
        if dtype and (torch.is_grad_enabled() or "amp" in self.args.typed):
            return torch.autocast(self.device.type, dtype)
        return contextlib.nullcontext()

    def images(self, pixels: Tensor) -> Tensor:
        """(N, H, W, C) of any type -> (N, C, H, W) float32 on the device, in the model's memory layout."""
        images = pixels.to(self.device).permute(0, 3, 1, 2).float()
        return images if self._chosen.get("channels_last") else images.contiguous()

    # ---- training

    def rounds(
        self,
        dataset: Any,
        optimizer: Any,
        schedule: Any = None,
        drop_last: bool = True,
        modules: Record | None = None,
        score_start: bool = False,
    ) -> Iterator[Iterator[Record]]:
        """Restore the run, then yield the batches from one validation to the next, and save after each such round.

        A sample of `dataset` is a dict of arrays and numbers. `schedule`, a function of the step that returns what
        lr_schedule does, stands in for --schedule. `modules` are saved and restored too; one that is frozen or in eval
        mode, as a teacher is, stays in eval mode. With `score_start`, a run from complete weights begins with an empty
        round, so best.pth is never worse.
        """
        args = self.args
        if not self.training:  # going on would overwrite a run that was opened only for reading
            raise UserError(f"{self._script.name} has no {'--test' if args.test else '--predict'}; add it to its main")

        self._optimizer = optimizer
        self._modules |= modules or {}
        for module in self._modules.values():
            if module.training and any(parameter.requires_grad for parameter in module.parameters()):
                self._learning.append(module)
            else:
                module.eval()
        self._data = {"count": len(dataset)} | {name: getattr(dataset, name, None) for name in ("checksum", "split")}
        self._count_steps(len(dataset), drop_last)
        peaks = [group["lr"] for group in optimizer.param_groups]

        if self.continues:
            self._restore(self.checkpoint)
        elif score_start and self.has_all_weights:
            self._validated = -1
        if self._validated >= self.total_steps:
            return log(f"the run in {self.dir} is finished; add --fresh to start over, or ask for a longer one")

        self._begin()
        source = self._load(dataset, self._jobs(len(dataset)), args.workers)
        self._exits.callback(source.close)
        eval_steps = args.eval_steps or args.eval_every * self.epoch_steps or max(1, self.total_steps)
        while self._validated < self.total_steps:
            self._set_mode(training=True)
            # a run that was stopped in a validation gets an empty round, and so validates again
            last = math.ceil(max(self.step, self._validated + 1) / eval_steps) * eval_steps
            yield self._batches(source, min(last, self.total_steps), schedule or self._schedule, peaks)
            self._validated = self.step
            self._save("latest.pth")
        log(f"done: weights, figures and preview.png are in {self.dir}")

    def update(self, loss: Tensor, **terms: Tensor) -> bool:
        """Backward, with `terms` logged beside the loss. On a batch's last micro-step: clip, step and return True."""
        self._scaler.scale(loss * (self._share * self.world)).backward()  # DDP averages over ranks
        self._losses.add(self.step, self._share, {"loss": loss} | terms)
        if not self._last_micro:
            return False

        if self.args.clip:
            self._scaler.unscale_(self._optimizer)
            nn.utils.clip_grad_norm_(self.models[""].parameters(), self.args.clip)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad(set_to_none=not is_npu_fused(self._optimizer))  # which keeps views of them

        if self._average_rate:
            move_average(self.models["_ema"], self.models[""], self._average_rate(self.step))
        return True

    def _batches(self, source: Iterator[Any], last: int, schedule: Any, peaks: list[float]) -> Iterator[Record]:
        """The micro-batches up to step `last`, with all that happens between two of them."""
        args = self.args
        log_steps = max(1, min(50, self.total_steps // 50))
        since = self.step, time.perf_counter(), self._watch.waited

        bar = progress_bar(range(self.step, last), self.rank, initial=self.step, total=self.total_steps, unit="step")
        for _ in bar:
            set_rate(self._optimizer, peaks, *schedule(self.step))
            for micro in range(args.accum):
                with self._watch.waiting_for(f"the samples of step {self.step + 1} from {args.data or 'the data'}"):
                    batch, *others = next(source)
                if others:
                    found = f"samples {batch['index'][0]} and {others[0]['index'][0]} differ in size"
                    raise UserError(f"training {found}; resize, crop or pad them in the data set")

                self._share = batch["share"]
                self._last_micro = micro == args.accum - 1
                self._net.require_backward_grad_sync = self._last_micro  # what DDP's no_sync sets
                seed_everything(args.seed, self.step, micro, self.rank)
                yield batch

            self.step += 1
            if self.step % log_steps == 0 or self.step == last:
                self._record_training(bar, *since)
                since = self.step, time.perf_counter(), self._watch.waited
            self._save_if_due(last)

    def _count_steps(self, samples: int, drop_last: bool) -> None:
        args = self.args
        # micro-steps that nobody typed may differ in size, so that they never change the batch
        unit = self.world * args.accum if "accum" in args.typed else self.world
        if args.batch_size % unit and "batch_size" in args.typed:
            raise UserError(f"--batch_size {args.batch_size} is split over {unit} processes x --accum; give a multiple")

        saved = self.checkpoint.get("batch_size") if self.continues else None
        self.batch_size = saved or math.ceil(args.batch_size / unit) * unit
        if self.batch_size != (saved or args.batch_size):
            log(f"batch {args.batch_size} is rounded up to {self.batch_size}, for {unit} processes x --accum")
        self.epoch_steps = max(1, samples // self.batch_size if drop_last else math.ceil(samples / self.batch_size))
        self.total_steps = args.total_iter or args.epochs * self.epoch_steps

    def _schedule(self, step: int) -> tuple[float, float | None]:
        drops = [epoch * self.epoch_steps for epoch in self.args.lr_step]
        return lr_schedule(self.args.schedule, step, self.total_steps, self.args.warmup, drops)

    def _jobs(self, samples: int) -> Iterator[Job]:
        """This rank's micro-batches, from the current step to the end."""
        order = None
        for step in range(self.step, self.total_steps):
            epoch, position = divmod(step, self.epoch_steps)
            if position == 0 or order is None:
                order = np.random.default_rng([self.args.seed, epoch]).permutation(samples)

            batch = order[position * self.batch_size : (position + 1) * self.batch_size]
            for part in np.array_split(batch, self.world * self.args.accum)[self.rank :: self.world]:
                indices = part if len(part) else batch[:1]  # a rank without samples still has to step, with no weight
                yield (self.args.seed, epoch), indices.tolist(), len(part) / len(batch)

    def _load(self, dataset: Any, jobs: Iterable[Job], workers: int) -> Any:
        """Each job's batches, on the device."""
        pinned = self.device.type in ("cuda", "npu")
        with loading(dataset, jobs, workers, pinned) as source:
            for batches in source:
                if isinstance(batches, Exception):
                    raise batches
                yield map_tensors(lambda tensor: tensor.to(self.device, non_blocking=pinned), batches)

    def _set_mode(self, training: bool) -> None:
        """Training may use TF32 and cuDNN's search. Evaluation does not, so that its figures repeat."""
        args = self.args
        for module in (*self.models.values(), *self._learning):
            module.train(training)
        if self.device.type == "cuda":
            torch.backends.cudnn.benchmark = training and not (args.deterministic or args.not_cuda_benchmark)
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = training and not args.fp32

    def _record_training(self, bar: tqdm, first_step: int, began: float, waited: float) -> None:
        self._losses.read(self._from_all)
        figures = self._losses.means() | {"lr": self._optimizer.param_groups[0]["lr"]}

        seconds = time.perf_counter() - began
        steps = self.step - first_step
        speed = steps * self.batch_size / seconds
        data_wait = 100 * (self._watch.waited - waited) / seconds
        self._record("train", figures | {"samples_per_s": speed, "data_wait": data_wait})

        left = tqdm.format_interval((self.total_steps - self.step) * seconds / steps)
        status = f"{speed:.1f} samples/s  {data_wait:.0f}% data wait  {left} left"
        bar.set_postfix_str(f"loss {figures['loss']:.4g}  {status}")
        log(f"step {self.step}/{self.total_steps}  {as_text(figures)}  {status}", show=bool(bar.disable))

    def _record(self, split: str, figures: Record) -> None:
        """A row for metrics.jsonl and TensorBoard."""
        if self.rank > 0:
            return
        row = {"step": self.step, "epoch": math.ceil(self.step / self.epoch_steps), "split": split} | figures
        row.pop("settings", None)
        with open(self.dir / "metrics.jsonl", "a") as file:
            print(json.dumps(row), file=file)
        for name, value in figures.items():
            if self._board and isinstance(value, int | float):
                self._board.add_scalar(f"{split}/{name}", value, self.step)

    # ---- stopping and going on

    def _begin(self) -> None:
        """Say what will be done, and write the folder's first files. From here on a stop signal waits for a save."""
        args = self.args
        log(f"batch: {self.batch_size} in all, {self.batch_size / self.world:g} a process, --accum {args.accum}")
        log(f"optimiser: {type(self._optimizer).__name__}, lr {args.lr:g}, weight decay {args.weight_decay:g}")
        log(f"schedule: {args.schedule}, {plural(self.total_steps, 'step')}, {self.epoch_steps} an epoch")
        log(f"precision: {self._chosen['precision'].replace('off', 'float32')}; seed: {args.seed}; folder: {self.dir}")
        is_papers = args.own_data and "recipe" not in args.typed and args.recipe != "finetune"
        if is_papers and self.device.type == "cpu" and not self.continues:
            log("this recipe is made for accelerators; --help shows those that train on a CPU in minutes")
        self.checkpoint = None  # frees its memory

        self._watch.start(self._exits)
        self._exits.enter_context(handling_stop_signals(lambda signum, _: setattr(self._watch, "signal", signum)))
        if self.rank > 0:
            return

        if args.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = self._exits.enter_context(SummaryWriter(self.dir / "tensorboard", purge_step=self.step + 1))
        if args.profile:
            self._exits.enter_context(profiling(self._optimizer, self.dir / "trace.json"))
        describe_run(self.dir, args, self._chosen, self.sources)
        cut_metrics(self.dir / "metrics.jsonl", self.step, self._validated)
        self._best_score = read_if_whole(self.dir / "best.pth").get("score")
        log_to(self.dir / "train.log")
        self._exits.callback(log_to, None)

    def _restore(self, saved: Record) -> None:
        if saved["ours"]:
            check_same_run(saved, self.args, self._data, self.total_steps)
            self.step = saved["step"]
            self._validated = saved["validated"]
            self._losses.window = saved["window"]
            self._scaler.load_state_dict(self._scaler.state_dict() | saved["scaler"])
            for name in self._modules.keys() & saved["modules"].keys():
                self._modules[name].load_state_dict(saved["modules"][name])
        elif isinstance(saved.get("epoch"), int):  # another project's, as compat/ has translated it
            self.step = self._validated = saved["epoch"] * self.epoch_steps
        else:
            raise UserError(f"--resume: {saved['source']} holds weights but no epoch; leave --resume out")

        if self._validated < self.total_steps:
            restored = restore_optimizer(self._optimizer, saved.get("optimizer") or {}, saved["ours"])
            log(f"resuming from step {self.step}, {'with' if restored else 'without'} the optimiser's state")

    def _save_if_due(self, last: int) -> None:
        args = self.args
        epoch, position = divmod(self.step, self.epoch_steps)
        rate_drops = args.schedule == "step" and epoch in args.lr_step
        if position == 0 and (rate_drops or (args.keep_every and epoch % args.keep_every == 0)):
            self._save(f"epoch_{epoch}.pth")

        asked = args.save_steps and self.step % args.save_steps == 0 and self.step < last  # `rounds` saves the last
        if self._heed_signals() or asked:
            self._save("latest.pth")

    def _heed_signals(self) -> bool:
        """Save and exit if any rank was told to stop; otherwise say whether a timed save is due. All ranks agree."""
        news = torch.tensor([self._watch.signal, int(time.monotonic() - self._saved_at > SAVE_SECONDS)])
        if self.world > 1:
            dist.all_reduce(news, dist.ReduceOp.MAX, group=self._side)

        signum, due = news.tolist()
        if signum:
            self._save("latest.pth")
            log(f"{signal.Signals(signum).name}: saved step {self.step}; the same command resumes")
            self._from_all(None)  # a launcher ends all ranks as soon as one has left
            sys.exit(128 + signum)
        return bool(due)

    def _save(self, name: str) -> None:
        self._losses.read(self._from_all)  # stops the run if one is not finite
        if name == "latest.pth":
            self._saved_at = time.monotonic()
        if self.rank == 0:
            write_checkpoint(self.dir / name, self._as_checkpoint(self.models[""]))

    def _as_checkpoint(self, model: nn.Module, score: float | None = None) -> Record:
        weights = finite_weights(model, self.step)
        checksums = {"data": [self._data["count"], self._data["checksum"]], "numpy": np.__version__}
        return {
            # to use the model
            "format": FORMAT,
            "task": self.args.task,
            "state_dict": weights,
            "spec": self.spec,  # the script's own: what rebuilds the model and its preprocessing
            "answer": answer_of(model, self.spec, self._probe) if self._probe else None,
            "settings": self._settings,  # the flags that identify the run
            "testing": settings_of(self.args, "testing"),  # those of validation, which may change
            "score": score,  # in best.pth; higher is better
            "split": self._data["split"],  # the samples that were learnt and held out, by their content
            # where the run stands
            "step": self.step,
            "epoch": self.step // self.epoch_steps,
            "validated": self._validated,
            "total_steps": self.total_steps,
            "batch_size": self.batch_size,  # as rounded up to the processes
            # to go on exactly
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
            "modules": {name: module.state_dict() for name, module in self._modules.items()},
            "chosen": self._chosen,  # what was picked automatically and changes the bits
            "window": self._losses.window,  # losses that are in no row of metrics.jsonl yet
            "checksums": checksums | {"script": self._code, "weights": weights_checksum({"state_dict": weights})},
            "resumed_from": self._resumed_from,  # the --checkpoint of a --resume, so that the command can be repeated
        }

    # ---- evaluation

    def eval_batches(self, dataset: Any, batch_size: int = 0, seed: int = 0) -> Iterator[Record]:
        """This rank's share of `dataset`, with batch["index"]. The batches are the same at any world size."""
        size = batch_size or self.args.test_batch_size
        indices = range(len(dataset))
        jobs: list[Job] = [((seed,), list(indices[start : start + size]), 1.0) for start in indices[::size]]
        mine = jobs[self.rank :: self.world]

        self._set_mode(training=False)
        self._watch.start(self._exits)
        if self.world > 1 and self.training:  # each rank has gathered its own batch-norm statistics
            for buffer in nn.ModuleList([self.models[""], *self._modules.values()]).buffers():
                dist.broadcast(buffer, 0)

        workers = min(self.args.workers, len(mine) // 4)  # for fewer batches, one is not worth its start
        with contextlib.closing(self._load(dataset, mine, workers)) as source:
            # every rank goes round as often as rank 0, since they agree on signals each time
            for _ in progress_bar(jobs[:: self.world], self.rank, desc="evaluating"):
                if self._optimizer:
                    self._heed_signals()
                with self._watch.waiting_for(f"samples to evaluate from {self.args.data or 'the data'}"):
                    batches: list[Record] = next(source, [])
                yield from batches

    def report(self, results: dict[str, Record], metric: str, lower: bool | None = None) -> None:
        """Log a validation, {set: figures}, and keep best.pth by the first set's `metric`; at the end, write test.json.

        Unless `lower` says which way is better, the metric's name does. With --ema, the better of `models` is kept.
        """
        for name, figures in results.items():
            log(f"step {self.step} {name}: {as_text(figures)}")
            self._record(name, figures)

        first = next(iter(results))
        if any(first + ending not in results for ending in self.models):
            raise UserError(f"--ema: {self._script.name} must score each of run.models, as {first} and {first}_ema")
        if lower is None:
            lower = bool(re.search(LOWER_IS_BETTER, metric.lower()))
        if self._best_score is None:
            log(f"best.pth follows the {'lowest' if lower else 'highest'} {metric} on {first}")

        scores = {ending: as_score(results[first + ending][metric], lower) for ending in self.models}
        best = max(scores, key=scores.__getitem__)
        if self.rank == 0 and (self._best_score is None or scores[best] > self._best_score):
            self._best_score = scores[best]
            if not (self.dir / "latest.pth").exists():  # best.pth alone could not be resumed
                write_checkpoint(self.dir / "latest.pth", self._as_checkpoint(self.models[""]))
            write_checkpoint(self.dir / "best.pth", self._as_checkpoint(self.models[best], scores[best]))

        if self.step == self.total_steps:
            self.write_test(results)

    def write_test(self, results: dict[str, Record]) -> None:
        """test.json: each set's figures, with the weights and the settings that gave them."""
        if self.rank > 0:
            return
        source = self.checkpoint["source"] if self.checkpoint else "latest.pth"
        weights = Path(source).name if lies_in(source, self.dir) else source

        precision = self._chosen["precision"] if "amp" in self.args.typed else "off"
        settings = settings_of(self.args, "testing") | {"precision": precision.replace("off", "float32")}
        del settings["test_batch_size"], settings["eval_every"], settings["eval_steps"]  # they change no figure

        results = {name: {"samples": None, "weights": weights} | figures for name, figures in results.items()}
        for name, figures in results.items():
            figures["settings"] = settings | figures.get("settings", {})  # a set may have its own
            log(f"test {name}: {as_text(figures)}", show=not self.training)

        path = self.dir / "test.json"
        if not self.training and path.exists() and json.dumps(read_json(path)) != json.dumps(results):
            log(f"the earlier figures are in {move_aside(path)}")
        write_json(path, results)

    def preview(self, tiles: Sequence[tuple[np.ndarray, str]], columns: int = 4, width: int = 256) -> None:
        """Write preview.png: BGR pictures in a grid, each above its caption."""
        if self.rank == 0 and tiles:
            write_image(self.dir / "preview.png", contact_sheet(tiles, columns, width))


# ---------------------------------------------------------------- updates


def set_rate(optimizer: Any, peaks: list[float], factor: float, momentum: float | None) -> None:
    for group, peak in zip(optimizer.param_groups, peaks, strict=True):
        group["lr"] = peak * factor
        if momentum and "betas" in group:
            group["betas"] = (momentum, group["betas"][1])
        elif momentum and "momentum" in group:
            group["momentum"] = momentum


@torch.no_grad()
def move_average(average: nn.Module, model: nn.Module, rate: float) -> None:
    if not rate:
        return
    for old, new in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        if rate < 1 and new.is_floating_point():
            old.lerp_(new, rate)
        else:
            old.copy_(new)


def is_npu_fused(optimizer: Any) -> bool:
    return type(optimizer).__name__ == "NpuFusedAdam"


def restore_optimizer(optimizer: Any, saved: Record, ours: bool) -> bool:
    """Take over the state, which is stored by position, if it fits. The settings, such as lr, stay this run's."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    states = [saved["state"].get(i, {}) for group in saved.get("param_groups", []) for i in group["params"]]
    if len(states) != len(parameters):
        return False

    moment = "momentum_buffer" if "momentum" in optimizer.defaults else "exp_avg"  # the originals use SGD and Adam
    for parameter, state in zip(parameters, states, strict=True):
        if state and not ours and getattr(state.get(moment), "shape", None) != parameter.shape:
            return False
        for name, value in state.items():
            if name == "step":
                state[name] = int(value) if is_npu_fused(optimizer) else value
            elif torch.is_tensor(value) and value.shape == parameter.shape:
                state[name] = torch.empty_like(parameter).copy_(value)  # fused kernels need its memory layout
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {i: s for i, s in enumerate(states) if s}})
    return True


def orthogonalise(matrix: Tensor) -> Tensor:
    """The same singular vectors, with the larger singular values brought near 1: three Newton-Schulz steps."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    x = matrix / (matrix.norm() + 1e-12)

    # A step multiplies x by a polynomial of x x'. Those are small and square, so x itself is multiplied just once.
    identity = torch.eye(len(x), device=x.device, dtype=x.dtype)

    def polynomial(gram: Tensor) -> Tensor:
        return 3.4445 * identity - 4.775 * gram + 2.0315 * gram @ gram  # Jordan's coefficients

    gram = x @ x.T
    product = factor = polynomial(gram)
    for _ in range(2):
        gram = factor @ gram @ factor
        factor = polynomial(gram)
        product = factor @ product
    return product @ x


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al.) for convolution kernels, and AdamW for all else. A short run learns more from each step.

    A kernel moves along its momentum, made orthogonal. That step is scaled to AdamW's size, so both share one `lr`.
    """

    def __init__(
        self, params: Iterable[Any], lr: float, weight_decay: float = 0, momentum: float = 0.9, eps: float = 1e-8
    ) -> None:
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay, momentum=momentum, eps=eps))

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    direction = self.direction(parameter.grad, self.state[parameter], group["momentum"], group["eps"])
                    parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
        return loss

    def direction(self, grad: Tensor, state: Record, momentum: float, eps: float) -> Tensor:
        is_kernel = grad.dim() >= 4 and min(grad.shape[:2]) > 1
        if not state:
            state["mean"] = torch.zeros_like(grad)
        mean = state["mean"].lerp_(grad, 1 - momentum)

        if is_kernel:
            matrix = grad.lerp(mean, momentum).flatten(1)  # (outputs, all else), with Nesterov's look ahead
            return orthogonalise(matrix).view(grad.shape) * (0.2 * max(matrix.shape) ** 0.5)

        step = state["step"] = state.get("step", 0) + 1
        if step == 1:
            state["square"] = torch.zeros_like(grad)
        square = state["square"].lerp_(grad.square(), 0.01)
        return mean / (1 - momentum**step) / ((square / (1 - 0.99**step)).sqrt() + eps)


class Losses:
    """The losses since the last row of metrics.jsonl."""

    def __init__(self) -> None:
        self.unread: list[tuple[int, float, list[str], Tensor]] = []  # step, share, names, values still on the device
        self.window: list[tuple[float, Record]] = []  # shares and values, of all ranks

    def add(self, step: int, share: float, losses: dict[str, Tensor]) -> None:
        values = torch.stack([value.detach().float() for value in losses.values()])
        self.unread.append((step, share, list(losses), values))

    def read(self, from_all: Callable[[Any], list[Any]]) -> None:
        """The one place where training waits for the device."""
        mine = [(step, share, names, values.tolist()) for step, share, names, values in self.unread]
        self.unread = []
        for step, share, names, values in sorted(itertools.chain(*from_all(mine))):
            if not math.isfinite(values[0]):
                raise UserError(f"the loss is {values[0]} at step {step + 1}, so {NOT_FINITE}")
            self.window.append((share, dict(zip(names, values, strict=True))))

    def means(self) -> Record:
        window, self.window = self.window, []
        total = sum(share for share, _ in window)
        return {name: sum(share * row.get(name, 0) for share, row in window) / total for name in window[0][1]}


@contextlib.contextmanager
def profiling(optimizer: Any, path: Path) -> Iterator[None]:
    """Trace five steps, after two that are all warm-up."""

    def show(profiler: Any) -> None:
        profiler.export_chrome_trace(str(path))
        key = "self_device_time_total" if torch.cuda.is_initialized() else "self_cpu_time_total"
        log(profiler.key_averages().table(sort_by=key, row_limit=12) + f"the trace is in {path}")

    steps = torch.profiler.schedule(wait=1, warmup=1, active=5, repeat=1)
    with torch.profiler.profile(schedule=steps, on_trace_ready=show) as profiler:
        optimizer.register_step_post_hook(lambda *_: profiler.step())
        yield


# ---------------------------------------------------------------- loading


class JobReader(torch.utils.data.Dataset):
    """Reads a whole job in a worker, each sample under its own seed."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, job: Job) -> list[Record] | UserError:
        position, indices, share = job
        try:
            samples = {index: self.read(position, index) for index in indices}
        except (UserError, OSError) as error:
            if explain(error) is None:
                raise
            return UserError(explain(error))  # raised here, it would come back wrapped in a traceback

        # Samples of different sizes, as in flow validation, go in batches of their own.
        batches = []
        for _, group in itertools.groupby(indices, lambda index: shapes_of(samples[index])):
            alike = list(group)
            batch = torch.utils.data.default_collate([samples[index] for index in alike])
            batches.append(batch | {"index": alike, "share": share})
        return batches

    def read(self, position: tuple[int, ...], index: int) -> Record:
        seed_everything(*position, index)
        sample = self.dataset[index]
        if not isinstance(sample, collections.abc.Mapping):
            found = f"{type(self.dataset).__name__}[{index}] is a {type(sample).__name__}"
            raise UserError(f'{found}; return a dict of arrays and numbers, as {{"image": image, "label": label}}')
        return dict(sample)


def shapes_of(sample: Any) -> Any:
    if isinstance(sample, dict):
        return {name: shapes_of(value) for name, value in sample.items()}
    if isinstance(sample, list | tuple):
        return [shapes_of(value) for value in sample]
    return tuple(np.shape(sample))


@contextlib.contextmanager
def loading(dataset: Any, jobs: Iterable[Job], workers: int, pinned: bool) -> Iterator[Iterator[Any]]:
    """A DataLoader whose workers outlive a stop signal: it reaches the whole process group, and a step must end."""
    options: Record = dict(num_workers=workers, worker_init_fn=start_worker, pin_memory=pinned)
    loader = torch.utils.data.DataLoader(JobReader(dataset), batch_size=None, sampler=jobs, **options)
    with contextlib.ExitStack() as restore:
        if hasattr(signal, "pthread_sigmask"):  # workers inherit the mask, which covers their first moments
            before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            restore.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        source: Any = iter(loader)
    try:
        yield source
    finally:
        for worker in getattr(source, "_workers", ()):  # torch has no public way to end them
            source._shutdown_workers()
            worker.kill()


def start_worker(_: int) -> None:
    for signum in STOP_SIGNALS:
        signal.signal(signum, signal.SIG_IGN)
    cv2.setNumThreads(0)

    def end_with_trainer() -> None:
        trainer: Any = multiprocessing.parent_process()
        trainer.join()
        os._exit(1)

    threading.Thread(target=end_with_trainer, daemon=True).start()


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to the tensors in nested dicts and lists."""
    if isinstance(value, dict):
        return {map_tensors(function, name): map_tensors(function, item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    if isinstance(value, np.generic):  # torch.load would refuse numpy's strings and numbers
        return value.item()
    return function(value) if torch.is_tensor(value) else value


class Packed(Sequence[Any]):
    """A read-only list in one flat tensor that all workers share. Each would copy a plain list, just by reading it."""

    def __init__(self, items: Iterable[Any]) -> None:
        pieces = collections.deque(pickle.dumps(item, protocol=4) for item in items)
        ends = list(itertools.accumulate(map(len, pieces), initial=1))  # stored checksums begin with a zero byte

        # Allocated in one go, it gets huge pages, and takes memory only as the pieces give theirs up.
        data = np.zeros(ends[-1], np.uint8)
        for start, end in itertools.pairwise(ends):
            data.data[start:end] = pieces.popleft()
            if len(pieces) % 8192 == 8191:
                libc("malloc_trim", 0)
        self.data = torch.from_numpy(data)
        self.ends = torch.tensor(ends)
        self.checksum = zlib.crc32(data.data)

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, index: Any) -> Any:
        ends = self.ends.numpy()
        return pickle.loads(self.data.numpy()[ends[index] : ends[index + 1]].data)


def data_checksum(facts: Iterable[Any], files: Sequence[str | Path] = ()) -> str:
    """What makes two data sets the same, wherever they lie: all `facts`, such as labels, and a sample of `files`."""
    checksum = facts.checksum if isinstance(facts, Packed) else fact_checksum(facts, 0)
    for index in range(0, len(files), max(1, math.ceil(len(files) / 256))):
        with contextlib.suppress(OSError):  # the loader reports it, by the script's rule for unreadable files
            if os.path.isfile(files[index]):
                checksum = zlib.crc32(read_bytes(files[index]), checksum)
    return f"{checksum:08x}"


def fact_checksum(facts: Iterable[Any], checksum: int) -> int:
    """Of the values alone. A pickle's bytes would change with numpy's version."""
    for fact in facts:
        if isinstance(fact, np.ndarray | np.generic) and fact.dtype != object:
            checksum = zlib.crc32(fact.tobytes(), checksum)
        elif isinstance(fact, dict):
            checksum = fact_checksum(fact.items(), checksum)
        elif isinstance(fact, list | tuple | np.ndarray):
            checksum = fact_checksum(fact, checksum)
        else:
            checksum = zlib.crc32(ascii(fact).encode(), checksum)
    return checksum


# ---------------------------------------------------------------- devices


def choose_device(device: str | torch.device = "auto") -> torch.device:
    """One device, by a name that --device takes, or by one such as cuda:1."""
    if isinstance(device, torch.device):
        return device
    name, _, number = device.partition(":")
    kind, gpus = find_gpus(name, [int(number)] if number else None)
    return torch.device(kind, gpus[0]) if gpus else torch.device("cpu")


def find_gpus(device: str, ids: list[int] | None) -> tuple[str, list[int]]:
    """The kind of device, and the ids of the GPUs or NPUs to use. One that is asked for and absent is an error."""
    if device == "cpu":
        return "cpu", []
    may_have_npu = device == "auto" and not torch.cuda.is_available()  # beside CUDA, its patches would do harm
    if device == "npu" or (may_have_npu and importlib.util.find_spec("torch_npu")):
        try:
            import torch_npu  # noqa: F401 (it adds the device to torch)
        except Exception as error:  # a missing driver can raise almost anything
            problem = f"torch_npu does not load ({error}): pip install torch_npu of torch's version, and its driver"
            if device == "npu":
                raise UserError(f"--device npu: {problem}") from None
            log(f"warning: {problem}")

    kinds = {"auto": ["cuda", "npu", "mps"], "gpu": ["cuda"]}.get(device, [device])
    kind = next((kind for kind in kinds if hasattr(torch, kind) and getattr(torch, kind).is_available()), None)
    if kind is None:
        has_card = "cuda" in kinds and shutil.which("nvidia-smi")
        if device != "auto" or ids:
            flag = "--gpus" if device == "auto" else f"--device {device}"
            fix = OTHER_TORCH if has_card else f"torch {torch.__version__} finds no such device; check the driver"
            raise UserError(f"{flag}: {fix}, or use --device cpu")
        if has_card:
            log(f"warning: running on the CPU; {OTHER_TORCH}")
        elif os.path.exists("/dev/davinci0"):
            log("warning: running on the CPU; this machine's NPU needs torch_npu of torch's version")
        return "cpu", []

    visible = list(range(getattr(torch, kind).device_count()))
    if not ids or ids == [-1]:
        return kind, visible
    if not set(ids) <= set(visible):
        raise UserError(f"--gpus {ids}: the visible {kind} ids are {visible}; choose among them")
    return kind, ids


def libc(function: str, *values: int) -> None:
    """Call what only Linux's C library offers; elsewhere do nothing."""
    if sys.platform == "linux" and hasattr(ctypes.CDLL(None), function):
        getattr(ctypes.CDLL(None), function)(*values)


def tune_device(args: Args, device: torch.device) -> None:
    cv2.setNumThreads(0)
    if args.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)  # cuda has no such backward for grid_sample

    if device.type == "cpu" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        # Reusing freed activations spares their page faults, and makes a step up to twice as fast.
        libc("mallopt", -1, 2**30)  # M_TRIM_THRESHOLD
        libc("mallopt", -3, 2**30)  # M_MMAP_THRESHOLD
    elif device.type == "cuda":
        torch.cuda.set_device(device)
    elif device.type == "npu":
        tune_npu(args, device)

    applies = {"gpus": device.type != "cpu", "hf32": device.type == "npu", "bin_mode": device.type == "npu"}
    for flag, used in applies.items():
        if getattr(args, flag) and not used:
            log(f"--{flag} is unused with --device {device.type}")


def tune_npu(args: Args, device: torch.device) -> None:
    npu = torch.get_device_module("npu")
    npu.set_device(device)
    if args.bin_mode:
        npu.set_compile_mode(jit_compile=False)
    if args.use_fp32:
        npu.set_option({"ACL_PRECISION_MODE": "must_keep_origin_dtype"})
        npu.config.allow_internal_format = False
    if args.fp32:
        npu.conv.allow_hf32 = npu.matmul.allow_hf32 = False
    elif args.hf32:
        npu.conv.allow_hf32 = True


def choose_for_speed(args: Args, device: torch.device, world: int, cores: int, saved: Record) -> Record:
    """Pick what is fastest here, and set `workers` and `accum`. What changes the bits stays as the saved run had it."""
    if args.workers is None and device.type == "cpu":
        args.workers = min(8, cores // 6)  # each takes a core from the model
    elif args.workers is None:
        args.workers = min(20, max(1, cores - 1))  # a JPEG loader needs about that many to feed an H100

    threads = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        threads = min(threads, cores - cores // 6)
    precision = fastest_precision(device) if args.amp == "auto" else args.amp
    chosen = {
        "device": device.type,
        "threads": threads,
        "fused": device.type in ("cpu", "cuda"),
        "precision": "off" if args.use_fp32 else precision,
    }
    if saved.get("device") == device.type:
        chosen |= {name: value for name, value in saved.items() if name != "threads" or saved["world"] == world}
    return chosen | {"world": world} | choose_accum(args, world, saved)


def choose_accum(args: Args, world: int, saved: Record) -> Record:
    """Set the micro-steps that give the paper's batch on each GPU. That fits its memory, and keeps its batch norm."""
    gpu_batch = args.gpu_batch or saved.get("gpu_batch")
    if "accum" not in args.explicit:
        if saved.get("world") == world and "gpu_batch" not in args.typed:
            args.accum = saved["accum"]
        elif gpu_batch and args.batch_size and not (args.test or args.predict):
            args.accum = math.ceil(args.batch_size / (world * gpu_batch))
    return {"accum": args.accum, "gpu_batch": gpu_batch}


def fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        if generation >= 8:
            return "bf16"
        return "fp16" if generation == 7 else "off"
    if device.type == "npu":
        return "fp16"  # several of its operators lack bf16
    if device.type == "cpu" and hasattr(torch.cpu, "get_capabilities"):  # older releases have no public way to tell
        return "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "off"
    return "off"


@contextlib.contextmanager
def full_float32(device: torch.device) -> Iterator[None]:
    """Neither autocast nor TF32."""
    before = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = before


def suits_channels_last(device: torch.device, large: bool) -> bool:
    if device.type == "cpu":  # without AVX-512, the weight gradients on large maps are 3 times as slow in it
        return not (large and torch.backends.cpu.get_cpu_capability() == "AVX2")
    return device.type == "cuda" and fastest_precision(device) == "bf16"  # Ampere and later


def use_channels_last(model: nn.Module) -> None:
    for tensor in (*model.parameters(), *model.buffers()):  # model.to(channels_last) fails on a 3D convolution
        if tensor.dim() == 4:
            tensor.data = tensor.data.to(memory_format=torch.channels_last)


def avoid_cpu_faults(model: nn.Module) -> None:
    """Two faults of torch 2.13 in the backward pass of a strided convolution."""

    def plain_input(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0].contiguous()

    def wider_input(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return nn.functional.pad(inputs[0], (0, 1)) if inputs[0].shape[-1] == 1 else inputs[0]  # as its padding does

    for layer in model.modules():
        if not isinstance(layer, nn.Conv2d) or layer.stride == (1, 1):
            continue
        pads_half = layer.padding_mode == "zeros" and layer.kernel_size[1] == 2 * int(layer.padding[1]) + 1 > 1
        if layer.kernel_size == (1, 1) and layer.in_channels < 16:  # in channels_last, this corrupts memory
            layer.weight.data = layer.weight.data.clone(memory_format=torch.contiguous_format)
            layer.register_forward_pre_hook(plain_input)
        elif layer.stride[1] > 1 and pads_half:
            layer.register_forward_pre_hook(wider_input)  # in bf16, a map one pixel wide gets a random gradient


def to_device(model: nn.Module, device: torch.device) -> Any:
    """Move a model for prediction: in channels_last on a CPU or with CUDA. An NPU has no such layout."""
    model.to(device)
    if device.type in ("cpu", "cuda"):
        use_channels_last(model)
    return model


def to_images(pixels: Tensor, device: torch.device) -> Tensor:
    """(N, H, W, C) of any type -> (N, C, H, W) float32 on the device."""
    return pixels.to(device).permute(0, 3, 1, 2).float()


# ---------------------------------------------------------------- processes


def start_processes(args: Args, caller: Record) -> tuple[torch.device, int, int]:
    """Take a device and join the other processes, or start them all. Returns the device, the rank and their number."""
    kind, gpus = find_gpus(args.device, args.gpus)
    place = find_place(args)
    if place is None:
        count = args.nprocs or max(1, len(gpus) if args.gpus else min(len(gpus), args.max_gpus))
        if (args.world_size or 1) > 1 and args.world_size != count:
            raise UserError(f"--world_size {args.world_size} needs each command's --rank_id; or use --nprocs")
        if count > 1:
            if "__file__" not in caller:
                raise UserError("several processes need Run in a script file; use --nprocs 1, or move it there")
            spawn_ranks(count, [caller["__file__"], *(sys.argv[1:] if caller["__name__"] == "__main__" else args.argv)])
        if args.launcher in ("pytorch", "slurm"):
            log(f"--launcher {args.launcher}: not started by torchrun or srun, so this is one process")
    elif {"PLAINVISION_PARENT", "TORCHELASTIC_RUN_ID"} & set(os.environ):
        libc("prctl", 1, signal.SIGTERM)  # PR_SET_PDEATHSIG: if the launcher is killed, save and go

    rank, world, local_rank, url = place or (0, 1, 0, "")
    device = torch.device(kind, gpus[local_rank % len(gpus)]) if gpus else torch.device("cpu")
    if world > 1 and not dist.is_initialized():  # a run that starts over has met its peers
        if kind in ("cuda", "npu"):
            torch.get_device_module(kind).set_device(device)
        backend = init_distributed(device, rank, world, store=meet(url, rank, world))
        atexit.register(let_gloo_finish)
        if kind == "cuda" and backend == "gloo":
            log(f"warning: ranks share a GPU, so gloo replaces NCCL; faster: torchrun --nproc_per_node {len(gpus)}")
        if kind == "npu" and (len(gpus) > 1 or args.gpus or "ASCEND_RT_VISIBLE_DEVICES" in os.environ):
            refuse_shared_npu(device, world)
    tune_device(args, device)
    return device, rank, world


def refuse_shared_npu(device: torch.device, world: int) -> None:
    """gloo cannot take over, as it can for CUDA: it knows no npu tensors."""
    npus = [None] * world
    mine = (socket.gethostname(), os.environ.get("ASCEND_RT_VISIBLE_DEVICES"), device.index)
    dist.all_gather_object(npus, mine, group=dist.new_group(backend="gloo"))
    if len(set(npus)) < world:
        raise UserError("ranks share an NPU, which HCCL refuses; start one process for each, and use --accum")


def find_place(args: Args) -> tuple[int, int, int, str] | None:
    """The rank, the number of processes, the rank on this machine and where they meet; if a launcher or flags tell."""
    env = os.environ
    under_torchrun = args.launcher in ("auto", "pytorch") and {"RANK", "WORLD_SIZE"} <= set(env)
    if under_torchrun or "PLAINVISION_PARENT" in env:
        return int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", args.local_rank or 0)), "env://"

    rank = args.local_rank if args.rank_id is None else args.rank_id
    if rank is not None:  # one command a rank
        world = max(args.world_size or 1, 1)
        if rank >= world:
            raise UserError(f"rank {rank} needs a --world_size above it: give the number of processes")
        local_rank = rank if args.local_rank is None else args.local_rank
        return rank, world, local_rank, f"tcp://{args.ip}:{args.port or 29500}"

    # Only srun sets SLURM_STEP_*, so a batch script is one process. So is a command in the shell of `srun --pty`.
    world = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    in_shell = "SLURM_PTY_PORT" in env and args.launcher == "auto"
    if args.launcher not in ("auto", "slurm") or world == 1 or in_shell:
        return None
    host = args.ip
    if "ip" not in args.typed and env.get("SLURM_STEP_NUM_NODES") != "1":
        host = re.sub(r"\[(\d+).*?\]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0]  # gpu03 of gpu[03-05,9],big1
    port = args.port or 15000 + (int(env["SLURM_JOB_ID"]) + 1009 * int(env.get("SLURM_STEP_ID", 0))) % 10000
    return int(env["SLURM_PROCID"]), world, int(env["SLURM_LOCALID"]), f"tcp://{host}:{port}"


def meet(url: str, rank: int, world: int) -> Any:
    """Wait for the other ranks at `url`, and return the store through which they set up their groups."""
    address = url.removeprefix("tcp://")
    if url == "env://":
        address = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    reminder = threading.Timer(10, warn, [f"rank {rank} of {world} is waiting for the other {world - 1} at {address}"])
    reminder.daemon = True
    reminder.start()

    with handling_stop_signals(signal.SIG_DFL):  # Python would not see Ctrl-C while torch waits in C++
        store, _, _ = next(dist.rendezvous(url, rank, world))
        choose_interface(store, address.rpartition(":")[0], rank, world)
    reminder.cancel()
    return store


def choose_interface(store: Any, master: str, rank: int, world: int) -> None:
    """gloo listens at the address of the host's name. On Debian that is 127.0.1.1, which no other node can reach."""
    store = dist.PrefixStore("address" + os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    mine = own_address_towards(master)
    store.set(str(rank), mine)
    addresses = [store.get(str(other)).decode() for other in range(world)]
    reachable = [address for address in addresses if not address.startswith("127.")]
    if "GLOO_SOCKET_IFNAME" in os.environ or sys.platform != "linux" or "" in addresses:
        return

    if reachable:
        by_name = own_address_towards(socket.gethostname())
        if by_name and not by_name.startswith("127."):
            return
        if mine not in reachable:  # on the master's own node
            mine = own_address_towards(reachable[0])

    ioctl = importlib.import_module("fcntl").ioctl
    for _, name in socket.if_nameindex():
        with socket.socket() as probe, contextlib.suppress(OSError):  # an interface may have no address
            reply = ioctl(probe, 0x8915, name.encode().ljust(40, b"\0"))  # SIOCGIFADDR
            if socket.inet_ntoa(reply[20:24]) == mine:
                os.environ["GLOO_SOCKET_IFNAME"] = name


def own_address_towards(host: str) -> str:
    """The IPv4 address from which this machine would reach `host`; "" if there is none. Nothing is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
        probe.connect((host, 9))
        return probe.getsockname()[0]
    return ""


def spawn_ranks(count: int, words: list[str]) -> NoReturn:
    """Run `python WORDS` in `count` processes, pass signals on, and end all when one fails."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    options: Record = dict(wait_for_workers=False, use_libuv=False)  # with libuv, torch 2.5 cannot take over a socket
    store = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach(), **options)

    env = {"TORCHELASTIC_RESTART_COUNT": "0"} | dict(os.environ)
    env |= {"MASTER_ADDR": host, "MASTER_PORT": str(store.port), "WORLD_SIZE": str(count)}
    env |= {"PLAINVISION_PARENT": str(os.getpid()), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    places = [dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(count)]
    ranks = [subprocess.Popen([sys.executable, *words], env=env | place) for place in places]

    def pass_on(signum: int, frame: Any = None) -> None:
        for rank in ranks:
            rank.send_signal(signum)

    with handling_stop_signals(pass_on):
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.1)
        pass_on(signal.SIGTERM)  # to those that are left when one has failed
        for rank in ranks:
            with contextlib.suppress(subprocess.TimeoutExpired):
                rank.wait(30)
            rank.kill()

    code = next(filter(None, codes), 0)
    if code < 0:  # otherwise the rank has said why
        warn(f"error: rank {codes.index(code)} was ended by {signal.Signals(-code).name}; the same command resumes")
        sys.exit(128 - code)
    raise SystemExit(code) if code else RanksFinished(0)


class RanksFinished(SystemExit):
    """The processes that `main` started have done its work."""


def let_gloo_finish() -> None:
    """gloo's threads need the GIL to free the last message, and torch has no call that waits for that.

    If Python ends first, the process aborts. If the group is destroyed first, torch 2.5 deadlocks.
    """
    time.sleep(0.2)


@contextlib.contextmanager
def heartbeat() -> Iterator[None]:
    """Without it, a rank whose peer has failed, died or frozen would wait in NCCL for ten minutes."""
    group = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=45))
    leaving = threading.Event()

    def beat() -> None:
        with contextlib.suppress(RuntimeError):
            someone_left = torch.tensor([0])
            while not someone_left:
                someone_left = torch.tensor([int(leaving.wait(1))])
                dist.all_reduce(someone_left, group=group)
        # Ranks that succeed leave together. After a failure the main thread may have noticed too, and be on its way.
        if not leaving.wait(10):
            warn(f"error: {PEER_DIED}")
            os._exit(2)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        leaving.set()
        thread.join(5)


class Watch:
    """Notes stop signals for the loop. Its thread speaks up, and can end the process, while the loop is stuck."""

    def __init__(self) -> None:
        self.signal = 0
        self.started = False
        self.wait: tuple[str, float] | None = None  # for what, and since when
        self.waited = 0.0  # seconds in all

    @contextlib.contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        began = time.monotonic()
        self.wait = (what, began)
        yield
        self.wait = None
        self.waited += time.monotonic() - began

    def start(self, exits: contextlib.ExitStack) -> None:
        if self.started or threading.current_thread() is not threading.main_thread():
            return
        self.started = True
        if dist.is_initialized():
            exits.enter_context(heartbeat())

        # Python writes each signal's number here at once, even while the main thread hangs in a library.
        reader, writer = socket.socketpair()
        reader.settimeout(1)
        writer.setblocking(False)
        exits.enter_context(writer)
        exits.callback(writer.shutdown, socket.SHUT_WR)  # ends the thread, though forked workers hold it open
        exits.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        threading.Thread(target=self.listen, args=(reader,), daemon=True).start()

    def listen(self, reader: socket.socket) -> None:
        first_signal_at = math.inf
        reported = None
        with reader:
            while True:
                with contextlib.suppress(TimeoutError):
                    if not (received := reader.recv(1)):
                        return
                    if received[0] in STOP_SIGNALS:
                        # one signal often comes twice in a moment: directly, and passed on by the launcher
                        if time.monotonic() - first_signal_at > 1:
                            warn("error: stopped by a second signal; the same command goes on from the last save")
                            os._exit(128 + received[0])
                        first_signal_at = min(first_signal_at, time.monotonic())

                wait = self.wait
                overdue = wait and time.monotonic() > min(wait[1] + STALL_SECONDS, first_signal_at + 1)
                if wait and overdue and wait != reported:
                    warn(f"warning: waiting for {wait[0]}; check its disk. After a signal, a second one ends the run")
                    reported = wait


@contextlib.contextmanager
def handling_stop_signals(handler: Any) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # no other may set handlers
            for signum in STOP_SIGNALS:
                restore.callback(signal.signal, signum, signal.signal(signum, handler))
        yield


# ---------------------------------------------------------------- checkpoints


def read_checkpoint(source: str | Path | Record, task: str = "") -> Record:
    """A file, a URL or hf:owner/name, without running code from it. The weights are under "state_dict".

    One that has been read already is passed through. One of ours must be of `task`, if that is given.
    """
    checkpoint = source if isinstance(source, dict) else open_checkpoint(str(source))
    if task and checkpoint.get("ours"):
        check_task(checkpoint, task)
    return checkpoint


def is_name(source: Any) -> bool:
    """Whether --checkpoint is neither a file nor an address, and so may name published weights."""
    return isinstance(source, str) and not (os.path.exists(source) or re.search(r"[/\\:]|\.[a-z]+$", source))


def open_checkpoint(source: str) -> Record:
    path = download(source) if re.match(r"hf:|https?://", source) else Path(source)
    if source.startswith("hf:") and path.name.endswith(".index.json"):
        shards = sorted(set(read_json(path)["weight_map"].values()))
        found = {name: value for shard in shards for name, value in read_weights(download(source, [shard])).items()}
    else:
        found = read_weights(path)

    others = {name: value for name, value in found.items() if not torch.is_tensor(value)}
    is_ours = {"format", "checksums"} <= others.keys()
    checkpoint = others | {"state_dict": load_state(found), "source": source, "ours": is_ours}
    return upgraded(checkpoint) if is_ours else checkpoint


def upgraded(checkpoint: Record) -> Record:
    """A checkpoint of any release in today's form. What an earlier one lacks is in the config.json beside it."""
    checksums = checkpoint["checksums"]
    config = {} if "numpy" in checksums else read_config(Path(checkpoint["source"]).parent)
    checkpoint["chosen"].setdefault("accum", config.get("accum", 1))

    # Only the count of samples compares if their checksum is the first release's, or is of another numpy's pickles.
    its_numpy = checksums.get("numpy") or config.get("versions", {}).get("numpy", np.__version__)
    if not isinstance(checksums["data"][1], str) or its_numpy[0] != np.__version__[0]:
        checksums["data"][1] = None
    return {"testing": config, "split": "unrecorded"} | checkpoint


def read_weights(path: Path) -> Record:
    data = read_bytes(path)
    if data[8:10] == b'{"':
        import safetensors.torch

    safe: Any = types.ModuleType("safe_pickle")  # this unpickler decides what is built, not weights_only
    safe.Unpickler = SafeUnpickler
    safe.load = lambda file, **options: SafeUnpickler(file, **options).load()
    try:
        if data[8:10] == b'{"':
            return dict(sorted(safetensors.torch.load(data).items()))  # whose order differs between processes
        if data.startswith(b"PK"):
            archive = zipfile.ZipFile(io.BytesIO(data))
            if archive.testzip():  # torch.load does not look at the checksums
                raise ValueError("wrong checksum")
            if any(name.endswith("constants.pkl") for name in archive.namelist()):
                raise ValueError("TorchScript holds code")
        found = torch.load(io.BytesIO(data), map_location="cpu", pickle_module=safe, weights_only=False)
        if not isinstance(found, dict) or not load_state(found):
            raise ValueError("no state dict in it")
    except Exception as error:  # damaged bytes can raise almost anything
        raise UserError(f"{path}: damaged, or not a checkpoint ({error!s:.160}); check the file") from None
    return found


def write_checkpoint(path: Path, checkpoint: Record) -> None:
    buffer = io.BytesIO()
    torch.save(map_tensors(lambda tensor: tensor.cpu().contiguous(), checkpoint), buffer)
    with replacing(path, path.with_name("previous.pth") if path.name == "latest.pth" else None) as file:
        file.write(buffer.getbuffer())


def finite_weights(model: nn.Module, step: int) -> dict[str, Tensor]:
    """The state dict on the CPU. A buffer such as an attention mask may hold infinities; what is learnt may not."""
    weights = {name: value.cpu() for name, value in model.state_dict().items()}
    parameters = dict(model.named_parameters())
    for name, value in weights.items():
        is_learnt = name in parameters or name.endswith(("running_mean", "running_var"))
        if is_learnt and not value.isfinite().all():
            raise UserError(f"{name} is not finite at step {step}, so {NOT_FINITE}")
    return weights


def weights_checksum(checkpoint: Record | None) -> int:
    checksum = 0
    for value in checkpoint["state_dict"].values() if checkpoint else ():
        checksum = zlib.crc32(value.detach().float().numpy().tobytes(), checksum)
    return checksum


def load_weights(model: nn.Module, checkpoint: Record, fresh: str | None = None) -> bool:
    """Every tensor must fit, except that those whose names match `fresh` may be absent, spare or of another size.

    Returns whether all of the model's were loaded.
    """
    given = checkpoint["state_dict"]
    own = model.state_dict()
    fitting = {name: given[name] for name in own if name in given and given[name].shape == own[name].shape}
    odd = [name for name in own | given if name not in fitting and not name.endswith("num_batches_tracked")]
    if misfits := [name for name in odd if not (fresh and re.match(fresh, name))]:
        name = misfits[0]
        there, here = (tuple(side[name].shape) if name in side else "absent" for side in (given, own))
        raise UserError(
            f"{checkpoint['source']} does not fit this model in {plural(len(misfits), 'tensor')}: {name} is {there} in "
            f"the file and {here} in the model; check --checkpoint, --model and the data"
        )
    model.load_state_dict(own | fitting)

    parts = sorted({name.split(".")[0] for name in odd if name in own})
    summary = f"; reinitialised {', '.join(parts)}" if parts else ""
    log(f"loaded {len(fitting)} of {len(own)} tensors from {checkpoint['source']}{summary}")
    return not parts


def pattern(*shape: int) -> np.ndarray:
    """A fixed input in 0..1, for a script's `probe`. RandomState's stream is the same in every release of numpy."""
    return np.random.RandomState(0).random_sample(shape).astype(np.float32)


@torch.no_grad()
def answer_of(model: nn.Module, spec: Record, probe: Any) -> list[float]:
    """Up to 256 of the numbers that `probe` gets from the model, in eval mode and full float32."""
    modes = {module: module.training for module in model.modules()}
    found: list[Tensor] = []
    with full_float32(next(model.parameters()).device):
        map_tensors(found.append, probe(model.eval(), spec))
    for module, training in modes.items():
        module.training = training

    values = torch.cat([tensor.float().flatten().cpu() for tensor in found]).nan_to_num()
    return values[:: math.ceil(len(values) / 256)].tolist()


def check_answer(model: nn.Module, checkpoint: Record, probe: Any) -> None:
    """Refuse weights that were trained in another network. An edit need not change the shape of any tensor."""
    stored = checkpoint.get("answer") if checkpoint.get("ours") else None
    if stored is None or checkpoint["checksums"].get("weights") != weights_checksum(checkpoint):
        return  # weights that were averaged or pruned since have another answer
    found = answer_of(model, checkpoint["spec"], probe)
    devices = {checkpoint["chosen"]["device"], next(model.parameters()).device.type}
    tolerance = 1e-3 if devices <= {"cpu", "cuda"} else 0.05  # an NPU's float32 is partly half precision
    if len(found) != len(stored) or not np.allclose(found, stored, 0, tolerance * np.abs(stored).max() + 1e-6):
        raise UserError(
            f"{checkpoint['source']} was trained by other code, and answers differently here; use the script that is "
            "kept in its run folder (a tool takes it as --script), or add --edited if your change is intended"
        )


def check_task(checkpoint: Record, task: str) -> None:
    source = checkpoint["source"]
    if checkpoint["task"] != task:
        raise UserError(f"{source} is a checkpoint of train_{checkpoint['task']}.py; use that script")
    if checkpoint["format"] > FORMAT:
        raise UserError(f"{source} has format {checkpoint['format']}, and this release reads {FORMAT}; update it")


HUB_FILES = ("model.safetensors", "pytorch_model.bin", "model.safetensors.index.json", "pytorch_model.bin.index.json")


def download(source: str, names: Sequence[str] = HUB_FILES, sha256: str = "") -> Path:
    """A cached copy of a URL, or of the first of `names` in hf:owner/name[@revision]. `sha256` may be only a prefix."""
    if source.startswith("hf:"):
        return download_from_hub(source, names)

    path = Path(torch.hub.get_dir(), "checkpoints", f"url-{hashlib.sha256(source.encode()).hexdigest()[:24]}.pth")
    if path.exists():
        return path

    log(f"downloading {source}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, contextlib.ExitStack() as restore:
        restore.callback(socket.setdefaulttimeout, socket.getdefaulttimeout())
        socket.setdefaulttimeout(60)  # torch would wait for ever
        fetched = Path(folder, "download")
        try:
            torch.hub.download_url_to_file(source, str(fetched), sha256 or None, progress=sys.stderr.isatty())
            if not sha256 and not read_bytes(fetched).startswith(b"\x08"):  # which is ONNX
                read_weights(fetched)  # never cache an error page, or half a file
        except Exception as error:  # a network can raise almost anything
            raise UserError(f"{source}: download failed ({error!s:.200}); try again, or give a local file") from None
        return fetched.replace(path)


def download_from_hub(source: str, names: Sequence[str]) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors

    repository, _, revision = source.removeprefix("hf:").removeprefix("//").partition("@")
    for cached, name in itertools.product((True, False), names):  # the cache first, for nodes with no network
        try:
            return Path(hub.hf_hub_download(repository, name, revision=revision or None, local_files_only=cached))
        except Exception as error:
            is_absent = isinstance(error, errors.EntryNotFoundError) and not isinstance(error, FileNotFoundError)
            if not (cached or is_absent):
                fix = "check the name and the network; a private or gated model needs HF_TOKEN"
                raise UserError(f"{source}: download failed ({error.__cause__ or error!s:.200}); {fix}") from None
    raise UserError(f"{source} has no {names[0]}; download its weights, and give that file")


# ---- a saved run decides


def settings_of(args: Args, *groups: str) -> Record:
    """The values of these groups of flags, as they come back from a file."""
    names = [name for name, group in args.group_of.items() if group in groups]
    return json.loads(json.dumps({name: getattr(args, name) for name in names}))


def take_settings(args: Args, checkpoint: Record, continues: bool) -> None:
    """Give `args` a checkpoint's settings, less those that the command gives. To continue, those must agree.

    Only the flags of these groups are read from it, so a checkpoint cannot name code to run or a place to write.
    """
    current = settings_of(args, *IDENTITY)
    settings = checkpoint["settings"]
    testing = checkpoint["testing"] or args.recipes.get(settings["recipe"], {})
    stored = {name: settings.get(name, args.older[name]) for name in current}
    stored |= {name: testing.get(name, args.older[name]) for name in settings_of(args, "testing")}
    stored = json.loads(json.dumps(stored))

    given = set(args.explicit)
    if continues:
        given -= current.keys() - settings.keys() - args.typed  # a config may set what the run did not know
        if args.resume:
            given -= {"checkpoint"}  # stays the run's first weights, whichever file it is resumed from
        for name in sorted((given & current.keys()) - {"epochs", "total_iter", "data"}):  # see check_same_run
            if current[name] != stored[name]:
                found = f"{checkpoint['source']} is of a run with --{name} {stored[name]!s:.60}"
                raise UserError(f"{found}, not {current[name]!s:.60}; {START_OVER}")

        untyped = sorted(current.keys() - given - {"seed"})
        kept = {name: stored[name] for name in untyped if stored[name] != current[name]}
        if kept and not args.resume:
            log(f"this run keeps its own settings: {as_text(kept):.300}; --fresh starts over with today's")
    elif args.own_data:  # nothing of the run's data applies to other data
        given |= settings_of(args, "data").keys()
    vars(args).update({name: value for name, value in stored.items() if name not in given})


def check_same_run(saved: Record, args: Args, data: Record, total_steps: int) -> None:
    """Refuse other data and a shorter run. Data that has only moved is the same."""
    count, checksum = saved["checksums"]["data"]
    same_data = count == data["count"] and checksum in (None, data["checksum"])
    if isinstance(saved["split"], dict) and data["split"]:  # the checksum reads only some of the files
        same_data &= bool(torch.isin(data["split"]["learnt"], saved["split"]["learnt"]).all())

    run = f"{saved['source']} is of a run"
    if same_data:
        if total_steps < saved["total_steps"]:
            raise UserError(f"{run} of {saved['total_steps']} steps, not {total_steps}; {START_OVER}")
    elif resolved(saved["settings"]["data"]) != resolved(args.data):
        raise UserError(f"{run} on --data {saved['settings']['data']}, and {args.data} has other samples; {START_OVER}")
    else:
        # A run that is under way may lose or mend a bad file. New samples need a whole schedule to be learnt.
        is_under_way = saved["validated"] < saved["total_steps"] and data["count"] <= count
        if saved["validated"] >= total_steps or not (is_under_way or args.resume):
            raise DataChanged(f"{run} whose data has changed since; {START_OVER}")
        log("the data has changed since this run was saved, and the run goes on with it")

    if total_steps != saved["total_steps"]:
        log(f"the run now has {total_steps} steps, which moves the learning rate")


def choose_model(args: Args, row: Record, stated: Record | None, sizes: Record | None = None) -> Record:
    """A model's arguments. Typed flags beat those that a checkpoint has `stated`, which beat the recipe's.

    `row` is what args.model stands for. Where it agrees with the checkpoint, the checkpoint's further sizes stay.
    `sizes` are laid over it: by default those of --network.
    """
    sizes = (getattr(args, "network", None) or {}) if sizes is None else sizes
    if not stated:
        return row | sizes
    agrees = json.loads(json.dumps(row)).items() <= stated.items()
    options = stated if agrees or "model" not in args.typed else row
    return options | (sizes if {"network", "backbone"} & args.typed else {})


# ---------------------------------------------------------------- the run folder


def find_folder(args: Args) -> Path:
    weights = Path(args.checkpoint or "")
    if "work_dir" in args.typed or (args.work_dir and not {"name", "save_path"} & args.typed):  # a config names one too
        return Path(args.work_dir)
    if args.name:
        return Path(args.save_path, args.name)
    if args.resume and args.checkpoint and (weights.parent / "metrics.jsonl").exists():
        return weights.parent

    data = Path(os.path.abspath(args.data)).stem if args.data else None
    seed = f"seed{args.seed}" if "seed" in args.typed else None
    name = join_words(args.task, args.model, args.recipe or Path(args.config).stem, data, seed)
    folder = Path(args.save_path, name.replace(":", "_"))  # of timm:NAME, for Windows
    if not args.checkpoint or not (args.test or args.predict) or {"recipe", "config"} & args.typed:
        return folder_for_settings(folder, args)
    if lies_in(weights, folder):
        return folder

    # The default recipe says nothing of these weights, so they name the folder. Every run has a best.pth.
    run = weights.resolve().parent.name if re.fullmatch(r"best|latest|previous|epoch_\d+", weights.stem) else None
    return folder.with_name(join_words(args.task, run, weights.stem, data))


def folder_for_settings(usual: Path, args: Args) -> Path:
    """The first run takes the usual folder. One with other settings gets them added to the name, as _lr0.1."""
    typed = {name: value for name, value in settings_of(args, *IDENTITY).items() if name in args.typed}
    named = sorted(typed.keys() - {"data", "model", "recipe", "seed"})
    label = join_words(*(re.sub(r"[^\w.-]+", "-", f"{name}{typed[name]}").strip("-") for name in named)) or "default"
    if len(label) > 60:
        label = f"{label[:50]}_{short_hash(label)}"

    own = usual.with_name(f"{usual.name}_{label}")
    if own.exists():
        return own
    if args.test or args.predict or args.resume or args.fresh or not usual.exists():
        return usual

    config = read_config(usual)
    is_taken = is_another_run(config, typed, args.group_of) if config else is_locked(usual / ".lock")
    if is_taken:
        log(f"{usual} holds a run with other settings, so this one goes to {own}")
    return own if is_taken else usual


def is_another_run(config: Record, typed: Record, group_of: dict[str, str]) -> bool:
    """Whether `typed` asks for another run than the one in config.json. Moved data and more steps continue it."""
    lengths = {"epochs", "total_iter"}
    theirs = {name for name in config.get("typed", ()) if group_of.get(name) in IDENTITY}
    if theirs - typed.keys() - lengths - {"recipe"}:
        return True
    if any(typed[name] < (config[name] or 0) for name in lengths & typed.keys()):
        return True
    return any(typed[name] != config.get(name) for name in typed.keys() - lengths - {"data"})


def folder_for_test(args: Args, folder: Path, checkpoint: Record | None, exits: contextlib.ExitStack) -> Path:
    """A run's folder takes the test of its own weights and data. In any other, an earlier test is moved aside."""
    data = {name: resolved(value) for name, value in settings_of(args, "data").items() if value}
    origin = short_hash([weights_checksum(checkpoint), settings_of(args, "testing"), data])

    if config := read_config(folder):
        same_data = all(data[name] == resolved(config.get(name)) for name in data.keys() & args.explicit)
        if same_data and checkpoint and lies_in(checkpoint["source"], folder):
            return folder
        folder = folder / f"test_{Path(os.path.abspath(args.data or 'own')).stem:.50}_{origin}"
        log(f"other data or weights than this run's, so the results go to {folder}")

    tested = (folder / "test.json").exists()
    if tested and not is_our_test(folder / "test.json"):
        raise UserError(f"{folder / 'test.json'} is not ours, and would be overwritten; choose another --work_dir")
    exits.enter_context(locked(folder / ".test.lock"))
    results = ["test.json", "preview.png", "results.json", "scores.npz", "*scores*.pkl"]
    claim_results(folder, "test", origin, results if tested else [])
    return folder


def join_words(*words: str | None) -> str:
    return "_".join(word for word in words if word)


def resolved(value: Any) -> Any:
    """A setting in a form that is equal however its path was typed."""
    return os.path.realpath(value) if isinstance(value, str) and os.path.exists(value) else value


def short_hash(value: Any) -> str:
    return f"{zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"


def lies_in(file: str | Path, folder: Path) -> bool:
    return Path(file).resolve().parent == folder.resolve()


def read_config(folder: Path) -> Record:
    """The folder's config.json, if a run of ours wrote it; else {}."""
    with contextlib.suppress(OSError, UserError):
        config = read_json(folder / "config.json")
        if isinstance(config, dict) and {"chosen", "git_commit"} <= config.keys():
            return config
    return {}


def is_our_test(path: Path) -> bool:
    with contextlib.suppress(OSError, UserError, AttributeError):
        return all({"samples", "weights"} <= figures.keys() for figures in read_json(path).values())
    return False


def checkpoints_in(folder: Path) -> list[Path]:
    """Ours or an original's."""
    return [path for name in ("*.pth", "*.pth.old*", "*.pyth", "checkpoints/*.pyth") for path in folder.glob(name)]


def holds_run(folder: Path) -> bool:
    return bool(checkpoints_in(folder) or read_config(folder))


def refuse_foreign_files(folder: Path, sources: list[Path]) -> None:
    """--work_dir may name a folder of the user's own, whose files have names that we write."""
    if holds_run(folder):
        return
    names = ["config.json", "metrics.jsonl"]
    if not is_our_test(folder / "test.json"):
        names += ["test.json", "preview.png"]
    names += [source.name for source in sources if differs(folder / source.name, source)]
    for path in (folder / name for name in names):
        if path.exists():
            raise UserError(f"{path} is not of a run of ours, and would be overwritten; choose another --work_dir")


def differs(path: Path, source: Path) -> bool:
    return path.exists() and read_bytes(path) != read_bytes(source)


def read_if_whole(path: Path) -> Record:
    try:
        return read_checkpoint(path) if path.exists() else {}
    except UserError:
        log(f"warning: {path} is damaged, and is now {move_aside(path)}")
        return {}


def find_latest(folder: Path) -> Record | None:
    """The folder's newest whole checkpoint, if it has any. Another project's are refused."""
    for path in (folder / "latest.pth", folder / "previous.pth"):
        if (checkpoint := read_if_whole(path)).get("ours"):
            return checkpoint
    if others := checkpoints_in(folder):
        fix = "add --fresh to move it aside, or continue it with --resume --checkpoint FILE and another --work_dir"
        raise UserError(f"{others[0]} is no run of ours that can go on; {fix}")
    return None


def describe_run(folder: Path, args: Args, chosen: Record, sources: list[Path]) -> None:
    """Write config.json, and a copy of the code. Other code that has trained this run is kept beside it."""
    commit = None
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        git = ["git", "-C", str(sources[-1].parent), "rev-parse", "HEAD"]
        commit = subprocess.check_output(git, text=True, stderr=subprocess.DEVNULL).strip()

    versions = {"python": sys.version.split()[0]} | {module.__name__: module.__version__ for module in (torch, np, cv2)}
    about = dict(command=sys.argv, typed=sorted(args.typed), chosen=chosen, git_commit=commit, versions=versions)
    write_json(folder / "config.json", {name: getattr(args, name) for name in args.group_of} | about)

    for source in sources:
        kept = folder / source.name
        if differs(kept, source):
            log(f"{source.name} has changed since this run was saved; the one that ran so far is {move_aside(kept)}")
        if not kept.exists():
            write_file(kept, read_bytes(source))


def cut_metrics(path: Path, step: int, validated: int) -> None:
    """Rows after the checkpoint come again. So do those of a validation that it did not see to the end."""
    kept = []
    for line in read_lines(path) if path.exists() else []:
        with contextlib.suppress(ValueError):  # a kill may have cut the last one
            row = json.loads(line)
            if row["step"] <= (step if row["split"] == "train" else validated):
                kept.append(line + "\n")
    write_file(path, "".join(kept).encode())


def unused_name(path: Path) -> Path:
    names = (Path(f"{path}.old{count}") for count in itertools.count(1))
    return next(name for name in names if not name.exists())


def move_aside(path: Path) -> Path:
    """Rename a file or a folder to NAME.old1, or the next such name that is free."""
    return path.rename(unused_name(path))


def move_run_aside(folder: Path, args: Args) -> None:
    folder = folder.resolve()
    for name, path in {"the current folder": ".", "--data": args.data}.items():
        if path and Path(path).resolve().is_relative_to(folder):
            raise UserError(f"starting over would move {folder}, which holds {name}; use another --work_dir")
    with locked(folder / ".lock"):
        pass  # only a run that is still going holds it
    log(f"moved the old run to {move_aside(folder)}")


def claim_results(folder: Path, kind: str, origin: str, patterns: Sequence[str]) -> None:
    """Note whose results the folder holds. The files of any other origin go into KIND.oldN."""
    note = folder / f".{kind}_of"
    if note.exists() and read_text(note) == origin:
        return

    if earlier := [path for pattern in patterns for path in folder.glob(pattern)]:
        aside = unused_name(folder / kind)
        aside.mkdir()
        for path in earlier:
            path.rename(aside / path.name)
        log(f"moved the results of other weights or inputs to {aside}")
    write_file(note, origin.encode())


@contextlib.contextmanager
def locked(path: Path, seconds: float | None = None) -> Iterator[None]:
    """The system frees the lock of a process that dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()  # fails at once, and by name, where we may not write
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=LOCK_SECONDS if seconds is None else seconds)
    except filelock.Timeout:
        raise UserError(f"{path.parent} is in use by a run that is still going; stop it, or use another") from None
    except (OSError, NotImplementedError) as error:  # some network file systems
        log(f"warning: {path.parent} cannot be locked ({error}); do not start two runs in it")
    try:
        yield
    finally:
        lock.release()


def is_locked(path: Path) -> bool:
    try:
        with locked(path, seconds=0):
            return False
    except UserError:
        return True


# ---------------------------------------------------------------- messages and figures

START_OVER = "add --fresh to start over, or choose another --work_dir"
PEER_DIED = "another process of this run has died; run the same command to resume"
NOT_FINITE = "these weights were not saved; check the data, or start --fresh with a lower --lr, --clip or --amp off"
OUT_OF_MEMORY = "out of device memory: raise --accum, or lower --test_batch_size"
OTHER_TORCH = (
    f"torch {torch.__version__} cannot use this NVIDIA card or its driver: pip install --force-reinstall "
    '"torch<2.15" --index-url https://download.pytorch.org/whl/cu126'
)
ADVICE = {  # for errors of torch's that are no bugs and have no type of their own
    r"</torch_|shared memory ?\(shm\)|DataLoader worker.*Bus error": (
        "out of shared memory: lower --workers (0 needs none), or enlarge /dev/shm"
    ),
    r"DataLoader worker \(pid.*(is killed by signal|exited unexpectedly)": (
        "a loader worker was killed, most often for lack of memory; lower --workers, and the same command resumes"
    ),
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|(MPS backend|NPU) out of memory": OUT_OF_MEMORY,
    r"no kernel image is available": OTHER_TORCH,
    r"operator torchvision::\w+ does not exist": "timm imports torchvision: install the build that matches this torch",
    r"(closed|reset) by peer|gloo.*Broken pipe": PEER_DIED,
    r"EADDRINUSE|ddress already in use": "the port on which the processes meet is taken: choose another --port",
}
LOWER_IS_BETTER = r"err|loss|dist|perplexity|(^|[^a-z])(a?epe|mae|r?mse|mpjpe|nll|fid|lpips|wer|cer|l1|l2)($|[^a-z])"
_log = types.SimpleNamespace(path=None, held=[])  # train.log, and the lines from before the folder was this run's


class UserError(Exception):
    """A mistake of the user's: shown as one line, with no traceback."""


class DataChanged(UserError):
    """The data of a saved run is no longer what that run learnt from."""


class StartOver(Exception):
    """The saved run has been moved aside, and `main` is to begin again."""


def command() -> Callable[[Any], Any]:
    """Decorates `main`, so that a user's mistake ends in one `error:` line, while a bug keeps its traceback."""

    def decorate(main: Any) -> Any:
        @functools.wraps(main)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                with contextlib.suppress(StartOver):
                    return main(*args, **kwargs)
                return main(*args, **kwargs)
            except RanksFinished:
                return None
            except KeyboardInterrupt:
                sys.exit(130)
            except Exception as error:
                if explain(error) is None:
                    raise
                if os.environ.get("RANK", "0") != "0":
                    time.sleep(6)  # rank 0 probably has the same to say, and then the launcher ends us
                warn(f"error: {explain(error)}")
                sys.exit(2)

        return guarded

    return decorate


def explain(error: Exception) -> str | None:
    """The line for an error that is no bug; else None."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):  # its text tells who holds the memory
        return f"{OUT_OF_MEMORY} ({str(error).split(' If reserved')[0]})"
    if isinstance(error, MemoryError) or re.search(r"OpenCV.*Insufficient memory", str(error)):
        return "out of memory: lower --workers or the batch size, or shrink the largest inputs"

    if isinstance(error, ImportError) and error.name:
        name = error.name.split(".")[0]
        if name in FOLDERS:
            return f"this needs the folder {name}/: copy all of it from plainvision to {HERE}"
        if isinstance(error, ModuleNotFoundError):
            return f"this needs a package that is not installed: pip install {'pyyaml' if name == 'yaml' else name}"

    if isinstance(error, OSError):
        # A file that one of our readers or writers failed on is the user's matter. A fork's own `open` may be a bug.
        frames = [frame.f_globals for frame, _ in traceback.walk_tb(error.__traceback__)]
        callers = [frame for frame in frames if frame.get("__name__", "").split(".")[0] not in sys.stdlib_module_names]
        file = Path(callers[-1].get("__file__", "")).resolve() if callers else Path()
        is_ours = file == Path(__file__).resolve() or file.parent in [HERE / name for name in FOLDERS]
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or (error.filename and is_ours):
            return f"{error.filename or 'the run folder'}: {error.strerror}; check the path, its rights and its disk"
    if isinstance(error, RuntimeError):
        return next((line for pattern, line in ADVICE.items() if re.search(pattern, str(error))), None)
    return None


def log(message: str, show: bool = True) -> None:
    """Print from rank 0 only, and add to the run's train.log."""
    if dist.is_initialized() and dist.get_rank() > 0:
        return
    if show:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        tqdm.write(message.encode(encoding, "backslashreplace").decode(encoding))  # file names can be any bytes
        sys.stdout.flush()

    _log.held = [*_log.held[-200:], f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n"]
    if _log.path:
        with open(_log.path, "a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(_log.held)
        _log.held = []


def log_to(path: Path | None) -> None:
    _log.path = path
    if path is None:
        _log.held = []


def warn(message: str) -> None:
    """One line on stderr, from any rank or thread."""
    line = " ".join(message.split()).encode(errors="backslashreplace").decode()
    print(line, file=sys.stderr, flush=True)


def progress_bar(items: Any, rank: int = 0, **options: Any) -> tqdm:
    """Shown on rank 0, if that writes to a terminal."""
    return tqdm(items, leave=False, disable=True if rank else None, **options)


def plural(count: int, noun: str) -> str:
    ending = "es" if noun.endswith(("s", "x", "ch")) else "s"
    return f"{count} {noun}" + (ending if count != 1 else "")


def as_text(values: Record) -> str:
    """Figures for the log, less those that are undefined or are tables themselves."""
    shown = {name: value for name, value in values.items() if value is not None and not isinstance(value, dict)}
    return "  ".join(f"{name} {value:{'.4g' if isinstance(value, float) else ''}}" for name, value in shown.items())


def as_score(value: float | None, lower: bool) -> float:
    """A metric in the form in which higher is better. An undefined one is the worst."""
    if value is None or math.isnan(value):
        return -math.inf
    return float(-value if lower else value)


def contact_sheet(tiles: Sequence[tuple[np.ndarray, str]], columns: int, width: int) -> np.ndarray:
    first = tiles[0][0]
    height = min(2 * width, round(width * first.shape[0] / first.shape[1]))
    rows = math.ceil(len(tiles) / columns)
    cells = np.full((rows, columns, height + 24, width + 4, 3), 255, np.uint8)

    for position, (image, caption) in enumerate(tiles):
        cell = cells[divmod(position, columns)]
        scale = min(height / image.shape[0], width / image.shape[1])
        h, w = (max(1, int(side * scale)) for side in image.shape[:2])
        cell[2 : 2 + h, 2 : 2 + w] = cv2.resize(image, (w, h), interpolation=cv2.INTER_AREA)
        text = caption.encode(errors="replace").decode()  # OpenCV crashes on text that is not UTF-8
        cv2.putText(cell, text, (3, height + 17), cv2.FONT_HERSHEY_SIMPLEX, 0.42, (0, 0, 0), 1, cv2.LINE_AA)
    return np.vstack([np.hstack(row) for row in cells])


# ---------------------------------------------------------------- files


def read_bytes(path: str | Path) -> bytes:
    return Path(path).read_bytes()


def read_text(path: str | Path) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and with any line ends."""
    data = read_bytes(path)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: byte {error.start} is not Unicode text; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: str | Path) -> list[str]:
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def read_json(path: str | Path, **options: Any) -> Any:
    try:
        return json.loads(read_text(path), strict=False, **options)  # names may hold tabs and the like
    except ValueError as error:
        raise UserError(f"{path}: not valid JSON ({error}); mend it, or export it again") from None
    except RecursionError:
        raise UserError(f"{path}: nested too deeply, some 1000 levels being the limit; check the file") from None


@contextlib.contextmanager
def replacing(path: Path, keep_old_as: Path | None = None) -> Iterator[Any]:
    """A file to write, which takes the place of `path` once it is whole: a kill or a full disk leaves the old one."""
    partial = path.with_name(path.name + ".partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if keep_old_as and path.exists():
            os.replace(path, keep_old_as)
        os.replace(partial, path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_file(path: Path, data: Any) -> None:
    with replacing(path) as file:
        file.write(data)


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    write_file(path, json.dumps(value, indent=indent).encode() + b"\n")


def write_image(path: Path, image: np.ndarray) -> None:
    write_file(path, cv2.imencode(path.suffix, image)[1].tobytes())


def read_image(path: str | Path, flags: int = cv2.IMREAD_COLOR) -> np.ndarray:
    """(H, W, 3) uint8 BGR, upright. cv2.imread would crash on odd file names."""
    data = read_bytes(path)
    if flags != cv2.IMREAD_COLOR or data.startswith(b"\xff\xd8"):  # a JPEG's pixels are always plain
        return decode_image(data, flags, path)

    stored = decode_image(data, cv2.IMREAD_UNCHANGED, path)
    is_opaque = stored.ndim == 2 or stored.shape[2] == 3 or stored[..., -1].min() >= 255
    if stored.dtype == np.uint8 and is_opaque and re.search(b"eXIf|EXIF", data):
        return decode_image(data, flags, path)  # only these flags turn it upright
    return as_bgr(stored, path)


def decode_image(data: bytes, flags: int, path: str | Path) -> np.ndarray:
    if data.startswith(b"\xff\xd8"):  # before 5.1, OpenCV makes up the rest of half a JPEG
        offset = 2
        while data[offset : offset + 1] == b"\xff" and data[offset + 1 : offset + 2] >= b"\xe0":
            offset += 2 + int.from_bytes(data[offset + 2 : offset + 4], "big")  # past a thumbnail's own end marker
        if data.find(b"\xff\xd9", offset) < 0:
            data = b""

    too_large = UserError(f"{path}: over the limit of {MAX_PIXELS:,} pixels; shrink or remove it")
    try:
        image = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error as error:
        if explain(error):  # no memory, which is not the file's fault
            raise
        if "CV_IO_MAX_IMAGE" in str(error):
            raise too_large from None
        image = None
    if image is None:
        raise UserError(f"{path}: truncated, or not an image; replace or remove it")
    if math.prod(image.shape[:2]) > MAX_PIXELS:  # OpenCV was imported before LOAD_OPTIONS could tell it
        raise too_large
    return image


def as_bgr(stored: np.ndarray, path: str | Path) -> np.ndarray:
    """Any pixel type, on a scale that its type alone fixes, and so the same across a set."""
    stored = np.atleast_3d(stored)
    has_alpha = stored.shape[2] in (2, 4)
    if stored.dtype != np.uint8:
        check_range(stored[..., :-1] if has_alpha else stored, path)
        stored = (stored >> 8 if stored.dtype == np.uint16 else (stored * 255).round()).astype(np.uint8)

    image = stored[..., :-1] if has_alpha else stored
    if image.shape[2] == 1:
        image = cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)
    alpha = stored[..., -1:]
    if not has_alpha or alpha.min() == 255 or alpha.max() == 0:  # some writers leave an unused alpha at 0
        return np.ascontiguousarray(image)

    ground = 0 if image[alpha[..., 0] > 0].min() > 200 else 255  # white, unless the picture would vanish there
    opacity = alpha.astype(np.float32) / 255
    return (image * opacity + ground * (1 - opacity)).round().astype(np.uint8)


def check_range(colour: np.ndarray, path: str | Path) -> None:
    """Refuse pixels whose content would not survive in 8 bits. Only the user knows their white."""
    low, high = colour.min(), colour.max()
    if colour.dtype == np.uint16:
        # 12-bit cameras and thermal ones would keep under 16 grey levels; 8-bit values times 257 lose nothing
        if high == low or high - low >= 4096 or not (colour % 257).any():
            return
    elif colour.dtype.kind == "f" and 0 <= low <= high <= 1:
        return
    kind = f"{8 * colour.itemsize}-bit {'float' if colour.dtype.kind == 'f' else 'integer'}"
    fix = "convert the set to 8 bits with one scale for all pictures"
    raise UserError(f"{path}: {kind} pixels from {low:g} to {high:g}, whose bit depth does not tell their scale; {fix}")


def as_picture(picture: str | Path | np.ndarray) -> np.ndarray:
    """(H, W, 3) uint8 BGR, from a path or from an array as OpenCV reads it."""
    if not isinstance(picture, np.ndarray):
        return read_image(picture)
    if picture.dtype != np.uint8 or picture.shape[2:] not in ((), (1,), (3,), (4,)) or picture.ndim < 2:
        raise UserError(f"a picture is a path or an (H, W, 3) uint8 BGR array, not {picture.dtype} {picture.shape}")
    return as_bgr(picture, "the picture")


def natural_key(name: str) -> str:
    """Sorts 2 before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def list_folder(folder: Path) -> list[str]:
    """Names in natural order, less what operating systems, archives and notebooks leave behind."""
    litter = re.compile(r"\.|__MACOSX$|__pycache__$|@eaDir$|\$RECYCLE")
    names = [name for name in os.listdir(folder) if not litter.match(name)]
    return sorted(names, key=lambda name: (natural_key(name), name))


def list_subfolders(folder: Path) -> list[str]:
    """In text order, less links that lead back up."""
    paths = (folder / name for name in sorted(list_folder(folder)) if not name.lower().endswith(IMAGE_TYPES))
    return [path.name for path in paths if not (path.is_file() or folder.resolve().is_relative_to(path.resolve()))]


def list_files(folder: Path, types: tuple[str, ...] = ("",), above: tuple[Path, ...] = ()) -> Iterator[str]:
    """The files with these suffixes, at any depth, in natural order. A link that leads back up is not followed."""
    if len(above) > MAX_FOLDER_DEPTH:
        raise UserError(f"{above[0]}: folders are nested over the limit of {MAX_FOLDER_DEPTH} levels; flatten them")
    above = (*above, Path(folder).resolve())

    for name in list_folder(folder):
        path = os.path.join(folder, name)
        if name.lower().endswith(IMAGE_TYPES) or os.path.isfile(path):  # the name spares a call a picture
            if name.lower().endswith(types):
                yield path
        elif not os.path.exists(path):
            raise UserError(f"{path} is a link to {os.readlink(path)}, which does not exist; mend or remove it")
        elif os.path.isdir(path) and not any(seen.is_relative_to(os.path.realpath(path)) for seen in above):
            yield from list_files(Path(path), types, above)


def list_images(folder: Path) -> Iterator[str]:
    return list_files(folder, IMAGE_TYPES)


# ---- pickles, without running code from them

_ARRAY = np.zeros(1)  # numpy's rebuilders move between releases, but an array knows its own
HARMLESS: Record = {f"builtins.{kind.__name__}": kind for kind in (bytes, set, list, dict, int, range)} | {
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
    "numpy.core.multiarray._reconstruct": _ARRAY.__reduce__()[0],
    "numpy.core.multiarray.scalar": _ARRAY[0].__reduce__()[0],
    "numpy.core.numeric._frombuffer": _ARRAY.__reduce_ex__(5)[0],
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": lambda *_: {},
}


class Ignored(dict):
    """Takes the place of a foreign object in a checkpoint, so that none of its code is imported or run."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    __call__ = __setstate__ = extend = __init__
    __hash__ = object.__hash__  # type: ignore[assignment]


class SafeUnpickler(pickle.Unpickler):
    """Builds plain containers, numpy arrays and tensors. It ignores all else, or if `strict` refuses it."""

    strict = False

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}".replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if path in HARMLESS:
            return HARMLESS[path]
        if self.strict:
            raise pickle.UnpicklingError(f"it holds {path}, and loading that could run code")

        if path == "argparse.Namespace":  # the flags of its training; it has no code
            return Args
        if re.fullmatch(r"torch\._utils\._rebuild_(tensor|tensor_v2|parameter)", path):
            return super().find_class(module, name)
        if name == "_rebuild_npu_tensor":  # older Ascend files: torch's six arguments, and then the NPU's layout
            rebuild = super().find_class("torch._utils", "_rebuild_tensor_v2")
            return lambda *values: rebuild(*values[:6])
        return Ignored


def read_pickle(path: str | Path) -> Any:
    """A data pickle, without running code from it."""
    with open(path, "rb") as file:
        unpickler = SafeUnpickler(file, encoding="latin1")
        unpickler.strict = True
        try:
            return unpickler.load()
        except Exception as error:  # damaged bytes can raise almost anything
            raise UserError(f"{path}: not a pickle of dicts, lists and numpy arrays ({error}); save it so") from None


# ---- code beside this file


def has_folder(name: str) -> bool:
    """Whether one of FOLDERS came along. A copy of two files does without their checks."""
    return (HERE / name / "__init__.py").exists()


def unless_in(*folders: str) -> str:
    """The end of a message about a name that is unknown here, if it may be known with the folders that are absent."""
    absent = [f"{name}/" for name in folders if not has_folder(name)]
    return f", unless you copy plainvision's {' and '.join(absent)} here" if absent else ""


def model_files(task: str) -> dict[str, Path]:
    """A file's model has its name, unless a line `NAMES = ("small", "large")` lists several. Nothing is imported."""
    files: dict[str, Path] = {}
    for path in sorted(HERE.glob(f"models/{task}/[!_.]*.py")):
        listed = re.search(r"^NAMES = \((.*?)\)", read_text(path), re.M | re.S)
        files |= dict.fromkeys(re.findall(r'"(.+?)"', listed[1]) if listed else [path.stem], path)
    return files


def import_model(task: str, name: str, file: str | None = None) -> Any:
    """The module of a model in models/TASK/, or in the user's own `file`. A checkpoint's word is only ever a name."""
    path = file or model_files(task).get(name)
    if not path:
        fix = f"copy {name}.py into {HERE / 'models' / task}, or give --model path/to/{name}.py"
        raise UserError(f"the model {name} is not here: {fix}")
    return import_path(Path(path).resolve())


@functools.cache
def import_path(path: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location(f"{path.stem}_{short_hash(str(path))}", path)
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # dataclasses and torch.compile look a class's module up there
    spec.loader.exec_module(module)
    return module


# ---------------------------------------------------------------- flags


def number(kind: type, low: float = 0, high: float = math.inf) -> Callable[[str], Any]:
    """A flag type: an int or a float within bounds."""

    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if low <= kind(text) <= high:
                return kind(text)
        raise argparse.ArgumentTypeError(f"{text} is no {kind.__name__} from {low} to {high}")

    return parse


def integers(text: str) -> list[int]:
    return [int(part) for part in text.split(",") if part.strip()]


def json_object(text: str) -> Record:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"{text[:60]} is no JSON object, such as '{{\"name\": 1}}'")


COUNT = number(int, 1)
NATURAL = number(int)
AMOUNT = number(float)
SHARE = number(float, 0, 1)


class Parser(argparse.ArgumentParser):
    """The flags of all scripts. Those in the groups data, model and training identify a run; the others may change."""

    def __init__(self, task: str, doc: str | None, recipes: dict[str, Record], models: Iterable[str] = ()) -> None:
        super().__init__(
            usage="%(prog)s [flags]",
            description=doc,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            conflict_handler="resolve",  # a fork's flag wins over one of ours
        )
        self.task = task
        self.recipes = recipes
        self.models = [*models, *model_files(task)]
        self.section = functools.cache(self.add_argument_group)
        self.known = self._option_string_actions  # argparse's table of every spelling
        self.texts: dict[argparse.Action, str] = {}  # each flag's help
        self.defaults: Record = {"model_file": None}
        self.older: Record = {}  # for a stored run that lacks the setting
        self.group_of: dict[str, str] = {}
        self.refused: dict[str, str] = {}
        self.everyday = set("data model recipe checkpoint epochs total_iter batch_size lr amp seed".split())
        self.shown: set[str] = set()  # by the short --help
        self.argv: list[str] = []

        self.add_argument("--help_all", action="help", help="show every flag")
        add_shared_flags(self)
        self.show("test", "predict", "work_dir", "fresh", "device", "gpus")

    def group(self, title: str) -> Callable[..., None]:
        """A function add(flag, help, default, type or choices, aliases...) for the group `title`.

        A bool default makes a switch, which --no_FLAG turns off. `older=` is the value for stored runs that lack it.
        """

        def add(flag: str, text: str, default: Any = None, kind: Any = str, *aliases: str, **options: Any) -> None:
            older = options.pop("older", default)
            is_switch = default is False or (default is True and kind is str)
            if is_switch:
                options.setdefault("action", "store_true")
            else:
                options["choices" if isinstance(kind, list) else "type"] = kind

            # What was not typed stays out of the namespace. argparse would check a positional's SUPPRESS as a value.
            absent = argparse.SUPPRESS if flag.startswith("-") else None
            action = self.section(title).add_argument(flag, *aliases, default=absent, **options)
            if is_switch and f"--no_{flag[2:]}" not in self.known:
                hidden: Record = dict(dest=action.dest, default=absent, help=argparse.SUPPRESS)
                self.add_argument(f"--no_{flag[2:]}", action="store_false", **hidden)

            self.settings(title, **{action.dest: default})
            self.older[action.dest] = older
            self.texts[action] = text
            self.shown.add(action.dest)

        return add

    def settings(self, title: str, **defaults: Any) -> None:
        """Values in the group `title` that have no flag: only a recipe or a config sets them."""
        self.defaults |= defaults
        self.older |= defaults
        self.group_of |= dict.fromkeys(defaults, title)

    def add_video_flags(self) -> None:
        add = self.group("prediction")
        add("--stride", "--predict: take every Nth frame of a video", 1, COUNT)
        add("--max_side", "--predict: first shrink pictures whose longer side is above this", None, number(int, 16))

    def alias(self, **names: str) -> None:
        """Accept an original's spellings: alias(num_steps="total_iter")."""
        for theirs, ours in names.items():
            self.known[f"--{theirs}"] = self.known[f"--{ours}"]
            if len(theirs) == 1:
                self.known[f"-{theirs}"] = self.known[f"--{ours}"]

    def refuse(self, **advice: str) -> None:
        """An original's flags that we leave out, each with what to do instead."""
        self.refused |= {f"--{name}": text for name, text in advice.items()}

    def show(self, *names: str) -> None:
        """Of the flags that were added so far, the short --help lists only the everyday ones and these."""
        self.everyday |= set(names)
        self.shown = set(self.everyday)

    def format_help(self) -> str:
        for action, text in self.texts.items():
            others = [flag for flag, its in self.known.items() if its is action and flag not in action.option_strings]
            text += f"; also {', '.join(others)}" if others else ""
            is_shown = action.dest in self.shown or "--help_all" in self.argv
            action.help = (text + self.values_of(action.dest)).replace("%", "%%") if is_shown else argparse.SUPPRESS
        return re.sub(r"^[^\s:][^\n:]*:\n(\n|\Z)", "", super().format_help(), flags=re.M)  # less empty groups

    def values_of(self, name: str) -> str:
        """What applies when the flag is not typed: one value, or each recipe's."""
        recipes_with = collections.defaultdict(list)
        for recipe, values in (self.recipes or {"": {}}).items():
            value = (self.defaults | overruling(values))[name]
            if value is not None and value is not False and value != []:
                recipes_with[f"{value:.4g}" if isinstance(value, float) else str(value)].append(recipe)

        if not recipes_with:
            return ""
        if [len(recipes) for recipes in recipes_with.values()] == [len(self.recipes) or 1]:
            return f" (default: {next(iter(recipes_with))})"
        return " (" + "; ".join(f"{', '.join(recipes)}: {value}" for value, recipes in recipes_with.items()) + ")"

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")

    def typed(self, argv: Sequence[str] | None) -> Record:
        """The flags that were typed, in either spelling: --work_dir or --work-dir."""
        self.argv = normalise_words(sys.argv[1:] if argv is None else argv)
        for flag in (word.split("=")[0] for word in self.argv if word.startswith("--")):
            if flag in self.refused:
                raise UserError(f"{flag} is not supported: {self.refused[flag]}")
            if flag not in self.known:  # argparse would blame its value, taking that for a positional
                self.error(f"{flag} is not a flag of this script{unless_in('readers', 'compat')}")

        typed = vars(self.parse_intermixed_args(self.argv))
        absent = [action.dest for action in self.texts if not action.option_strings and not typed.get(action.dest)]
        absent += [name for name in ("local_rank", "test_batch_size") if typed.get(name) == -1]  # as the originals say
        typed = {name: value for name, value in typed.items() if name not in absent}

        if typed.get("test_batch_size") == 0:
            self.error("--test_batch_size 0: give 1 or more")
        for one, other in (("epochs", "total_iter"), ("test", "predict")):
            if one in typed and other in typed:
                self.error(f"give --{one} or --{other}, not both")
        return typed | (self.find_model(typed["model"]) if typed.get("model") else {})

    def find_model(self, name: str) -> Record:
        """The settings that --model NAME stands for."""

        def bare(text: str) -> str:
            return re.sub(r"[-_.]", "", text.lower())  # RegNetY-1.6GF is regnety_1.6gf

        library, colon, _ = name.partition(":")
        if colon and f"{library}:NAME" in self.models:  # the library knows its own names
            return {"model": name}

        path = Path(name)
        known = {bare(model): model for model in self.models}
        if path.suffix != ".py":
            if bare(name) not in known:
                choices = f"choose among {', '.join(self.models)}, or a .py file"
                self.error(f"--model {name} is not supported{unless_in('models', 'compat')}: {choices}")
            return {"model": known[bare(name)]}

        if not path.is_file():
            self.error(f"--model {name}: no such file; give the path of a Python file that defines build()")
        if path.stem in self.models and path.resolve() != model_files(self.task).get(path.stem):
            self.error(f"--model {name}: a checkpoint stores only the name, and {path.stem} is taken; rename the file")
        return {"model": path.stem, "model_file": name}

    def resolve(self, typed: Record, standard: str, config: Record | None = None) -> Args:
        """Lay the recipe, the config and the typed flags over the defaults, in that order."""
        config = config or {}
        own_data = bool(config) or any(self.group_of.get(name) == "data" for name in typed)
        only_runs_weights = "checkpoint" in typed and ("test" in typed or "predict" in typed)

        recipe: Any
        if typed.get("recipe"):
            recipe = typed["recipe"]
        elif config:
            recipe = None  # a config is a whole recipe
        elif own_data or only_runs_weights:
            recipe = standard
        else:
            recipe = "demo"

        args = Args(**self.defaults)
        for layer in (self.recipes.get(recipe, {}), config, typed):
            vars(args).update(overruling(layer))

        args.task = self.task
        args.recipe = recipe
        args.own_data = own_data
        args.continues = False  # whether a saved run goes on; Run finds out
        args.typed = set(typed)
        args.explicit = set(overruling(config) | overruling(typed))  # what a checkpoint may not replace
        args.argv = self.argv
        args.group_of = self.group_of
        args.older = self.older
        args.recipes = self.recipes
        return args


def normalise_words(argv: Sequence[str]) -> list[str]:
    words: list[str] = []
    for word in argv:
        if word.isdigit() and words[-2:-1] == ["--gpus"]:  # --gpus 0 1 is --gpus 0,1
            words[-1] += f",{word}"
        elif word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            words.append("--" + name.replace("-", "_") + equals + value)
        else:
            words.append(word)
    return words


def overruling(layer: Record) -> Record:
    """`layer`, clearing what would compete with it: a typed --epochs must beat a recipe's total_iter."""
    rivals = {"epochs": "total_iter", "total_iter": "epochs", "eval_every": "eval_steps"}
    return {rivals[name]: None for name in layer if name in rivals} | layer


def add_shared_flags(parser: Parser) -> None:
    parser.group("data")("--data", "the data set; its layout is recognised")
    parser.group("model")("--model", f"otherwise the checkpoint's: {', '.join([*parser.models, 'path/to/yours.py'])}")

    add = parser.group("training")
    add("--recipe", "a table of flag values; demo, unless data is named", None, list(parser.recipes), "-n")
    add("--checkpoint", "weights to start from, test or predict with: a file, a URL or hf:owner/name")
    add("--epochs", "length in epochs", None, COUNT)
    add("--total_iter", "length in updates", None, COUNT)
    add("--batch_size", "samples for one update, over all processes and micro-steps", 32, COUNT)
    add("--lr", "peak learning rate", 1e-3, AMOUNT)
    add("--weight_decay", "weight decay", 0.0, AMOUNT)
    add("--clip", "largest gradient norm; 0 is no limit", 0.0, AMOUNT)
    add("--warmup", "updates of linear warm-up", 0, NATURAL)
    add("--schedule", "of the learning rate", "cosine", ["onecycle", "onecycle_linear", "step", "cosine"])
    add("--lr_step", "epochs after which the step schedule drops tenfold, as 90,120", [], integers)
    add("--amp", "mixed precision; evaluation uses it only if typed", "off", ["off", "bf16", "fp16", "auto"])
    add("--ema", "also score a moving average of the weights with this decay", 0.0, number(float, 0, 0.999999))
    add("--seed", "drawn and logged if not given", None, NATURAL)

    add = parser.group("testing")
    add("--test_batch_size", "per process", 32, number(int, -1))
    add("--eval_every", "validate every N epochs; 0 is only at the end", 1, NATURAL)
    add("--eval_steps", "validate every N updates instead", None, COUNT)

    add = parser.group("what to do, and where")
    add("--test", "evaluate only", False)
    add("--predict", "run on unlabelled input", nargs="+", metavar="INPUT")
    add("--work_dir", "the run folder; otherwise SAVE_PATH/NAME")
    add("--save_path", "where run folders go", "work_dirs")
    add("--name", "otherwise made of task, model, recipe, data and seed")
    add("--fresh", "start over; the old folder is moved aside", False)
    add("--resume", "continue the run in --checkpoint or latest.pth, and fail if there is none", False)
    add("--edited", "use the weights although this network answers differently from the one that learnt them", False)
    add("--save_steps", "also write latest.pth every N updates", None, COUNT)
    add("--keep_every", "keep epoch_N.pth every N epochs, besides those at --lr_step", 0, NATURAL)
    add("--tensorboard", "also log to TensorBoard", False)
    add("--profile", "trace five steps and list the top operators", False)

    add = parser.group("devices and processes")
    add("--device", "where to run", "auto", ["auto", "cpu", "cuda", "gpu", "npu", "mps"])
    add("--gpus", "ids among the visible GPUs or NPUs, as 0,1; -1 is all", None, integers)
    add("--max_gpus", "how many to take when --gpus does not say", 1, COUNT)
    add("--nprocs", "start N local processes", None, COUNT)
    add("--launcher", "what started us", "auto", ["auto", "none", "pytorch", "slurm"], "-launcher")
    add("--ip", "address of rank 0, for one command per rank", "127.0.0.1")
    add("--port", "its port; otherwise 29500, or under Slurm made of the job id", None, number(int, 1, 65535))
    add("--world_size", "number of such commands", None, int)
    add("--rank_id", "this command's rank", None, NATURAL)
    add("--local_rank", "rank on this machine; with no launcher, also the rank", None, number(int, -1))
    add("--accum", "split each process's batch into N micro-steps; otherwise by --gpu_batch", 1, COUNT)
    add("--gpu_batch", "the most samples that a process takes at once; a paper's batch per GPU", None, COUNT)
    add("--workers", "loader processes per process; otherwise chosen from the cores", None, NATURAL)
    add("--compile", "train through torch.compile", False)
    add("--deterministic", "repeatable kernels only, and no cuDNN benchmarking", False)
    add("--not_cuda_benchmark", "no cuDNN benchmarking", False)
    add("--fp32", "full float32: no TF32 on cuda, no HF32 on npu", False)
    add("--hf32", "npu: HF32 convolutions", False)
    add("--use_fp32", "no mixed precision; npu: also keep dtypes and plain layouts", False)
    add("--bin_mode", "npu: precompiled operators only", 0, int, nargs="?", const=1)
