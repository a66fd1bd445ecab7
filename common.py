"""Everything that is not about a task: flags, files, checkpoints, devices, processes and the run folder.

One rule makes a resume exact: all randomness is a function of the seed and a position, never of history.
Sample order follows (seed, epoch), augmentation (seed, epoch, index), on-device draws (seed, step, micro-step, rank).
So a data set or a model may draw from the global generators of random, numpy and torch as it likes.
"""

import argparse
import codecs
import collections
import contextlib
import ctypes
import datetime
import errno
import functools
import hashlib
import importlib
import io
import itertools
import json
import math
import os
import pickle
import random
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import types
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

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
MAX_PIXELS = 2**27  # 134 million: a larger image is refused before it is decoded
FOREIGN = ("*.pth", "*.pyth", "checkpoints/*.pyth")  # where the originals leave checkpoints in a run folder
NOT_FINITE = "these weights were not saved: check the data, or start --fresh with a lower --lr, --clip or --amp off"
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]

# ---------------------------------------------------------------- five functions that also work pasted alone


def seed_everything(*position: int) -> None:
    """Seed random, numpy and torch from any number of integers, such as (seed, epoch, index)."""
    seed = int.from_bytes(hashlib.blake2b(repr([int(p) for p in position]).encode(), digest_size=4).digest(), "big")
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    for device in (torch.cuda, getattr(torch, "npu", None)):
        if device and device.is_initialized():
            device.manual_seed(seed)
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)


def init_distributed(device: torch.device, rank: int = -1, world_size: int = -1, url: str = "env://") -> str:
    """Join the processes at `url` (by default torchrun's) and return the backend: nccl, hccl or gloo."""
    store, rank, world_size = next(dist.rendezvous(url, rank, world_size))
    # torchrun keeps its store over a restart, with the addresses of the dead processes in it
    store = dist.PrefixStore("attempt" + os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    backend = {"cuda": "nccl", "npu": "hccl"}.get(device.type, "gloo")
    if backend == "nccl":  # it refuses two ranks on one card; ids cannot tell, as each rank may see its own card 0
        store.set(f"card{rank}", f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}")
        if len({store.get(f"card{r}") for r in range(world_size)}) < world_size or not dist.is_nccl_available():
            backend = "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
    return backend


def grad_scaler(device: torch.device, fp16: bool) -> Any:
    """The device's loss scaler. Where none is needed or offered, one with the same methods that does nothing."""
    if fp16 and device.type == "npu":  # only its own sees overflow on chips that clamp
        return torch.get_device_module("npu").amp.GradScaler()
    if fp16 and device.type in ("cuda", "cpu"):
        return torch.amp.GradScaler(device.type)
    return torch.amp.GradScaler("cpu", enabled=False)


def lr_schedule(
    name: str, step: int, total: int, warmup: int = 0, drops: Sequence[int] = ()
) -> tuple[float, float | None]:
    """For update `step` (from 0) of `total`: the share of the peak learning rate, and the momentum if it cycles."""
    momentum = None
    if name == "cosine":
        factor = (1 + math.cos(math.pi * step / total)) / 2
    elif name == "step":
        factor = 0.1 ** sum(step >= drop for drop in drops)
    else:  # torch's OneCycleLR, which however divides by zero when the rise is one step long
        linear = {"onecycle": False, "onecycle_linear": True}[name]
        peak = (0.05 if linear else 0.3) * total - 1
        rising = step <= peak and peak > 0
        done = step / peak if rising else (step - peak) / (total - 1 - peak)
        done = done if linear else (1 - math.cos(math.pi * done)) / 2
        start, end = (1 / 25, 1.0) if rising else (1.0, 1 / 25e4)
        factor = start + (end - start) * done
        if not linear:
            momentum = 0.95 - 0.1 * done if rising else 0.85 + 0.1 * done
    return factor * min(1, (step + 1) / (warmup + 1)), momentum


def load_state(source: Any) -> dict[str, Tensor]:
    """The weights in a checkpoint (a path, or what torch.load returned), without DDP's and compile's prefixes."""
    state = source if isinstance(source, dict) else torch.load(source, map_location="cpu", weights_only=True)
    for key in ("state_dict", "model_state_dict", "model_state", "model"):
        if isinstance(state.get(key), dict):
            state = state[key]
            break
    prefix = re.compile(r"^(module\.|_orig_mod\.)+")
    return {prefix.sub("", str(name)): value for name, value in state.items() if isinstance(value, torch.Tensor)}


# ---------------------------------------------------------------- messages


class UserError(Exception):
    """A mistake of the user's: shown as one line, with no traceback."""


_log = types.SimpleNamespace(file=io.StringIO())  # train.log, once the folder is known to be this run's


def log(message: str, show: bool = True) -> None:
    """Print from rank 0 only, and add to the run's train.log."""
    if not (dist.is_initialized() and dist.get_rank()):
        if show:
            tqdm.write(message)
            sys.stdout.flush()
        print(time.strftime("%Y-%m-%d %H:%M:%S"), message, file=_log.file, flush=True)


def _explain(error: Exception) -> str | None:
    """The line for an error that the user can mend; None for a bug."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and (error.filename or error.errno in (errno.ENOSPC, errno.EDQUOT)):
        return f"{error.filename or 'the run folder'}: {error.strerror}; mend that and run the same command again"
    advice = {
        r"shared memory|</torch_": "out of shared memory: lower --workers (0 needs none), or enlarge /dev/shm",
        r"out of memory|can't allocate memory": "out of device memory: raise --accum, which splits each batch into "
        "smaller parts, or lower --test_batch_size",
        r"by peer|gloo.*Broken pipe": "another process of this run has died; run the same command to resume",
        r"EADDRINUSE|ddress already in use": "the port on which the processes meet is taken: choose another --port",
    }
    found = (line for pattern, line in advice.items() if re.search(pattern, str(error)))
    return next(found, None) if isinstance(error, RuntimeError) else None


def command(main: Callable[..., None]) -> Callable[..., None]:
    """Decorate `main` so that a user's mistake ends in one `error:` line, while a bug keeps its traceback."""

    @functools.wraps(main)
    def wrapped(*argv: Any) -> None:
        try:
            main(*argv)
        except KeyboardInterrupt:
            sys.exit(130)
        except Exception as error:
            if not (line := _explain(error)):
                raise
            if os.environ.get("RANK", "0") != "0":
                time.sleep(3)  # rank 0 probably has the same to say, and then the launcher ends us
            print("error:", " ".join(line.split()), file=sys.stderr)
            sys.exit(2)

    return wrapped


def require(module: str, purpose: str, package: str = "") -> Any:
    """Import an optional extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{purpose} needs {package or module} ({error}): pip install {package or module}") from None


# ---------------------------------------------------------------- flags


def number(kind: type, low: float = 0, high: float = math.inf) -> Callable[[str], Any]:
    """A flag type: an int or a float within bounds."""

    def parse(text: str) -> Any:
        if not low <= kind(text) <= high:
            bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return kind(text)

    parse.__name__ = kind.__name__
    return parse


def integers(text: str) -> list[int]:
    return [int(part) for part in text.split(",") if part.strip()]


COUNT, NATURAL, AMOUNT, SHARE = number(int, 1), number(int), number(float), number(float, 0, 1)


class Parser(argparse.ArgumentParser):
    """The flags of all scripts. Those in the groups data, model and training identify a run; the others may change."""

    def __init__(self, task: str, doc: str | None, recipes: dict[str, Record]) -> None:
        about, _, examples = (doc or "").partition("\n\n")
        table = "".join(f"  {name}: {_as_text(values)}\n" for name, values in recipes.items())
        super().__init__(
            usage="%(prog)s [flags]",
            description=about,
            epilog=f"recipes:\n{table}\nexamples:\n{examples}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.task, self.recipes = task, recipes
        self.groups: Record = {}
        self.hidden: Record = {"max_cards": 1}  # how many cards to take when --gpus does not say
        self.flags: dict[str, argparse.Action] = {}
        self.group_of: dict[str, str] = {}
        add = self.group("data")
        add("--data", "the data set; its layout is recognised")
        add = self.group("model")
        add("--model", "architecture; read from the checkpoint where that tells")
        add = self.group("training")
        add("--recipe", "a table of flag values, listed below", None, list(recipes), "-n")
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
        add("--seed", "drawn and logged if not given", None, NATURAL)
        add = self.group("testing")
        add("--test", "evaluate only", False)
        add("--predict", "run on unlabelled input", nargs="+", metavar="INPUT")
        add("--test_batch_size", "per process", 32, COUNT)
        add("--eval_every", "validate every N epochs; 0 is only at the end", 1, NATURAL)
        add("--eval_steps", "validate every N updates instead", None, COUNT)
        add = self.group("run folder")
        add("--work_dir", "the run folder; otherwise SAVE_PATH/NAME")
        add("--save_path", "where run folders go", "work_dirs")
        add("--name", "otherwise made of task, model, recipe, data and seed")
        add("--fresh", "start over; the old folder is moved aside", False)
        add("--resume", "continue the run in --checkpoint or latest.pth, and fail if there is none", False)
        add("--save_steps", "also write latest.pth every N updates", None, COUNT)
        add("--keep_every", "keep epoch_N.pth every N epochs", 0, NATURAL)
        add("--tensorboard", "also log to TensorBoard", False)
        add("--profile", "trace a few steps and list the top operators", False)
        add = self.group("devices and processes")
        add("--device", "where to run", "auto", ["auto", "cpu", "cuda", "gpu", "npu", "mps"])
        add("--gpus", "ids among the visible cards, as 0,1; -1 is all", None, integers)
        add("--nprocs", "start N local processes", None, COUNT)
        add("--launcher", "what started us", "auto", ["auto", "none", "pytorch", "slurm"], "-launcher")
        add("--ip", "address of rank 0, for one command per rank", "127.0.0.1")
        add("--port", "its port; otherwise 29500, or under Slurm made of the job id", None, number(int, 1, 65535))
        add("--world_size", "number of such commands", None, int)
        add("--rank_id", "this command's rank", None, NATURAL)
        add("--local_rank", "rank on this machine; with no launcher, also the rank", None, NATURAL)
        add("--accum", "split each process's batch into N micro-steps", 1, COUNT)
        add("--workers", "loader processes per process; otherwise chosen from the cores", None, NATURAL)
        add("--compile", "train through torch.compile", False)
        add("--deterministic", "repeatable kernels only, and no cuDNN benchmarking", False)
        add("--not_cuda_benchmark", "no cuDNN benchmarking", False)
        add("--fp32", "full float32: no TF32 on cuda, no HF32 on npu", False)
        add("--hf32", "npu: HF32 convolutions", False)
        add("--use_fp32", "no mixed precision; npu: also keep dtypes and plain layouts", False)
        add("--bin_mode", "npu: precompiled operators only", 0, int, nargs="?", const=1)

    def group(self, title: str) -> Callable[..., None]:
        """A function add(flag, help, default, type or choices, aliases...) for the group `title`."""
        if title not in self.groups:
            self.groups[title] = self.add_argument_group(title)

        def add(flag: str, text: str, default: Any = None, kind: Any = str, *aliases: str, **more: Any) -> None:
            if default is False:
                more.setdefault("action", "store_true")
            else:
                more["choices" if isinstance(kind, list) else "type"] = kind
            action = self.groups[title].add_argument(flag, *aliases, help=text, default=default, **more)
            self.flags[action.dest], self.group_of[action.dest] = action, title

        return add

    def settings(self, title: str, **defaults: Any) -> None:
        """Values in the group `title` that have no flag: only a recipe or a config sets them."""
        self.hidden |= defaults
        self.group_of |= dict.fromkeys(defaults, title)

    def alias(self, **names: str) -> None:
        """Accept an original's spellings: alias(num_steps="total_iter")."""
        for theirs, ours in names.items():
            self.flags[ours].option_strings = [*self.flags[ours].option_strings, f"--{theirs}"]
            self._option_string_actions[f"--{theirs}"] = self.flags[ours]

    def format_help(self) -> str:
        for action in self.flags.values():
            if action.default and "(default" not in str(action.help):
                action.help = f"{action.help} (default: %(default)s)"
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")

    def typed(self, argv: Sequence[str] | None) -> Record:
        """The flags that were typed, in either spelling: --work_dir or --work-dir."""
        words: list[str] = []
        for word in sys.argv[1:] if argv is None else argv:
            if word.isdigit() and words[-2:-1] == ["--gpus"]:  # --gpus 0 1
                words[-1] += f",{word}"
            else:
                words.append(re.sub(r"(?<=^--)[\w-]+", lambda name: name[0].replace("-", "_"), word))
        found = self.parse_intermixed_args(words, Args(**dict.fromkeys(self.flags)))
        given = {name: value for name, value in vars(found).items() if value not in (None, [])}
        if "epochs" in given and "total_iter" in given:
            self.error("give --epochs or --total_iter, not both")
        if "test" in given and "predict" in given:
            self.error("give --test or --predict, not both")
        return given

    def resolve(self, typed: Record, standard: str, config: Record | None = None) -> Args:
        """Defaults, then recipe, config and typed flags. The `standard` recipe applies when only data is named."""
        own_data = bool(config) or any(self.group_of.get(name) == "data" for name in typed)
        trained = "checkpoint" in typed and ("test" in typed or "predict" in typed)  # such weights need not be a demo's
        recipe = typed.get("recipe") or (None if config else standard if own_data or trained else "demo")
        values = self.hidden | {name: action.default for name, action in self.flags.items()}
        for layer in (self.recipes.get(recipe or "", {}), config or {}, typed):
            values.update(_with_rivals(layer))
        args = Args(**values | {"recipe": recipe}, task=self.task, typed=set(typed), own_data=own_data)
        args.explicit, args.group_of = set(_with_rivals(config or {}) | _with_rivals(typed)), self.group_of
        return args


def _with_rivals(values: Record) -> Record:
    """Length and validation interval come in two units; setting one clears the other."""
    rivals = {"epochs": "total_iter", "total_iter": "epochs", "eval_every": "eval_steps"}
    return {rivals[name]: None for name in rivals if name in values} | values


def _settings(args: Args) -> Record:
    names = [name for name, group in args.group_of.items() if group in ("data", "model", "training")]
    return json.loads(json.dumps({name: getattr(args, name) for name in names}))


def _as_text(values: Record) -> str:
    return "  ".join(f"{name} {f'{v:.4g}' if isinstance(v, float) else v}" for name, v in values.items())


# ---------------------------------------------------------------- files


def read_bytes(path: str | Path) -> bytes:
    if not Path(path).is_file():
        raise UserError(f"{path}: {'a folder, not a file' if Path(path).is_dir() else 'no such file'}; check the path")
    return Path(path).read_bytes()


def read_text(path: str | Path) -> str:
    """Text as editors save it: UTF-8 or UTF-16 with or without a byte-order mark, or Windows-1252; any line ends."""
    data = read_bytes(path)
    try:
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise UserError(f"{path}: not a text file; check the path")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: str | Path) -> list[str]:
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def write_file(path: Path, data: bytes, keep_old_as: Path | None = None) -> None:
    """Write atomically: a kill or a full disk leaves the old file whole."""
    partial = path.with_name(path.name + ".partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            file.write(data)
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


def list_folder(folder: Path) -> list[str]:
    """Names in natural order (2 before 10), less what operating systems, archives and notebooks leave behind."""
    names = [name for name in os.listdir(folder) if not re.match(r"\.|__MACOSX$|__pycache__$|@eaDir$|\$RECYCLE", name)]
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name))


def is_image(name: str) -> bool:
    return name.lower().endswith((".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp"))


def list_images(folder: Path) -> Iterator[str]:
    """Relative paths, at any depth."""
    for name in list_folder(folder):
        if is_image(name):
            yield name
        elif (folder / name).is_dir():
            yield from (f"{name}/{inner}" for inner in list_images(folder / name))


def stated_size(file: BinaryIO) -> tuple[int, int]:
    """(height, width) from the header of a JPEG or PNG, where a small file can hold a huge image; else (0, 0)."""
    head = file.read(24)
    if head.startswith(b"\x89PNG") and len(head) == 24:
        return struct.unpack(">II", head[16:])[::-1]
    at = 2
    while head.startswith(b"\xff\xd8") and file.seek(at) and len(part := file.read(9)) == 9:
        if part[0] == 0xFF and part[1] & 0xF0 == 0xC0 and part[1] not in (0xC4, 0xC8, 0xCC):  # the frame header
            return struct.unpack(">HH", part[5:])
        at += 1 if part[0] != 0xFF or part[1] == 0xFF else 2 + int.from_bytes(part[2:4], "big")
    return 0, 0


def read_image(path: str | Path, flags: int = cv2.IMREAD_COLOR) -> np.ndarray:
    """(H, W, 3) uint8 BGR, upright. Not cv2.imread: that completes half a JPEG, and crashes on odd file names."""
    data = read_bytes(path)
    if (pixels := math.prod(stated_size(io.BytesIO(data)))) > MAX_PIXELS:
        raise UserError(f"{path}: {pixels:,} pixels, over the limit of {MAX_PIXELS:,}; shrink or remove it")
    with contextlib.suppress(cv2.error):
        if (image := cv2.imdecode(np.frombuffer(data, np.uint8), flags)) is not None:
            return image
    raise UserError(f"{path}: truncated, or not an image; replace or remove it")


def write_image(path: Path, image: np.ndarray) -> None:
    write_file(path, cv2.imencode(path.suffix, image)[1].tobytes())


def list_inputs(inputs: Sequence[str]) -> Iterator[Path]:
    """The files named, and the images in the folders named, at any depth."""
    for path in map(Path, inputs):
        names = list(list_images(path)) if path.is_dir() else [""]
        if not names:
            raise UserError(f"{path}: no images in this folder; name the folder that holds them")
        yield from (path / name for name in names)


def read_frames(inputs: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
    """(name, BGR image) for images, folders of images and videos; frame 7 of a video is named video.mp4#7."""
    for path in list_inputs(inputs):
        if is_image(path.name) or not path.exists():
            yield str(path), read_image(path)
        else:
            video = cv2.VideoCapture(str(path))
            found, frame = video.read()
            if not found:
                raise UserError(f"{path}: neither an image nor a video that OpenCV can decode; convert it")
            while found:
                yield f"{path}#{int(video.get(cv2.CAP_PROP_POS_FRAMES)) - 1}", frame
                found, frame = video.read()


class Packed:
    """A read-only list in one flat tensor that all workers share. Each would copy a plain list, just by reading it."""

    def __init__(self, items: Iterable[Any]) -> None:
        data, ends = bytearray(b"\0"), [1]  # torch refuses an empty buffer
        for item in items:
            data += pickle.dumps(item, protocol=4)
            ends.append(len(data))
        self.data, self.ends = torch.frombuffer(data, dtype=torch.uint8), torch.tensor(ends)
        self.checksum = zlib.crc32(data)

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, index: int) -> Any:
        ends = self.ends.numpy()
        return pickle.loads(self.data.numpy()[ends[index] : ends[index + 1]].data)


# ---------------------------------------------------------------- pickles and checkpoints


class _Ignored(dict):
    """Takes the place of a foreign object in a checkpoint, so that none of its code is imported or run."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...
    def __call__(self, *args: Any) -> None: ...
    def __setstate__(self, state: Any) -> None: ...
    def extend(self, items: Any) -> None: ...

    __hash__ = object.__hash__  # type: ignore[assignment]


class _DataUnpickler(pickle.Unpickler):
    """Builds plain containers and numpy arrays, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}".replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        array = np.zeros(1)
        allowed = {
            "numpy.ndarray": np.ndarray,
            "numpy.dtype": np.dtype,
            "numpy.core.multiarray._reconstruct": array.__reduce__()[0],
            "numpy.core.multiarray.scalar": array[0].__reduce__()[0],
            "numpy.core.numeric._frombuffer": array.__reduce_ex__(5)[0],
            "_codecs.encode": lambda text, _: text.encode("latin1"),
            "collections.OrderedDict": collections.OrderedDict,
            "collections.defaultdict": lambda *_: {},
        } | {f"builtins.{kind.__name__}": kind for kind in (bytes, set, list, dict, int, range)}
        if path not in allowed:
            raise pickle.UnpicklingError(f"it holds {path}, and loading that could run code")
        return allowed[path]


class _CheckpointUnpickler(_DataUnpickler):
    """Also builds tensors, and passes over all other objects."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_parameter"):
            return getattr(torch._utils, name)
        try:
            return super().find_class(module, name)
        except pickle.UnpicklingError:
            return _Ignored


def read_pickle(path: str | Path) -> Any:
    """A data pickle, without running code from it."""
    with open(path, "rb") as file:
        try:
            return _DataUnpickler(file, encoding="latin1").load()
        except Exception as error:  # damaged bytes can raise almost anything
            raise UserError(f"{path}: not a pickle of dicts, lists and numpy arrays ({error}); save it so") from None


def download(source: str, names: Sequence[str] = ("model.safetensors", "pytorch_model.bin")) -> Path:
    """A local copy of a URL, or of one of `names` in hf:owner/name. The cache comes first, for offline nodes."""
    if source.startswith("hf:"):
        hub = require("huggingface_hub", source)
        for offline, name in itertools.product((True, False), names):
            with contextlib.suppress(Exception):
                return Path(hub.hf_hub_download(source[3:], name, local_files_only=offline))
        raise UserError(f"{source}: no {names[0]} on the hub or in its cache; check the name and the network")
    name = source.split("?")[0].split("/")[-1]
    path = Path(torch.hub.get_dir(), "checkpoints", f"{hashlib.sha256(source.encode()).hexdigest()[:12]}-{name}")
    if not path.exists():
        import urllib.request

        try:
            with urllib.request.urlopen(source, timeout=60) as reply:
                data = reply.read()
        except Exception as error:
            raise UserError(f"{source}: download failed ({error}); check the address, or give a local file") from None
        _decode_checkpoint(data, source)  # never cache an error page
        write_file(path, data)
    return path


def _seal(data: bytes) -> bytes:
    """A checksum of every byte, kept as the zip file's comment, which torch.load passes over."""
    return b"crc32 %08x" % zlib.crc32(data)


def _decode_checkpoint(data: bytes, source: str | Path) -> Record:
    safetensors = require("safetensors.torch", str(source), "safetensors") if data[8:10] == b'{"' else None
    try:
        if data.startswith(b"PK\3\4") and not safetensors:
            archive = zipfile.ZipFile(io.BytesIO(data))
            sealed = data[-22:-18] != b"PK\5\6"  # without a comment, the last 22 bytes are zip's end record
            if _seal(data[:-14]) != data[-14:] if sealed else archive.testzip():
                raise ValueError("wrong checksum")
            if any(name.endswith("constants.pkl") for name in archive.namelist()):
                raise ValueError("TorchScript holds code")
        if safetensors:
            found = safetensors.load(data)
        else:  # safe in spite of weights_only=False: the unpickler above decides what is built
            safe: Any = types.ModuleType("safe_pickle")
            safe.Unpickler, safe.load = _CheckpointUnpickler, lambda f, **kw: _CheckpointUnpickler(f, **kw).load()
            found = torch.load(io.BytesIO(data), map_location="cpu", pickle_module=safe, weights_only=False)
        if not isinstance(found, dict) or not (state := load_state(found)):
            raise ValueError("no state dict in it")
    except Exception as error:  # damaged bytes can raise almost anything
        raise UserError(f"{source}: damaged, or not a checkpoint ({str(error)[:80]}); check the file") from None
    return {name: value for name, value in found.items() if not torch.is_tensor(value)} | {"state_dict": state}


def _is_ours(checkpoint: Record) -> bool:
    return isinstance(checkpoint.get("format"), int) and "settings" in checkpoint


def read_checkpoint(source: str | Path) -> Record:
    """Anyone's checkpoint, without running code from it: weights under "state_dict", its origin under "source"."""
    path = download(str(source)) if re.match(r"hf:|https?://", str(source)) else source
    return _decode_checkpoint(read_bytes(path), source) | {"source": str(source)}


def load_weights(model: nn.Module, checkpoint: Record, fresh: str | None = None) -> None:
    """Every tensor must fit, except that those whose names match `fresh` may be absent, spare or of another size."""
    given, own = checkpoint["state_dict"], model.state_dict()
    fitting = {name: given[name] for name in own if name in given and given[name].shape == own[name].shape}
    odd = [name for name in own | given if name not in fitting and not name.endswith("num_batches_tracked")]
    if wrong := [name for name in odd if not (fresh and re.match(fresh, name))]:
        there, here = (tuple(side[wrong[0]].shape) if wrong[0] in side else "absent" for side in (given, own))
        raise UserError(
            f"{checkpoint['source']} does not fit this model in {len(wrong)} tensors: {wrong[0]} is {there} in the "
            f"file and {here} in the model; check --checkpoint, --model and the data"
        )
    model.load_state_dict(own | fitting)
    anew = sorted({name.split(".")[0] for name in odd if name in own})
    summary = f"; starting fresh in {', '.join(anew)}" if anew else ""
    log(f"loaded {len(fitting)} of {len(own)} tensors from {checkpoint['source']}{summary}")


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_tensors(function, item) for key, item in value.items()}
    return function(value) if torch.is_tensor(value) else value


def _encode_checkpoint(checkpoint: Record) -> bytes:
    buffer = io.BytesIO()
    torch.save(_map_tensors(lambda tensor: tensor.detach().cpu().contiguous(), checkpoint), buffer)
    data = buffer.getvalue()[:-2] + b"\x0e\0"  # the length of the comment
    return data + _seal(data)


def _load_optimizer(optimizer: torch.optim.Optimizer, saved: Any) -> bool:
    """Take the moments, which are stored by position, if they fit; the settings stay ours."""
    params = [p for group in optimizer.param_groups for p in group["params"]]
    if not isinstance(saved, dict) or "param_groups" not in saved:
        return False
    states = [dict(saved["state"].get(i, {})) for group in saved["param_groups"] for i in group["params"]]
    needed = "momentum_buffer" if "momentum" in optimizer.defaults else "exp_avg"
    if len(states) != len(params):
        return False
    for p, state in zip(params, states, strict=True):
        if state and getattr(state.get(needed), "shape", None) != p.shape:
            return False
        for name, value in state.items():  # fused kernels need the parameter's own memory layout
            state[name] = int(value) if name == "step" else torch.empty_like(p).copy_(value)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {i: s for i, s in enumerate(states) if s}})
    return True


# ---------------------------------------------------------------- class scores, for two of the scripts


def accuracy(ranked: np.ndarray, labels: np.ndarray, classes: int) -> Record:
    """From the best classes of each sample (N, up to 5). Top-5 says nothing with five classes or fewer."""
    hits = ranked == labels[:, None]
    top5 = 100 * float(hits[:, :5].any(1).mean()) if classes > 5 else None
    return {"samples": len(labels), "top1": 100 * float(hits[:, 0].mean()), "top5": top5}


def top_classes(name: str, scores: np.ndarray, names: Sequence[str]) -> Record:
    """An entry of predictions.json."""
    best = np.argsort(-scores, kind="stable")[:5].tolist()
    return {"input": name, "top": [{"label": k, "name": names[k], "score": float(scores[k])} for k in best]}


# ---------------------------------------------------------------- devices and processes


def _find_cards(args: Args) -> tuple[str, list[int]]:
    """The kind of device, and the ids of the cards to use."""

    def count(kind: str) -> int:
        module = getattr(torch, kind, None)
        return module.device_count() if module and module.is_available() else 0

    kind = "cuda" if args.device == "gpu" else args.device
    if kind == "npu":
        require("torch_npu", "--device npu")
    if kind == "auto":
        kind = next((kind for kind in ("cuda", "npu", "mps") if count(kind)), "cpu")
        if kind == "cpu" and args.gpus:
            raise UserError(f"--gpus: torch {torch.__version__} finds no GPU; add --device cpu to train without one")
    if kind == "cpu":
        return kind, []
    if not count(kind):
        raise UserError(f"--device {kind}: torch {torch.__version__} finds none; check the driver, or use --device cpu")
    visible = list(range(count(kind)))
    cards = visible if args.gpus in (None, [-1]) else args.gpus
    if not set(cards) <= set(visible):
        raise UserError(f"--gpus {cards}: the visible {kind} ids are {visible}; choose among them")
    return kind, cards


def _find_rank(args: Args) -> tuple[int, int, int, str] | None:
    """Rank, world size, local rank and meeting place, if a launcher or the flags give them."""
    env = os.environ
    if "PLAINVISION_PARENT" in env or (args.launcher in ("auto", "pytorch") and {"RANK", "WORLD_SIZE"} <= set(env)):
        return int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", args.local_rank or 0)), "env://"
    rank = args.rank_id if args.rank_id is not None else args.local_rank
    # only srun sets SLURM_STEP_*; a batch script is one process whatever its SLURM_NTASKS says
    if args.launcher in ("auto", "slurm") and rank is None and int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        first = re.findall(r"^(?:[^,\[]|\[.*?\])+", env["SLURM_STEP_NODELIST"])[0]  # gpu[03-05,9],big1 -> gpu03
        host = "127.0.0.1" if env.get("SLURM_STEP_NUM_NODES") == "1" else re.sub(r"\[(\d+).*?\]", r"\1", first)
        port = 15000 + (int(env["SLURM_JOB_ID"]) + 1009 * int(env.get("SLURM_STEP_ID", 0))) % 10000
        url = f"tcp://{args.ip if 'ip' in args.typed else host}:{args.port or port}"
        return int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_LOCALID"]), url
    if rank is None:
        return None
    world = max(args.world_size or 1, 1)
    if rank >= world:
        raise UserError(f"rank {rank} needs a --world_size above it: give the number of processes")
    return rank, world, rank if args.local_rank is None else args.local_rank, f"tcp://{args.ip}:{args.port or 29500}"


def _spawn(count: int) -> NoReturn:
    """Run this command `count` times, pass signals on, and end all when one fails."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    env = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    env |= os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": str(count)}
    env |= {"PLAINVISION_PARENT": str(os.getpid()), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    words = [sys.executable, *sys.orig_argv[1:]]
    ranks = [subprocess.Popen(words, env=env | {"RANK": str(r), "LOCAL_RANK": str(r)}) for r in range(count)]

    def pass_on(signum: int, frame: Any) -> None:
        for rank in ranks:
            rank.send_signal(signum)

    for signum in STOP_SIGNALS:
        signal.signal(signum, pass_on)
    while not any(codes := [rank.poll() for rank in ranks]) and None in codes:
        time.sleep(0.1)
    pass_on(signal.SIGTERM, None)
    for rank in ranks:
        with contextlib.suppress(subprocess.TimeoutExpired):
            rank.wait(30)
        rank.kill()
    code = next(filter(None, codes), 0)
    sys.exit(code if code >= 0 else 128 - code)


def _end_with_parent(signal_name: str) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, getattr(signal, signal_name))  # PR_SET_PDEATHSIG


def _watch_peers(group: Any, leaving: threading.Event) -> None:
    """A heartbeat. Without it a rank whose peer has died or frozen would wait in NCCL for ten minutes."""
    left = torch.zeros(1)
    while not left:
        left += leaving.wait(1)
        try:
            dist.all_reduce(left, group=group)
        except RuntimeError:
            if not leaving.wait(5):  # the main thread may have noticed too, and be on its way out
                print("error: another process of this run has died; run the same command to resume", file=sys.stderr)
                os._exit(2)
            return


def _tune_device(args: Args, device: torch.device) -> None:
    cv2.setNumThreads(0)
    if args.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)  # cuda has no such backward for grid_sample
    if device.type == "cpu" and sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        for threshold in (-1, -3):  # M_TRIM_ and M_MMAP_: reuse freed activations, and spare their page faults
            libc.mallopt(threshold, 2**30)
    if device.type in ("cuda", "npu"):
        torch.get_device_module(device.type).set_device(device)
    if device.type == "npu":
        npu = torch.get_device_module("npu")
        if args.bin_mode:
            npu.set_compile_mode(jit_compile=False)
        if args.use_fp32:
            npu.set_option({"ACL_PRECISION_MODE": "must_keep_origin_dtype"})
            npu.config.allow_internal_format = False
        if args.fp32:
            npu.conv.allow_hf32 = npu.matmul.allow_hf32 = False
        elif args.hf32:
            npu.conv.allow_hf32 = True


def _fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return {7: "fp16", 8: "bf16"}.get(min(torch.cuda.get_device_capability(device)[0], 8), "off")
    if device.type == "cpu":
        return "bf16" if getattr(torch.cpu, "_is_avx512_bf16_supported", bool)() else "off"
    return "fp16" if device.type == "npu" else "off"  # several npu operators lack bf16


def _lock(folder: Path) -> Any:
    """Hold the folder while the returned file is open. The system frees the lock of a process that dies."""
    folder.mkdir(parents=True, exist_ok=True)
    file = (folder / ".lock").open("a")
    for _ in range(50):  # a run that was just stopped may still be saving
        try:
            if sys.platform == "win32":
                (msvcrt := importlib.import_module("msvcrt")).locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                (fcntl := importlib.import_module("fcntl")).lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        except (BlockingIOError, PermissionError):
            time.sleep(0.2)
        except OSError as error:
            log(f"warning: {folder} cannot be locked ({error.strerror}); do not start two runs in it")
            return file
    raise UserError(f"{folder} is in use by a run that is still going; stop that, or choose another --work_dir")


# ---------------------------------------------------------------- loading


def _plan_step(
    order: np.ndarray, position: int, batch_size: int, world: int, accum: int, rank: int
) -> Iterator[tuple[list[int], float]]:
    """This rank's micro-batches for one update, each with its share of the update's samples."""
    batch = order[position * batch_size : (position + 1) * batch_size]
    for part in np.array_split(batch, world * accum)[rank::world]:
        yield (part if len(part) else batch[:1]).tolist(), len(part) / len(batch)  # an idle rank still has to step


class _BatchReader(torch.utils.data.Dataset):
    """Reads a whole batch in a worker, each sample under its own seed."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, job: tuple[tuple[int, ...], list[int], float]) -> Any:
        position, indices, share = job
        samples = []
        try:
            for index in indices:
                seed_everything(*position, index)
                samples.append(self.dataset[index])
        except (UserError, OSError) as error:
            return error  # raised here, it would come back wrapped in a traceback
        # samples of different sizes, as in flow validation, go in batches of their own
        shapes = [[np.shape(value) for value in sample.values()] for sample in samples]
        runs = [list(run) for _, run in itertools.groupby(range(len(samples)), shapes.__getitem__)]
        return [
            torch.utils.data.default_collate([samples[i] for i in run])
            | {"index": np.array([indices[i] for i in run]), "share": share}
            for run in runs
        ]


def _start_worker(_: int) -> None:
    _end_with_parent("SIGKILL")
    for signum in STOP_SIGNALS:  # they reach the whole process group, and the trainer needs its workers to the end
        signal.signal(signum, signal.SIG_IGN)
    cv2.setNumThreads(0)


def _unchanged(value: Any) -> Any:
    return value


def _load(dataset: Any, jobs: Iterable[Any], workers: int, device: torch.device) -> Iterator[list[Record]]:
    """The batches of each job, copied to the device one job ahead."""
    loader = torch.utils.data.DataLoader(
        _BatchReader(dataset),
        batch_size=None,
        sampler=jobs,
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=device.type in ("cuda", "npu"),
        worker_init_fn=_start_worker,
    )
    mask = getattr(signal, "pthread_sigmask", None)  # workers inherit it, which covers their first moments
    before = mask and mask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        source = iter(loader)
    finally:
        if mask:
            mask(signal.SIG_SETMASK, before)
    stream = torch.cuda.Stream() if device.type == "cuda" else None

    def to_device(tensor: Tensor) -> Tensor:
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            tensor = tensor.to(device, non_blocking=loader.pin_memory)
        if stream:
            tensor.record_stream(torch.cuda.current_stream())
        return tensor

    ready = None
    for batches in itertools.chain(source, [[]]):
        if isinstance(batches, Exception):
            raise batches
        if stream:  # for the last job's copy; the next one then overlaps that job's step
            torch.cuda.current_stream().wait_stream(stream)
        ahead = [_map_tensors(to_device, batch) for batch in batches]
        if ready:
            yield ready
        ready = ahead


# ---------------------------------------------------------------- the run


class Run:
    """Device, processes, seed and run folder of one command. The script drives; see any script's `main`."""

    def __init__(self, args: Args, needs_weights: bool = True) -> None:
        self.args, self._needs_weights = args, needs_weights
        self.training = not (args.test or args.predict)
        self.step = self.validated = 0  # updates done; and done at the last validation
        self._exits = contextlib.ExitStack()
        self._signal = 0
        self._window: list[Record] = []  # the losses of each update since the last line of metrics.jsonl
        self._unread: list[Any] = []  # the same while they are still on the device
        self._board: Any = None
        self._best: float | None = None
        self._profiler: Any = None
        self._modules: dict[str, nn.Module] = {}

    def __enter__(self) -> "Run":
        with contextlib.ExitStack() as self._exits:
            self._join()
            self.dir = self._find_folder()
            self.checkpoint, self._saved = self.from_rank_0(self._open_folder)
            self._choose()
            self._exits = self._exits.pop_all()
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if isinstance(error, Exception):
            with contextlib.suppress(OSError):
                log(f"error: {_explain(error) or repr(error)}", show=False)
        self._exits.close()
        _log.file = io.StringIO()
        if self.world > 1 and not error:
            dist.barrier(self._side)  # rank 0 may hold the store
            dist.destroy_process_group()

    # ---- set-up

    def _join(self) -> None:
        args = self.args
        kind, cards = _find_cards(args)
        place = _find_rank(args)
        if place is None:
            count = args.nprocs or (len(cards) if args.gpus else min(len(cards), args.max_cards)) or 1
            if (args.world_size or 1) > 1 and args.world_size != count:
                raise UserError(f"--world_size {args.world_size} needs each command's --rank_id; or use --nprocs")
            if count > 1:
                _spawn(count)
            if args.launcher in ("pytorch", "slurm"):
                log(f"--launcher {args.launcher}: not started by torchrun or srun, so this is one process")
        elif {"PLAINVISION_PARENT", "TORCHELASTIC_RUN_ID"} & set(os.environ):
            _end_with_parent("SIGTERM")  # if the launcher is killed, save and go
            if int(os.environ.get("PLAINVISION_PARENT", os.getppid())) != os.getppid() and sys.platform == "linux":
                sys.exit(1)
        self.rank, self.world, local_rank, url = place or (0, 1, 0, "")
        self.device = torch.device(kind, cards[local_rank % len(cards)]) if cards else torch.device("cpu")
        _tune_device(args, self.device)
        self._backend = ""
        if self.world > 1:
            if kind == "mps":
                raise UserError("--device mps trains in one process only: start it without a launcher or --nprocs")
            self._backend = init_distributed(self.device, self.rank, self.world, url)
            self._side = dist.new_group(backend="gloo")  # for objects and flags, which never wait for the device
        if kind == "cuda" and self._backend == "gloo":
            faster = f"torchrun --nproc_per_node {len(set(cards))}"
            log(f"warning: ranks share a card or NCCL is absent, so they use the slower gloo; faster: {faster}")
        if kind == "cpu" and args.gpus:
            log("--gpus is unused with --device cpu")
        if kind != "npu" and (args.hf32 or args.bin_mode):
            log("--hf32 and --bin_mode are unused without --device npu")
        if kind == "cpu" and args.device == "auto" and any(map(os.path.exists, ("/dev/nvidiactl", "/dev/davinci0"))):
            log(f"warning: this machine has a card that torch {torch.__version__} cannot use; running on the CPU")

    def _from_all(self, value: Any) -> list[Any]:
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value, group=self._side)
        return values

    def from_rank_0(self, function: Callable[[], Any]) -> Any:
        box = [None if self.rank else function()]
        if self.world > 1:
            dist.broadcast_object_list(box, group=self._side)
        return box[0]

    def _find_folder(self) -> Path:
        args = self.args
        if args.work_dir and not ({"name", "save_path"} & args.typed and "work_dir" not in args.typed):
            return Path(args.work_dir)
        beside = Path(args.checkpoint or "").parent
        if args.resume and args.checkpoint and not args.name and (beside / "config.json").exists():
            return beside
        data = args.data and Path(os.path.abspath(args.data)).stem
        seed = f"seed{args.seed}" if "seed" in args.typed else None
        parts = (args.task, args.model, args.recipe or Path(args.config).stem, data, seed)
        return Path(args.save_path, args.name or "_".join(filter(None, parts)))

    def _open_folder(self) -> tuple[Record | None, Record]:
        """The weights to load, if any, and the state to continue from (empty for a new run)."""
        args = self.args
        if not self._needs_weights:
            return None, {}
        if not self.training:
            if not args.checkpoint and not (self.dir / "best.pth").exists():
                raise UserError(f"{self.dir / 'best.pth'} does not exist: give --checkpoint, or the run's --work_dir")
            return read_checkpoint(args.checkpoint or self.dir / "best.pth"), {}
        lock = self._exits.enter_context(_lock(self.dir))
        restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) + int(os.environ.get("SLURM_RESTART_COUNT", 0))
        given = None
        if args.fresh and not restarts and len(os.listdir(self.dir)) > 1:
            if Path.cwd().is_relative_to(self.dir.resolve()):
                raise UserError(
                    f"--fresh would move {self.dir}, which holds the current folder; use another --work_dir"
                )
            given = args.checkpoint and read_checkpoint(args.checkpoint)  # it may lie in the folder
            names = (Path(f"{self.dir.resolve()}.old{n}") for n in itertools.count(1))
            lock.close()
            log(f"moved the old run to {self.dir.resolve().rename(next(n for n in names if not n.exists()))}")
            self._exits.enter_context(_lock(self.dir.resolve()))
        own = self._read_own()
        named = args.resume and args.checkpoint and args.checkpoint != own.get("resumed_from")
        if own and not named:
            return own, own
        if own and Path(args.checkpoint).resolve().parent != self.dir.resolve():
            raise UserError(f"{self.dir} already holds a run; add --fresh, or choose another --work_dir")
        if args.resume and not args.checkpoint:
            raise UserError(f"--resume: {self.dir} has no latest.pth; give --checkpoint or the run's --work_dir")
        given = given or (args.checkpoint and read_checkpoint(args.checkpoint)) or None
        if given and args.resume:
            given["resumed_from"] = args.checkpoint
            return given, given
        return given, {}

    def _read_own(self) -> Record:
        """The folder's newest whole checkpoint; empty if it has none."""
        found = {}
        for name in ("latest.pth", "previous.pth", "best.pth"):
            if (self.dir / name).exists():
                try:
                    found[name] = read_checkpoint(self.dir / name)
                except UserError:
                    log(f"warning: {self.dir / name} is damaged, and is passed over")
        state = found.get("latest.pth") or found.get("previous.pth") or {}
        if not _is_ours(state) and (other := next(itertools.chain(*map(self.dir.glob, FOREIGN)), None)):
            raise UserError(
                f"{other} is not a run of ours that can go on; add --fresh to move the folder aside, or continue a "
                "checkpoint with --resume --checkpoint FILE and another --work_dir"
            )
        if state and "latest.pth" not in found:
            log(f"falling back to {state['source']}")
        self._rotate, self._best = "latest.pth" in found, found.get("best.pth", {}).get("score")
        return state

    def _choose(self) -> None:
        """Settle what the flags leave open. Whatever changes the bits is taken from the saved run."""
        args, saved, kind = self.args, self._saved, self.device.type
        if self.checkpoint and _is_ours(self.checkpoint):
            if self.checkpoint["format"] > FORMAT:
                raise UserError(f"{self.checkpoint['source']} has a newer format than this code; update the scripts")
            if self.checkpoint["task"] != args.task:
                raise UserError(f"{self.checkpoint['source']} is of train_{self.checkpoint['task']}.py; use that")
            for name, value in self.checkpoint["settings"].items() if args.resume or not self.training else ():
                other_data = args.own_data and not self.training and args.group_of.get(name) == "data"
                if name not in args.explicit and not other_data:
                    setattr(args, name, value)
        held = saved.get("settings", {})
        if args.seed is None:
            args.seed = held["seed"] if held else self.from_rank_0(lambda: random.SystemRandom().randrange(10**6))
        self._settings = _settings(args)
        if args.resume and held:
            self._settings["checkpoint"] = held["checkpoint"]
        for name, value in held.items():  # length and data are judged in `rounds`
            if name not in ("epochs", "total_iter", "data") and self._settings.get(name, value) != value:
                raise UserError(
                    f"{self.dir} holds a run with --{name} {str(value)[:60]}, not {str(self._settings[name])[:60]}; "
                    "add --fresh to start over, or choose another --work_dir"
                )
        mine = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        cores = max(1, len(mine) // self._from_all((socket.gethostname(), mine)).count((socket.gethostname(), mine)))
        if args.workers is None:  # on a CPU each worker takes a core from the model
            args.workers = min(8, cores // 6 if kind == "cpu" else max(1, cores - 1))
        spare = max(1, min(torch.get_num_threads(), cores - cores // 6))
        precision = "off" if args.use_fp32 else _fastest_precision(self.device) if args.amp == "auto" else args.amp
        self._auto = {
            "device": kind,
            "world": self.world,
            "threads": torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else spare,
            "precision": precision,
            "channels_last": kind == "cpu" or (kind == "cuda" and _fastest_precision(self.device) == "bf16"),
            "fused": kind in ("cpu", "cuda"),
        }
        if (old := saved.get("auto", {})).get("device") == kind:
            kept = ["precision", "channels_last", "fused"] + ["threads"] * (old["world"] == self.world)
            self._auto |= {name: old[name] for name in kept}
        torch.set_num_threads(self._auto["threads"])
        seed_everything(args.seed)

    def prepare(self, model: nn.Module, spec: Record, fresh: str | None = None) -> nn.Module:
        """Load the weights and move `model` to the device; return it wrapped for training (DDP, compile).

        `spec` goes into each checkpoint: what the script needs to rebuild the model. When training starts from
        other weights, tensors whose names match `fresh` (the head) may start anew.
        """
        if self.checkpoint:
            load_weights(model, self.checkpoint, fresh if self.training and not self._saved else None)
        layout = {"memory_format": torch.channels_last} if self._auto["channels_last"] else {}
        self.model = self._net = model.to(self.device, **layout)  # type: ignore[call-overload]
        self._spec = spec
        log(
            f"model: {self.args.model or type(model).__name__}, {sum(p.numel() for p in model.parameters()):,} parameters"
        )
        processes = f"{self.world} processes over {self._backend}" if self.world > 1 else "1 process"
        log(f"device: {self.device}, {processes}, {self._auto['threads']} threads and {self.args.workers} workers each")
        if self.training and self.world > 1:
            # find_unused_parameters also fixes the order of the sums, which an exact resume on 3 or more ranks needs
            self._net = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        return torch.compile(self._net) if self.training and self.args.compile else self._net  # type: ignore[return-value]

    def optimizer(self, kind: Any, params: Iterable[Any], **options: Any) -> torch.optim.Optimizer:
        """kind(params, lr, weight_decay, **options), in its fused form where the device has one."""
        options = {"lr": self.args.lr, "weight_decay": self.args.weight_decay} | options
        fp16 = self._auto["precision"] == "fp16"
        if fp16 and self.device.type == "npu" and kind is torch.optim.Adam:
            return require("torch_npu.optim", "--device npu").NpuFusedAdam(params, **options)
        # fused SGD leaves its momentum uninitialised when the loss scaler skips the first step
        fused = self._auto["fused"] and not (fp16 and kind is torch.optim.SGD)
        return kind(params, **options, **{"fused": True} if fused else {})

    def autocast(self) -> Any:
        """Mixed precision as chosen. Without gradients, that is in evaluation, only if --amp was typed."""
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self._auto["precision"])
        if dtype and (torch.is_grad_enabled() or "amp" in self.args.typed):
            return torch.autocast(self.device.type, dtype)
        return contextlib.nullcontext()

    def images(self, pixels: Tensor) -> Tensor:
        """(N, H, W, C) of any type -> (N, C, H, W) float32 on the device, in the model's memory layout."""
        images = pixels.to(self.device).permute(0, 3, 1, 2).float()
        return images if self._auto["channels_last"] else images.contiguous()

    # ---- training

    def rounds(
        self,
        dataset: Any,
        optimizer: torch.optim.Optimizer,
        schedule: Callable[[int], tuple[float, float | None]] | None = None,
        drop_last: bool = True,
        keep_epochs: Sequence[int] = (),
        modules: Record | None = None,
    ) -> Iterator[Iterator[Record]]:
        """Restore the run, then yield the batches from one validation to the next, and save after each such round.

        A sample of `dataset` is a dict of arrays and numbers. `schedule` stands in for lr_schedule, given the step.
        `modules`, such as an EMA, are saved and restored too.
        """
        self._optimizer, self._modules, self._keep = optimizer, modules or {}, keep_epochs
        self._peak = [group["lr"] for group in optimizer.param_groups]
        self._scaler = grad_scaler(self.device, self._auto["precision"] == "fp16")
        self._plan(dataset, drop_last)
        self._schedule = schedule or self.schedule
        self._restore()
        if self.validated >= self.total_steps:
            log(f"the run in {self.dir} is finished; add --fresh to start over, or ask for a longer one")
            return
        self._begin()
        source = _load(dataset, self._jobs(len(dataset)), self.args.workers, self.device)
        self._exits.callback(source.close)
        while self.validated < self.total_steps:
            self.model.train()
            yield self._batches(source)
            self.validated = self.step
            self._save()
        log(f"done: weights, figures and preview.png are in {self.dir}")

    def schedule(self, step: int, spare_steps: int = 0) -> tuple[float, float | None]:
        """lr_schedule as the flags set it; with `spare_steps`, of a run that much longer."""
        drops = [epoch * self.epoch_steps for epoch in self.args.lr_step]
        return lr_schedule(self.args.schedule, step, self.total_steps + spare_steps, self.args.warmup, drops)

    def _plan(self, dataset: Any, drop_last: bool) -> None:
        """Batch size and length. A resumed run keeps its batch, which any number of processes can share out."""
        args, saved, parts = self.args, self._saved, self.world * self.args.accum
        wanted = args.batch_size or args.batch_per_process * self.world
        if wanted % parts and "batch_size" in args.typed:
            raise UserError(f"--batch_size {wanted} is the total of {parts} processes x --accum; give a multiple")
        if wanted % parts and "batch_size" not in saved:
            log(f"warning: batch {wanted} is rounded up to {wanted + -wanted % parts}, for {parts} processes x --accum")
        self.batch_size = saved.get("batch_size", wanted + -wanted % parts)
        if not len(dataset):
            raise UserError(f"{args.data}: no training samples; check --data")
        self.epoch_steps = max(1, (math.floor if drop_last else math.ceil)(len(dataset) / self.batch_size))
        self.total_steps = args.total_iter or args.epochs * self.epoch_steps
        self._interval = args.eval_steps or args.eval_every * self.epoch_steps or self.total_steps
        self._script = Path(sys.modules[type(self.model).__module__].__file__ or "")
        self._script = Path(sys.argv[0]) if self._script.is_relative_to(Path(torch.__file__).parent) else self._script
        self._checksums = {
            "data": [len(dataset), getattr(dataset, "checksum", None)],
            "script": zlib.crc32(Path(__file__).read_bytes() + self._script.read_bytes()),
        }

    def _restore(self) -> None:
        saved, lengths = self._saved, ("epochs", "total_iter")
        if _is_ours(saved):
            old = saved["settings"]
            changed = [name for name, value in self._checksums.items() if saved["checksums"][name] != value]
            shorter = self.total_steps < saved["total_steps"] and any(old[n] != self._settings[n] for n in lengths)
            if shorter or ("data" in changed and old["data"] != self.args.data):
                what = f"{saved['total_steps']} steps, not {self.total_steps}" if shorter else f"--data {old['data']}"
                raise UserError(f"{self.dir} holds a run of {what}; add --fresh, or choose another --work_dir")
            for name in changed:
                log(f"warning: the {name} has changed since this run was saved")
            self.step, self.validated, self._window = saved["step"], saved["validated"], saved["window"]
            if self.total_steps != saved["total_steps"] and self._schedule(self.step)[0] != saved["next_rate"]:
                log(f"warning: the run now has {self.total_steps} steps, which moves the learning rate")
            self._scaler.load_state_dict(self._scaler.state_dict() | saved["scaler"])
            for name, module in self._modules.items():
                module.load_state_dict(saved["modules"][name])
        elif saved:  # an original's file: the script has put the number of finished epochs under "epoch"
            if not isinstance(saved.get("epoch"), int):
                raise UserError(f"--resume: {saved['source']} holds weights but no epoch; leave --resume out")
            self.step = self.validated = saved["epoch"] * self.epoch_steps
        if saved and self.validated < self.total_steps:
            came = _load_optimizer(self._optimizer, saved.get("optimizer"))
            log(f"resuming from step {self.step}, {'with' if came else 'without'} the optimiser's state")

    def _begin(self) -> None:
        """From here on the folder is ours, and a stop signal waits for a save."""
        args, rate = self.args, self._peak[0]
        log(f"batch: {self.batch_size} in all, {self.batch_size / self.world:g} a process, in {args.accum} micro-steps")
        log(f"optimiser: {type(self._optimizer).__name__}, lr {rate:g}, weight decay {args.weight_decay:g}")
        log(f"schedule: {args.schedule}, {self.total_steps} steps, {self.epoch_steps} an epoch")
        log(f"precision: {self._auto['precision'].replace('off', 'float32')}; seed: {args.seed}; folder: {self.dir}")
        if self.device.type == "cpu" and args.own_data and "recipe" not in args.typed:
            log("this recipe is made for accelerators; on a CPU, -n small trains in minutes")
        for signum in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            before = signal.signal(signum, lambda signum, _: setattr(self, "_signal", signum))
            self._exits.callback(signal.signal, signum, before)
        if self.world > 1:
            group, leaving = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=45)), threading.Event()
            watcher = threading.Thread(target=_watch_peers, args=(group, leaving), daemon=True)
            watcher.start()
            self._exits.callback(watcher.join, 5)
            self._exits.callback(leaving.set)
        self._saved_at = time.monotonic()
        self._metrics_bytes = self._saved.get("metrics_bytes", 0) if _is_ours(self._saved) else 0
        self._resumed_from, self._saved, self.checkpoint = self._saved.get("resumed_from"), {}, None  # frees memory
        if self.rank:
            return
        if args.tensorboard:
            writer = require("torch.utils.tensorboard", "--tensorboard", "tensorboard").SummaryWriter
            self._board = self._exits.enter_context(writer(self.dir / "tensorboard", purge_step=self.step + 1))
        backlog, _log.file = _log.file.getvalue(), (self.dir / "train.log").open("a", encoding="utf-8")
        self._exits.enter_context(_log.file).write(backlog)
        self._metrics = self._exits.enter_context((self.dir / "metrics.jsonl").open("ab", buffering=0))
        self._metrics.truncate(min(self._metrics_bytes, self._metrics.tell()))  # what came after the save comes again
        commit = (
            shutil.which("git")
            and subprocess.run(
                ["git", "-C", self._script.parent, "rev-parse", "HEAD"], capture_output=True, text=True
            ).stdout.strip()
        )
        versions = {"python": sys.version.split()[0]} | {m.__name__: m.__version__ for m in (torch, np, cv2)}
        about = {"command": sys.argv, "versions": versions, "git_commit": commit or None, "chosen": self._auto}
        write_json(self.dir / "config.json", {name: getattr(args, name) for name in args.group_of} | about)
        for source in (self._script, Path(__file__)):
            if not self.dir.samefile(source.parent):
                write_file(self.dir / source.name, source.read_bytes())

    def _jobs(self, count: int) -> Iterator[Any]:
        order, first = np.zeros(0), self.step
        for step in range(first, self.total_steps):
            epoch, position = divmod(step, self.epoch_steps)
            if position == 0 or step == first:
                order = np.random.default_rng([self.args.seed, epoch]).permutation(count)
            for indices, share in _plan_step(order, position, self.batch_size, self.world, self.args.accum, self.rank):
                yield (self.args.seed, epoch), indices, share

    def _batches(self, source: Iterator[list[Record]]) -> Iterator[Record]:
        args, first = self.args, self.step
        last = min(self.total_steps, (self.validated // self._interval + 1) * self._interval)
        last = last if last >= first else min(self.total_steps, (first // self._interval + 1) * self._interval)
        log_every = max(1, min(50, self.total_steps // 50))
        self._set_kernels(training=True)
        self._clock = {"step": first, "time": time.perf_counter(), "waited": 0.0}
        hidden = bool(self.rank) or not sys.stderr.isatty()
        layout = "{l_bar}{bar}| {n}/{total} steps, {remaining} left{postfix}"
        with tqdm(initial=first, total=self.total_steps, disable=hidden, leave=False, bar_format=layout) as bar:
            while self.step < last:
                factor, momentum = self._schedule(self.step)
                for group, peak in zip(self._optimizer.param_groups, self._peak, strict=True):
                    group["lr"] = peak * factor
                    if momentum:
                        group |= (
                            {"betas": (momentum, group["betas"][1])} if "betas" in group else {"momentum": momentum}
                        )
                for self._micro in range(args.accum):
                    asked = time.perf_counter()
                    (batch,) = next(source)
                    self._clock["waited"] += time.perf_counter() - asked
                    self._share = batch["share"]
                    seed_everything(args.seed, self.step, self._micro, self.rank)
                    if self.world > 1:
                        self._net.require_backward_grad_sync = self._micro == args.accum - 1
                    yield batch
                self.step += 1
                bar.update()
                if args.profile:
                    self._profile(self.step == last)
                if self.step % log_every == 0 or self.step == last:
                    self._log_window(bar)
                epoch, position = divmod(self.step, self.epoch_steps)
                if position == 0 and (epoch in self._keep or (args.keep_every and epoch % args.keep_every == 0)):
                    self._save(f"epoch_{epoch}.pth")
                if self._heed_signals() or (args.save_steps and self.step % args.save_steps == 0 and self.step < last):
                    self._save()

    def update(self, loss: Tensor, **terms: Tensor) -> bool:
        """Backward, with `terms` logged beside the loss. On a batch's last micro-step: clip, step and return True."""
        weight = self._share * self.world  # DDP averages over ranks
        self._scaler.scale(loss if weight == 1 else loss * weight).backward()
        values = torch.stack([value.detach().float() for value in (loss, *terms.values())])
        self._unread.append((self.step, self._share, ["loss", *terms], values))
        if self._micro < self.args.accum - 1:
            return False
        if self.args.clip:
            self._scaler.unscale_(self._optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self.args.clip)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad(set_to_none=type(self._optimizer).__name__ != "NpuFusedAdam")
        return True

    def _set_kernels(self, training: bool) -> None:
        if self.device.type == "cuda":
            torch.backends.cudnn.benchmark = training and not (self.args.deterministic or self.args.not_cuda_benchmark)
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = training and not self.args.fp32

    def _profile(self, last: bool) -> None:
        """Trace five steps, after a first one that is all warm-up."""
        if not self._profiler:
            self._profiler, self._profile_end = torch.profiler.profile(), self.step + 5
            self._profiler.start()
        if last or self.step == self._profile_end:
            self._profiler.stop()
            self.args.profile = False
            if not self.rank:
                self._profiler.export_chrome_trace(str(self.dir / "trace.json"))
                key = "self_cpu_time_total" if self.device.type == "cpu" else "self_device_time_total"
                log(
                    self._profiler.key_averages().table(sort_by=key, row_limit=12) + f"trace: {self.dir / 'trace.json'}"
                )

    def _read_losses(self) -> None:
        """The one place where training waits for the device. Sums go in a fixed order, so a resume repeats them."""
        steps: Record = collections.defaultdict(lambda: collections.defaultdict(float))
        rows = torch.stack([row[3] for row in self._unread]).tolist() if self._unread else []
        mine = [(*row[:3], values) for row, values in zip(self._unread, rows, strict=True)]
        for step, share, names, values in itertools.chain(*self._from_all(mine)):
            if not math.isfinite(values[0]):
                raise UserError(f"the loss is {values[0]} at step {step + 1}; {NOT_FINITE}")
            for name, value in zip(names, values, strict=True):
                steps[step][name] += share * value
        self._window += map(dict, steps.values())
        self._unread = []

    def _log_window(self, bar: tqdm) -> None:
        self._read_losses()
        losses = {name: sum(row.get(name, 0) for row in self._window) / len(self._window) for name in self._window[0]}
        steps, seconds = self.step - self._clock["step"], time.perf_counter() - self._clock["time"]
        speed, waited = steps * self.batch_size / seconds, 100 * self._clock["waited"] / seconds
        figures = losses | {"lr": self._optimizer.param_groups[0]["lr"]}
        self._write_metrics("train", figures | {"samples_per_s": speed, "data_wait": waited})
        status = f"{speed:.1f} samples/s  {waited:.0f}% waiting for data"
        bar.set_postfix_str(f"loss {losses['loss']:.4g}  {status}")
        left = tqdm.format_interval((self.total_steps - self.step) * seconds / steps)
        log(f"step {self.step}/{self.total_steps}  {_as_text(figures)}  {status}  {left} left", show=bar.disable)
        self._window, self._clock = [], {"step": self.step, "time": time.perf_counter(), "waited": 0.0}

    def _write_metrics(self, split: str, figures: Record) -> None:
        if not self.rank:
            row = {"step": self.step, "epoch": math.ceil(self.step / self.epoch_steps), "split": split} | figures
            self._metrics.write(json.dumps(row).encode() + b"\n")
            if split == "train":  # a validation's rows count only once it is complete
                self._metrics_bytes = self._metrics.tell()
            for name, value in figures.items() if self._board else ():
                if value is not None:
                    self._board.add_scalar(f"{split}/{name}", value, self.step)

    def _heed_signals(self) -> bool:
        """Save and exit if any rank was told to stop; otherwise say whether a timed save is due. All ranks agree."""
        flags = torch.tensor([self._signal, time.monotonic() - self._saved_at > SAVE_SECONDS])
        if self.world > 1:
            dist.all_reduce(flags, dist.ReduceOp.MAX, group=self._side)
        signum, due = flags.tolist()
        if signum:
            self._save()
            log(f"{signal.Signals(signum).name}: saved step {self.step}; the same command resumes")
            self._from_all(None)  # a launcher ends all ranks as soon as one has left
            sys.exit(128 + signum)
        return bool(due)

    def _save(self, name: str = "latest.pth", **replaced: Any) -> None:
        self._read_losses()
        self._saved_at = time.monotonic() if name == "latest.pth" else self._saved_at
        if not self.rank:
            self._write_checkpoint(name, **replaced)

    def _write_checkpoint(self, name: str, **replaced: Any) -> None:
        weights = {key: value.cpu() for key, value in self.model.state_dict().items()}
        if not all(value.isfinite().all() for value in weights.values()):
            raise UserError(f"the weights are not finite at step {self.step}; {NOT_FINITE}")
        os.fsync(self._metrics.fileno())
        checkpoint = {
            "format": FORMAT,
            "task": self.args.task,
            "state_dict": weights,
            "spec": self._spec,
            "settings": self._settings,
            "step": self.step,
            "epoch": self.step // self.epoch_steps,
            "validated": self.validated,
            "total_steps": self.total_steps,
            "batch_size": self.batch_size,
            "next_rate": self._schedule(self.step)[0],
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
            "modules": {key: module.state_dict() for key, module in self._modules.items()},
            "auto": self._auto,
            "window": self._window,
            "metrics_bytes": self._metrics.tell() if self.validated == self.step else self._metrics_bytes,
            "checksums": self._checksums,
            "resumed_from": self._resumed_from,
        }
        rotate = name == "latest.pth" and self._rotate  # a damaged latest.pth must not replace previous.pth
        write_file(self.dir / name, _encode_checkpoint(checkpoint | replaced), rotate and self.dir / "previous.pth")
        self._rotate |= name == "latest.pth"

    # ---- evaluation

    def eval_batches(self, dataset: Any, batch_size: int = 0, seed: int = 0) -> Iterator[Record]:
        """This rank's share of `dataset`, with batch["index"]. The batches are the same at any world size."""
        size = batch_size or self.args.test_batch_size
        chunks = [list(range(at, min(at + size, len(dataset)))) for at in range(0, len(dataset), size)]
        jobs = [((seed,), indices, 1.0) for indices in chunks[self.rank :: self.world]]
        self._set_kernels(training=False)
        for module in (self.model, *self._modules.values()):
            module.eval()
            for buffer in module.buffers() if self.world > 1 and self.training else ():
                dist.broadcast(buffer, 0)
        with contextlib.closing(_load(dataset, jobs, min(self.args.workers, len(jobs)), self.device)) as source:
            turns = range(math.ceil(len(chunks) / self.world))
            for _ in tqdm(turns, "evaluating", leave=False, disable=bool(self.rank) or None):
                if self.training:
                    self._heed_signals()
                yield from next(source, [])

    def gather(self, found: dict[int, Any]) -> list[Any]:
        """Each rank's {sample index: result}, merged and in order, on every rank."""
        merged = {index: value for part in self._from_all(found) for index, value in part.items()}
        return [merged[index] for index in sorted(merged)]

    def report(self, results: dict[str, Record], metric: str, lower: bool = False, best: Any = None) -> None:
        """Log a validation, {set: figures}, and keep best.pth by the first set's `metric`; at the end, write test.json.

        With `best`, a set's name and a module such as an EMA, best.pth follows that set and holds that module.
        """
        for name, figures in results.items():
            log(f"step {self.step} {name}: {_as_text(figures)}")
            self._write_metrics(name, figures)
        name, module = best or (next(iter(results)), self.model)
        value = results[name][metric]
        score = -math.inf if value is None else -value if lower else value
        if not self.rank and (self._best is None or score > self._best):
            if not self._rotate:  # best.pth alone could not be resumed
                self._write_checkpoint("latest.pth")
            self._write_checkpoint("best.pth", score=score, state_dict=module.state_dict())
            self._best = score
        if self.step == self.total_steps:
            self.write_test(results, show=False)

    def write_test(self, results: dict[str, Record], show: bool = True) -> None:
        source = self.checkpoint["source"] if self.checkpoint else "latest.pth"
        weights = Path(source).name if Path(source).parent == self.dir else source
        results = {name: {"samples": None, "weights": weights} | figures for name, figures in results.items()}
        for name, figures in results.items() if show else ():
            log(f"test {name}: {_as_text(figures)}")
        if not self.rank:
            write_json(self.dir / "test.json", results)

    def write_predictions(self, found: list[Record]) -> None:
        if not self.rank:
            write_json(self.dir / "predictions.json", found)
        log(f"{len(found)} predictions are in {self.dir / 'predictions.json'}")

    def preview(self, tiles: Sequence[tuple[np.ndarray, str]], columns: int = 4, width: int = 256) -> None:
        """Write preview.png: BGR pictures in a grid, each above its caption."""
        if self.rank or not tiles:
            return
        height = min(2 * width, round(width * tiles[0][0].shape[0] / tiles[0][0].shape[1]))
        sheet = np.full((math.ceil(len(tiles) / columns), columns, height + 24, width + 4, 3), 255, np.uint8)
        for cell, (image, caption) in zip(sheet.reshape(-1, *sheet.shape[2:]), tiles, strict=False):
            scale = min(height / image.shape[0], width / image.shape[1])
            h, w = (max(1, int(side * scale)) for side in image.shape[:2])
            cell[2 : 2 + h, 2 : 2 + w] = cv2.resize(image, (w, h), interpolation=cv2.INTER_AREA)
            cv2.putText(cell, caption, (3, height + 17), cv2.FONT_HERSHEY_SIMPLEX, 0.42, (0, 0, 0), 1, cv2.LINE_AA)
        write_image(self.dir / "preview.png", np.vstack([np.hstack(row) for row in sheet]))
