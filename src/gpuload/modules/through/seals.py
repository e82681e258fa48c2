"""Torch refuses the address of a *sealed* storage: through every alias, on every thread, and to C++ as well."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, UntypedStorage

UNSEEN = "code that gpuload.load_through cannot watch asked for values that it has not read yet"
_PENDING = (
    f"{UNSEEN}: a C++ extension, or another thread, used the destination of {{name!a}}. "
    "Call tensor.data_ptr() on that in the loader first. From then on, each copy into it lands at once."
)
_STAND_IN = f"{UNSEEN}: a C++ extension was given {{name!a}}. Pass it torch.asarray(tensor, copy=True)."
_HEAD_BYTES = 64  # of a c10::StorageImpl, which end with its flags
_storage_at: Callable[..., UntypedStorage] = torch._C._construct_storage_from_data_pointer  # type: ignore[assignment]


def seal(storage: UntypedStorage, name: str) -> None:
    """`name` is that of a checkpoint's tensor that the storage waits for."""
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, _PENDING.format(name=name))


def seal_stand_in(tensor: Tensor, name: str) -> None:
    """A stand-in's address is null, so an extension would crash on it. This makes it raise instead."""
    storage = torch._C._storage_address(tensor)  # type: ignore[attr-defined]
    torch._C._set_storage_data_ptr_access_error_msg(storage, _STAND_IN.format(name=name))


def unseal(storage: UntypedStorage) -> None:
    if hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg"):
        torch._C._clear_storage_data_ptr_access_error_msg(storage._cdata)
    else:  # torch 2.11 has the flag, but no call that clears it
        _head_of(storage)[_place_of_the_flag()] = 0


def alias_of(storage: UntypedStorage) -> UntypedStorage:
    """The same memory, which stays open when the storage is sealed. It does not keep the storage alive."""
    return _storage_at(storage.data_ptr(), storage.device, storage.nbytes())


def _head_of(storage: UntypedStorage) -> UntypedStorage:
    return _storage_at(storage._cdata, torch.device("cpu"), _HEAD_BYTES)


@functools.cache
def _place_of_the_flag() -> int:
    """Sealing sets two bytes. The first only says that some check is due."""
    probe = UntypedStorage(1, device="cpu")
    before = _head_of(probe).tolist()
    seal(probe, "probe")
    after = _head_of(probe).tolist()
    _, place = [place for place in range(_HEAD_BYTES) if before[place] != after[place]]
    return place
