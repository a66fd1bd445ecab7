"""Everything that is not about a task: flags, files, checkpoints, devices, processes and the run folder.

One rule makes a resume exact: all randomness is a function of the seed and a position, never of history.
Sample order follows (seed, epoch), augmentation (seed, epoch, index), on-device draws (seed, step, micro-step, rank).
So a data set or a model may draw from the global generators of random, numpy and torch as it likes.
"""

import argparse
import collections
import contextlib
import ctypes
import datetime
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
import signal
import socket
import subprocess
import sys
import threading
import time
import types
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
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
IMAGE_TYPES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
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


PEER_DIED = "another process of this run has died; run the same command to resume"
NOT_FINITE = "these weights were not saved; check the data, or start --fresh with a lower --lr, --clip or --amp off"
ADVICE = {  # for errors of torch's that are no bugs
    r"shared memory|</torch_": "out of shared memory: lower --workers (0 needs none), or enlarge /dev/shm",
    r"out of memory|can't allocate memory": "out of device memory: raise --accum, or lower --test_batch_size",
    r"by peer|gloo.*Broken pipe": PEER_DIED,
    r"EADDRINUSE|ddress already in use": "the port on which the processes meet is taken: choose another --port",
}
_log = types.SimpleNamespace(file=io.StringIO())  # train.log, once the folder is known to be this run's


def log(message: str, show: bool = True) -> None:
    """Print from rank 0 only, and add to the run's train.log."""
    if not (dist.is_initialized() and dist.get_rank()):
        if show:
            tqdm.write(message)
            sys.stdout.flush()
        print(time.strftime("%Y-%m-%d %H:%M:%S"), message, file=_log.file, flush=True)


@contextlib.contextmanager
def command() -> Iterator[None]:
    """Decorates `main`, so that a user's mistake ends in one `error:` line, while a bug keeps its traceback."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except (UserError, OSError, RuntimeError) as error:
        line = next((line for pattern, line in ADVICE.items() if re.search(pattern, str(error))), None)
        if isinstance(error, OSError) and (error.filename or re.search("space|quota", str(error))):
            line = f"{error.filename or 'the run folder'}: {error.strerror}; check the path, its rights and its disk"
        if not (line := str(error) if isinstance(error, UserError) else line):
            raise
        if os.environ.get("RANK", "0") != "0":
            time.sleep(3)  # rank 0 probably has the same to say, and then the launcher ends us
        print("error:", " ".join(line.split()), file=sys.stderr)
        sys.exit(2)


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
        with contextlib.suppress(ValueError):
            if low <= kind(text) <= high:
                return kind(text)
        raise argparse.ArgumentTypeError(f"{text} is no {kind.__name__} from {low} to {high}")

    return parse


def integers(text: str) -> list[int]:
    return [int(part) for part in text.split(",") if part.strip()]


COUNT, NATURAL, AMOUNT, SHARE = number(int, 1), number(int), number(float), number(float, 0, 1)


class Parser(argparse.ArgumentParser):
    """The flags of all scripts. Those in the groups data, model and training identify a run; the others may change."""

    def __init__(self, task: str, doc: str | None, recipes: dict[str, Record], models: Iterable[str] = ()) -> None:
        about, _, examples = (doc or "").partition("\n\n")
        table = "".join(f"  {name}: {_as_text(values)}\n" for name, values in recipes.items())
        super().__init__(usage="%(prog)s [flags]", description=about)
        self.epilog = f"recipes:\n{table}A recipe or a config replaces the defaults above.\n\nexamples:\n{examples}"
        self.formatter_class = argparse.RawDescriptionHelpFormatter
        self.task, self.recipes, self.section = task, recipes, functools.cache(self.add_argument_group)
        self.defaults: Record = {"max_cards": 1}  # how many to take when --gpus does not say
        self.group_of: dict[str, str] = {}
        self.group("data")("--data", "the data set; its layout is recognised")
        self.models = {re.sub(r"[-_.]", "", name): name for name in models}  # RegNetY-1.6GF is regnety_1.6gf
        self.group("model")("--model", f"read from the checkpoint where that tells: {', '.join(models)}")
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
        add("--keep_every", "keep epoch_N.pth every N epochs, besides those at --lr_step", 0, NATURAL)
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

        def add(flag: str, text: str, default: Any = None, kind: Any = str, *aliases: str, **more: Any) -> None:
            how = {"action": "store_true"} if default is False else {"choices" if type(kind) is list else "type": kind}
            text += f" (default: {default})" if default or type(default) in (int, float) else ""
            action = self.section(title).add_argument(flag, *aliases, help=text, default=None, **how | more)
            self.settings(title, **{action.dest: default})

        return add

    def settings(self, title: str, **defaults: Any) -> None:
        """Values in the group `title` that have no flag: only a recipe or a config sets them."""
        self.defaults |= defaults
        self.group_of |= dict.fromkeys(defaults, title)

    def alias(self, **names: str) -> None:
        """Accept an original's spellings: alias(num_steps="total_iter")."""
        for theirs, ours in names.items():
            action = self._option_string_actions[f"--{theirs}"] = self._option_string_actions[f"--{ours}"]
            action.option_strings = [*action.option_strings, f"--{theirs}"]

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
            if word.startswith("--") and words[-1].split("=")[0] not in self._option_string_actions:
                self.error(f"{word} is not a flag of this script")
        given = {name: v for name, v in vars(self.parse_intermixed_args(words)).items() if v not in (None, [])}
        for one, other in (("epochs", "total_iter"), ("test", "predict")):
            if one in given and other in given:
                self.error(f"give --{one} or --{other}, not both")
        if name := given.get("model"):
            unknown = f"--model {name} is not supported: choose among {', '.join(self.models.values())}"
            given["model"] = self.models.get(re.sub(r"[-_.]", "", name.lower())) or self.error(unknown)
        return given

    def resolve(self, typed: Record, standard: str, config: Record | None = None) -> Args:
        """Defaults, then recipe, config and typed flags. The `standard` recipe applies when only data is named."""
        own_data = bool(config) or any(self.group_of.get(name) == "data" for name in typed)
        trained = "checkpoint" in typed and ("test" in typed or "predict" in typed)  # such weights need not be a demo's
        recipe = typed.get("recipe") or (None if config else standard if own_data or trained else "demo")
        rivals = {"epochs": "total_iter", "total_iter": "epochs", "eval_every": "eval_steps"}  # one clears the other
        layers = (self.recipes.get(recipe or "", {}), config or {}, typed)
        preset, filed, given = ({rivals[name]: None for name in rivals if name in layer} | layer for layer in layers)
        args = Args(**self.defaults | preset | filed | given | {"recipe": recipe}, task=self.task, own_data=own_data)
        args.typed, args.explicit, args.group_of = set(typed), set(filed | given), self.group_of
        return args


def _as_text(values: Record) -> str:
    return "  ".join(f"{name} {f'{v:.4g}' if isinstance(v, float) else v}" for name, v in values.items())


# ---------------------------------------------------------------- files


def read_text(path: str | Path) -> str:
    """Text as editors save it: UTF-8 or UTF-16 with or without a byte-order mark, or Windows-1252; any line ends."""
    data = Path(path).read_bytes()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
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


def list_images(folder: Path) -> Iterator[str]:
    """The paths of a folder's images, at any depth."""
    for name in list_folder(folder):
        if name.lower().endswith(IMAGE_TYPES):
            yield os.path.join(folder, name)
        elif (folder / name).is_dir():
            yield from list_images(folder / name)


def stated_size(file: BinaryIO) -> tuple[int, int]:
    """(height, width) from the header of a JPEG or PNG, where a small file can hold a huge image; else (0, 0)."""
    head = file.read(24)
    if head.startswith(b"\x89PNG") and len(head) == 24:
        return int.from_bytes(head[20:], "big"), int.from_bytes(head[16:20], "big")
    at = 2
    while head.startswith(b"\xff\xd8") and file.seek(at) and len(part := file.read(9)) == 9:
        if part[0] == 0xFF and part[1] & 0xF0 == 0xC0 and part[1] not in (0xC4, 0xC8, 0xCC):  # the frame header
            return int.from_bytes(part[5:7], "big"), int.from_bytes(part[7:], "big")
        at += 1 if part[0] != 0xFF or part[1] == 0xFF else 2 + int.from_bytes(part[2:4], "big")
    return 0, 0


def read_image(path: str | Path, flags: int = cv2.IMREAD_COLOR) -> np.ndarray:
    """(H, W, 3) uint8 BGR, upright. OpenCV alone would complete half a JPEG, and crash on odd file names."""
    file = io.BytesIO(data := Path(path).read_bytes())
    if (pixels := math.prod(stated_size(file))) > MAX_PIXELS:
        raise UserError(f"{path}: {pixels:,} pixels, over the limit of {MAX_PIXELS:,}; shrink or remove it")
    whole = not data.startswith(b"\xff\xd8") or data.rfind(b"\xff\xd9") >= file.tell()  # a JPEG's end marker
    with contextlib.suppress(cv2.error):
        if whole and (image := cv2.imdecode(np.frombuffer(data, np.uint8), flags)) is not None:
            return image
    raise UserError(f"{path}: truncated, or not an image; replace or remove it")


def write_image(path: Path, image: np.ndarray) -> None:
    write_file(path, cv2.imencode(path.suffix, image)[1].tobytes())


def list_inputs(inputs: Sequence[str]) -> Iterator[str]:
    """The files named, and the images in the folders named."""
    for path in inputs:
        if not (files := list(list_images(Path(path))) if os.path.isdir(path) else [path]):
            raise UserError(f"{path}: no images in this folder; name the folder that holds them")
        yield from files


def read_frames(inputs: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
    """(name, BGR image) for images, folders of images and videos; frame 7 of a video is named video.mp4#7."""
    for path in list_inputs(inputs):
        if path.lower().endswith(IMAGE_TYPES) or not os.path.exists(path):
            yield path, read_image(path)
            continue
        video, count = cv2.VideoCapture(path), 0
        while (frame := video.read()[1]) is not None:
            yield f"{path}#{count}", frame
            count += 1
        if not count:
            raise UserError(f"{path}: neither an image nor a video that OpenCV can decode; convert it")


class Packed(Sequence[Any]):
    """A read-only list in one flat tensor that all workers share. Each would copy a plain list, just by reading it."""

    def __init__(self, items: Iterable[Any]) -> None:
        data, ends = bytearray(b"\0"), [1]  # torch refuses an empty buffer
        for item in items:
            data += pickle.dumps(item, protocol=4)
            ends.append(len(data))
            if len(ends) % 8192 == 0:  # hand back what the source of `items` has freed
                _libc("malloc_trim", 0)
        self.data, self.ends = torch.frombuffer(data, dtype=torch.uint8), torch.tensor(ends)
        self.checksum = zlib.crc32(data)

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, index: Any) -> Any:
        ends = self.ends.numpy()
        return pickle.loads(self.data.numpy()[ends[index] : ends[index + 1]].data)


# ---------------------------------------------------------------- pickles and checkpoints


_ARRAY = np.zeros(1)  # numpy's rebuilders move between releases, but an array knows its own
_HARMLESS: Record = {f"builtins.{kind.__name__}": kind for kind in (bytes, set, list, dict, int, range)} | {
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
    "numpy.core.multiarray._reconstruct": _ARRAY.__reduce__()[0],
    "numpy.core.multiarray.scalar": _ARRAY[0].__reduce__()[0],
    "numpy.core.numeric._frombuffer": _ARRAY.__reduce_ex__(5)[0],
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": lambda *_: {},
}


class _Ignored(dict):
    """Takes the place of a foreign object in a checkpoint, so that none of its code is imported or run."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    __call__ = __setstate__ = extend = __init__
    __hash__ = object.__hash__  # type: ignore[assignment]


class _Unpickler(pickle.Unpickler):
    """Builds plain containers, numpy arrays and tensors. It passes over all else, or if `strict` refuses it."""

    strict = False

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}".replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if self.strict and path not in _HARMLESS:
            raise pickle.UnpicklingError(f"it holds {path}, and loading that could run code")
        if re.fullmatch(r"torch\._utils\._rebuild_(tensor|tensor_v2|parameter)", path):
            return getattr(torch._utils, name)
        return _HARMLESS.get(path, _Ignored)


def read_pickle(path: str | Path) -> Any:
    """A data pickle, without running code from it."""
    with open(path, "rb") as file:
        unpickler = _Unpickler(file, encoding="latin1")
        unpickler.strict = True
        try:
            return unpickler.load()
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
    path = Path(torch.hub.get_dir(), "checkpoints", f"url-{hashlib.sha256(source.encode()).hexdigest()[:24]}.pth")
    if not path.exists():
        try:
            with importlib.import_module("urllib.request").urlopen(source, timeout=60) as reply:
                _decode_checkpoint(data := reply.read(), source)  # never cache an error page
        except Exception as error:
            raise UserError(f"{source}: download failed ({error}); check the address, or give a local file") from None
        write_file(path, data)
    return path


def _encode_checkpoint(checkpoint: Record) -> bytes:
    """torch's zip file, with a checksum of every byte as the zip's comment, which torch.load passes over."""
    torch.save(_map_tensors(lambda tensor: tensor.cpu().contiguous(), checkpoint), buffer := io.BytesIO())
    data = buffer.getvalue()[:-2] + b"\x0e\0"  # the length of the comment
    return data + b"crc32 %08x" % zlib.crc32(data)


def _decode_checkpoint(data: bytes, source: str) -> Any:
    if data[8:10] == b'{"':
        return require("safetensors.torch", source, "safetensors").load(data)
    if data.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        bare = data[-22:-18] == b"PK\5\6"  # without a comment, the last 22 bytes are zip's end record
        if archive.testzip() if bare else data[-14:] != b"crc32 %08x" % zlib.crc32(data[:-14]):
            raise ValueError("wrong checksum")
        if any(name.endswith("constants.pkl") for name in archive.namelist()):
            raise ValueError("TorchScript holds code")
    safe: Any = types.ModuleType("safe_pickle")  # this unpickler decides what is built, not weights_only
    safe.Unpickler, safe.load = _Unpickler, lambda file, **options: _Unpickler(file, **options).load()
    return torch.load(io.BytesIO(data), map_location="cpu", pickle_module=safe, weights_only=False)


def read_checkpoint(source: str | Path) -> Record:
    """Anyone's checkpoint, without running code from it: weights under "state_dict", its origin under "source"."""
    data = (download(str(source)) if re.match(r"hf:|https?://", str(source)) else Path(source)).read_bytes()
    try:
        found = _decode_checkpoint(data, str(source))
        if not isinstance(found, dict) or not (state := load_state(found)):
            raise ValueError("no state dict in it")
    except UserError:
        raise
    except Exception as error:  # damaged bytes can raise almost anything
        raise UserError(f"{source}: damaged, or not a checkpoint ({str(error)[:80]}); check the file") from None
    others = {name: value for name, value in found.items() if not torch.is_tensor(value)}
    return others | {"state_dict": state, "source": str(source), "ours": {"format", "checksums"} <= others.keys()}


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


def _load_optimizer(optimizer: torch.optim.Optimizer, saved: Record) -> bool:
    """Take the moments, which are stored by position, if they fit; the settings stay ours."""
    params = [p for group in optimizer.param_groups for p in group["params"]]
    states = [dict(saved["state"].get(i, {})) for group in saved.get("param_groups", []) for i in group["params"]]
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


# ---------------------------------------------------------------- devices and processes


def _find_cards(args: Args) -> tuple[str, list[int]]:
    """The kind of device, and the ids of the cards to use."""
    if args.device == "npu":
        require("torch_npu", "--device npu")
    kinds = {"auto": ["cuda", "npu", "mps"], "gpu": ["cuda"], "cpu": []}.get(args.device, [args.device])
    kind = next((kind for kind in kinds if hasattr(torch, kind) and getattr(torch, kind).is_available()), None)
    if args.device == "cpu" or (args.device == "auto" and not kind and not args.gpus):
        return "cpu", []
    if not kind:
        flag = "--gpus" if args.device == "auto" else f"--device {args.device}"
        raise UserError(f"{flag}: torch {torch.__version__} finds no such card; check the driver, or use --device cpu")
    visible = list(range(getattr(torch, kind).device_count()))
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
    address, options = listener.getsockname(), dict[str, Any](wait_for_workers=False, use_libuv=False)  # for torch 2.5
    store = dist.TCPStore(address[0], address[1], is_master=True, master_listen_fd=listener.detach(), **options)
    env = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    env |= os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": str(count)}
    env |= {"PLAINVISION_PARENT": str(os.getpid()), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    env.setdefault("TORCHELASTIC_RESTART_COUNT", "0")  # torch 2.5 reads it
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


def _libc(function: str, *values: int) -> None:
    """Call what only Linux's C library offers; elsewhere do nothing."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), function):
        getattr(library, function)(*values)


@contextlib.contextmanager
def _heartbeat() -> Iterator[None]:
    """Without it, a rank whose peer has died or frozen would wait in NCCL for ten minutes."""
    group, leaving = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=45)), threading.Event()

    def beat() -> None:
        with contextlib.suppress(RuntimeError):
            while True:
                dist.all_reduce(someone_left := torch.tensor([int(leaving.wait(1))]), group=group)
                if someone_left:
                    return
        if not leaving.wait(5):  # the main thread may have noticed too, and be on its way out
            print("error:", PEER_DIED, file=sys.stderr)
            os._exit(2)

    (thread := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield
    finally:
        leaving.set()
        thread.join(5)


@contextlib.contextmanager
def _profile(path: Path, device: torch.device, rank: int) -> Iterator[None]:
    with torch.profiler.profile() as profiler:
        yield
    if not rank:
        profiler.export_chrome_trace(str(path))
        key = "self_cpu_time_total" if device.type == "cpu" else "self_device_time_total"
        log(profiler.key_averages().table(sort_by=key, row_limit=12) + f"the trace is in {path}")


def _tune_device(args: Args, device: torch.device) -> None:
    cv2.setNumThreads(0)
    if args.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)  # cuda has no such backward for grid_sample
    if device.type == "cpu" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        for threshold in (-1, -3):  # M_TRIM_ and M_MMAP_: reuse freed activations, and spare their page faults
            _libc("mallopt", threshold, 2**30)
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


def _jobs(count: int, size: int, seed: int, steps: range, epoch_steps: int, parts: int, mine: slice) -> Iterator[Any]:
    """For each step, the `mine` among the batch's `parts`: (seed position, sample indices, share of the batch)."""
    for step in steps:
        epoch, position = divmod(step, epoch_steps)
        if position == 0 or step == steps[0]:
            order = np.random.default_rng([seed, epoch]).permutation(count)
        batch = order[position * size : (position + 1) * size]
        for part in np.array_split(batch, parts)[mine]:  # a rank without samples still has to step, with no weight
            yield (seed, epoch), (part if len(part) else batch[:1]).tolist(), len(part) / len(batch)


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
            | {"index": [indices[i] for i in run], "share": share}
            for run in runs
        ]


def _start_worker(_: int) -> None:
    _libc("prctl", 1, 9)  # PR_SET_PDEATHSIG: SIGKILL when the trainer dies
    for signum in STOP_SIGNALS:  # they reach the whole process group, and the trainer needs its workers to the end
        signal.signal(signum, signal.SIG_IGN)
    cv2.setNumThreads(0)


def _load(dataset: Any, jobs: Iterable[Any], workers: int, device: torch.device) -> Generator[list[Record], None, None]:
    """The batches of each job, copied to the device one job ahead."""
    options: Record = dict(num_workers=workers, worker_init_fn=_start_worker, pin_memory=device.type in ("cuda", "npu"))
    loader = torch.utils.data.DataLoader(_BatchReader(dataset), batch_size=None, sampler=jobs, **options)
    mask: Any = getattr(signal, "pthread_sigmask", None)  # workers inherit it, which covers their first moments
    with contextlib.ExitStack() as restore:
        if mask:
            restore.callback(mask, signal.SIG_SETMASK, mask(signal.SIG_BLOCK, STOP_SIGNALS))
        source: Any = iter(loader)
    stream = torch.cuda.Stream() if device.type == "cuda" else None

    def to_device(tensor: Tensor) -> Tensor:
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            tensor = tensor.to(device, non_blocking=loader.pin_memory)
        if stream:
            tensor.record_stream(torch.cuda.current_stream())
        return tensor

    try:
        ready = None
        for batches in itertools.chain[Any](source, [[]]):
            if isinstance(batches, Exception):
                raise batches
            if stream:  # for the last job's copy; the next one then overlaps that job's step
                torch.cuda.current_stream().wait_stream(stream)
            ahead = [_map_tensors(to_device, batch) for batch in batches]
            if ready:
                yield ready
            ready = ahead
    finally:  # the workers ignore the SIGTERM with which Python would end them
        for worker in getattr(source, "_workers", ()):
            source._shutdown_workers()
            worker.kill()


# ---------------------------------------------------------------- the run


class Run:
    """Device, processes, seed and run folder of one command. The script drives; see any script's `main`."""

    def __init__(self, args: Args, needs_weights: bool = True) -> None:
        self.args, self.training = args, not (args.test or args.predict)
        self.step = self._validated = 0  # updates done; and done at the last validation
        self._script = Path(sys._getframe(1).f_code.co_filename)
        self._window: list[tuple[float, Record]] = []  # weights and losses since the last line of metrics.jsonl
        self._unread: list[Any] = []  # the same while they are still on the device
        self._modules: Record = {}
        _log.file = io.StringIO()
        self._join()
        self.dir = self._find_folder()
        with contextlib.ExitStack() as self._exits:
            opened: Any = self.from_rank_0(self._open_folder) if needs_weights else (None, {})
            self.checkpoint, self._saved = opened  # the weights to load, if any; the run to continue, if any
            self._settle_flags()
            self._choose()
            self._exits = self._exits.pop_all()

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        with self._exits, contextlib.suppress(OSError):
            if isinstance(error, Exception):
                log(f"error: {error}", show=False)
        if self.world > 1 and not error:
            self._from_all(None)  # rank 0 may hold the store
            time.sleep(0.2)  # torch 2.5 deadlocks below if a gloo thread still waits for the GIL to free a tensor
            dist.destroy_process_group()

    # ---- set-up

    def _join(self) -> None:
        args = self.args
        (kind, cards), place = _find_cards(args), _find_rank(args)
        if place is None:
            count = args.nprocs or (len(cards) if args.gpus else min(len(cards), args.max_cards)) or 1
            if (args.world_size or 1) > 1 and args.world_size != count:
                raise UserError(f"--world_size {args.world_size} needs each command's --rank_id; or use --nprocs")
            if count > 1:
                _spawn(count)
        elif {"PLAINVISION_PARENT", "TORCHELASTIC_RUN_ID"} & set(os.environ):
            _libc("prctl", 1, signal.SIGTERM)  # PR_SET_PDEATHSIG: if the launcher is killed, save and go
        self.rank, self.world, local_rank, url = place or (0, 1, 0, "")
        self.device = torch.device(kind, cards[local_rank % len(cards)]) if cards else torch.device("cpu")
        _tune_device(args, self.device)
        self._backend = init_distributed(self.device, self.rank, self.world, url) if self.world > 1 else ""
        self._side: Any = dist.new_group(backend="gloo") if self.world > 1 else None  # never waits for the device
        if kind == "cuda" and self._backend == "gloo":
            log(f"warning: ranks share a card, so gloo replaces NCCL; faster: torchrun --nproc_per_node {len(cards)}")
        if kind == "cpu" and args.device == "auto" and any(map(os.path.exists, ("/dev/nvidiactl", "/dev/davinci0"))):
            log(f"warning: this machine has a card that torch {torch.__version__} cannot use; running on the CPU")
        for flag, used in {"gpus": kind != "cpu", "hf32": kind == "npu", "bin_mode": kind == "npu"}.items():
            if getattr(args, flag) and not used:
                log(f"--{flag} is unused with --device {kind}")
        if not place and args.launcher in ("pytorch", "slurm"):
            log(f"--launcher {args.launcher}: not started by torchrun or srun, so this is one process")

    def _from_all(self, value: Any) -> list[Any]:
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value, group=self._side)
        return values

    def from_rank_0(self, function: Callable[[], Any]) -> Any:
        """Call `function` on rank 0 alone, and give every rank the result."""
        box = [None if self.rank else function()]
        if self.world > 1:
            dist.broadcast_object_list(box, group=self._side)
        return box[0]

    def _find_folder(self) -> Path:
        args, beside = self.args, Path(self.args.checkpoint or "").parent
        if "work_dir" in args.typed or (args.work_dir and not {"name", "save_path"} & args.typed):
            return Path(args.work_dir)
        if args.resume and args.checkpoint and not args.name and (beside / "metrics.jsonl").exists():
            return beside
        data, seed = args.data and Path(os.path.abspath(args.data)).stem, "seed" in args.typed and f"seed{args.seed}"
        parts: Any = (args.task, args.model, args.recipe or Path(args.config).stem, data, seed)
        folder = Path(args.save_path, args.name or "_".join(filter(None, parts)))
        named = {"name", "recipe", "config"} & args.typed or beside.resolve() == folder.resolve()
        if self.training or named or not args.checkpoint:
            return folder
        # the default recipe says nothing of these weights, and its folder may hold another run's results
        return folder.with_name("_".join(filter(None, (args.task, Path(args.checkpoint).stem, data))))

    def _open_folder(self) -> tuple[Record | None, Record]:
        args, folder = self.args, self.dir.resolve()
        if not self.training:
            if not args.checkpoint and not (folder / "best.pth").exists():
                raise UserError(f"{self.dir / 'best.pth'} does not exist: give --checkpoint, or the run's --work_dir")
            return read_checkpoint(args.checkpoint or self.dir / "best.pth"), {}
        read_given = functools.cache(lambda: read_checkpoint(args.checkpoint) if args.checkpoint else {})
        restarted = any(int(os.environ.get(f"{name}_RESTART_COUNT", 0)) for name in ("TORCHELASTIC", "SLURM"))
        if args.fresh and not restarted and any(folder.glob("[!.]*")):
            if Path.cwd().is_relative_to(folder):
                raise UserError(f"--fresh would move {folder}, which holds the current folder; use another --work_dir")
            read_given()  # it may lie in the folder
            _lock(folder).close()
            names = (Path(f"{folder}.old{n}") for n in itertools.count(1))
            log(f"moved the old run to {folder.rename(next(name for name in names if not name.exists()))}")
        self._exits.enter_context(_lock(folder))
        own = self._read_own()
        if own and not (args.resume and args.checkpoint not in (None, own["resumed_from"])):
            return own, own
        if own and Path(args.checkpoint).resolve().parent != folder:
            raise UserError(f"{self.dir} already holds a run; add --fresh, or choose another --work_dir")
        if args.resume and not args.checkpoint:
            raise UserError(f"--resume: {self.dir} has no latest.pth; give --checkpoint or the run's --work_dir")
        given = read_given() | {"resumed_from": args.checkpoint} if args.checkpoint else None
        return given, given if given and args.resume else {}

    def _read_own(self) -> Record:
        """The folder's newest whole checkpoint; empty if it has none."""
        found = {}
        for path in filter(Path.exists, (self.dir / f"{name}.pth" for name in ("latest", "previous", "best"))):
            try:
                found[path.stem] = read_checkpoint(path)
            except UserError:
                log(f"warning: {path} is damaged, and is passed over")
        state, others = found.get("latest") or found.get("previous") or {}, ("*.pth", "*.pyth", "checkpoints/*.pyth")
        if not state.get("ours") and (other := next(itertools.chain(*map(self.dir.glob, others)), None)):
            fix = "add --fresh to move it aside, or continue it with --resume --checkpoint FILE and another --work_dir"
            raise UserError(f"{other} is no run of ours that can go on; {fix}")
        if state and "latest" not in found:
            log(f"falling back to {state['source']}")
        self._has_latest, self._best = "latest" in found, found.get("best", {}).get("score")
        return state

    def _settle_flags(self) -> None:
        """A test, a prediction or --resume takes what was not typed from its checkpoint. A saved run must agree."""
        args, ours, held = self.args, self.checkpoint or {}, self._saved.get("settings", {})
        if ours.get("ours") and (ours["task"] != args.task or ours["format"] > FORMAT):
            raise UserError(f"{ours['source']} is of train_{ours['task']}.py, format {ours['format']}; use that script")
        if ours.get("ours") and (args.resume or not self.training):
            for name, value in ours["settings"].items():
                other_data = args.own_data and not self.training and args.group_of.get(name) == "data"
                if name not in args.explicit and not other_data:
                    setattr(args, name, value)
        if args.seed is None:
            args.seed = held["seed"] if held else self.from_rank_0(lambda: random.SystemRandom().randrange(10**6))
        names = [name for name, group in args.group_of.items() if group in ("data", "model", "training")]
        self._settings = json.loads(json.dumps({name: getattr(args, name) for name in names}))
        for name, value in held.items():  # length and data are judged in `_restore`
            if name == "checkpoint" and args.resume:
                self._settings[name] = value
            if name not in ("epochs", "total_iter", "data") and (now := self._settings.get(name, value)) != value:
                fix = "add --fresh to start over, or choose another --work_dir"
                raise UserError(f"{self.dir} holds a run with --{name} {value!s:.60}, not {now!s:.60}; {fix}")
        seed_everything(args.seed)

    def _choose(self) -> None:
        """Pick what is fastest here. Whatever changes the bits is taken from the saved run instead."""
        args, kind, fastest = self.args, self.device.type, _fastest_precision(self.device)
        mine = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        cores = max(1, len(mine) // self._from_all(place := (socket.gethostname(), mine)).count(place))
        if args.workers is None:  # on a CPU each worker takes a core from the model
            args.workers = min(8, cores // 6 if kind == "cpu" else max(1, cores - 1))
        threads = min(torch.get_num_threads(), 10**6 if "OMP_NUM_THREADS" in os.environ else cores - cores // 6)
        self._chosen: Record = dict(device=kind, world=self.world, threads=threads, fused=kind in ("cpu", "cuda"))
        self._chosen["precision"] = "off" if args.use_fp32 else fastest if args.amp == "auto" else args.amp
        if (old := self._saved.get("chosen", {})).get("device") == kind:
            self._chosen = old if old["world"] == self.world else old | {"world": self.world, "threads": threads}
        torch.set_num_threads(self._chosen["threads"])

    def prepare(self, model: nn.Module, spec: Record | None = None, fresh: str = "", large: bool = False) -> nn.Module:
        """Load the weights and move `model` to the device; return it wrapped for training (DDP, compile).

        `spec` goes into each checkpoint: what the script needs to rebuild the model. When training starts from
        other weights, tensors whose names match `fresh` (the head) may start anew. `large` says that it has 3x3 kernels
        on large maps, whose weight gradients are 3 times as slow in channels_last on a CPU without AVX-512.
        """
        if self.checkpoint:
            load_weights(model, self.checkpoint, fresh if self.training and not self._saved else None)
        suits = {"cuda": _fastest_precision(self.device) == "bf16"}  # Ampere and later
        suits["cpu"] = not (large and self.training) or torch.backends.cpu.get_cpu_capability() != "AVX2"
        channels_last = self._chosen.setdefault("channels_last", suits.get(self.device.type, False))
        layout: Record = {"memory_format": torch.channels_last} if channels_last else {}
        self._model, self._spec = model.to(self.device, **layout), spec
        size = sum(map(Tensor.numel, model.parameters()))
        processes = f"{self.world} processes over {self._backend}" if self.world > 1 else "1 process"
        log(f"model: {self.args.model or type(model).__name__}, {size:,} parameters")
        log(f"device: {self.device}, {processes}, {self._chosen['threads']} threads, {self.args.workers} workers")
        self._net: Any = model
        if self.training and self.world > 1:
            # the option also fixes the order of the sums, for an exact resume on 3 ranks; npu has run only without it
            self._net = nn.parallel.DistributedDataParallel(model, find_unused_parameters=self.device.type != "npu")
        return torch.compile(self._net) if self.training and self.args.compile else self._net  # type: ignore

    def optimizer(self, kind: Any, params: Iterable[Any], **options: Any) -> torch.optim.Optimizer:
        """kind(params, lr, weight_decay, **options), in its fused form where the device has one."""
        options = {"lr": self.args.lr, "weight_decay": self.args.weight_decay} | options
        fp16 = self._chosen["precision"] == "fp16"
        if fp16 and self.device.type == "npu" and kind is torch.optim.Adam:
            return require("torch_npu.optim", "--device npu").NpuFusedAdam(params, **options)
        # fused SGD leaves its momentum uninitialised when the loss scaler skips the first step
        fusable = kind in (torch.optim.Adam, torch.optim.AdamW) or (kind is torch.optim.SGD and not fp16)
        return kind(params, **options, **{"fused": True} if fusable and self._chosen["fused"] else {})

    def autocast(self) -> Any:
        """Mixed precision as chosen. Without gradients, that is in evaluation, only if --amp was typed."""
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self._chosen["precision"])
        wanted = dtype and (torch.is_grad_enabled() or "amp" in self.args.typed)
        return torch.autocast(self.device.type, dtype) if wanted else contextlib.nullcontext()

    def images(self, pixels: Tensor) -> Tensor:
        """(N, H, W, C) of any type -> (N, C, H, W) float32 on the device, in the model's memory layout."""
        images = pixels.to(self.device).permute(0, 3, 1, 2).float()
        return images if self._chosen.get("channels_last") else images.contiguous()

    # ---- training

    def rounds(
        self, dataset: Any, optimizer: Any, schedule: Any = None, drop_last: bool = True, modules: Record | None = None
    ) -> Iterator[Iterator[Record]]:
        """Restore the run, then yield the batches from one validation to the next, and save after each such round.

        A sample of `dataset` is a dict of arrays and numbers. `schedule`, a function of the step that returns what
        lr_schedule does, stands in for --schedule. `modules`, such as an EMA, are saved and restored too.
        """
        args, parts = self.args, self.world * self.args.accum
        if not self.training:  # going on would overwrite a run that was opened only for reading
            raise UserError(f"{self._script.name} has no --{'test' if args.test else 'predict'}; add it to its main")
        if args.batch_size % parts and "batch_size" in args.typed:
            raise UserError(
                f"--batch_size {args.batch_size} is split over {parts} processes x --accum; give a multiple"
            )
        self.batch_size = self._saved.get("batch_size") or math.ceil(args.batch_size / parts) * parts
        if args.batch_size % parts and not self._saved:  # a resumed run keeps its own
            log(f"warning: batch {args.batch_size} is rounded up to {self.batch_size}, for {parts} processes x --accum")
        self.epoch_steps = max(1, (math.floor if drop_last else math.ceil)(len(dataset) / self.batch_size))
        self.total_steps = args.total_iter or args.epochs * self.epoch_steps
        total, drops = self.total_steps, [epoch * self.epoch_steps for epoch in args.lr_step]
        self._schedule = schedule or (lambda step: lr_schedule(args.schedule, step, total, args.warmup, drops))
        self._optimizer, self._modules = optimizer, modules or {}
        self._peaks = [group["lr"] for group in optimizer.param_groups]
        self._scaler = grad_scaler(self.device, self._chosen["precision"] == "fp16")
        self._restore([len(dataset), getattr(dataset, "checksum", None)])
        if self._validated >= self.total_steps:
            log(f"the run in {self.dir} is finished; add --fresh to start over, or ask for a longer one")
            return
        self._begin()
        steps, mine = range(self.step, self.total_steps), slice(self.rank, None, self.world)
        jobs = _jobs(len(dataset), self.batch_size, args.seed, steps, self.epoch_steps, parts, mine)
        source = self._exits.enter_context(contextlib.closing(_load(dataset, jobs, args.workers, self.device)))
        interval = args.eval_steps or args.eval_every * self.epoch_steps or self.total_steps
        while self._validated < self.total_steps:
            # a run that was stopped in a validation gets an empty round, and so validates again
            first = self.step + (self._validated == self.step)
            self._set_mode(training=True)
            yield self._batches(source, min(self.total_steps, first + -first % interval))
            self._validated = self.step
            self._save()
        log(f"done: weights, figures and preview.png are in {self.dir}")

    def _restore(self, data_checksum: Any) -> None:
        saved, code = self._saved, Path(__file__).read_bytes() + self._script.read_bytes()
        self._checksums = {"data": data_checksum, "script": zlib.crc32(code)}
        if saved.get("ours"):
            old, changed = saved["settings"], [k for k, v in self._checksums.items() if saved["checksums"][k] != v]
            shorter = self.total_steps < saved["total_steps"] and "data" not in changed
            if shorter or ("data" in changed and old["data"] != self._settings["data"]):
                what = f"{saved['total_steps']} steps, not {self.total_steps}" if shorter else f"--data {old['data']}"
                raise UserError(f"{self.dir} holds a run of {what}; add --fresh, or choose another --work_dir")
            for name in changed:
                log(f"warning: the {name} has changed since this run was saved")
            self.step, self._validated, self._window = saved["step"], saved["validated"], saved["window"]
            if self.total_steps != saved["total_steps"] and self._schedule(self.step)[0] != saved["next_rate"]:
                log(f"warning: the run now has {self.total_steps} steps, which moves the learning rate")
            self._scaler.load_state_dict(self._scaler.state_dict() | saved["scaler"])
            for name, module in self._modules.items():
                module.load_state_dict(saved["modules"][name])
        elif saved:  # an original's file: the script has put the number of finished epochs under "epoch"
            if not isinstance(saved.get("epoch"), int):
                raise UserError(f"--resume: {saved['source']} holds weights but no epoch; leave --resume out")
            self.step = self._validated = saved["epoch"] * self.epoch_steps
        if saved and self._validated < self.total_steps:
            came = _load_optimizer(self._optimizer, saved.get("optimizer") or {})
            log(f"resuming from step {self.step}, {'with' if came else 'without'} the optimiser's state")

    def _begin(self) -> None:
        """From here on a stop signal waits for a save."""
        args, saved, precision = self.args, self._saved, self._chosen["precision"].replace("off", "float32")
        log(f"batch: {self.batch_size} in all, {self.batch_size / self.world:g} a process, {args.accum} micro-steps")
        log(f"optimiser: {type(self._optimizer).__name__}, lr {args.lr:g}, weight decay {args.weight_decay:g}")
        log(f"schedule: {args.schedule}, {self.total_steps} steps, {self.epoch_steps} an epoch")
        log(f"precision: {precision}; seed: {args.seed}; folder: {self.dir}")
        if self.device.type == "cpu" and args.own_data and "recipe" not in args.typed:
            log("this recipe is made for accelerators; on a CPU, -n small trains in minutes")
        self._signal, self._saved_at, self._resumed_from = 0, time.monotonic(), saved.get("resumed_from")
        self._saved, self.checkpoint = {}, None  # frees their memory
        if threading.current_thread() is threading.main_thread():
            for signum in STOP_SIGNALS:
                before = signal.signal(signum, lambda signum, _: setattr(self, "_signal", signum))
                self._exits.callback(signal.signal, signum, before)
        if self.world > 1:
            self._exits.enter_context(_heartbeat())
        if not self.rank:
            self._open_files(saved.get("metrics_bytes", 0))

    def _open_files(self, metrics_bytes: int) -> None:
        args, keep, self._board = self.args, self._exits.enter_context, None
        if args.tensorboard:
            writer = require("torch.utils.tensorboard", "--tensorboard", "tensorboard").SummaryWriter
            self._board = keep(writer(self.dir / "tensorboard", purge_step=self.step + 1))
        backlog, _log.file = _log.file.getvalue(), keep((self.dir / "train.log").open("a", -1, "utf-8", "replace"))
        self._exits.callback(setattr, _log, "file", io.StringIO())
        _log.file.write(backlog)
        self._metrics = keep((self.dir / "metrics.jsonl").open("ab", buffering=0))
        self._metrics_bytes = self._metrics.truncate(min(metrics_bytes, self._metrics.tell()))  # the rest comes again
        about: Record = {"command": sys.argv, "chosen": self._chosen, "git_commit": None}
        about["versions"] = {"python": sys.version.split()[0]} | {m.__name__: m.__version__ for m in (torch, np, cv2)}
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            git = ["git", "-C", str(self._script.parent), "rev-parse", "HEAD"]
            about["git_commit"] = subprocess.check_output(git, text=True, stderr=subprocess.DEVNULL).strip()
        write_json(self.dir / "config.json", {name: getattr(args, name) for name in args.group_of} | about)
        for source in (self._script, Path(__file__)):
            write_file(self.dir / source.name, source.read_bytes())

    def _set_mode(self, training: bool) -> None:
        for module in (self._model, *self._modules.values()):
            module.train(training)
        if self.device.type == "cuda":
            torch.backends.cudnn.benchmark = training and not (self.args.deterministic or self.args.not_cuda_benchmark)
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = training and not self.args.fp32

    def _batches(self, source: Iterator[list[Record]], last: int) -> Iterator[Record]:
        args, layout = self.args, "{l_bar}{bar}| {n}/{total} steps, {remaining} left{postfix}"
        self._clock, self._waited, hidden = (self.step, time.perf_counter()), 0.0, bool(self.rank) or None
        bar = tqdm(initial=self.step, total=self.total_steps, disable=hidden, leave=False, bar_format=layout)
        with bar, contextlib.ExitStack() as trace:
            for count in range(last - self.step):
                if args.profile and count == min(2, last - self._validated - 1):  # the first steps are all warm-up
                    trace.enter_context(_profile(self.dir / "trace.json", self.device, self.rank))
                    args.profile = False
                factor, momentum = self._schedule(self.step)
                for group, peak in zip(self._optimizer.param_groups, self._peaks, strict=True):
                    group["lr"] = peak * factor
                    if momentum and "betas" in group:
                        group["betas"] = (momentum, group["betas"][1])
                    elif momentum:
                        group["momentum"] = momentum
                for micro in range(args.accum):
                    asked, (batch,) = time.perf_counter(), next(source)
                    self._waited += time.perf_counter() - asked
                    self._share, self._last_micro = batch["share"], micro == args.accum - 1
                    self._net.require_backward_grad_sync = self._last_micro  # what DDP's no_sync sets
                    seed_everything(args.seed, self.step, micro, self.rank)
                    yield batch
                if count == 6:
                    trace.close()
                self._finish_step(bar, last)

    def _finish_step(self, bar: tqdm, last: int) -> None:
        args, self.step = self.args, self.step + 1
        bar.update()
        if self.step % max(1, min(50, self.total_steps // 50)) == 0 or self.step == last:
            self._log_window(bar)
        epoch, position = divmod(self.step, self.epoch_steps)
        drop = args.schedule == "step" and epoch in args.lr_step
        if position == 0 and (drop or (args.keep_every and epoch % args.keep_every == 0)):
            self._save(f"epoch_{epoch}.pth")
        if self._heed_signals() or (args.save_steps and self.step % args.save_steps == 0 and self.step < last):
            self._save()

    def update(self, loss: Tensor, **terms: Tensor) -> bool:
        """Backward, with `terms` logged beside the loss. On a batch's last micro-step: clip, step and return True."""
        self._scaler.scale(loss * (self._share * self.world)).backward()  # DDP averages over ranks
        values = torch.stack([value.detach().float() for value in (loss, *terms.values())])
        self._unread.append((self.step, self._share, ["loss", *terms], values))
        if self._last_micro:
            if self.args.clip:
                self._scaler.unscale_(self._optimizer)
                nn.utils.clip_grad_norm_(self._model.parameters(), self.args.clip)
            self._scaler.step(self._optimizer)
            self._scaler.update()
            self._optimizer.zero_grad(set_to_none=type(self._optimizer).__name__ != "NpuFusedAdam")
        return self._last_micro

    def _read_losses(self) -> None:
        """The one place where training waits for the device."""
        mine, self._unread = [(*row[:3], row[3].tolist()) for row in self._unread], []
        for step, share, names, values in sorted(itertools.chain(*self._from_all(mine))):
            if not math.isfinite(values[0]):
                raise UserError(f"the loss is {values[0]} at step {step + 1}, so {NOT_FINITE}")
            self._window.append((share, dict(zip(names, values, strict=True))))

    def _log_window(self, bar: tqdm) -> None:
        self._read_losses()
        total, names = sum(share for share, _ in self._window), self._window[0][1]
        figures = {name: sum(share * row.get(name, 0) for share, row in self._window) / total for name in names}
        figures["lr"] = self._optimizer.param_groups[0]["lr"]
        steps, seconds = self.step - self._clock[0], time.perf_counter() - self._clock[1]
        speed, waited = steps * self.batch_size / seconds, 100 * self._waited / seconds
        self._write_metrics("train", figures | {"samples_per_s": speed, "data_wait": waited})
        status = f"{speed:.1f} samples/s  {waited:.0f}% data wait"
        bar.set_postfix_str(f"loss {figures['loss']:.4g}  {status}")
        left = bar.format_interval((self.total_steps - self.step) * seconds / steps)
        log(f"step {self.step}/{self.total_steps}  {_as_text(figures)}  {status}  {left} left", show=bool(bar.disable))
        self._window, self._clock, self._waited = [], (self.step, time.perf_counter()), 0.0

    def _write_metrics(self, split: str, figures: Record) -> None:
        if not self.rank:
            row = {"step": self.step, "epoch": math.ceil(self.step / self.epoch_steps), "split": split} | figures
            self._metrics.write(json.dumps(row).encode() + b"\n")
            if split == "train":  # a validation's rows count only once it is complete
                self._metrics_bytes = self._metrics.tell()
            for name, value in figures.items():
                if self._board and value is not None:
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

    def _save(self, name: str = "latest.pth") -> None:
        self._read_losses()
        if name == "latest.pth":
            self._saved_at = time.monotonic()
        if not self.rank:
            self._write_checkpoint(name, self._model)

    def _write_checkpoint(self, name: str, model: nn.Module, score: float | None = None) -> None:
        weights = _map_tensors(Tensor.cpu, model.state_dict())
        if not all(value.isfinite().all() for value in weights.values()):
            raise UserError(f"the weights are not finite at step {self.step}, so {NOT_FINITE}")
        os.fsync(self._metrics.fileno())
        saved = dict(format=FORMAT, task=self.args.task, state_dict=weights, spec=self._spec, settings=self._settings)
        saved |= dict(step=self.step, epoch=self.step // self.epoch_steps, validated=self._validated, score=score)
        saved |= dict(total_steps=self.total_steps, batch_size=self.batch_size, next_rate=self._schedule(self.step)[0])
        saved |= dict(optimizer=self._optimizer.state_dict(), scaler=self._scaler.state_dict(), chosen=self._chosen)
        saved |= dict(window=self._window, checksums=self._checksums, resumed_from=self._resumed_from)
        saved["modules"] = {key: module.state_dict() for key, module in self._modules.items()}
        saved["metrics_bytes"] = self._metrics.tell() if self._validated == self.step else self._metrics_bytes
        rotate = name == "latest.pth" and self._has_latest  # a damaged latest.pth must not replace previous.pth
        write_file(self.dir / name, _encode_checkpoint(saved), self.dir / "previous.pth" if rotate else None)
        self._has_latest |= name == "latest.pth"

    # ---- evaluation

    def eval_batches(self, dataset: Any, batch_size: int = 0, seed: int = 0) -> Iterator[Record]:
        """This rank's share of `dataset`, with batch["index"]. The batches are the same at any world size."""
        size = batch_size or self.args.test_batch_size
        chunks = [list(range(at, min(at + size, len(dataset)))) for at in range(0, len(dataset), size)]
        jobs = [((seed,), indices, 1.0) for indices in chunks[self.rank :: self.world]]
        self._set_mode(training=False)
        if self.world > 1 and self.training:
            for buffer in nn.ModuleList([self._model, *self._modules.values()]).buffers():
                dist.broadcast(buffer, 0)
        with contextlib.closing(_load(dataset, jobs, min(self.args.workers, len(jobs)), self.device)) as source:
            for _ in tqdm(chunks[:: self.world], "evaluating", leave=False, disable=bool(self.rank) or None):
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
        name, module = best or (next(iter(results)), self._model)
        score = -math.inf if (value := results[name][metric]) is None else float(-value if lower else value)
        if not self.rank and (self._best is None or score > self._best):
            if not self._has_latest:  # best.pth alone could not be resumed
                self._write_checkpoint("latest.pth", self._model)
            self._write_checkpoint("best.pth", module, score)
            self._best = score
        if self.step == self.total_steps:
            self.write_test(results, show=False)

    def write_test(self, results: dict[str, Record], show: bool = True) -> None:
        source = self.checkpoint["source"] if self.checkpoint else "latest.pth"
        weights = Path(source).name if Path(source).parent == self.dir else source
        results = {name: {"samples": None, "weights": weights} | figures for name, figures in results.items()}
        for name, figures in results.items():
            log(f"test {name}: {_as_text(figures)}", show)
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
