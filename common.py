"""Everything that is not about a task: flags, files, checkpoints, devices, processes and the run folder.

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
import concurrent.futures
import contextlib
import copy
import ctypes
import dataclasses
import datetime
import difflib
import errno
import functools
import hashlib
import importlib
import importlib.util
import inspect
import io
import itertools
import json
import logging
import math
import multiprocessing
import os
import pickle
import random
import re
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import types
import urllib.error
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn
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
    import numpy as np
    import torch
    import torch.distributed as dist
    from torch import Tensor, nn
    from tqdm import tqdm

Args = argparse.Namespace
Record = dict[str, Any]  # a sample, a batch, a checkpoint, a table of flag values

FORMAT = 1  # of our checkpoints
SAVE_SECONDS = 600
LOCK_SECONDS = 10  # a run that was just stopped may still be saving
READERS = 4  # threads that decode the pictures of --predict
STALL_SECONDS = 30  # a longer wait for data is reported

# Limits, far above real use. Input past one is refused before memory is spent on it.
MAX_PIXELS = int(LOAD_OPTIONS["OPENCV_IO_MAX_IMAGE_PIXELS"])
MAX_SIDE = 8192
MAX_CLASSES = 100_000
MAX_JOINTS = 1000
MAX_FRAMES = 10_000
MAX_FOLDER_DEPTH = 100

HERE = Path(__file__).resolve().parent
IMAGE_TYPES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]

# ---------------------------------------------------------------- five functions that also work pasted alone


def seed_everything(*position: int) -> None:
    """Seed random, numpy and torch from any number of integers, such as (seed, epoch, index)."""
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


def grad_scaler(device: torch.device, fp16: bool) -> Any:
    """The device's loss scaler. Without fp16, one with the same methods that does nothing."""
    if not fp16:
        return torch.amp.GradScaler("cpu", enabled=False)
    if device.type == "npu":  # only its own sees overflow on chips that clamp
        return torch.get_device_module("npu").amp.GradScaler()
    return torch.amp.GradScaler(device.type)


def lr_schedule(
    name: str, step: int, total: int, warmup: int = 0, drops: Sequence[int] = ()
) -> tuple[float, float | None]:
    """For update `step` (from 0) of `total`: the share of the peak learning rate, and the momentum if it cycles."""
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


def load_state(source: Any) -> dict[str, Tensor]:
    """The weights in a checkpoint (a path, or what torch.load returned), without DDP's and compile's prefixes."""
    state = source if isinstance(source, dict) else torch.load(source, map_location="cpu", weights_only=True)
    for key in ("state_dict", "model_state_dict", "model_state", "model"):
        if isinstance(state.get(key), dict):
            state = state[key]
            break

    prefix = re.compile(r"^(module\.|_orig_mod\.)+")
    return {prefix.sub("", str(name)): value for name, value in state.items() if isinstance(value, torch.Tensor)}


# ---------------------------------------------------------------- the run


class Run:
    """Device, processes, seed and run folder of one command. The script drives; see any script's `main`.

    If the checkpoint is ours, and the run continues, tests or predicts, `args` takes its settings from there.
    """

    def __init__(self, args: Args, needs_weights: bool = True) -> None:
        self.args = args
        self.training = not (args.test or args.predict)
        self._exits = contextlib.ExitStack()
        caller = inspect.stack(0)[1].frame.f_globals
        self._script = Path(caller.get("__file__", "this notebook"))
        hold_log()

        self._ranks = start_ranks(args, caller)
        self.device = self._ranks.device
        self.rank = self._ranks.rank
        self.world = self._ranks.world

        self._folder = Folder(self.from_rank_0(lambda: find_folder(args)))
        try:
            # the weights to load, if any; and the saved run to continue, or {}
            self.checkpoint, self._saved = self.from_rank_0(lambda: self._open_folder(needs_weights))
            self.continues = bool(self._saved)
            self.spec = self._settle_flags()
            self.dir: Path = self.from_rank_0(self._claim_folder)
        except BaseException:
            self._exits.close()
            raise
        self._settings = settings_of(args, "data", "model", "training")
        self._testing = settings_of(args, "testing")
        seed_everything(args.seed)

        self._chosen = choose_for_speed(args, self._ranks, stored_choices(self._saved))
        torch.set_num_threads(self._chosen["threads"])
        set_kernels(args, self.device, training=False)

        # `prepare` fills these in
        self._model = nn.Module()
        self._net: Any = self._model  # the same, wrapped for training
        self._spec: Record | None = None
        self._has_all_weights = False  # from a checkpoint
        self._average: Average | None = None

        # and `rounds` these
        self.step = 0  # updates done
        self._validated = 0  # updates done at the last validation
        self._plan = Plan()
        self._updater: Any = None
        self._modules: dict[str, nn.Module] = {}
        self._checksums: Record = {}
        self._resumed_from = self._saved.get("resumed_from")
        self._share = 1.0  # of the current micro-step in its batch
        self._last_micro = True
        self._saved_at = time.monotonic()

        self._logbook = Logbook(self._ranks)
        self._watch = Watch()
        self._loaders = self._exits.enter_context(contextlib.closing(Loaders(args.workers, self.device)))

    def __enter__(self) -> Run:
        return self

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        with self._exits:
            if isinstance(error, Exception):
                with contextlib.suppress(OSError):  # the error may be a full disk
                    log(f"error: {error}", show=False)
            if not error:
                self._ranks.from_all(None)  # rank 0 may hold the store
        if not error:
            self._ranks.leave()

    @property
    def batch_size(self) -> int:
        return self._plan.batch_size

    @property
    def epoch_steps(self) -> int:
        return self._plan.epoch_steps

    @property
    def total_steps(self) -> int:
        return self._plan.total_steps

    @property
    def models(self) -> dict[str, nn.Module]:
        """What a validation scores, each with the ending for its sets' names: the model, and with --ema its average."""
        return {"": self._model} | ({"_ema": self._average.model} if self._average else {})

    # ---- set-up

    def from_rank_0(self, function: Callable[[], Any]) -> Any:
        """Call `function` on rank 0 alone, and give every rank the result."""
        return self._ranks.from_rank_0(function)

    def _open_folder(self, needs_weights: bool) -> tuple[Record | None, Record]:
        if not needs_weights:
            return None, {}
        if self.training:
            return self._folder.open_to_train(self.args, self._exits)
        return self._folder.read_to_test(self.args.checkpoint), {}

    def _settle_flags(self) -> Record | None:
        """Take the settings of a run of ours, and return its spec. A new run draws its seed."""
        args = self.args
        checkpoint = self.checkpoint or {}
        spec = None
        if checkpoint.get("ours"):
            check_origin(checkpoint, args.task)
            if self.continues:
                refuse_other_settings(args, checkpoint, self._folder.path)
            if self.continues or not self.training:
                vars(args).update(stored_settings(args, checkpoint, self.continues))
                spec = checkpoint["spec"]

        if args.seed is None:
            args.seed = self.from_rank_0(lambda: random.SystemRandom().randrange(10**6))
        return spec

    def _claim_folder(self) -> Path:
        """The folder to write in, where nothing of another's will be overwritten."""
        if self.training:
            self._folder.refuse_foreign_files(self._sources())
        elif self.args.test:
            return self._folder.make_room_for_test(self.args, self.checkpoint, self._exits)
        return self._folder.path

    def _sources(self) -> list[Path]:
        """The code of this run. A notebook has no file."""
        paths = [Path(__file__), self._script, Path(self.args.model_file or "")]
        return [path for path in paths if path.is_file()]

    def adopt(self, values: Record) -> None:
        """Settings that only the checkpoint or the model can tell. They beat the recipe, but no flag or saved run."""
        args = self.args
        if self.spec is not None:
            return
        vars(args).update({name: value for name, value in values.items() if name not in args.explicit})
        self._settings = settings_of(args, "data", "model", "training")
        self._testing = settings_of(args, "testing")

        if "accum" not in args.explicit and values.keys() & {"batch_size", "gpu_batch"}:
            args.accum = choose_accum(args, self.world, {})
            self._chosen |= {"accum": args.accum, "gpu_batch": args.gpu_batch}

    def prepare(
        self,
        model: nn.Module,
        spec: Record | None = None,
        fresh: str = "",
        large: bool = False,
        name: str = "",
        depthwise: bool = False,
    ) -> nn.Module:
        """Load the weights and move `model` to the device; return it wrapped for training (DDP, compile).

        `spec` goes into each checkpoint: what the script needs to rebuild the model. When training starts from
        other weights, tensors whose names match `fresh` (the head) may be reinitialised. `large` says that inputs
        have 256 px a side or more, where the flags do not tell. `name` is for the log, where --model is not it.
        `depthwise` says that the model's 3x3 kernels mostly are, so that channels_last suits a CPU at any size.
        """
        if self.checkpoint:
            is_new_run = self.training and not self.continues
            self._has_all_weights = load_weights(model, self.checkpoint, fresh if is_new_run else None)

        self._chosen.setdefault("channels_last", suits_channels_last(self.args, self.device, large, depthwise))
        self._model = model.to(self.device)
        if self._chosen["channels_last"]:
            use_channels_last(model)
        if self.training and self.device.type == "cpu":
            avoid_narrow_crash(model)
        self._spec = spec
        if self.training and "ema" not in self.args.redefined and self.args.ema:
            self.average(lambda step: 1 - self.args.ema)

        size = sum(parameter.numel() for parameter in model.parameters())
        log(f"model: {name or self.args.model or type(model).__name__}, {size:,} parameters")
        log(f"device: {self._ranks}, {self._chosen['threads']} threads, {self.args.workers} workers")

        self._net = model
        if self.training and self.world > 1:
            # the option also fixes the order of the sums, for an exact resume on 3 ranks; npu has run only without it
            self._net = nn.parallel.DistributedDataParallel(model, find_unused_parameters=self.device.type != "npu")
        if self.training and self.args.compile:
            return torch.compile(self._net)  # type: ignore[return-value]
        return self._net

    def average(self, rate: Callable[[int], float]) -> nn.Module:
        """Keep a moving average of the weights. After update `step` (from 0) it moves by the share `rate(step)`."""
        self._average = Average(self._model, rate)
        return self._average.model

    def optimizer(self, kind: Any, params: Iterable[Any], **options: Any) -> torch.optim.Optimizer:
        """kind(params, lr, weight_decay, **options), in its fused form where the device has one."""
        if "weight_decay" in inspect.signature(kind).parameters or self.args.weight_decay:
            options.setdefault("weight_decay", self.args.weight_decay)
        options.setdefault("lr", self.args.lr)

        fp16 = self._chosen["precision"] == "fp16"
        if fp16 and self.device.type == "npu" and kind is torch.optim.Adam:
            return require("torch_npu.optim", "--device npu").NpuFusedAdam(params, **options)

        fusable: list[Any] = [torch.optim.Adam, torch.optim.AdamW]
        if not fp16:  # fused SGD leaves its momentum uninitialised when the loss scaler skips the first step
            fusable.append(torch.optim.SGD)
        if self._chosen["fused"] and kind in fusable:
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
        lr_schedule does, stands in for --schedule. `modules`, such as a teacher, are saved and restored too.
        With `score_start`, a run from complete weights begins with an empty round, so best.pth is never worse.
        """
        args = self.args
        if not self.training:  # going on would overwrite a run that was opened only for reading
            flag = "--test" if args.test else "--predict"
            raise UserError(f"{self._script.name} has no {flag}; add it to its main")

        plan = self._plan = make_plan(args, len(dataset), self.world, drop_last, self._saved.get("batch_size"))
        scaler = grad_scaler(self.device, self._chosen["precision"] == "fp16")
        self._updater = Updater(optimizer, scaler, schedule or plan.schedule(args), args.clip)
        self._modules = (modules or {}) | ({"val_ema": self._average.model} if self._average else {})
        self._checksums = {
            "data": [len(dataset), getattr(dataset, "checksum", None)],
            "script": zlib.crc32(b"".join(map(read_bytes, self._sources()))),
        }
        if self.continues:
            self._restore()
        elif score_start and self._has_all_weights:
            self._validated = -1
        if self._validated >= plan.total_steps:
            log(f"the run in {self.dir} is finished; add --fresh to start over, or ask for a longer one")
            return

        self._begin()
        jobs = plan.jobs(len(dataset), args.seed, self.step, self.rank, self.world)
        source = self._exits.enter_context(contextlib.closing(self._loaders.read(dataset, jobs)))
        while self._validated < plan.total_steps:
            self._set_mode(training=True)
            # a run that was stopped in a validation gets an empty round, and so validates again
            yield self._batches(source, plan.next_validation(max(self.step, self._validated + 1)))
            self._validated = self.step
            self._save()
        log(f"done: weights, figures and preview.png are in {self.dir}")

    def _restore(self) -> None:
        saved = self._saved
        if saved["ours"]:
            check_same_run(saved, self._checksums, self._settings["data"], self.total_steps, self.dir)
            self.step = saved["step"]
            self._validated = saved["validated"]
            self._logbook.window = saved["window"]
            for name, module in self._modules.items():
                module.load_state_dict(saved["modules"][name])
            if self.total_steps != saved["total_steps"] and self._updater.schedule(self.step)[0] != saved["next_rate"]:
                log(f"warning: the run now has {self.total_steps} steps, which moves the learning rate")
        elif isinstance(saved.get("epoch"), int):  # an original's file: the script has put its finished epochs here
            self.step = self._validated = saved["epoch"] * self.epoch_steps
        else:
            raise UserError(f"--resume: {saved['source']} holds weights but no epoch; leave --resume out")

        if self._validated < self.total_steps:
            restored = self._updater.restore(saved)
            log(f"resuming from step {self.step}, {'with' if restored else 'without'} the optimiser's state")

    def _begin(self) -> None:
        """Say what will be done, and open the files. From here on a stop signal waits for a save."""
        args = self.args
        precision = self._chosen["precision"].replace("off", "float32")
        log(f"batch: {self.batch_size} in all, {self.batch_size / self.world:g} a process, {args.accum} micro-steps")
        log(f"optimiser: {type(self._updater.optimizer).__name__}, lr {args.lr:g}, weight decay {args.weight_decay:g}")
        log(f"schedule: {args.schedule}, {self.total_steps} steps, {self.epoch_steps} an epoch")
        log(f"precision: {precision}; seed: {args.seed}; folder: {self.dir}")
        if self.device.type == "cpu" and args.own_data and "recipe" not in args.typed and not self.continues:
            log("this recipe is made for accelerators; on a CPU, -n small trains in minutes")

        self._saved = {}  # frees their memory
        self.checkpoint = None
        self._saved_at = time.monotonic()
        self._watch.start(self._exits, defer_signals=True)
        self._ranks.start_heartbeat(self._exits)
        if self.rank == 0:
            self._folder.describe_run(args, self._chosen, self._sources())
            self._logbook.open(self.dir, self.step, self._validated, args.tensorboard, self._exits)

    def _set_mode(self, training: bool) -> None:
        for module in (self._model, *self._modules.values()):
            module.train(training)
        set_kernels(self.args, self.device, training)

    def _batches(self, source: Iterator[list[Record]], last: int) -> Iterator[Record]:
        """The micro-batches up to step `last`, with all that happens between two of them."""
        args = self.args
        self._watch.waited = 0.0
        with self._logbook.progress(self._plan, self.step), contextlib.ExitStack() as trace:
            for count in range(last - self.step):
                if args.profile and count == min(2, last - self._validated - 1):  # the first steps are all warm-up
                    trace.enter_context(profile(self.dir / "trace.json", self.device, self.rank))
                    args.profile = False

                self._updater.set_rate(self.step)
                for micro in range(args.accum):
                    with self._watch.waiting_for(f"the samples of step {self.step + 1} from {args.data or 'the data'}"):
                        batch = whole_batch(next(source))
                    self._share = batch["share"]
                    self._last_micro = micro == args.accum - 1
                    self._net.require_backward_grad_sync = self._last_micro  # what DDP's no_sync sets
                    seed_everything(args.seed, self.step, micro, self.rank)
                    yield batch

                if count == 6:
                    trace.close()
                self.step += 1
                self._after_step(last)

    def update(self, loss: Tensor, **terms: Tensor) -> bool:
        """Backward, with `terms` logged beside the loss. On a batch's last micro-step: clip, step and return True."""
        self._updater.backward(loss * (self._share * self.world))  # DDP averages over ranks
        self._logbook.add_losses(self.step, self._share, {"loss": loss} | terms)
        if self._last_micro:
            self._updater.step(self._model)
            if self._average:
                self._average.follow(self._model, self.step)
        return self._last_micro

    def _after_step(self, last: int) -> None:
        args = self.args
        self._logbook.bar.update()
        if self.step % self._plan.log_steps == 0 or self.step == last:
            lr = self._updater.optimizer.param_groups[0]["lr"]
            self._logbook.log_window(self._plan, self.step, lr, self._watch.waited)
            self._watch.waited = 0.0

        epoch, position = divmod(self.step, self.epoch_steps)
        rate_drops = args.schedule == "step" and epoch in args.lr_step
        kept = args.keep_every and epoch % args.keep_every == 0
        if position == 0 and (rate_drops or kept):
            self._save(f"epoch_{epoch}.pth")

        time_is_up = self._heed_signals()
        asked = args.save_steps and self.step % args.save_steps == 0 and self.step < last  # `rounds` saves the last
        if time_is_up or asked:
            self._save()

    def _heed_signals(self) -> bool:
        """Save and exit if any rank was told to stop; otherwise say whether a timed save is due. All ranks agree."""
        signum, due = self._ranks.largest(self._watch.signal, time.monotonic() - self._saved_at > SAVE_SECONDS)
        if signum:
            self._save()
            log(f"{signal.Signals(signum).name}: saved step {self.step}; the same command resumes")
            self._ranks.from_all(None)  # a launcher ends all ranks as soon as one has left
            sys.exit(128 + signum)
        return bool(due)

    def _save(self, name: str = "latest.pth") -> None:
        self._logbook.read_losses()  # stops the run if one is not finite
        if name == "latest.pth":
            self._saved_at = time.monotonic()
        if self.rank == 0:
            self._folder.save(name, self._as_checkpoint(self._model))

    def _as_checkpoint(self, model: nn.Module, score: float | None = None) -> Record:
        return {
            # to use the model
            "format": FORMAT,
            "task": self.args.task,
            "state_dict": finite_weights(model, self.step),
            "spec": self._spec,  # the script's own: what rebuilds the model and its preprocessing
            "settings": self._settings,  # the flags that identify the run
            "testing": self._testing,  # those of validation, which may change
            "score": score,  # in best.pth; higher is better
            # where the run stands
            "step": self.step,
            "epoch": self.step // self.epoch_steps,
            "validated": self._validated,
            "total_steps": self.total_steps,
            "batch_size": self.batch_size,  # as rounded up to the processes
            # to go on exactly
            "optimizer": self._updater.optimizer.state_dict(),
            "scaler": self._updater.scaler.state_dict(),
            "modules": {name: module.state_dict() for name, module in self._modules.items()},
            "chosen": self._chosen,  # what was picked automatically and changes the bits
            "window": self._logbook.window,  # losses that are in no row of metrics.jsonl yet
            "metrics_bytes": self._logbook.sync(),
            # to notice a change
            "checksums": self._checksums,  # of the data and the code
            "next_rate": self._updater.schedule(self.step)[0],
            "resumed_from": self._resumed_from,  # the --checkpoint of a --resume, so that the command can be repeated
        }

    # ---- evaluation

    def eval_batches(self, dataset: Any, batch_size: int = 0, seed: int = 0) -> Iterator[Record]:
        """This rank's share of `dataset`, with batch["index"]. The batches are the same at any world size."""
        size = batch_size or self.args.test_batch_size
        indices = range(len(dataset))
        jobs = [Job((seed,), list(indices[start : start + size]), 1.0) for start in indices[::size]]

        self._set_mode(training=False)
        self._watch.start(self._exits, defer_signals=False)
        self._ranks.start_heartbeat(self._exits)
        if self.world > 1 and self.training:  # each rank has gathered its own batch-norm statistics
            for buffer in nn.ModuleList([self._model, *self._modules.values()]).buffers():
                dist.broadcast(buffer, 0)

        with contextlib.closing(self._loaders.read(dataset, jobs[self.rank :: self.world])) as source:
            # every rank goes round as often as rank 0, since they agree on signals each time
            for _ in progress_bar(jobs[:: self.world], desc="evaluating", rank=self.rank):
                if self._updater:
                    self._heed_signals()
                with self._watch.waiting_for(f"samples to evaluate from {self.args.data or 'the data'}"):
                    batches = next(source, [])
                yield from batches
            next(source, None)  # lets the reader end by itself, which keeps its workers

    def gather(self, found: dict[int, Any]) -> list[Any]:
        """Each rank's {sample index: result}, merged and in order, on every rank."""
        merged = collections.ChainMap(*self._ranks.from_all(found))
        return [merged[index] for index in sorted(merged)]

    def report(self, results: dict[str, Record], metric: str, lower: bool = False, best: Any = None) -> None:
        """Log a validation, {set: figures}, and keep best.pth by the first set's `metric`; at the end, write test.json.

        With --ema it takes the better of `models`. With `best`, a set's name and a module, it follows those instead.
        """
        for name, figures in results.items():
            log(f"step {self.step} {name}: {as_text(figures)}")
            self._logbook.write_row(self._plan, self.step, name, figures)

        first = next(iter(results))
        candidates = dict([best]) if best else {first + ending: model for ending, model in self.models.items()}
        if not candidates.keys() <= results.keys():
            raise UserError(f"--ema: {self._script.name} must score each of run.models, as {' and '.join(candidates)}")

        scores = {name: as_score(results[name][metric], lower) for name in candidates}
        name = max(scores, key=scores.__getitem__)
        module, score = candidates[name], scores[name]
        if self.rank == 0 and self._folder.is_best(score):
            if not self._folder.has_latest:  # best.pth alone could not be resumed
                self._folder.save("latest.pth", self._as_checkpoint(self._model))
            self._folder.save("best.pth", self._as_checkpoint(module, score))

        if self.step == self.total_steps:
            self.write_test(results, show=False)

    def write_test(self, results: dict[str, Record], show: bool = True) -> None:
        weights = self.checkpoint["source"] if self.checkpoint else "latest.pth"
        if Path(weights).parent == self.dir:
            weights = Path(weights).name

        results = {name: {"samples": None, "weights": weights} | figures for name, figures in results.items()}
        for name, figures in results.items():
            log(f"test {name}: {as_text(figures)}", show)
        if self.rank == 0:
            write_json(self.dir / "test.json", results)

    def preview(self, tiles: Sequence[tuple[np.ndarray, str]], columns: int = 4, width: int = 256) -> None:
        """Write preview.png: BGR pictures in a grid, each above its caption."""
        if self.rank == 0 and tiles:
            write_image(self.dir / "preview.png", contact_sheet(tiles, columns, width))

    # ---- prediction

    def predictions(self) -> Predictions:
        """`with run.predictions() as out`: the frames of --predict, and a store for their results."""
        self._watch.start(self._exits, defer_signals=False)
        self._ranks.start_heartbeat(self._exits)
        flags = settings_of(self.args, "data", "model", "testing", "prediction") | {"amp": self.args.amp}
        return Predictions(self.dir, self.args.predict, weights_checksum(self.checkpoint), flags, self._ranks)

    def write_predictions(self, found: list[Record]) -> None:
        """predictions.json in one go, for a script whose predictions are quick."""
        if self.rank == 0:
            write_json(self.dir / "predictions.json", found)
        log(f"{len(found)} predictions are in {self.dir / 'predictions.json'}")


# ---------------------------------------------------------------- its parts: steps, updates and logging


class Job(NamedTuple):
    """What a loader worker reads in one go."""

    position: tuple[int, ...]  # seeds each sample, with its index
    indices: list[int]
    share: float  # of the whole batch


@dataclasses.dataclass(frozen=True)
class Plan:
    """The steps of a run, and which samples each one takes."""

    batch_size: int = 1
    parts: int = 1  # of a batch: processes x micro-steps
    epoch_steps: int = 1
    total_steps: int = 1
    eval_steps: int = 1

    @property
    def log_steps(self) -> int:
        return max(1, min(50, self.total_steps // 50))

    def next_validation(self, step: int) -> int:
        """The first at `step` or later."""
        return min(self.total_steps, math.ceil(step / self.eval_steps) * self.eval_steps)

    def schedule(self, args: Args) -> Callable[[int], tuple[float, float | None]]:
        drops = [epoch * self.epoch_steps for epoch in args.lr_step]
        return lambda step: lr_schedule(args.schedule, step, self.total_steps, args.warmup, drops)

    def jobs(self, count: int, seed: int, first_step: int, rank: int = 0, world: int = 1) -> Iterator[Job]:
        """This rank's micro-batches out of `count` samples, from `first_step` to the end."""
        for step in range(first_step, self.total_steps):
            epoch, position = divmod(step, self.epoch_steps)
            if position == 0 or step == first_step:
                order = np.random.default_rng([seed, epoch]).permutation(count)

            batch = order[position * self.batch_size : (position + 1) * self.batch_size]
            for part in np.array_split(batch, self.parts)[rank::world]:
                indices = part if len(part) else batch[:1]  # a rank without samples still has to step, with no weight
                yield Job((seed, epoch), indices.tolist(), len(part) / len(batch))


def make_plan(args: Args, count: int, world: int, drop_last: bool, saved_batch_size: int | None) -> Plan:
    # micro-steps that nobody typed may differ in size, so that they never change the batch
    unit = world * args.accum if "accum" in args.typed else world
    batch_size = saved_batch_size or math.ceil(args.batch_size / unit) * unit
    if args.batch_size % unit and "batch_size" in args.typed:
        raise UserError(f"--batch_size {args.batch_size} is split over {unit} processes x --accum; give a multiple")
    if args.batch_size % unit and not saved_batch_size:
        log(f"warning: batch {args.batch_size} is rounded up to {batch_size}, for {unit} processes x --accum")

    epoch_steps = max(1, count // batch_size if drop_last else math.ceil(count / batch_size))
    total_steps = args.total_iter or args.epochs * epoch_steps
    eval_steps = args.eval_steps or args.eval_every * epoch_steps or total_steps
    return Plan(batch_size, world * args.accum, epoch_steps, total_steps, eval_steps)


class Updater:
    """An optimiser with its schedule, loss scaler and gradient clipping."""

    def __init__(self, optimizer: torch.optim.Optimizer, scaler: Any, schedule: Any, clip: float) -> None:
        self.optimizer = optimizer
        self.scaler = scaler
        self.schedule = schedule
        self.clip = clip
        self.peaks = [group["lr"] for group in optimizer.param_groups]

    def set_rate(self, step: int) -> None:
        factor, momentum = self.schedule(step)
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
            group["lr"] = peak * factor
            if momentum and "betas" in group:
                group["betas"] = (momentum, group["betas"][1])
            elif momentum and "momentum" in group:
                group["momentum"] = momentum

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def step(self, model: nn.Module) -> None:
        if self.clip:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), self.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad(set_to_none=not self.is_npu_fused())  # that one keeps views of the gradients

    def is_npu_fused(self) -> bool:
        return type(self.optimizer).__name__ == "NpuFusedAdam"

    def restore(self, saved: Record) -> bool:
        """Take over a checkpoint's state, if it fits. The settings, such as lr and `fused`, stay this run's."""
        if saved["ours"]:
            self.scaler.load_state_dict(self.scaler.state_dict() | saved["scaler"])
            state = saved["optimizer"]["state"]
        else:
            state = self.fitting_state(saved.get("optimizer") or {})
        if state is None:
            return False
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})

        # A checkpoint's tensors are contiguous, but fused kernels need each moment in its parameter's layout.
        for parameter, moments in self.optimizer.state.items():
            for name, value in moments.items():
                if name == "step" and self.is_npu_fused():
                    moments[name] = int(value)
                elif name != "step" and torch.is_tensor(value) and value.shape == parameter.shape:
                    moments[name] = torch.empty_like(parameter).copy_(value)
        return True

    def fitting_state(self, saved: Record) -> dict[int, Record] | None:
        """An original's SGD or Adam state, which is stored by position, if its shapes are our parameters'."""
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        states = [saved["state"].get(i) for group in saved.get("param_groups", []) for i in group["params"]]
        if len(states) != len(parameters):
            return None

        moment = "momentum_buffer" if "momentum" in self.optimizer.defaults else "exp_avg"
        for parameter, state in zip(parameters, states, strict=True):
            if state and getattr(state.get(moment), "shape", None) != parameter.shape:
                return None
        return {position: state for position, state in enumerate(states) if state}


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
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    direction = self.direction(parameter.grad, self.state[parameter], group["momentum"], group["eps"])
                    parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])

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


class Average:
    """A moving average of a model's weights and buffers."""

    def __init__(self, model: nn.Module, rate: Callable[[int], float]) -> None:
        self.model = copy.deepcopy(model).requires_grad_(False)
        self.rate = rate

    @torch.no_grad()
    def follow(self, model: nn.Module, step: int) -> None:
        rate = self.rate(step)
        if not rate:
            return
        for average, value in zip(self.model.state_dict().values(), model.state_dict().values(), strict=True):
            if rate < 1 and value.is_floating_point():
                average.lerp_(value, rate)
            else:
                average.copy_(value)


def as_score(value: float | None, lower: bool) -> float:
    """A metric in the form in which higher is better. An undefined one is the worst."""
    if value is None or math.isnan(value):
        return -math.inf
    return float(-value if lower else value)


class Logbook:
    """The losses of a run on their way to the progress bar, train.log, metrics.jsonl and TensorBoard."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.unread: list[tuple[int, float, list[str], Tensor]] = []  # step, share, names, values still on the device
        self.window: list[tuple[float, Record]] = []  # shares and losses since the last row
        self.file: Any = None  # metrics.jsonl, on rank 0
        self.board: Any = None
        self.bar = tqdm(disable=True)
        self.mark = (0, time.perf_counter())  # step and time of the last row

    def open(self, folder: Path, step: int, validated: int, tensorboard: bool, exits: contextlib.ExitStack) -> None:
        if tensorboard:
            writer = require("torch.utils.tensorboard", "--tensorboard", "tensorboard").SummaryWriter
            self.board = exits.enter_context(writer(folder / "tensorboard", purge_step=step + 1))
        exits.enter_context(log_to(folder / "train.log"))

        # Rows after the checkpoint come again. So do those of a validation that it did not see to the end.
        path = folder / "metrics.jsonl"
        kept = []
        for _, row in read_json_lines(path):
            if row["step"] <= (step if row["split"] == "train" else validated):
                kept.append(json.dumps(row) + "\n")
        write_file(path, "".join(kept).encode())
        self.file = exits.enter_context(path.open("ab", buffering=0))

    def progress(self, plan: Plan, step: int) -> tqdm:
        layout = "{l_bar}{bar}| {n}/{total} steps, {remaining} left{postfix}"
        self.bar = progress_bar(None, self.ranks.rank, initial=step, total=plan.total_steps, bar_format=layout)
        self.mark = (step, time.perf_counter())
        return self.bar

    def add_losses(self, step: int, share: float, losses: dict[str, Tensor]) -> None:
        values = torch.stack([value.detach().float() for value in losses.values()])
        self.unread.append((step, share, list(losses), values))

    def read_losses(self) -> None:
        """The one place where training waits for the device."""
        mine = [(step, share, names, values.tolist()) for step, share, names, values in self.unread]
        self.unread = []
        for step, share, names, values in sorted(itertools.chain(*self.ranks.from_all(mine))):
            if not math.isfinite(values[0]):
                raise UserError(f"the loss is {values[0]} at step {step + 1}, so {NOT_FINITE}")
            self.window.append((share, dict(zip(names, values, strict=True))))

    def log_window(self, plan: Plan, step: int, lr: float, waited: float) -> None:
        """Write the mean losses since the last row, and the seconds that were `waited` for data."""
        self.read_losses()
        total = sum(share for share, _ in self.window)
        names = self.window[0][1]
        figures = {name: sum(share * row.get(name, 0) for share, row in self.window) / total for name in names}
        figures["lr"] = lr

        steps = step - self.mark[0]
        seconds = time.perf_counter() - self.mark[1]
        speed = steps * plan.batch_size / seconds
        data_wait = 100 * waited / seconds
        self.write_row(plan, step, "train", figures | {"samples_per_s": speed, "data_wait": data_wait})

        status = f"{speed:.1f} samples/s  {data_wait:.0f}% data wait"
        left = tqdm.format_interval((plan.total_steps - step) * seconds / steps)
        self.bar.set_postfix_str(f"loss {figures['loss']:.4g}  {status}")
        log(f"step {step}/{plan.total_steps}  {as_text(figures)}  {status}  {left} left", show=bool(self.bar.disable))

        self.window = []
        self.mark = (step, time.perf_counter())

    def write_row(self, plan: Plan, step: int, split: str, figures: Record) -> None:
        if self.file:
            row = {"step": step, "epoch": math.ceil(step / plan.epoch_steps), "split": split} | figures
            self.file.write(json.dumps(row).encode() + b"\n")
        for name, value in figures.items():
            if self.board and value is not None:
                self.board.add_scalar(f"{split}/{name}", value, step)

    def sync(self) -> int:
        """Put the rows on the disk, ahead of the checkpoint that counts on them. Returns their size."""
        os.fsync(self.file.fileno())
        return self.file.tell()


def progress_bar(items: Any, rank: int = 0, **options: Any) -> tqdm:
    """Shown on rank 0, if that writes to a terminal."""
    return tqdm(items, leave=False, disable=True if rank else None, **options)


@contextlib.contextmanager
def profile(path: Path, device: torch.device, rank: int) -> Iterator[None]:
    with torch.profiler.profile() as profiler:
        yield
    if rank == 0:
        profiler.export_chrome_trace(str(path))
        key = "self_cpu_time_total" if device.type == "cpu" else "self_device_time_total"
        log(profiler.key_averages().table(sort_by=key, row_limit=12) + f"the trace is in {path}")


class Watch:
    """Notes stop signals for the loop. Its thread speaks up, and can end the process, while the loop is stuck."""

    def __init__(self) -> None:
        self.signal = 0
        self.started = False
        self.wait: tuple[str, float] | None = None  # for what, and since when
        self.waited = 0.0  # seconds, since its reader last set it to 0

    @contextlib.contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        began = time.monotonic()
        self.wait = (what, began)
        yield
        self.wait = None
        self.waited += time.monotonic() - began

    def start(self, exits: contextlib.ExitStack, defer_signals: bool) -> None:
        if self.started or threading.current_thread() is not threading.main_thread():
            return
        self.started = True
        if defer_signals:
            exits.enter_context(handling_stop_signals(lambda signum, _: setattr(self, "signal", signum)))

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
                try:
                    received = reader.recv(1)
                except TimeoutError:
                    reported = self.report_stall(first_signal_at, reported)
                    continue
                if not received:
                    return
                if received[0] not in STOP_SIGNALS:
                    continue
                # one signal often comes twice in a moment: directly, and passed on by the launcher
                if time.monotonic() - first_signal_at > 1:
                    warn("error: stopped by a second signal; the same command goes on from the last save")
                    os._exit(128 + received[0])
                first_signal_at = min(first_signal_at, time.monotonic())

    def report_stall(self, first_signal_at: float, reported: Any) -> Any:
        """Say once for each long wait what it is for, and once more after a signal. Returns what was last reported."""
        wait = self.wait
        if wait is None:
            return reported
        what, began = wait
        seconds = time.monotonic() - began
        signalled = first_signal_at < math.inf
        if (wait, signalled) == reported or seconds < (1 if signalled else STALL_SECONDS):
            return reported

        advice = "a second signal ends the run at once" if signalled else "check the disk or mount that holds them"
        warn(f"warning: waiting for {what} since {seconds:.0f} s; {advice}")
        return wait, signalled


@contextlib.contextmanager
def handling_stop_signals(handler: Callable[[int, Any], Any]) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # no other may set handlers
            for signum in STOP_SIGNALS:
                restore.callback(signal.signal, signum, signal.signal(signum, handler))
        yield


# ---------------------------------------------------------------- the run folder


class Folder:
    """The files of a run. Only rank 0 touches them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.has_latest = False  # a whole one
        self.best_score: float | None = None

    def read_to_test(self, source: str | None) -> Record:
        best = self.path / "best.pth"
        if not source and not best.exists():
            raise UserError(f"{best} does not exist: give --checkpoint, or the run's --work_dir")
        return read_checkpoint(source or best)

    def open_to_train(self, args: Args, exits: contextlib.ExitStack) -> tuple[Record | None, Record]:
        """Lock the folder. Returns the weights to start from, if any, and the saved run to continue, or {}."""
        read_given = functools.cache(lambda: read_checkpoint(args.checkpoint) if args.checkpoint else None)
        restarts = [int(os.environ.get(f"{launcher}_RESTART_COUNT", 0)) for launcher in ("TORCHELASTIC", "SLURM")]
        if args.fresh and not any(restarts) and self.holds_results():
            read_given()  # it may lie in the folder
            self.move_aside()
        exits.enter_context(locked(self.path / ".lock"))

        own = self.read_own()
        if own:
            names_another = args.resume and args.checkpoint not in (None, own["resumed_from"])
            if not names_another:
                return own, own
            if not self.holds(args.checkpoint):
                raise UserError(f"{self.path} already holds a run; add --fresh, or choose another --work_dir")

        given = read_given()
        if not args.resume:
            return given, {}
        if not given:
            raise UserError(f"--resume: {self.path} has no latest.pth; give --checkpoint or the run's --work_dir")
        given["resumed_from"] = args.checkpoint
        return given, given

    def holds(self, source: str) -> bool:
        return Path(source).resolve().parent == self.path.resolve()

    def checkpoints(self) -> list[Path]:
        """Ours or an original's."""
        return [path for pattern in ("*.pth", "*.pyth", "checkpoints/*.pyth") for path in self.path.glob(pattern)]

    def holds_results(self) -> bool:
        return bool(self.checkpoints() or read_run_config(self.path) or is_our_test(self.path / "test.json"))

    def move_aside(self) -> None:
        folder = self.path.resolve()
        if Path.cwd().is_relative_to(folder):
            raise UserError(f"--fresh would move {folder}, which holds the current folder; use another --work_dir")
        with locked(folder / ".lock"):
            pass  # only a run that is still going holds it
        log(f"moved the old run to {folder.rename(unused_name(folder))}")

    def read_own(self) -> Record:
        """The folder's newest whole checkpoint; empty if it has none."""
        found = {}
        for name in ("latest", "previous", "best"):
            path = self.path / f"{name}.pth"
            try:
                if path.exists():
                    found[name] = read_checkpoint(path)
            except UserError:
                log(f"warning: {path} is damaged, and is ignored")

        newest = found.get("latest") or found.get("previous") or {}
        if not newest.get("ours") and self.checkpoints():
            fix = "add --fresh to move it aside, or continue it with --resume --checkpoint FILE and another --work_dir"
            raise UserError(f"{self.checkpoints()[0]} is no run of ours that can go on; {fix}")
        if newest and "latest" not in found:
            log(f"falling back to {newest['source']}")

        self.has_latest = "latest" in found
        self.best_score = found.get("best", {}).get("score")
        return newest

    def refuse_foreign_files(self, sources: list[Path]) -> None:
        """--work_dir may name a folder of the user's own, whose files have names that we write."""
        if self.checkpoints() or read_run_config(self.path):
            return
        clashes = [self.path / "config.json", self.path / "metrics.jsonl"]
        if not is_our_test(self.path / "test.json"):
            clashes += [self.path / "test.json", self.path / "preview.png"]
        for source in sources:
            target = self.path / source.name
            if target.exists() and read_bytes(target) != read_bytes(source):
                clashes.append(target)

        for path in clashes:
            if path.exists():
                raise UserError(f"{path} is not of a run of ours, and would be overwritten; choose another --work_dir")

    def describe_run(self, args: Args, chosen: Record, sources: list[Path]) -> None:
        """Write config.json, and a copy of the code."""
        try:
            git = ["git", "-C", str(sources[-1].parent), "rev-parse", "HEAD"]
            commit = subprocess.check_output(git, text=True, stderr=subprocess.DEVNULL).strip()
        except (OSError, subprocess.CalledProcessError):
            commit = None

        versions = {"python": sys.version.split()[0]} | {m.__name__: m.__version__ for m in (torch, np, cv2)}
        about = dict(command=sys.argv, typed=sorted(args.typed), chosen=chosen, git_commit=commit, versions=versions)
        write_json(self.path / "config.json", {name: getattr(args, name) for name in args.group_of} | about)
        for source in sources:
            write_file(self.path / source.name, read_bytes(source))

    def is_best(self, score: float) -> bool:
        return self.best_score is None or score > self.best_score

    def save(self, name: str, checkpoint: Record) -> None:
        # a damaged latest.pth must not replace previous.pth
        previous = self.path / "previous.pth" if name == "latest.pth" and self.has_latest else None
        write_file(self.path / name, encode_checkpoint(checkpoint), previous)
        if name == "latest.pth":
            self.has_latest = True
        elif name == "best.pth":
            self.best_score = checkpoint["score"]

    def make_room_for_test(self, args: Args, checkpoint: Record | None, exits: contextlib.ExitStack) -> Path:
        """Where a test writes. A run's own test.json stays; in any other folder, an earlier test is moved aside."""
        folder = self.path
        data = {name: resolved(value) for name, value in settings_of(args, "data").items() if value}
        origin = short_hash([weights_checksum(checkpoint) or settings_of(args, "testing"), data])

        config = read_run_config(folder)
        if config:
            named = [name for name in data if name in args.explicit]
            same_data = all(data[name] == resolved(config.get(name)) for name in named)
            if same_data and checkpoint and self.holds(checkpoint["source"]):
                return folder
            folder = folder / f"test_{stem(os.path.abspath(args.data or 'own'))}_{origin}"
            log(f"other data or weights than this run's, so the results go to {folder}")

        if (folder / "test.json").exists() and not is_our_test(folder / "test.json"):
            raise UserError(f"{folder / 'test.json'} is not ours, and would be overwritten; choose another --work_dir")
        exits.enter_context(locked(folder / ".test.lock"))
        if (folder / "test.json").exists():
            claim_results(folder, "test", origin, ["test.json", "preview.png", "results.json", "*scores*.pkl"])
        else:
            claim_results(folder, "test", origin, [])
        return folder


def find_folder(args: Args) -> Path:
    if "work_dir" in args.typed or (args.work_dir and not {"name", "save_path"} & args.typed):  # a config names one too
        return Path(args.work_dir)
    if args.name:
        return Path(args.save_path, args.name)

    weights = Path(args.checkpoint or "")
    if args.resume and args.checkpoint and (weights.parent / "metrics.jsonl").exists():
        return weights.parent

    data = Path(os.path.abspath(args.data)).stem if args.data else None
    seed = f"seed{args.seed}" if "seed" in args.typed else None
    model = args.model and args.model.replace(":", "_")  # timm:NAME; Windows has no colon in a folder's name
    folder = Path(args.save_path, join_words(args.task, model, args.recipe or Path(args.config).stem, data, seed))
    if not args.checkpoint or not (args.test or args.predict) or {"recipe", "config"} & args.typed:
        return folder_for_settings(folder, args)
    if weights.parent.resolve() == folder.resolve():
        return folder

    # The default recipe says nothing of these weights, so they name the folder. Every run has a best.pth.
    run = weights.resolve().parent.name if re.fullmatch(r"best|latest|previous|epoch_\d+", weights.stem) else None
    return folder.with_name(join_words(args.task, run, weights.stem, data))


def folder_for_settings(usual: Path, args: Args) -> Path:
    """The first run takes the usual folder. One with other settings gets them added to the name, as _lr0.1."""
    typed = {
        name: value for name, value in settings_of(args, "data", "model", "training").items() if name in args.typed
    }
    named = sorted(typed.keys() - {"data", "model", "recipe", "seed"})
    words = [re.sub(r"[^\w.-]+", "-", f"{name}{typed[name]}").strip("-") for name in named]
    label = join_words(*words) or "default"
    if len(label) > 60:
        label = f"{label[:50]}_{short_hash(label)}"

    own = usual.with_name(f"{usual.name}_{label}")
    if own.exists():
        return own
    if args.test or args.predict or args.resume or args.fresh:
        return usual

    config = read_run_config(usual)
    is_taken = differs(config, typed, args.group_of) if config else usual.exists() and is_locked(usual / ".lock")
    if is_taken:
        log(f"{usual} holds a run with other settings, so this one goes to {own}")
    return own if is_taken else usual


def differs(config: Record, typed: Record, group_of: dict[str, str]) -> bool:
    """Whether `typed` asks for another run than the one in config.json. Moved data and more steps continue it."""
    lengths = {"epochs", "total_iter"}
    theirs = {name for name in config.get("typed", ()) if group_of.get(name) in ("data", "model", "training")}
    if theirs - typed.keys() - lengths - {"recipe"}:
        return True
    if any(typed[name] < (config[name] or 0) for name in lengths & typed.keys()):
        return True
    return any(typed[name] != config.get(name) for name in typed.keys() - lengths - {"data"})


def join_words(*words: str | None) -> str:
    return "_".join(word for word in words if word)


def unused_name(path: Path) -> Path:
    names = (Path(f"{path}.old{count}") for count in itertools.count(1))
    return next(name for name in names if not name.exists())


def resolved(value: Any) -> Any:
    """A setting in a form that is equal however its path was typed."""
    return os.path.realpath(value) if isinstance(value, str) and os.path.exists(value) else value


def short_hash(value: Any) -> str:
    return f"{zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"


def read_run_config(folder: Path) -> Record:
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


def claim_results(folder: Path, kind: str, origin: str, patterns: Sequence[str]) -> None:
    """Note whose results the folder holds. The files of any other origin go into KIND.oldN."""
    note = folder / f".{kind}_of"
    if note.exists() and read_text(note) == origin:
        return

    earlier = [path for pattern in patterns for path in folder.glob(pattern)]
    if earlier:
        aside = unused_name(folder / kind)
        aside.mkdir()
        for path in earlier:
            path.rename(aside / path.name)
        log(f"moved the results of other weights or inputs to {aside}")
    write_file(note, origin.encode())


@contextlib.contextmanager
def locked(path: Path, seconds: float | None = None) -> Iterator[None]:
    """The system frees the lock of a process that dies."""
    import filelock  # comes with torch

    folder = path.parent
    folder.mkdir(parents=True, exist_ok=True)
    path.touch()  # fails at once, and by name, where we may not write
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=LOCK_SECONDS if seconds is None else seconds)
    except filelock.Timeout:
        fix = "stop that, or choose another --work_dir"
        raise UserError(f"{folder} is in use by a run that is still going; {fix}") from None
    except (OSError, NotImplementedError) as error:
        log(f"warning: {folder} cannot be locked ({error}); do not start two runs in it")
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


# ---- a saved run decides


def settings_of(args: Args, *groups: str) -> Record:
    """The values of these groups of flags, as they come back from a file."""
    names = [name for name, group in args.group_of.items() if group in groups and name not in ("test", "predict")]
    return json.loads(json.dumps({name: getattr(args, name) for name in names}))


def check_origin(checkpoint: Record, task: str) -> None:
    source = checkpoint["source"]
    if checkpoint["task"] != task:
        raise UserError(f"{source} is a checkpoint of train_{checkpoint['task']}.py; use that script")
    if checkpoint["format"] > FORMAT:
        raise UserError(f"{source} has format {checkpoint['format']}, and this release reads {FORMAT}; update it")


def refuse_other_settings(args: Args, saved: Record, folder: Path) -> None:
    """What was typed, or stands in a config, must agree with the run that continues."""
    may_differ = {"epochs", "total_iter", "data"}  # check_same_run judges those
    if args.resume:
        may_differ.add("checkpoint")

    for name, value in settings_of(args, "data", "model", "training").items():
        given = args.explicit if name in saved["settings"] else args.typed
        held = saved["settings"].get(name, args.older.get(name))
        if name in given - may_differ and value != json.loads(json.dumps(held)):
            fix = "add --fresh to start over, or choose another --work_dir"
            raise UserError(f"{folder} holds a run with --{name} {held!s:.60}, not {value!s:.60}; {fix}")


def stored_settings(args: Args, checkpoint: Record, continues: bool) -> Record:
    """The values that `args` takes from a checkpoint of ours: all but those that the command gives."""
    settings = checkpoint["settings"]
    current = settings_of(args, "data", "model", "training", "testing")
    stored = {name: args.older[name] for name in current if name in args.older} | stored_testing(args, checkpoint)
    stored |= settings

    given = set(args.explicit)
    if continues:
        given -= {name for name in current if name not in settings and args.group_of[name] != "testing"}
        given -= {"checkpoint"}  # stays the run's first weights, whichever file it is resumed from
    elif args.own_data:  # nothing of the run's data applies to other data
        given |= set(settings_of(args, "data"))
    taken = {name: value for name, value in stored.items() if name not in given}

    if continues and not args.resume:
        changed = {name: taken[name] for name in settings if name in taken and taken[name] != current.get(name)}
        changed.pop("seed", None)
        if changed:
            log(f"this run keeps its own settings: {as_text(changed):.300}; --fresh starts over with today's")
    return taken


def stored_choices(saved: Record) -> Record:
    """What a saved run of ours chose automatically. Where its checkpoint lacks --accum, config.json has it."""
    if not saved.get("ours"):
        return {}
    return {"accum": read_run_config(Path(saved["source"]).parent).get("accum", 1)} | saved["chosen"]


def stored_testing(args: Args, checkpoint: Record) -> Record:
    """Validation's settings. Where a checkpoint lacks them, the config.json beside it or its recipe has them."""
    known = checkpoint.get("testing") or read_run_config(Path(checkpoint["source"]).parent)
    if not known:
        known = args.recipes.get(checkpoint["settings"]["recipe"], {})
    return {name: known[name] for name in settings_of(args, "testing") if name in known}


def check_same_run(saved: Record, checksums: Record, data: str | None, total_steps: int, folder: Path) -> None:
    """Refuse other data and a shorter run. Data that has only moved is the same; changed in place, it may go on."""
    fix = "add --fresh, or choose another --work_dir"
    old_count, old_checksum = saved["checksums"]["data"]
    count, checksum = checksums["data"]
    comparable = type(old_checksum) is type(checksum)  # data_checksum gives text; older runs hold a number
    same_data = count == old_count and (checksum == old_checksum or not comparable)
    old_data = saved["settings"]["data"]
    moved = resolved(old_data) != resolved(data)

    if moved and not same_data:
        raise UserError(f"{folder} holds a run of --data {old_data}, and {data} has other samples; {fix}")
    if same_data and total_steps < saved["total_steps"]:
        raise UserError(f"{folder} holds a run of {saved['total_steps']} steps, not {total_steps}; {fix}")

    if not same_data:
        log("warning: the data has changed since this run was saved")
    elif moved and not comparable:
        log(f"warning: {data} has as many samples as {old_data}, and this run stored no more to compare")
    if saved["checksums"]["script"] != checksums["script"]:
        log("warning: the script has changed since this run was saved")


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


# ---- the results of --predict


class Frame(NamedTuple):
    index: int  # type: ignore[assignment]
    name: str  # frame 7 of a video is video.mp4#7
    source: str  # the video, or the picture's folder; "" for pictures that were named one by one
    image: np.ndarray  # (H, W, 3) uint8 BGR
    scale: float = 1.0  # by which --max_side has shrunk it
    size: tuple[int, ...] = ()  # its height and width before that


def in_threads(function: Callable[[Any], Any], items: Iterable[Any], threads: int) -> Iterator[Any]:
    """map(function, items), working on `threads` items ahead. torch and OpenCV free the GIL while they compute."""
    pending: collections.deque[Any] = collections.deque()
    pool = concurrent.futures.ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class Predictions:
    """Each result is appended to a file as it comes, so the same command goes on after a kill."""

    def __init__(self, folder: Path, inputs: Sequence[str], weights: int, flags: Record, ranks: Ranks) -> None:
        self.folder = folder
        self.dir = folder / "predictions"  # for pictures and the like
        self.inputs = inputs
        self.origin = [weights, flags]
        self.stride = flags.get("stride", 1)
        self.max_side = flags.get("max_side")
        self.ranks = ranks
        self.done: set[int] = set()
        self.errors: list[str] = []
        self.file: Any = None
        self.exits = contextlib.ExitStack()

    def __enter__(self) -> Predictions:
        with contextlib.ExitStack() as self.exits:
            self.done = self.ranks.from_rank_0(self.claim)
            path = self.folder / f"predictions.rank{self.ranks.rank}.jsonl"
            self.file = self.exits.enter_context(path.open("ab", buffering=0))
            self.file.write(b"\n")  # ends a line that a kill has cut
            self.exits.enter_context(handling_stop_signals(lambda signum, _: sys.exit(128 + signum)))
            self.exits = self.exits.pop_all()
        return self

    def claim(self) -> set[int]:
        """Check the inputs, and make room. Returns the indices that this command has done before."""
        stamps = []
        for name in self.inputs:
            os.stat(name)  # a typo stops here, before any work
            for path in self.pictures_in(name) if os.path.isdir(name) else [name]:
                with contextlib.suppress(OSError):  # a dangling link is reported when its turn comes
                    stamps.append((os.path.abspath(path), os.path.getsize(path), os.path.getmtime(path)))

        self.exits.enter_context(locked(self.folder / ".predictions.lock"))
        patterns = ["predictions", "predictions.json", "predictions.rank*.jsonl"]
        claim_results(self.folder, "predictions", short_hash([self.origin, stamps or self.inputs]), patterns)
        done = set(self.stored())
        if done:
            log(f"going on after {len(done)} inputs that are done")
        return done

    def pictures_in(self, folder: str) -> list[str]:
        """Less our own results, where they land inside this input folder."""
        ours = os.path.abspath(self.dir)
        if os.path.abspath(folder).startswith(ours):
            return list(list_images(Path(folder)))
        return [path for path in list_images(Path(folder)) if not os.path.abspath(path).startswith(ours)]

    def stored(self) -> dict[int, tuple[Path, int]]:
        """For each index that is done, the file and the offset of its line."""
        places: dict[int, tuple[Path, int]] = {}
        for path in self.folder.glob("predictions.rank*.jsonl"):
            places |= {line["index"]: (path, offset) for offset, line in read_json_lines(path)}
        return places

    def wants(self, index: int) -> bool:
        """Whether this input is this rank's, and not yet done."""
        return index % self.ranks.world == self.ranks.rank and index not in self.done

    def add(self, index: int, rows: list[Record], shown: tuple[Frame, Path] | None = None) -> None:
        """Store an input's results. `shown` is its frame and a picture in `dir`; a video's are joined at the end."""
        line: Record = {"index": index, "rows": rows}
        if shown and os.path.isfile(shown[0].source):
            line["shown"] = [os.path.abspath(shown[0].source), shown[1].name]
        self.file.write(json.dumps(line).encode() + b"\n")

    def skip(self, error: Exception) -> None:
        """Name an input that cannot be read. The others go on, and the exit status tells."""
        self.errors.append(explain(error) or str(error))
        warn(f"warning: {self.errors[-1]}")

    def frames(self, every: bool = False) -> Iterator[Frame]:
        """The pictures and video frames that this rank has yet to do; or `every` one."""
        sources = []
        for name in self.inputs:
            in_folder = os.path.isdir(name)
            paths = self.pictures_in(name) if in_folder else [name]
            if not paths:
                raise UserError(f"{name}: no images in this folder; name the folder that holds them")
            sources += [(path, in_folder) for path in paths]

        for found in in_threads(self.decode, self.locate(sources, every), READERS):
            if isinstance(found, Frame):
                yield found
            else:
                self.skip(found)

    def locate(self, sources: list[tuple[str, bool]], every: bool) -> Iterator[tuple[int, str, str, Any]]:
        """Each frame's index, name, source and image. A picture's image is None: any thread can decode that."""
        numbers = itertools.count()
        for path, in_folder in progress_bar(sources, self.ranks.rank, desc="predicting"):
            if path.lower().endswith(IMAGE_TYPES):
                index = next(numbers)
                if every or self.wants(index):
                    yield index, path, os.path.dirname(path) if in_folder else "", None
                continue
            try:
                for position, image in itertools.islice(enumerate(read_video(path)), 0, None, self.stride):
                    index = next(numbers)
                    if every or self.wants(index):
                        yield index, f"{path}#{position}", path, image
            except (UserError, OSError) as error:
                self.skip(error)

    def decode(self, place: tuple[int, str, str, Any]) -> Frame | Exception:
        index, name, source, image = place
        try:
            return self.frame(index, name, source, read_image(name) if image is None else image)
        except (UserError, OSError) as error:
            return error

    def frame(self, index: int, name: str, source: str, image: np.ndarray) -> Frame:
        size = image.shape[:2]
        scale = min(1.0, (self.max_side or math.inf) / max(size))
        if scale < 1:
            height, width = (max(1, round(side * scale)) for side in size)
            image = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
        return Frame(index, name, source, image, scale, size)

    @staticmethod
    def batches(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
        remaining = iter(items)
        while batch := list(itertools.islice(remaining, size)):
            yield batch

    def answers(self, model: Callable[[Any], Any], batches: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
        """(batch, model(batch)) in order. The model runs in a thread, so the caller reads and writes beside it.

        A CPU takes two batches at once, with half its threads each, which is faster than sharing every operator.
        """
        remaining = iter(batches)
        first = list(itertools.islice(remaining, 2))
        device = self.ranks.device
        threads = torch.get_num_threads()
        lanes = min(threads, len(first)) if first and device.type == "cpu" else 1

        def answer(batch: Any) -> tuple[Any, Any]:
            if device.type in ("cuda", "npu"):  # each thread has its own current device
                torch.get_device_module(device.type).set_device(device)
            return batch, model(batch)

        torch.set_num_threads(threads // lanes)
        self.exits.callback(torch.set_num_threads, threads)
        return in_threads(answer, itertools.chain(first, remaining), lanes)

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        path = self.folder / "predictions.json"
        with self.exits:
            self.file.close()
            if not error:
                self.errors = list(dict.fromkeys(itertools.chain(*self.ranks.from_all(self.errors))))
            if self.ranks.rank == 0:
                self.merge(path, finished=not error)
        if self.errors and not error:
            count = f"{len(self.errors)} inputs could not be read" if len(self.errors) > 1 else "it was skipped"
            if self.ranks.rank == 0:
                warn(f"error: {self.errors[0]} ({count}; the other results are in {path})")
            self.ranks.from_all(None)  # a launcher ends rank 0 as soon as another has left
            sys.exit(2)

    def merge(self, path: Path, finished: bool) -> None:
        places = self.stored()
        videos = collections.defaultdict(list)  # each one's pictures

        def rows() -> Iterator[Record]:
            for index in sorted(places):
                source, offset = places[index]
                with source.open("rb") as file:
                    file.seek(offset)
                    line = json.loads(file.readline())
                yield from line["rows"]
                if "shown" in line:
                    video, picture = line["shown"]
                    videos[video].append(self.dir / picture)

        count = write_json_list(path, rows())
        if finished:
            for video, pictures in videos.items():
                target = self.dir / f"{pictures[0].stem.split('#')[0]}.mp4"  # two videos may have one name
                write_video(target, in_threads(read_image, pictures, READERS), frame_rate(video) / self.stride)
                log(f"{video} is shown in {target}")
            for source in self.folder.glob("predictions.rank*.jsonl"):
                source.unlink()
            log(f"{count} predictions are in {path}")
        elif count:
            log(f"stopped with {count} predictions in {path}; the same command goes on")


# ---------------------------------------------------------------- devices and processes


class Ranks:
    """This process's device and its place among the others."""

    def __init__(self, device: torch.device, rank: int = 0, world: int = 1, url: str = "") -> None:
        self.device = device
        self.rank = rank
        self.world = world
        self.backend = ""
        self.side: Any = None  # a group for small messages, which never waits for the device
        self.beating = False
        if world > 1:
            self.backend = init_distributed(device, rank, world, store=meet(url, rank, world))
            self.side = dist.new_group(backend="gloo")
            atexit.register(let_gloo_finish)  # a run that fails or is stopped does not get to `leave`

    def __str__(self) -> str:
        if self.world == 1:
            return f"{self.device}, 1 process"
        return f"{self.device}, {self.world} processes over {self.backend}"

    def from_all(self, value: Any) -> list[Any]:
        """Every rank's value. It also waits for them all."""
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value, group=self.side)
        return values

    def from_rank_0(self, function: Callable[[], Any]) -> Any:
        box = [function() if self.rank == 0 else None]
        if self.world > 1:
            dist.broadcast_object_list(box, group=self.side)
        return box[0]

    def largest(self, *numbers: int) -> list[int]:
        """Each number's maximum over the ranks."""
        values = torch.tensor(numbers, dtype=torch.int64)
        if self.world > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX, group=self.side)
        return values.tolist()

    def start_heartbeat(self, exits: contextlib.ExitStack) -> None:
        if self.world > 1 and not self.beating:
            self.beating = True
            exits.enter_context(heartbeat())

    def leave(self) -> None:
        if self.world > 1:
            atexit.unregister(let_gloo_finish)
            let_gloo_finish()
            dist.destroy_process_group()


def let_gloo_finish() -> None:
    """gloo's threads need the GIL to free the last message, and torch has no call that waits for that.

    If Python ends first, the process aborts. If the group is destroyed first, torch 2.5 deadlocks.
    """
    time.sleep(0.2)


class Place(NamedTuple):
    rank: int
    world: int
    local_rank: int
    url: str  # where the ranks meet


def start_ranks(args: Args, caller: Record) -> Ranks:
    """Take a device and join the other processes; or start them all, if that is ours to do."""
    kind, gpus = find_gpus(args.device, args.gpus)
    place = find_place(args)
    if place is None:
        count = count_processes(args, len(gpus))
        if count > 1:
            spawn_ranks(count, caller, args.argv)
        if args.launcher in ("pytorch", "slurm"):
            log(f"--launcher {args.launcher}: not started by torchrun or srun, so this is one process")
        place = Place(0, 1, 0, "")
    elif {"PLAINVISION_PARENT", "TORCHELASTIC_RUN_ID"} & set(os.environ):
        libc("prctl", 1, signal.SIGTERM)  # PR_SET_PDEATHSIG: if the launcher is killed, save and go

    device = torch.device(kind, gpus[place.local_rank % len(gpus)]) if gpus else torch.device("cpu")
    tune_device(args, device)
    ranks = Ranks(device, place.rank, place.world, place.url)
    check_devices(args, ranks, len(gpus))
    return ranks


def count_processes(args: Args, gpu_count: int) -> int:
    if args.nprocs:
        count = args.nprocs
    elif args.gpus:
        count = max(1, gpu_count)
    else:
        count = max(1, min(gpu_count, args.max_cards))

    if (args.world_size or 1) > 1 and args.world_size != count:
        raise UserError(f"--world_size {args.world_size} needs each command's --rank_id; or use --nprocs")
    return count


def check_devices(args: Args, ranks: Ranks, gpu_count: int) -> None:
    kind = ranks.device.type
    if kind == "cuda" and ranks.backend == "gloo":
        log(f"warning: ranks share a GPU, so gloo replaces NCCL; faster: torchrun --nproc_per_node {gpu_count}")
    if kind == "npu":
        npu = (socket.gethostname(), os.environ.get("ASCEND_RT_VISIBLE_DEVICES"), ranks.device.index)
        if gpu_count > 1 or "ASCEND_RT_VISIBLE_DEVICES" in os.environ or args.gpus:
            shared = len(set(ranks.from_all(npu))) < ranks.world
            if shared:  # gloo cannot take over, as it can for CUDA: it knows no npu tensors
                raise UserError("ranks share an NPU, which HCCL refuses; start one process for each, and use --accum")
    if kind == "cpu" and args.device == "auto" and any(map(os.path.exists, ("/dev/nvidiactl", "/dev/davinci0"))):
        log(f"warning: this machine has a GPU or NPU that torch {torch.__version__} cannot use; running on the CPU")

    applies = {"gpus": kind != "cpu", "hf32": kind == "npu", "bin_mode": kind == "npu"}
    for flag, used in applies.items():
        if getattr(args, flag) and not used:
            log(f"--{flag} is unused with --device {kind}")


def choose_device(device: str | torch.device = "auto") -> torch.device:
    """One device, by a name that --device takes, or by one such as cuda:1."""
    if isinstance(device, torch.device):
        return device
    name, _, number = device.partition(":")
    kind, gpus = find_gpus(name, [int(number)] if number else None)
    return torch.device(kind, gpus[0]) if gpus else torch.device("cpu")


def find_gpus(device: str, ids: list[int] | None) -> tuple[str, list[int]]:
    """The kind of device, and the ids of the GPUs or NPUs to use."""
    if device == "cpu":
        return "cpu", []
    if device == "npu":
        require("torch_npu", "--device npu")

    kinds = {"auto": ["cuda", "npu", "mps"], "gpu": ["cuda"]}.get(device, [device])
    kind = next(filter(is_available, kinds), None)
    if kind is None:
        if device == "auto" and not ids:
            return "cpu", []
        flag = "--gpus" if device == "auto" else f"--device {device}"
        raise UserError(
            f"{flag}: torch {torch.__version__} finds no such device; check the driver, or use --device cpu"
        )

    visible = list(range(getattr(torch, kind).device_count()))
    if not ids or ids == [-1]:
        return kind, visible
    if not set(ids) <= set(visible):
        raise UserError(f"--gpus {ids}: the visible {kind} ids are {visible}; choose among them")
    return kind, ids


def is_available(kind: str) -> bool:
    if kind == "npu" and importlib.util.find_spec("torch_npu"):
        try:
            importlib.import_module("torch_npu")
        except Exception as error:  # a missing driver can raise almost anything
            log(f"warning: torch_npu is installed but does not load ({error}), so no NPU is used")
    return hasattr(torch, kind) and getattr(torch, kind).is_available()


def find_place(args: Args) -> Place | None:
    """This process's place, if a launcher or the flags give one."""
    env = os.environ
    under_torchrun = args.launcher in ("auto", "pytorch") and {"RANK", "WORLD_SIZE"} <= set(env)
    if under_torchrun or "PLAINVISION_PARENT" in env:
        local_rank = int(env.get("LOCAL_RANK", args.local_rank or 0))
        return Place(int(env["RANK"]), int(env["WORLD_SIZE"]), local_rank, "env://")

    rank = args.local_rank if args.rank_id is None else args.rank_id
    if rank is None:
        return find_slurm_place(args)

    world = max(args.world_size or 1, 1)
    if rank >= world:
        raise UserError(f"rank {rank} needs a --world_size above it: give the number of processes")
    local_rank = rank if args.local_rank is None else args.local_rank
    return Place(rank, world, local_rank, f"tcp://{args.ip}:{args.port or 29500}")


def find_slurm_place(args: Args) -> Place | None:
    # Only srun sets SLURM_STEP_*: a batch script is one process whatever its SLURM_NTASKS says.
    # So is a command in the shell of `srun -n 4 --pty bash`.
    env = os.environ
    world = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    in_shell = "SLURM_PTY_PORT" in env and args.launcher == "auto"
    if args.launcher not in ("auto", "slurm") or world == 1 or in_shell:
        return None

    if "ip" in args.typed:
        host = args.ip
    elif env.get("SLURM_STEP_NUM_NODES") == "1":
        host = "127.0.0.1"
    else:
        first_group = re.findall(r"^(?:[^,\[]|\[.*?\])+", env["SLURM_STEP_NODELIST"])[0]  # gpu[03-05,9] of a list
        host = re.sub(r"\[(\d+).*?\]", r"\1", first_group)  # gpu03

    port = 15000 + (int(env["SLURM_JOB_ID"]) + 1009 * int(env.get("SLURM_STEP_ID", 0))) % 10000
    return Place(int(env["SLURM_PROCID"]), world, int(env["SLURM_LOCALID"]), f"tcp://{host}:{args.port or port}")


def meet(url: str, rank: int, world: int) -> Any:
    """Wait for the other ranks at `url`, and return the store through which they set up their groups."""
    address = url.removeprefix("tcp://")
    if url == "env://":
        address = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    message = f"rank {rank} of {world} is waiting for the other {world - 1} at {address}; Ctrl-C ends it"
    reminder = threading.Timer(10, warn, [message])
    reminder.daemon = True
    reminder.start()

    # Python would not see Ctrl-C while torch waits in C++.
    with contextlib.ExitStack() as restore:
        restore.callback(reminder.cancel)
        restore.enter_context(handling_stop_signals(signal.SIG_DFL))  # type: ignore[arg-type]
        store, _, _ = next(dist.rendezvous(url, rank, world))
        choose_interface(store, address.rpartition(":")[0], rank, world)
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


class RanksFinished(SystemExit):
    """The processes that `main` started have done its work."""


def spawn_ranks(count: int, caller: Record, argv: list[str]) -> NoReturn:
    """Run the calling script in `count` processes, pass signals on, and end all when one fails."""
    if "__file__" not in caller or not (caller["__name__"] == "__main__" or "main" in caller):
        raise UserError("several processes need Run in the `main` of a script file; use --nprocs 1, or move it there")

    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    # with libuv, torch 2.5 cannot take over a socket
    store = dist.TCPStore(
        host, port, is_master=True, master_listen_fd=listener.detach(), wait_for_workers=False, use_libuv=False
    )
    env = LOAD_OPTIONS | {"TORCHELASTIC_RESTART_COUNT": "0"} | dict(os.environ)
    env |= {"MASTER_ADDR": host, "MASTER_PORT": str(store.port), "WORLD_SIZE": str(count)}
    env |= {"PLAINVISION_PARENT": str(os.getpid()), "TORCHELASTIC_USE_AGENT_STORE": "True"}

    module = caller["__spec__"].name if caller.get("__spec__") else None
    is_program = caller["__name__"] == "__main__"
    job = (module, caller["__file__"], None if is_program else argv, multiprocessing.get_start_method(allow_none=True))
    # A spawned process first runs its parent's main module again, which may be a whole program that only calls us.
    with mock.patch.dict(os.environ, env), mock.patch.dict(sys.modules, __main__=types.ModuleType("__main__")):
        ranks: Any = torch.multiprocessing.spawn(run_rank, job, count, join=False)

    def pass_on(signum: int, frame: Any) -> None:
        for process in ranks.processes:
            if process.is_alive():
                os.kill(process.pid, signum)

    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)  # it announces each rank that it ends
    try:
        with handling_stop_signals(pass_on):
            while not ranks.join():
                pass
    except torch.multiprocessing.ProcessExitedException as error:
        if error.exit_code > 0:  # the rank has said why
            sys.exit(error.exit_code)
        warn(f"error: rank {error.error_index} was ended by {error.signal_name}; the same command resumes")
        sys.exit(128 - error.exit_code)
    raise RanksFinished(0)


def run_rank(rank: int, module: str | None, file: str, argv: list[str] | None, start_method: str | None) -> None:
    """In a spawned process: call the script's `main`, or without `argv` run it as the program that it was."""
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
    multiprocessing.set_start_method(start_method, force=True)  # for the loader's workers
    if argv is not None:
        importlib.import_module(module or Path(file).stem).main(argv)
    elif module:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(file, run_name="__main__")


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


# ---- speed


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
        # reuse freed activations, and spare their page faults
        libc("mallopt", -1, 2**30)  # M_TRIM_THRESHOLD
        libc("mallopt", -3, 2**30)  # M_MMAP_THRESHOLD
        libc("mallopt", -8, 1)  # M_ARENA_MAX: another thread's own arena would not keep them
    elif device.type == "cuda":
        torch.cuda.set_device(device)
    elif device.type == "npu":
        tune_npu(args, device)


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


def set_kernels(args: Args, device: torch.device, training: bool) -> None:
    """Training may use TF32 and cuDNN's search. Evaluation and prediction do not, so that their figures repeat."""
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = training and not (args.deterministic or args.not_cuda_benchmark)
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = training and not args.fp32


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


def use_channels_last(model: nn.Module) -> None:
    for tensor in (*model.parameters(), *model.buffers()):  # model.to(channels_last) fails on a 3D convolution
        if tensor.dim() == 4:
            tensor.data = tensor.data.to(memory_format=torch.channels_last)


def for_prediction(model: nn.Module, device: torch.device) -> Any:
    """Move a model for prediction: in channels_last on a CPU or with CUDA. An NPU has no such layout."""
    model.to(device)
    if device.type in ("cpu", "cuda"):
        use_channels_last(model)
    return model


def to_images(pixels: Tensor, device: torch.device) -> Tensor:
    """(N, H, W, C) of any type -> (N, C, H, W) float32 on the device."""
    return pixels.to(device).permute(0, 3, 1, 2).float()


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


def suits_channels_last(args: Args, device: torch.device, large: bool, depthwise: bool = False) -> bool:
    if device.type == "cuda":
        return fastest_precision(device) == "bf16"  # Ampere and later
    if device.type != "cpu":
        return False
    if depthwise or args.test or args.predict or torch.backends.cpu.get_cpu_capability() != "AVX2":
        return True
    # Without AVX-512, the weight gradients of 3x3 kernels on large maps are 3 times as slow in channels_last.
    sides = vars(args).get("crop_size") or vars(args).get("input_res") or 0
    return not large and bool(np.min(sides) < 256)


def avoid_narrow_crash(model: nn.Module) -> None:
    """In channels_last, torch 2.13 corrupts memory in the backward pass of a strided 1x1 kernel on few channels."""

    def plain_input(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0].contiguous()

    for layer in model.modules():
        if not isinstance(layer, nn.Conv2d) or layer.in_channels >= 16:  # 16 fill a register of AVX-512
            continue
        if layer.kernel_size == (1, 1) and layer.stride != (1, 1):
            layer.weight.data = layer.weight.data.clone(memory_format=torch.contiguous_format)
            layer.register_forward_pre_hook(plain_input)


def choose_for_speed(args: Args, ranks: Ranks, saved: Record) -> Record:
    """Pick what is fastest here, and set `workers` and `accum`. What changes the bits stays as the saved run had it."""
    kind = ranks.device.type
    cores = count_cores(ranks)
    if args.workers is None and kind == "cpu":
        args.workers = min(8, cores // 6)  # each takes a core from the model
    elif args.workers is None:
        args.workers = min(20, max(1, cores - 1))  # a JPEG loader needs about that many to feed an H100

    threads = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        threads = min(threads, cores - cores // 6)
    precision = fastest_precision(ranks.device) if args.amp == "auto" else args.amp
    chosen = {
        "device": kind,
        "world": ranks.world,
        "threads": threads,
        "fused": kind in ("cpu", "cuda"),
        "precision": "off" if args.use_fp32 else precision,
    }

    if "accum" not in args.explicit:
        args.accum = choose_accum(args, ranks.world, saved)
    if saved.get("device") == kind:
        kept = saved.keys() if saved["world"] == ranks.world else saved.keys() - {"world", "threads"}
        chosen |= {name: saved[name] for name in kept}
    return chosen | {"accum": args.accum, "gpu_batch": args.gpu_batch or saved.get("gpu_batch")}


def choose_accum(args: Args, world: int, saved: Record) -> int:
    """The micro-steps that give the paper's batch on each GPU. That fits its memory, and keeps its batch norm."""
    if saved.get("world") == world and "gpu_batch" not in args.typed:
        return saved["accum"]
    gpu_batch = args.gpu_batch or saved.get("gpu_batch")
    if not gpu_batch or not args.batch_size or args.test or args.predict:  # a config may give the batch per process
        return args.accum

    accum = math.ceil(args.batch_size / (world * gpu_batch))
    if accum > 1:
        log(f"--accum {accum} keeps to this recipe's {gpu_batch} samples a GPU; --accum 1 takes the batch at once")
    return accum


def count_cores(ranks: Ranks) -> int:
    """This rank's share of the cores that it may use."""
    mine = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    place = (socket.gethostname(), mine)
    return max(1, len(mine) // ranks.from_all(place).count(place))


# ---------------------------------------------------------------- loading


class BatchReader(torch.utils.data.Dataset):
    """Reads a whole job in a worker, each sample under its own seed."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, job: Job) -> list[Record] | UserError:
        position, indices, share = job
        try:
            samples = [self.read(position, index) for index in indices]
        except (UserError, OSError) as error:
            if explain(error) is None:
                raise
            return UserError(explain(error))  # raised here, it would come back wrapped in a traceback

        # samples of different sizes, as in flow validation, go in batches of their own
        batches: list[Record] = []
        for _, group in itertools.groupby(zip(indices, samples, strict=True), lambda pair: shapes_of(pair[1])):
            numbers, alike = zip(*group, strict=True)
            batches.append(torch.utils.data.default_collate(list(alike)) | {"index": list(numbers), "share": share})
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


def whole_batch(batches: list[Record]) -> Record:
    """A training job must have come as one batch."""
    if len(batches) == 1:
        return batches[0]
    one, other = (shapes_of(map_values(first_row, batch)) | {"index": ()} for batch in batches[:2])
    name = next(name for name in one | other if one.get(name) != other.get(name))
    raise UserError(
        f"training samples must have one size, but {name!r} is {one.get(name)} in sample {batches[0]['index'][0]} and "
        f"{other.get(name)} in sample {batches[1]['index'][0]}; resize, crop or pad them in the data set"
    )


def first_row(value: Any) -> Any:
    return value[0] if torch.is_tensor(value) else value


def start_worker(_: int) -> None:
    for signum in STOP_SIGNALS:  # they reach the whole process group, and the trainer needs its workers to the end
        signal.signal(signum, signal.SIG_IGN)
    cv2.setNumThreads(0)

    def end_with_trainer() -> None:
        trainer: Any = multiprocessing.parent_process()
        trainer.join()
        os._exit(1)

    threading.Thread(target=end_with_trainer, daemon=True).start()


class Loader:
    """Worker processes for one data set."""

    def __init__(self, dataset: Any, workers: int, device: torch.device, start_method: str) -> None:
        self.dataset = dataset
        self.jobs: Iterable[Job] = []
        self.source: Any = None
        self.loader = torch.utils.data.DataLoader(
            BatchReader(dataset),
            batch_size=None,
            sampler=self,
            num_workers=workers,
            worker_init_fn=start_worker,
            multiprocessing_context=start_method if workers else None,
            persistent_workers=workers > 0,
            pin_memory=device.type in ("cuda", "npu"),
        )

    def __iter__(self) -> Iterator[Job]:  # as the sampler
        return iter(self.jobs)

    def start(self, jobs: Iterable[Job]) -> Iterator[Any]:
        self.jobs = jobs
        with contextlib.ExitStack() as restore:
            if hasattr(signal, "pthread_sigmask"):  # workers inherit the mask, which covers their first moments
                before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
                restore.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
            self.source = iter(self.loader)
        return self.source

    def close(self) -> None:
        # torch has no public way to end workers, and ours ignore the SIGTERM with which Python would
        for worker in getattr(self.source, "_workers", ()):
            self.source._shutdown_workers()
            worker.kill()


class Loaders:
    """Reads data sets onto a device."""

    def __init__(self, workers: int, device: torch.device) -> None:
        self.workers = workers
        self.device = device
        self.idle: list[Loader] = []
        usual = "fork" if sys.platform == "linux" else "spawn"
        self.start_method = multiprocessing.get_start_method(allow_none=True) or usual

    def read(self, dataset: Any, jobs: Iterable[Job]) -> Generator[list[Record], None, None]:
        """The batches of each job, copied to the device one job ahead."""
        loader = next((loader for loader in self.idle if loader.dataset is dataset), None)
        if loader:
            self.idle.remove(loader)
        else:
            workers = min(self.workers, len(jobs)) if isinstance(jobs, list) else self.workers
            loader = Loader(dataset, workers, self.device, self.start_method)

        try:
            yield from copy_ahead(loader.start(jobs), self.device)
        except BaseException:
            loader.close()
            raise

        # Forked workers cost nothing to start again. Any others import torch, so a few wait for the next validation.
        self.idle.append(loader)
        if self.start_method == "fork" or len(self.idle) > 4:
            self.idle.pop(0).close()

    def close(self) -> None:
        while self.idle:
            self.idle.pop().close()


def copy_ahead(source: Iterator[Any], device: torch.device) -> Iterator[list[Record]]:
    """On CUDA, each job's copy overlaps the step of the job before."""
    stream = torch.cuda.Stream() if device.type == "cuda" else None

    def to_device(value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        if stream is None:
            return value.to(device, non_blocking=device.type == "npu")  # only pinned memory is safe to copy so
        with torch.cuda.stream(stream):
            value = value.to(device, non_blocking=True)
        value.record_stream(torch.cuda.current_stream())
        return value

    ready = None
    for batches in itertools.chain[Any](source, [[]]):
        if isinstance(batches, Exception):
            raise batches
        if stream:
            torch.cuda.current_stream().wait_stream(stream)  # for the copy of `ready`
        ahead = map_values(to_device, batches)
        if ready:
            yield ready
        ready = ahead


def map_values(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to all that lies in nested dicts, lists and tuples."""
    if isinstance(value, dict):
        return {function(key): map_values(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_values(function, item) for item in value)
    return function(value)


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


# ---------------------------------------------------------------- messages


class UserError(Exception):
    """A mistake of the user's: shown as one line, with no traceback."""


PEER_DIED = "another process of this run has died; run the same command to resume"
NOT_FINITE = "these weights were not saved; check the data, or start --fresh with a lower --lr, --clip or --amp off"
OUT_OF_MEMORY = "out of device memory: raise --accum, or lower --test_batch_size"
ADVICE = {  # for errors of torch's that are no bugs and have no type of their own
    r"</torch_|shared memory ?\(shm\)|DataLoader worker.*Bus error": (
        "out of shared memory: lower --workers (0 needs none), or enlarge /dev/shm"
    ),
    r"DataLoader worker \(pid.*(is killed by signal|exited unexpectedly)": (
        "a loader worker was killed, most often for lack of memory; lower --workers, and the same command resumes"
    ),
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|(MPS backend|NPU) out of memory": OUT_OF_MEMORY,
    r"operator torchvision::\w+ does not exist": "timm imports torchvision: install the build that matches this torch",
    r"(closed|reset) by peer|gloo.*Broken pipe": PEER_DIED,
    r"EADDRINUSE|ddress already in use": "the port on which the processes meet is taken: choose another --port",
}
_log = types.SimpleNamespace(file=io.StringIO())  # train.log, once the folder is known to be this run's


def log(message: str, show: bool = True) -> None:
    """Print from rank 0 only, and add to the run's train.log."""
    if dist.is_initialized() and dist.get_rank() > 0:
        return
    if show:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        tqdm.write(message.encode(encoding, "backslashreplace").decode(encoding))  # file names can be any bytes
        sys.stdout.flush()
    print(time.strftime("%Y-%m-%d %H:%M:%S"), message, file=_log.file, flush=True)


def warn(message: str) -> None:
    """One line on stderr, from any rank or thread."""
    line = " ".join(message.split()).encode(errors="backslashreplace").decode()
    print(line, file=sys.stderr, flush=True)


def hold_log() -> None:
    """Keep the lines from here on in memory, until `log_to` knows where they go."""
    _log.file = io.StringIO()


@contextlib.contextmanager
def log_to(path: Path) -> Iterator[None]:
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(_log.file.getvalue())
        _log.file = file
        try:
            yield
        finally:
            hold_log()


def as_text(values: Record) -> str:
    words = [f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in values.items()]
    return "  ".join(words)


@contextlib.contextmanager
def command() -> Iterator[None]:
    """Decorates `main`, so that a user's mistake ends in one `error:` line, while a bug keeps its traceback."""
    try:
        yield
    except RanksFinished:
        return
    except KeyboardInterrupt:
        sys.exit(130)
    except (UserError, OSError, RuntimeError, MemoryError, cv2.error) as error:
        line = explain(error)
        if line is None:
            raise
        if os.environ.get("RANK", "0") != "0":
            time.sleep(6)  # rank 0 probably has the same to say, and then the launcher ends us
        warn(f"error: {line}")
        sys.exit(2)


def explain(error: Exception) -> str | None:
    """The line for an error that is no bug; else None."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):  # its text tells who holds the memory
        return f"{OUT_OF_MEMORY} ({str(error).split(' If reserved')[0]})"
    if isinstance(error, MemoryError) or re.search(r"OpenCV.*Insufficient memory", str(error)):
        return "out of memory: lower --workers or the batch size, or shrink the largest inputs"

    if isinstance(error, OSError):
        # A file that one of our readers or writers failed on is the user's matter. A fork's own `open` may be a bug.
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        callers = [name for name in modules if name.split(".")[0] not in sys.stdlib_module_names]
        disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        if disk_full or (error.filename and callers[-1:] == [__name__]):
            return f"{error.filename or 'the run folder'}: {error.strerror}; check the path, its rights and its disk"
        return None
    return next((line for pattern, line in ADVICE.items() if re.search(pattern, str(error))), None)


# ---------------------------------------------------------------- code that is loaded when it is asked for


def require(module: str, purpose: str, package: str = "") -> Any:
    """Import an optional extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{purpose} needs {package or module} ({error}): pip install {package or module}") from None


def import_file(name: str, purpose: str) -> Any:
    """One of the project's files, such as compat/pyskl.py; or say which one a copied script still needs."""
    if not (HERE / name).is_file():
        raise UserError(f"{purpose} needs {name}: copy that file from plainvision to {HERE / name}")
    return import_path(HERE / name)


def import_model(task: str, name: str, file: str | None = None) -> Any:
    """The module of a model in models/TASK/, or in the user's own `file`. A checkpoint's word is only ever a name."""
    if file:
        return import_path(Path(file).resolve())
    path = model_files(task).get(name)
    if path is None:
        fix = f"copy {name}.py into {HERE / 'models' / task}, or give --model path/to/{name}.py"
        raise UserError(f"the model {name} is not here: {fix}")
    return import_path(path)


def model_files(task: str) -> dict[str, Path]:
    """A file's model has its name, unless a line `NAMES = ("small", "large")` lists several. Nothing is imported."""
    files: dict[str, Path] = {}
    for path in sorted(HERE.glob(f"models/{task}/[!_.]*.py")):
        listed = re.search(r"^NAMES = \((.*?)\)", read_text(path), re.M | re.S)
        files |= dict.fromkeys(re.findall(r'"(.+?)"', listed[1]) if listed else [path.stem], path)
    return files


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
EVERYDAY_FLAGS = "data model recipe checkpoint epochs total_iter batch_size lr amp seed test predict"
EVERYDAY_FLAGS += " work_dir fresh device gpus"


class Parser(argparse.ArgumentParser):
    """The flags of all scripts. Those in the groups data, model and training identify a run; the others may change."""

    def __init__(self, task: str, doc: str | None, recipes: dict[str, Record], models: Iterable[str] = ()) -> None:
        about, _, examples = (doc or "").partition("\n\n")
        super().__init__(
            usage="%(prog)s [flags]",
            description=f"{about}\n\nexamples:\n{examples}".replace("%", "%%") if examples else about,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            conflict_handler="resolve",  # a fork's flag wins over one of ours
        )
        self.task = task
        self.recipes = recipes
        self.models = [*models, *model_files(task)]
        self.section = functools.cache(self.add_argument_group)
        self.defaults: Record = {"max_cards": 1, "model_file": None}  # the GPUs to take when --gpus does not say
        self.older: Record = {}  # for a stored run that lacks the setting, where that is not the default
        self.group_of: dict[str, str] = {}
        self.options: dict[str, Record] = {}  # each flag's arguments to argparse
        self.listed: list[tuple[argparse.Action, str]] = []  # with their help
        self.refused: dict[str, str] = {}
        self.redefined: set[str] = set()  # settings of ours to which a fork gives its own meaning
        self.argv = sys.argv[1:]

        self.add_argument("--help_all", action="store_true", default=argparse.SUPPRESS, help="show every flag")
        self.add_training_flags()
        self.add_output_flags()
        self.add_device_flags()
        self.shown = set(EVERYDAY_FLAGS.split())
        self.built_in = set(self.group_of)

    def add_training_flags(self) -> None:
        self.group("data")("--data", "the data set; its layout is recognised")
        names = ", ".join([*self.models, "or path/to/your_model.py"])
        self.group("model")("--model", f"read from the checkpoint where that tells: {names}")

        add = self.group("training")
        add("--recipe", "a table of flag values; demo, unless data is named", None, list(self.recipes), "-n")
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
        add(
            "--ema",
            "also score a moving average of the weights with this decay, as 0.999",
            0.0,
            number(float, 0, 0.999999),
        )
        add("--seed", "drawn and logged if not given", None, NATURAL)

    def add_output_flags(self) -> None:
        add = self.group("testing")
        add("--test", "evaluate only", False)
        add("--predict", "run on unlabelled input", nargs="+", metavar="INPUT")
        add("--test_batch_size", "per process", 32, number(int, -1))
        add("--eval_every", "validate every N epochs; 0 is only at the end", 1, NATURAL)
        add("--eval_steps", "validate every N updates instead", None, COUNT)

        add = self.group("run folder")
        add("--work_dir", "the run folder; otherwise SAVE_PATH/NAME")
        add("--save_path", "where run folders go", "work_dirs")
        add("--name", "otherwise made of task, model, recipe, data and seed")
        add("--fresh", "start over; the old folder is moved aside", False)
        add("--resume", "continue the run in --checkpoint or latest.pth, and fail if there is none", False)
        add("--save_steps", "also write latest.pth every N updates", None, COUNT)
        add("--keep_every", "keep epoch_N.pth every N epochs, besides those at --lr_step", 0, NATURAL)
        add("--tensorboard", "also log to TensorBoard", False)
        add("--profile", "trace a few steps and list the top operators", False)

    def add_device_flags(self) -> None:
        add = self.group("devices and processes")
        add("--device", "where to run", "auto", ["auto", "cpu", "cuda", "gpu", "npu", "mps"])
        add("--gpus", "ids among the visible GPUs or NPUs, as 0,1; -1 is all", None, integers)
        add("--max_gpus", "how many to take when --gpus does not say", 1, COUNT, dest="max_cards", metavar="N")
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

    # ---- for a script's own flags

    def group(self, title: str) -> Callable[..., None]:
        """A function add(flag, help, default, type or choices, aliases...) for the group `title`.

        A bool default makes a switch, which --no_FLAG turns off. `older=` is the value for stored runs that lack it.
        """

        def add(flag: str, text: str, default: Any = None, kind: Any = str, *aliases: str, **more: Any) -> None:
            older = more.pop("older", default)
            is_switch = default is False or (default is True and kind is str)
            if is_switch:
                options: Record = {"action": "store_true"}
            else:
                options = {"choices": kind} if isinstance(kind, list) else {"type": kind}
            # what was not typed stays out of the namespace; argparse would check a positional's SUPPRESS as a value
            options |= {"default": argparse.SUPPRESS if flag.startswith("-") else None} | more

            action = self.section(title).add_argument(flag, *aliases, **options)
            self.options |= dict.fromkeys(action.option_strings, options | {"dest": action.dest})
            self.settings(title, **{action.dest: default})
            self.older[action.dest] = older

            opposite = "--no_" + flag.lstrip("-")
            is_setting = title in ("data", "model", "training", "testing") and flag != "--test"
            if is_switch and (default or is_setting) and opposite not in self.options:
                self.add_hidden(opposite, self.options[flag] | {"action": "store_false"})
                if default or any(recipe.get(action.dest) for recipe in self.recipes.values()):
                    text += f"; {opposite} turns it off"
            self.listed.append((action, text))

        return add

    def add_video_flags(self) -> None:
        add = self.group("prediction")
        add("--stride", "--predict: take every Nth frame of a video", 1, COUNT)
        add("--max_side", "--predict: first shrink pictures whose longer side is above this", None, number(int, 16))

    def add_hidden(self, flag: str, options: Record) -> None:
        self.add_argument(flag, help=argparse.SUPPRESS, **options)
        self.options[flag] = options

    def settings(self, title: str, **defaults: Any) -> None:
        """Values in the group `title` that have no flag: only a recipe or a config sets them."""
        self.redefined |= defaults.keys() & self.group_of.keys()
        self.defaults |= defaults
        self.older |= defaults
        self.group_of |= dict.fromkeys(defaults, title)

    def alias(self, **names: str) -> None:
        """Accept an original's spellings: alias(num_steps="total_iter")."""
        for theirs, ours in names.items():
            self.add_hidden(f"--{theirs}", self.options[f"--{ours}"])
            if len(theirs) == 1:
                self.add_hidden(f"-{theirs}", self.options[f"--{ours}"])

    def refuse(self, **advice: str) -> None:
        """An original's flags that we leave out, each with what to do instead."""
        self.refused |= {f"--{name}": text for name, text in advice.items()}

    def show(self, *names: str) -> None:
        """Of the script's own flags, the short --help lists only these."""
        self.shown |= set(names)
        self.built_in.clear()

    # ---- help

    def format_help(self, everything: bool = False) -> str:
        for action, text in self.listed:
            is_own = self.built_in and action.dest not in self.built_in
            if everything or is_own or action.dest in self.shown:
                action.help = (text + self.other_names(action) + self.values_of(action.dest)).replace("%", "%%")
            else:
                action.help = argparse.SUPPRESS
        return re.sub(r"^[^\s:][^\n:]*:\n(\n|\Z)", "", super().format_help(), flags=re.M)  # less empty groups

    def other_names(self, action: argparse.Action) -> str:
        same = [flag for flag, options in self.options.items() if options["dest"] == action.dest]
        names = [flag for flag in same if flag not in action.option_strings and not flag.startswith("--no_")]
        return f"; also {', '.join(names)}" if names else ""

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

    # ---- parsing

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")

    def typed(self, argv: Sequence[str] | None) -> Record:
        """The flags that were typed, in either spelling: --work_dir or --work-dir."""
        self.argv = list(sys.argv[1:] if argv is None else argv)
        given = self.parse_words(normalise_words(self.argv))
        if given.pop("help_all", False):
            print(self.format_help(everything=True))
            self.exit()

        for name in ("local_rank", "test_batch_size"):
            if given.get(name) == -1:  # the originals' way to say "not given"
                del given[name]
        if given.get("test_batch_size") == 0:
            self.error("--test_batch_size 0: give 1 or more")
        for one, other in (("epochs", "total_iter"), ("test", "predict")):
            if one in given and other in given:
                self.error(f"give --{one} or --{other}, not both")
        if given.get("model"):
            given |= self.find_model(given["model"])
        return given

    def parse_words(self, words: list[str]) -> Record:
        flags = [word.split("=")[0] for word in words if word.startswith("--")]
        for flag in flags:
            if flag in self.refused:
                raise UserError(f"{flag} is not supported: {self.refused[flag]}")
        try:
            found = vars(self.parse_intermixed_args(words))
        except UserError:
            for flag in flags:  # argparse would blame an unknown flag's value, taking it for a positional
                if flag not in self.options and flag not in self.format_help(everything=True).split():
                    self.error(f"{flag} is not a flag of this script")
            raise
        absent = [action.dest for action, _ in self.listed if not action.option_strings and not found.get(action.dest)]
        return {name: value for name, value in found.items() if name not in absent}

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
                self.error(f"--model {name} is not supported: choose among {', '.join(self.models)}, or a .py file")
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

        values = dict(self.defaults)
        for layer in (self.recipes.get(recipe, {}), config, typed):
            values |= overruling(layer)

        args = Args(**values)
        args.task = self.task
        args.recipe = recipe
        args.own_data = own_data
        args.typed = set(typed)
        args.explicit = set(overruling(config) | overruling(typed))  # what a checkpoint may not replace
        args.argv = self.argv
        args.group_of = self.group_of
        args.older = self.older
        args.redefined = self.redefined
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


# ---------------------------------------------------------------- files


def open_file(path: str | Path) -> BinaryIO:
    """A user's file. Opened here, a failure ends in one line, not in a traceback."""
    return open(path, "rb")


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


def read_json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """The offset and the value of each whole line in a file that we append to. A kill may have cut the last one."""
    if not path.exists():
        return
    offset = 0
    with open_file(path) as file:
        for line in file:
            with contextlib.suppress(ValueError):
                yield offset, json.loads(line)
            offset += len(line)


def write_file(path: Path, data: bytes | Iterator[bytes], keep_old_as: Path | None = None) -> None:
    """Write atomically: a kill or a full disk leaves the old file whole."""
    partial = path.with_name(path.name + ".partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            file.writelines(data if isinstance(data, Iterator) else [data])
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None

    if keep_old_as and path.exists():
        os.replace(path, keep_old_as)
    os.replace(partial, path)


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    write_file(path, json.dumps(value, indent=indent).encode() + b"\n")


def write_json_list(path: Path, rows: Iterable[Any]) -> int:
    """A list, a row a line, and their count. One json.dumps of it all would need the memory, and hold the GIL."""
    count = 0

    def pieces() -> Iterator[bytes]:
        nonlocal count
        yield b"["
        for row in rows:
            yield (b",\n" if count else b"\n") + json.dumps(row).encode()
            count += 1
        yield b"\n]\n"

    write_file(path, pieces())
    return count


def stem(name: str) -> str:
    """A file's name without its suffix, fit to be a piece of another's."""
    return re.sub(r"[^\w.#-]", "_", Path(name).stem)[:50]


def list_folder(folder: Path) -> list[str]:
    """Names in natural order (2 before 10), less what operating systems, archives and notebooks leave behind."""
    litter = re.compile(r"\.|__MACOSX$|__pycache__$|@eaDir$|\$RECYCLE")
    names = [name for name in os.listdir(folder) if not litter.match(name)]
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name))


def list_files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """The paths of a folder's files, at any depth. A link to a folder that it lies in is not followed."""
    if len(above) > MAX_FOLDER_DEPTH:
        raise UserError(f"{above[0]}: folders are nested over the limit of {MAX_FOLDER_DEPTH} levels; flatten them")
    above = (*above, Path(folder).resolve())

    for name in list_folder(folder):
        path = os.path.join(folder, name)
        if name.lower().endswith(IMAGE_TYPES) or os.path.isfile(path):  # the name spares a call for each picture
            yield path
        elif not os.path.exists(path):
            raise UserError(f"{path} is a link to {os.readlink(path)}, which does not exist; mend or remove it")
        elif os.path.isdir(path) and not any(seen.is_relative_to(os.path.realpath(path)) for seen in above):
            yield from list_files(Path(path), above)


def list_images(folder: Path) -> Iterator[str]:
    """The paths of a folder's images, at any depth."""
    return (path for path in list_files(folder) if path.lower().endswith(IMAGE_TYPES))


def log_ignored(folder: Path, used_count: int) -> None:
    """Say how many pictures have a format that is not read. If that is most of them, stop."""
    unread = r"\.(gif|hei[cf]|avif|jp2|j2k|jxl|jpe|dcm|nii|exr|hdr|pbm|pnm|tga|psd|svg|ico|dng|cr[23]|nef|arw)$"
    ignored = [path for path in list_files(folder) if re.search(unread, path.lower())]
    if not ignored:
        return

    suffixes = ", ".join(sorted({Path(path).suffix.lower() for path in ignored}))
    found = f"{folder}: {len(ignored)} of {len(ignored) + used_count} pictures are {suffixes}"
    if len(ignored) > used_count:
        raise UserError(f"{found}, which cannot be read; convert them to PNG or JPEG")
    log(f"warning: {found}, and are ignored; convert them to PNG or JPEG")


def split_of(name: str) -> str | None:
    """Which of train, val and test a folder's or a file's name stands for, by its words; or None."""
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}  # myTrain_2017: my, train
    spellings = {
        "train": "train training trainval trn",
        "val": "val valid validation validate validating minival dev eval evaluation",
        "test": "test testing testdev tst",
    }
    for split in ("train", "test", "val"):  # train_val is for training, and test-dev a test
        names = spellings[split].split()
        if words & {name + ending for name in names for ending in ("", "set", "data")}:
            return split
    return None


# ---------------------------------------------------------------- pictures and videos


def stated_size(file: BinaryIO) -> tuple[int, int]:
    """(height, width) from the header of a JPEG or PNG, where a small file can hold a huge image; else (0, 0)."""
    head = file.read(24)
    if head.startswith(b"\x89PNG") and len(head) == 24:
        return int.from_bytes(head[20:], "big"), int.from_bytes(head[16:20], "big")
    if not head.startswith(b"\xff\xd8"):
        return 0, 0

    offset = 2
    while True:
        file.seek(offset)
        segment = file.read(9)  # 0xFF, its kind, its length; in a frame header then precision, height and width
        if len(segment) < 9:
            return 0, 0
        if segment[0] != 0xFF or segment[1] == 0xFF:  # padding
            offset += 1
        elif segment[1] & 0xF0 == 0xC0 and segment[1] not in (0xC4, 0xC8, 0xCC):
            return int.from_bytes(segment[5:7], "big"), int.from_bytes(segment[7:], "big")
        else:
            offset += 2 + int.from_bytes(segment[2:4], "big")


def read_image(path: str | Path, flags: int = cv2.IMREAD_COLOR) -> np.ndarray:
    """(H, W, 3) uint8 BGR, upright. OpenCV alone would complete half a JPEG, and crash on odd file names."""
    data = read_bytes(path)
    file = io.BytesIO(data)
    pixels = math.prod(stated_size(file))
    if pixels > MAX_PIXELS:
        raise UserError(f"{path}: {pixels:,} pixels, over the limit of {MAX_PIXELS:,}; shrink or remove it")

    is_jpeg = data.startswith(b"\xff\xd8")
    if is_jpeg and data.rfind(b"\xff\xd9") < file.tell():  # no end marker after the frame header
        raise UserError(f"{path}: truncated, or not an image; replace or remove it")
    if is_jpeg or flags != cv2.IMREAD_COLOR:
        return decode_image(data, flags, path)

    stored = decode_image(data, cv2.IMREAD_UNCHANGED, path)
    image = to_bgr(stored, path)
    is_opaque = stored.ndim == 2 or stored.shape[2] == 3 or stored[..., -1].min() >= 255
    if stored.dtype == np.uint8 and is_opaque and re.search(b"eXIf|EXIF", data):
        return decode_image(data, flags, path)  # only these flags turn it upright
    return image


def decode_image(data: bytes, flags: int, path: str | Path) -> np.ndarray:
    try:
        image = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error as error:
        if "CV_IO_MAX_IMAGE" in str(error):
            raise UserError(f"{path}: over the limit of {MAX_PIXELS:,} pixels; shrink or remove it") from None
        if explain(error):  # no memory, which is not the file's fault
            raise
        image = None
    if image is None:
        raise UserError(f"{path}: truncated, or not an image; replace or remove it")
    return image


def to_bgr(stored: np.ndarray, path: str | Path) -> np.ndarray:
    """Any pixel type, on a scale that its type alone fixes, and so the same across a set."""
    stored = np.atleast_3d(stored)
    has_alpha = stored.shape[2] in (2, 4)
    colour = stored[..., :-1] if has_alpha else stored
    if stored.dtype != np.uint8:
        check_range(colour, path)
    image = to_8_bits(colour)
    if image.shape[2] == 1:
        image = cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)

    alpha = to_8_bits(stored[..., -1:]) if has_alpha else None
    if alpha is None or alpha.min() == 255 or alpha.max() == 0:  # some writers leave an unused alpha at 0
        return np.ascontiguousarray(image)
    # on white, as a viewer shows it; on black, if it would vanish there
    ground = 0 if image[alpha[..., 0] > 0].min() > 200 else 255
    opacity = alpha.astype(np.float32) / 255
    return (image * opacity + ground * (1 - opacity)).round().astype(np.uint8)


def to_8_bits(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    if values.dtype == np.uint16:
        return (values >> 8).astype(np.uint8)
    return (values * 255).round().astype(np.uint8)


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
    return to_bgr(picture, "the picture")


def write_image(path: Path, image: np.ndarray) -> None:
    write_file(path, cv2.imencode(path.suffix, image)[1].tobytes())


@contextlib.contextmanager
def open_video(path: str) -> Iterator[Any]:
    with contextlib.ExitStack() as exits:
        name = os.path.abspath(path)  # FFmpeg takes "a:b.mp4" for a protocol
        if re.search("[\ud800-\udfff]", name):  # OpenCV crashes on a name that is not UTF-8
            link = os.path.join(exits.enter_context(tempfile.TemporaryDirectory()), "video")
            os.symlink(name, link)
            name = link
        video = cv2.VideoCapture(name)
        exits.callback(video.release)
        video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # OpenCV 4.11 reads a phone's video sideways without
        yield video


def frame_rate(path: str) -> float:
    with open_video(path) as video:
        rate = video.get(cv2.CAP_PROP_FPS)
    return rate if 0 < rate <= 1000 else 30.0  # a raw stream states none


def write_video(path: Path, frames: Iterable[np.ndarray], rate: float) -> None:
    """MPEG-4, the one mp4 codec that every build of OpenCV has. All frames take the first one's size, made even."""
    remaining = iter(frames)
    first = next(remaining)
    height, width = (side + side % 2 for side in first.shape[:2])

    with tempfile.TemporaryDirectory() as folder:  # a name that OpenCV can take
        draft = os.path.join(folder, "video.mp4")
        writer = cv2.VideoWriter(draft, cv2.VideoWriter_fourcc(*"mp4v"), round(rate, 2) or 0.01, (width, height))
        if not writer.isOpened():
            raise UserError(f"{path}: OpenCV cannot write a video of {width}x{height}; try --max_side 1920")
        for frame in itertools.chain([first], remaining):
            writer.write(cv2.resize(frame, (width, height)))
        writer.release()
        with open_file(draft) as file:
            write_file(path, file)


def read_video(path: str) -> Iterator[np.ndarray]:
    """Its BGR frames, upright. One that ends before its stated length raises, after the frames that it has."""
    with open_video(path) as video:
        stated = int(video.get(cv2.CAP_PROP_FRAME_COUNT))
        count = 0
        reached = 0.0
        while (frame := video.read()[1]) is not None:
            if frame.shape[0] * frame.shape[1] > MAX_PIXELS:
                raise UserError(f"{path}: frames over the limit of {MAX_PIXELS:,} pixels; shrink it")
            count += 1
            reached = video.get(cv2.CAP_PROP_POS_MSEC) / 1000 * video.get(cv2.CAP_PROP_FPS)
            yield frame

    if count == 0:
        raise UserError(f"{path}: neither an image nor a video that OpenCV can decode; convert it")
    # Some containers only estimate the count from the duration, so a video with uneven frames is judged by its time.
    if stated - max(count, reached + 1) > max(2, stated / 100):
        raise UserError(f"{path}: damaged, only {count} of {stated} frames can be decoded; copy or encode it again")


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


# ---------------------------------------------------------------- pickles and checkpoints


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

        if re.fullmatch(r"torch\._utils\._rebuild_(tensor|tensor_v2|parameter)", path):
            return super().find_class(module, name)
        if name == "_rebuild_npu_tensor":  # older Ascend files: torch's six arguments, and then the NPU's layout
            rebuild = super().find_class("torch._utils", "_rebuild_tensor_v2")
            return lambda *values: rebuild(*values[:6])
        return Ignored


def read_pickle(path: str | Path) -> Any:
    """A data pickle, without running code from it."""
    with open_file(path) as file:
        unpickler = SafeUnpickler(file, encoding="latin1")
        unpickler.strict = True
        try:
            return unpickler.load()
        except Exception as error:  # damaged bytes can raise almost anything
            raise UserError(f"{path}: not a pickle of dicts, lists and numpy arrays ({error}); save it so") from None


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


def encode_checkpoint(checkpoint: Record) -> bytes:
    """torch's zip file, with a checksum of every byte as the zip's comment, which torch.load ignores."""

    def portable(value: Any) -> Any:
        if torch.is_tensor(value):
            return value.cpu().contiguous()
        if isinstance(value, np.generic):  # torch.load(weights_only=True) refuses numpy's strings and numbers
            return value.item()
        return value

    buffer = io.BytesIO()
    torch.save(map_values(portable, checkpoint), buffer)
    data = buffer.getvalue()[:-2] + b"\x0e\0"  # the length of the comment
    return data + b"crc32 %08x" % zlib.crc32(data)


def decode_checkpoint(data: bytes, source: str) -> Any:
    if data[8:10] == b'{"':
        return require("safetensors.torch", source, "safetensors").load(data)
    if data.startswith(b"\x08"):  # ONNX
        return import_file("compat/centerface.py", source).read_onnx(require("onnx", source), data)

    if data.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        if data[-22:-18] == b"PK\5\6":  # without a comment, the last 22 bytes are zip's end record
            is_whole = archive.testzip() is None
        else:
            is_whole = data[-14:] == b"crc32 %08x" % zlib.crc32(data[:-14])
        if not is_whole:
            raise ValueError("wrong checksum")
        if any(name.endswith("constants.pkl") for name in archive.namelist()):
            raise ValueError("TorchScript holds code")

    safe: Any = types.ModuleType("safe_pickle")  # this unpickler decides what is built, not weights_only
    safe.Unpickler = SafeUnpickler
    safe.load = lambda file, **options: SafeUnpickler(file, **options).load()
    return torch.load(io.BytesIO(data), map_location="cpu", pickle_module=safe, weights_only=False)


def read_checkpoint(source: str | Path) -> Record:
    """Anyone's checkpoint, without running code from it: weights under "state_dict", its origin under "source"."""
    source = str(source)
    path = download(source) if re.match(r"hf:|https?://", source) else find_weights(source)
    if source.startswith("hf:") and path.name.endswith(".index.json"):
        shards = sorted(set(read_json(path)["weight_map"].values()))
        found = {name: value for shard in shards for name, value in read_weights(download(source, [shard])).items()}
    else:
        found = read_weights(path)

    others = {name: value for name, value in found.items() if not torch.is_tensor(value)}
    is_ours = {"format", "checksums"} <= others.keys()
    return others | {"state_dict": load_state(found), "source": source, "ours": is_ours}


def find_weights(source: str) -> Path:
    """The file `source`; or, where there is none, the published weights of that name in compat/."""
    if os.path.exists(source) or re.search(r"[/\\]|\.(pth?|pyth|ckpt|bin|tar|safetensors)$", source):
        return Path(source)

    tables = [import_path(path).WEIGHTS for path in sorted(HERE.glob("compat/*_weights.py"))]
    published = dict(collections.ChainMap(*tables))
    if source in published:
        url, sha256 = published[source]
        return download(url, sha256=sha256)

    close = difflib.get_close_matches(source, published)
    fix = f"did you mean {', '.join(close)}?" if close else "the names are in plainvision's compat/TASK_weights.py"
    raise UserError(f"{source}: no such file, and no weights of that name here; {fix}")


def read_weights(path: Path) -> Record:
    data = read_bytes(path)
    try:
        found = decode_checkpoint(data, str(path))
        if not isinstance(found, dict) or not load_state(found):
            raise ValueError("no state dict in it")
    except UserError:
        raise
    except Exception as error:  # damaged bytes can raise almost anything
        raise UserError(f"{path}: damaged, or not a checkpoint ({str(error)[:80]}); check the file") from None
    return found


def load_weights(model: nn.Module, checkpoint: Record, fresh: str | None = None) -> bool:
    """Every tensor must fit, except that those whose names match `fresh` may be absent, spare or of another size.

    Returns whether all of the model's were loaded.
    """
    given = checkpoint["state_dict"]
    own = model.state_dict()
    fitting = {name: given[name] for name in own if name in given and given[name].shape == own[name].shape}
    odd = [name for name in own | given if name not in fitting and not name.endswith("num_batches_tracked")]
    refuse_misfits([name for name in odd if not (fresh and re.match(fresh, name))], checkpoint, own)
    model.load_state_dict(own | fitting)

    parts = sorted({name.split(".")[0] for name in odd if name in own})
    summary = f"; reinitialised {', '.join(parts)}" if parts else ""
    log(f"loaded {len(fitting)} of {len(own)} tensors from {checkpoint['source']}{summary}")
    return not parts


def refuse_misfits(names: list[str], checkpoint: Record, own: Record) -> None:
    if names:
        name = names[0]
        there, here = (
            tuple(side[name].shape) if name in side else "absent" for side in (checkpoint["state_dict"], own)
        )
        raise UserError(
            f"{checkpoint['source']} does not fit this model in {len(names)} tensors: {name} is {there} in the "
            f"file and {here} in the model; check --checkpoint, --model and the data"
        )


# ---- downloads

HUB_FILES = ("model.safetensors", "pytorch_model.bin", "model.safetensors.index.json", "pytorch_model.bin.index.json")


def download(source: str, names: Sequence[str] = HUB_FILES, sha256: str = "") -> Path:
    """A local copy of a URL, or of one of `names` in hf:owner/name[@revision]. The cache comes first."""
    if source.startswith("hf:"):
        return download_from_hub(source, names)

    path = Path(torch.hub.get_dir(), "checkpoints", f"url-{hashlib.sha256(source.encode()).hexdigest()[:24]}.pth")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            fetched = Path(folder, "download")
            log(f"downloading {source}")
            download_checkpoint(source, fetched, sha256)
            fetched.replace(path)
    return path


def download_checkpoint(url: str, path: Path, sha256: str) -> None:
    """`sha256` may be only the first digits, or empty."""
    with contextlib.ExitStack() as restore:
        restore.callback(socket.setdefaulttimeout, socket.getdefaulttimeout())
        socket.setdefaulttimeout(60)  # torch would wait for ever
        for pause in (0, 1, 2):
            time.sleep(pause)
            try:
                torch.hub.download_url_to_file(url, str(path), sha256 or None, progress=sys.stderr.isatty())
                if not sha256:  # with one, it may be any kind of file
                    decode_checkpoint(read_bytes(path), url)  # never cache an error page, or half a file
                return
            except UserError:
                raise
            except Exception as error:  # a network, and damaged bytes, can raise almost anything
                problem = error
            if isinstance(problem, urllib.error.HTTPError) and problem.code in (401, 403, 404):
                break
    raise UserError(f"{url}: download failed ({problem!s:.200}); check the address, or give a local file")


def download_from_hub(source: str, names: Sequence[str]) -> Path:
    hub = require("huggingface_hub", source)
    repository, _, revision = source.removeprefix("hf:").removeprefix("//").partition("@")
    for name in names:
        with contextlib.suppress(Exception):  # not in the cache
            return Path(hub.hf_hub_download(repository, name, revision=revision or None, local_files_only=True))

    errors = importlib.import_module("huggingface_hub.errors")
    for name in names:
        try:
            return Path(hub.hf_hub_download(repository, name, revision=revision or None))
        except errors.LocalEntryNotFoundError:
            raise UserError(f"{source}: not in the cache, and the hub cannot be reached; check the network") from None
        except errors.EntryNotFoundError:
            continue
        except errors.GatedRepoError:
            raise UserError(f"{source} is gated; accept its terms on the hub, and set HF_TOKEN") from None
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
            raise UserError(
                f"{source}: no such model or revision on the hub; check the name, or set HF_TOKEN"
            ) from None
        except Exception as error:
            raise UserError(f"{source}: download failed ({error!s:.200}); try again, or give a local file") from None
    raise UserError(f"{source} has no {names[0]}; download its weights, and give that file")


# ---------------------------------------------------------------- for scripts copied from version 0.1.0 alone


def list_inputs(inputs: Sequence[str]) -> Iterator[str]:
    """The files named, and the images in the folders named."""
    for path in inputs:
        files = list(list_images(Path(path))) if os.path.isdir(path) else [path]
        if not files:
            raise UserError(f"{path}: no images in this folder; name the folder that holds them")
        yield from files


def read_frames(inputs: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
    """(name, BGR image) for images, folders of images and videos; frame 7 of a video is named video.mp4#7."""
    for path in list_inputs(inputs):
        if path.lower().endswith(IMAGE_TYPES) or not os.path.exists(path):
            yield path, read_image(path)
        else:
            yield from ((f"{path}#{position}", frame) for position, frame in enumerate(read_video(path)))


_BatchReader = BatchReader
