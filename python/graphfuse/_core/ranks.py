"""Every collective that graphfuse issues, and keeping ranks in step when one of them fails."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
Failure = tuple[type[Exception], str]
Settings = dict[str, object]


class Ranks:
    """A process group. Every rank must call each method that communicates, in one order."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "process_group must be a torch.distributed.ProcessGroup that this rank belongs "
                f"to, such as torch.distributed.group.WORLD, got {group!r}"
            )
        self.group, self.rank, self.size = group, group.rank(), group.size()

    @staticmethod
    def of(group: dist.ProcessGroup | None) -> Ranks:
        """None stands for the default group."""
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "there is no process group; call torch.distributed.init_process_group() first"
            )
        return Ranks(cast(dist.ProcessGroup, dist.group.WORLD) if group is None else group)

    def members(self) -> list[int]:
        return sorted(dist.get_process_group_ranks(self.group))

    def gather(self, value: Tensor) -> Tensor:
        """[ranks, ...]: everyone's `value`."""
        values = value.new_empty(self.size, *value.shape)
        dist.all_gather(list(values), value.contiguous(), group=self.group)
        return values

    def sum(self, value: Tensor) -> Tensor:
        """Of small tensors. Unlike all_reduce, it adds in one order whatever the transport."""
        return self.gather(value).sum(0)

    def gather_objects(self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def exchange(
        self, rows: Tensor, sent: Sequence[int], received: Sequence[int], out: Tensor | None = None
    ) -> Tensor:
        """Send the next `sent[r]` rows to rank r, and take `received[r]` rows from it."""
        if out is None:
            out = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(out, rows, list(received), list(sent), group=self.group)
        return out

    def swap_counts(self, sent: Tensor) -> tuple[list[int], list[int]]:
        """The `sent` and `received` of an exchange, from the first."""
        one_each = [1] * self.size
        return sent.tolist(), self.exchange(sent, one_each, one_each).tolist()

    @contextlib.contextmanager
    def together(self, device: torch.device | None = None) -> Iterator[Settings]:
        """Around local work: if it raises on one rank, every rank raises.

        They also raise if they differ in a setting put into the yielded dict. Given a `device` to
        communicate on, the usual case costs one number per rank.
        """
        settings: Settings = {}
        try:
            yield settings
        except Exception as error:
            kind = next((k for k in (TypeError, ValueError) if isinstance(error, k)), RuntimeError)
            self._reports(device, (kind, str(error)), {})
            raise
        reports = self._reports(device, None, settings)
        for rank, (failure, _) in enumerate(reports):
            if failure is not None:
                raise failure[0](f"on rank {rank}: {failure[1]}")
        for name in settings:
            values = [theirs.get(name) for _, theirs in reports]
            if any(value != values[0] for value in values):
                raise ValueError(f"{name} must be the same on every rank, but they have {values}")

    def _reports(
        self, device: torch.device | None, failure: Failure | None, settings: Settings
    ) -> list[tuple[Failure | None, Settings]]:
        """Each rank's failure and settings, or nothing where checksums show that all is well."""
        if device is not None:
            checksum = -1 if failure else zlib.crc32(repr(settings).encode())
            checksums = self.gather(torch.tensor([checksum], device=device))
            if failure is None and (checksums == checksum).all():
                return []
        return self.gather_objects((failure, settings))
