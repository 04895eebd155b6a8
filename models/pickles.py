"""Reads pickles without running them: only tensors are rebuilt, and every other class becomes an inert stand-in."""

import collections
import pickle
import types
import zipfile
from pathlib import Path
from typing import Any

import torch

from .task import ModelError

_REBUILT = {
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): torch._utils._rebuild_tensor_v2,
    ("torch._utils", "_rebuild_parameter"): torch._utils._rebuild_parameter,
}


class Inert:
    """Keeps the arguments and state that the real class or function would have got."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: object, **_: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, *_: object) -> None:
        pass

    def extend(self, _: object) -> None:
        pass


class InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        return _REBUILT.get((module, name)) or type("Inert", (Inert,), {})


def load_inertly(path: Path) -> Any:
    """A `torch.save` file. `weights_only=True` would refuse the whole file for one Namespace in it."""
    module: Any = types.ModuleType("inert_pickle")
    module.Unpickler, module.load = InertUnpickler, lambda file, **options: InertUnpickler(file, **options).load()
    try:
        with path.open("rb") as file:
            if file.read(2) not in (b"PK", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
                raise ValueError("it does not start like one")
        if zipfile.is_zipfile(path) and any(
            name.endswith("constants.pkl") for name in zipfile.ZipFile(path).namelist()
        ):
            raise ValueError("it is a TorchScript program")  # torch.load would hand it to the JIT
        return torch.load(path, map_location="cpu", pickle_module=module, weights_only=False)
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, TypeError, LookupError, OSError) as error:
        raise ModelError(f"{path} is not a whole PyTorch weights file: {error}") from None
