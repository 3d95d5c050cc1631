"""The user's own inputs, from an .npz or .npy file or from arrays."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from circlefuse.errors import UsageError
from circlefuse.ir import DYNAMIC, STRING, Array, Model, Tensor
from circlefuse.ir.encoding import quantize
from circlefuse.ir.types import may_be_equal
from circlefuse.limits import GIB, current_limits, exceeded
from circlefuse.runtimes.runtime import Call
from circlefuse.verify.probes import require_room
from circlefuse.verify.trials import Trial

Samples: TypeAlias = str | os.PathLike[str] | Mapping[str, npt.ArrayLike] | Array


def sample_trial(model: Model, samples: Samples) -> Trial:
    """One call of the main graph for each sample. A lone one is run twice, so that lost state shows."""
    _, calls = samples_of(model, samples)
    return Trial("your samples", calls * 2 if len(calls) == 1 else calls, is_one_sample=len(calls) == 1)


def sample_calls(model: Model, samples: Samples) -> list[Call]:
    return list(sample_trial(model, samples).calls)


def samples_of(model: Model, samples: Samples) -> tuple[list[str], list[Call]]:
    """The names of the arrays that the model reads, and one call of the main graph for each sample."""
    arrays = load_samples(samples)
    require_room(model)
    inputs = model.graphs[0].inputs
    keys = _keys(model, arrays)
    unnamed = [key for key in arrays if re.fullmatch(r"arr_\d+", key)]
    if len(inputs) == 1 and keys[0] in unnamed:  # as from np.savez(file, *samples)
        return unnamed, [call for key in unnamed for call in _calls(inputs, [key], arrays)]
    if set(keys) & set(unnamed) and (unused := [key for key in unnamed if key not in keys]):
        raise UsageError(
            f"the samples have {len(unnamed)} unnamed arrays for {len(inputs)} inputs, so {unused[0]} would go unused;"
            " give one array for each input, with its samples stacked along a new first axis"
        )
    return keys, _calls(inputs, keys, arrays)


def _calls(inputs: Sequence[Tensor], keys: Sequence[str], arrays: Mapping[str, Array]) -> list[Call]:
    """One call for each sample, where `keys` names the array for each input."""
    pairs = list(zip(keys, inputs, strict=True))
    # One batch run twice would give the same outputs twice, which proves nothing.
    is_batched = len({arrays[key].shape[:1] for key, _ in pairs}) == 1 and all(map(_has_dynamic_batch, inputs))
    columns = [_fitted(arrays[key], key, tensor, is_batched) for key, tensor in pairs]
    count = max(map(len, columns), default=1)
    if any(len(column) not in (1, count) for column in columns):
        raise UsageError("the inputs have different numbers of samples")
    return [Call.of(column[n % len(column)] for column in columns) for n in range(count)]


def load_samples(samples: Samples) -> dict[str, Array]:
    if isinstance(samples, str | os.PathLike):
        return _read(samples)
    named = samples if isinstance(samples, Mapping) else {"arr_0": samples}
    try:
        return {name: np.asarray(value) for name, value in named.items()}
    except ValueError:
        raise UsageError("the samples of one input differ in shape") from None


def _read(path: str | os.PathLike[str]) -> dict[str, Array]:
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return {"arr_0": loaded}
            size = sum(member.file_size for member in loaded.zip.infolist())
            if size <= current_limits().memory * GIB:
                return {name: np.asarray(loaded[name]) for name in loaded.files}
    except OSError as error:
        raise UsageError(f"cannot read the samples {path}: {error.strerror or error}") from None
    except Exception as error:  # numpy, zipfile and zlib each have several ways to say that a file is damaged
        cause = "; Python objects are never unpickled" if "Object arrays" in str(error) else ""
        raise UsageError(f"the samples {path} are not an .npz or .npy file of plain arrays{cause}") from None
    raise exceeded("memory", f"the samples {path} unpack to {size / GIB:,.3g} GiB")


def _keys(model: Model, arrays: Mapping[str, Array]) -> list[str]:
    """The array for each input: by its name or its name in a signature, in any letter case, or by position."""
    inputs = model.graphs[0].inputs
    aliases = {port.tensor: port.name for s in model.signatures if s.subgraph == 0 for port in s.inputs}
    spellings = {key.casefold(): key for key in arrays} | {key: key for key in arrays}
    names = Counter(tensor.name for tensor in inputs)
    keys = []
    for i, tensor in enumerate(inputs):
        exact = [*([tensor.name] if names[tensor.name] == 1 else []), aliases.get(tensor, f"arr_{i}"), f"arr_{i}"]
        keys.append(next((spellings[name] for name in (*exact, *map(str.casefold, exact)) if name in spellings), None))
    if keys == [None]:
        keys = [_lone_key(inputs[0], arrays)]
    if None in keys:
        missing = inputs[keys.index(None)].name
        raise UsageError(
            f"the samples have no array for the input {missing!r}; they have {', '.join(arrays) or 'none'}"
        )
    return [key for key in keys if key is not None]


def _lone_key(tensor: Tensor, arrays: Mapping[str, Array]) -> str | None:
    """The array for a model's only input, whatever its name: the only one, or the held-out one that fits."""
    if named := [key for key in arrays if len(arrays) == 1 or key in ("x", "input")]:
        return named[0]
    fitting = [key for key, array in arrays.items() if _stack_in(array, tensor, False) is not None]
    fitting = [key for key in fitting if not key.lower().startswith(("y", "label"))] or fitting
    fitting = [key for key in fitting if "test" in key.lower()] or fitting
    return fitting[0] if len(fitting) == 1 else None


def _has_dynamic_batch(tensor: Tensor) -> bool:
    return tensor.type.rank > 1 and tensor.type.shape[0] == DYNAMIC


def _fitted(array: Array, key: str, tensor: Tensor, is_batched: bool) -> Sequence[Array]:
    if (stack := _stack_in(array, tensor, is_batched)) is None:
        shape = list(array.shape)
        raise UsageError(f"the samples {key!r} have shape {shape}, and the input {tensor.name!r} is {tensor.type}")
    return [np.array(sample, order="C") for sample in _converted(stack, key, tensor)]


def _stack_in(array: Array, tensor: Tensor, is_batched: bool) -> Array | None:
    """The samples in an array: one, a stack of them, or either without its batch axis."""
    one_by_one = array[:, None] if array.ndim else array
    stacks = [*([one_by_one] if is_batched else []), array[None], array, array[None, None], one_by_one]
    return next((s for s in stacks if s.ndim and len(s) and may_be_equal(s.shape[1:], tensor.type.shape)), None)


def _converted(array: Array, key: str, tensor: Tensor) -> Array:
    type, kind = tensor.type, array.dtype.kind
    if type.dtype is STRING and kind in "SU":
        return np.char.encode(array, "utf-8") if kind == "U" else array
    if type.dtype.numpy is not None and kind in "biuf":
        if kind == "f" and type.quant is not None:
            return quantize(np.nan_to_num(array), type.quant, type.dtype)
        with np.errstate(all="ignore"):
            converted = array.astype(type.dtype.numpy)
        if converted.dtype.kind == "f" or np.array_equal(converted, array):
            return converted
    raise UsageError(f"the {array.dtype} samples {key!r} do not fit the {type.dtype} input {tensor.name!r}")
