"""Tables that vLLM keeps on the host or on disk. They rely on getting views of the mapped files."""

from collections.abc import Sequence
from typing import Any

import torch

from gpuload.modules.through import views
from gpuload.modules.through.read_ahead import Given, ValueReader
from gpuload.storage.local import Folder
from gpuload.transfer.plan.schedule import READ_AHEAD


class TableReader(ValueReader):
    """When a model needs the values of a huge tensor in a local file, this maps it. With `stay_on_disk`, any tensor."""

    def __init__(
        self,
        names: Sequence[str],
        tensors: Sequence[Given],
        device: torch.device,
        decoded: torch.dtype,
        stay_on_disk: bool,
    ) -> None:
        super().__init__(names, tensors, device, decoded)
        self._stay_on_disk = stay_on_disk
        self._mapped: dict[str, Any] = {}  # each file's storage, by its path

    def take(self, position: int) -> torch.Tensor:
        tensor = self.lazy(position)
        nbytes = self.nbytes(position)
        is_table = nbytes > (0 if self._stay_on_disk else READ_AHEAD)
        if not is_table or self.device.type != "cpu" or not views.is_verbatim(tensor):
            return super().take(position)
        piece = tensor.pieces[0]
        blob, offset, *_ = piece.stored[0]
        if not isinstance(blob.store, Folder):
            return super().take(position)

        if blob.location not in self._mapped:
            self._mapped[blob.location] = torch.UntypedStorage.from_file(blob.location, False, blob.size)
        blob.store.require_unchanged(blob, piece.name)
        start = offset + piece.offset
        return views.contiguous(tensor.shape, self.dtype(position)).on(
            self._mapped[blob.location][start : start + nbytes]
        )
