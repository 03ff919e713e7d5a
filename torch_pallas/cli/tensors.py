"""Tensors as people type them, such as `bf16[8, 128]` or `i32[4]=0..9`, and their values."""

import csv
import json
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from torch_pallas.backends.dtypes import TO_JAX, TO_TORCH
from torch_pallas.cli.request import WrongCall
from torch_pallas.comparison import has_fractions
from torch_pallas.ir.record import describe

_ALIASES = {"float": "float32", "double": "float64", "half": "float16", "int": "int32", "long": "int64"}
_ALIASES |= {"short": "int16", "pred": "bool", "bool_": "bool", "i1": "bool", "float8": "float8_e4m3fn"}
_PREFIXES = {"f": "float", "fp": "float", "bf": "bfloat", "i": "int", "s": "int", "u": "uint", "c": "complex"}
_DTYPES = {theirs.name.replace("_", ""): ours for theirs, ours in TO_TORCH.items()}
_DTYPES["float8e4m3"] = torch.float8_e4m3fn
_FILLS = "Give a range such as =0..9, values such as =1,5,9, one value for all, =arange or =randperm."
_LISTS = "Write them as [3, 0, 5] or 3,0,5. Save any other tensor with torch.save."
_NAME = re.compile(r"(?!(nan|inf|true|false)\b)[^\W\d]", re.IGNORECASE)
# With no space after it, `#` starts a spreadsheet's error, such as #N/A, which stands for a number that is missing.
_COMMENT = re.compile(r"(?<!\S)#(#*\s.*)?$")


def dtype_called(text: str) -> torch.dtype | None:
    name = re.sub(r"^(torch|jnp|np|numpy|jax\.numpy)\.", "", text.lower())
    if name not in _ALIASES:
        name = re.sub(r"^[a-z]+(?=\d)", lambda match: _PREFIXES.get(match[0], match[0]), name)
    return _DTYPES.get(_ALIASES.get(name, name).replace("_", ""))


@dataclass(frozen=True, eq=False)
class Described:
    dtype: torch.dtype
    shape: tuple[int, ...]
    fill: str | None = None  # as it was typed; None where it is ours to choose
    values: torch.Tensor | None = None  # from a file

    def __str__(self) -> str:
        return describe(np.broadcast_to(np.zeros((), TO_JAX[self.dtype]), self.shape))

    @property
    def meta(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


def refuse_thousands(numbers: str, typed: str) -> None:
    """Nobody starts a number with a zero, so `4,096` is unlikely to be the two numbers that it would read as."""
    if match := re.search(r"(?<![\w.])\d+(?:[,\s]+\d{3})*[,\s]+0\d+(?:,\d{3})*(?:\.\d+)?", numbers):
        parts = re.findall(r"[\d.]+", match[0])
        place = "" if typed == match[0] else f"In {typed}, "
        apart = ", ".join(re.sub(r"^0+(?=\d)", "", part) for part in parts)
        raise WrongCall(
            f"{place}{match[0]} is ambiguous: it may be one number or {len(parts)}.",
            remedy=f"Write {''.join(parts)} for one (or {'.'.join(parts)} for a fraction), or else {apart}."
            if len(parts) == 2 and "." not in match[0] and "[" not in typed
            else f"Write {''.join(parts)} for one, or else {apart}.",
        )


def described(dtype: str, sides: str, fill: str | None) -> Described:
    resolved, typed = dtype_called(dtype), f"{dtype}[{sides}]"
    if resolved is None:
        raise WrongCall(
            f"In {typed}, there is no dtype called {dtype!r}.",
            remedy="Use one such as f32, bf16, f16, i32, i64, u8, bool, f8e4m3fn or torch.float32.",
        )
    bare = sides.strip(" ()").removesuffix(",").strip()
    sizes = re.split(r"\s*[,xX×]\s*|\s+", bare) if bare else []
    if not all(re.fullmatch(r"\d+(_\d+)*", size) for size in sizes):
        raise WrongCall(
            f"The shape of {typed} is not a list of sizes.", remedy=f"Write it as {dtype}[8, 128]."
        )
    refuse_thousands(sides, typed)
    if re.search(r"(?<!\d)0[xX]\d", sides):
        raise WrongCall(
            f"{typed} may hold a hexadecimal size.", remedy="Write sizes in decimal, with commas between."
        )
    if math.prod(max(int(size), 1) for size in sizes) >= 2**56:
        raise WrongCall(f"{typed} is larger than any memory.")
    tensor = Described(resolved, tuple(map(int, sizes)), fill.strip().lower() if fill is not None else None)
    if tensor.fill is not None and tensor.fill not in ("arange", "randperm", "randn"):
        _numbers(tensor, tensor.fill)
    return tensor


def from_file(path: str) -> Described:
    path = os.path.expanduser(path)
    if path.lower().endswith((".json", ".csv", ".tsv", ".txt")):
        values = _integers_in(path)
        return Described(values.dtype, tuple(values.shape), f"@{path}", values)
    try:
        is_numpy = path.lower().endswith(".npy")
        values = torch.from_numpy(np.load(path)) if is_numpy else torch.load(path, "cpu", weights_only=True)
    # The two loaders fail in many ways on a file that is not theirs, and none of our code runs in here.
    except Exception as error:
        raise WrongCall(f"Cannot read a tensor from {path}: {str(error).partition(chr(10))[0]}") from None
    if not isinstance(values, torch.Tensor) or values.dtype not in TO_JAX:
        raise WrongCall(
            f"{path} does not hold one tensor of an ordinary dtype.", remedy="Use torch.save(x, path)."
        )
    return Described(values.dtype, tuple(values.shape), f"@{path}", values.detach())


def _integers_in(path: str) -> torch.Tensor:
    """JSON gives its own shape. In other text one row or one column is a vector, and several are a matrix."""
    try:
        data = Path(path).read_bytes()
        text = data.decode(json.detect_encoding(data))
        if text.lstrip().startswith("[") or path.lower().endswith(".json"):
            values = np.array(json.loads(text))
        else:
            values = np.array(_rows_of(text, path))
            values = values.ravel() if 1 in values.shape else values
    except (OSError, ValueError, csv.Error) as error:
        why = "its rows differ in length" if "inhomogeneous" in str(error) else error
        raise WrongCall(f"Cannot read integers from {path}: {why}.", remedy=_LISTS) from None
    if (
        not values.size
        or values.dtype.kind not in "biuf"
        or not np.all((values % 1 == 0) & (abs(values) < 2**31))
    ):
        raise WrongCall(f"{path} does not hold just whole numbers that fit in 32 bits.", remedy=_LISTS)
    return torch.from_numpy(values.astype(bool if values.dtype == bool else np.int32))


def _in_thousands(text: str, marks: str) -> bool:
    """Whether `text` reads as one number whose thousands are set apart by these marks."""
    return bool(re.fullmatch(rf"-?[1-9]\d{{0,2}}([{marks}]\d{{3}})+", text))


def _words_of(cell: str) -> list[str]:
    """Only inside one cell is a mark surely for thousands."""
    last = cell.rpartition("-")[2]
    if _in_thousands(last, ",'\u2019\u00a0\u202f"):
        cell = cell.removesuffix(last) + re.sub(r"\D", "", last)
    return [word.strip(",") for word in cell.split()]


def _rows_of(text: str, path: str) -> list[list[float]]:
    """The numbers of a table, less its comments and a heading."""
    lines = list(filter(None, (_COMMENT.sub("", line).strip().rstrip(",;") for line in text.splitlines())))
    between = next((mark for mark in ";\t" if any(mark in line for line in lines)), ",")
    cells = list(csv.reader(lines, delimiter=between, skipinitialspace=True))
    heading = cells[0] if cells[1:] and all(map(_NAME.match, cells[0])) else []
    lines, cells = lines[bool(heading) :], cells[bool(heading) :]
    words = [[word for cell in row for word in _words_of(cell.strip())] for row in cells]
    unsure = [word for row in words for word in row if _in_thousands(word, ".")]
    if len(lines) > 1 and len(heading) < 2 and all(_in_thousands(line, ", ") for line in lines):
        unsure += lines
    if unsure:
        raise WrongCall(
            f"In {path}, {unsure[0]} is ambiguous: its marks may be for thousands.",
            remedy="Write whole numbers with no marks, and a matrix with `;` between its columns or as JSON.",
        )
    refuse_thousands(" | ".join(map(",".join, words)), path)
    if heading and len(words[0]) not in (len(heading), len(" ".join(heading).split())):
        raise ValueError("its heading does not name each column")
    return [list(map(float, row)) for row in words]


def filled(tensor: Described, fill: str, generator: torch.Generator) -> torch.Tensor:
    shape, count = tensor.shape, math.prod(tensor.shape)
    if tensor.values is not None:
        return tensor.values
    if fill == "randn":
        wide = tensor.dtype if tensor.dtype.itemsize >= 4 and has_fractions(tensor.meta) else torch.float32
        values = torch.randn(shape, generator=generator, dtype=wide)
    elif fill in ("arange", "randperm"):
        values = (
            torch.arange(count) if fill == "arange" else torch.randperm(count, generator=generator)
        ).view(shape)
    elif ".." not in fill:
        numbers = _numbers(tensor, fill)
        values = torch.tensor(numbers, dtype=torch.float64 if has_fractions(tensor.meta) else tensor.dtype)
        values = values.view(shape) if len(numbers) == count else values.view(()).expand(shape)
    elif has_fractions(tensor.meta):
        low, high = _numbers(tensor, fill)
        values = low + (high - low) * torch.rand(shape, generator=generator, dtype=torch.float64)
    else:
        low, high = _numbers(tensor, fill)
        seed = int(torch.randint(2**62, (), generator=generator))
        drawn = np.random.default_rng(seed).integers(
            int(low), int(high), shape, TO_JAX[tensor.dtype], endpoint=True
        )
        values = torch.from_numpy(np.asarray(drawn))
    return values.to(tensor.dtype).contiguous()


def _numbers(tensor: Described, fill: str) -> list[float]:
    """Return the two ends of a range, or the values in a list."""
    refuse_thousands(fill.replace("..", " to "), f"{tensor}={fill}")
    named = {"zeros": "0", "ones": "1", "false": "0", "true": "1"}
    words = fill.split("..") if ".." in fill else re.findall(r"[^\s,()\[\]]+", fill)
    is_float = has_fractions(tensor.meta)
    try:
        numbers = [(float if is_float else int)(named.get(word, word)) for word in words]
    except ValueError:
        raise WrongCall(f"{fill!r} does not give values for {tensor}.", remedy=_FILLS) from None
    if ".." in fill and not (len(numbers) == 2 and -math.inf < numbers[0] <= numbers[1] < math.inf):
        raise WrongCall(f"{fill!r} is not a range from a low number to a high one.", remedy=_FILLS)
    if ".." not in fill and len(numbers) not in (1, math.prod(tensor.shape)):
        raise WrongCall(
            f"{tensor} has {math.prod(tensor.shape)} elements, but {len(numbers)} values were given."
        )
    if not is_float:
        limits = None if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype)
        low, high = (limits.min, limits.max) if limits else (0, 1)
        if not all(low <= number <= high for number in numbers):
            raise WrongCall(f"{tensor} holds values from {low} to {high}, which {fill!r} goes beyond.")
    return numbers
