"""Torch refuses the address of a *sealed* storage: through every alias, on every thread, and to C++ as well."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, UntypedStorage

UNSEEN = "gpuload.load_through has not read this tensor's values yet, and code that it cannot watch asked for them"
_PENDING = (
    f"{UNSEEN}: a C++ extension, or another thread. "
    "Call tensor.data_ptr() in the loader first. From then on, each copy into that tensor lands at once."
)
_STAND_IN = f"{UNSEEN}, such as a C++ extension. Pass it torch.asarray(tensor, copy=True), which reads them."
_HEAD_BYTES = 64  # of a c10::StorageImpl, which end with its flags
_storage_at: Callable[..., UntypedStorage] = torch._C._construct_storage_from_data_pointer  # type: ignore[assignment]


def seal(storage: UntypedStorage) -> None:
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, _PENDING)


def seal_stand_in(tensor: Tensor) -> None:
    """A stand-in's address is null, so an extension would crash on it. This makes it raise instead."""
    torch._C._set_storage_data_ptr_access_error_msg(torch._C._storage_address(tensor), _STAND_IN)  # type: ignore[attr-defined]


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
    seal(probe)
    after = _head_of(probe).tolist()
    _, place = [place for place in range(_HEAD_BYTES) if before[place] != after[place]]
    return place
