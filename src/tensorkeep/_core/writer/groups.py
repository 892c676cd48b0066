"""The ranks of a torch.distributed group, and the few collectives that a save needs of them."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import AllgatherOptions

from ..concurrency import Ranks
from ..errors import Error
from ..header.dtypes import Array
from ..messages import quoted

_PATIENCE = timedelta(minutes=30)  # for the ranks to meet: torch's own default
# For each collective. A rank may write or commit for hours, and one that dies is noticed at once.
_LONG_PATIENCE = timedelta(days=1)


class ElsewhereError(Exception):
    """Another rank has failed."""


class Group(Ranks):
    def __init__(self, group: Any) -> None:
        """It talks over gloo connections of its own, which end with this object.

        So its collectives never meet those of training, or their timeout. All ranks must make such
        groups in the same order, and no rank outside `group` takes part.
        """
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "group must be a process group that this rank is in, such as "
                f"torch.distributed.group.WORLD, not {quoted(group)}."
            )
        self._has_failed = False  # in the last `share`, so that every rank knows
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        # Not dist.new_group: that names a group by how many this rank has made, so ranks that have
        # been in different subgroups would wait for each other for ever.
        store = group.get_group_store()
        number = store.add(f"tensorkeep/made/{self.rank}", 1)
        self._store = dist.PrefixStore(f"tensorkeep/{number}", store)
        self._group = dist.ProcessGroupGloo(self._store, self.rank, self.size, _PATIENCE)

    def leave(self) -> None:
        """Wait until all have had the last message, which closing a connection could drop."""
        with suppress(RuntimeError):  # a rank that has ended, perhaps with the store, needs none
            if self._store.add("left", 1) == self.size:
                self._store.set("all left", "")
            self._store.wait(["all left"], timedelta(seconds=30))

    def _gathered(self, mine: Array) -> list[Array]:
        tensor, options = torch.from_numpy(mine), AllgatherOptions()
        options.timeout = _LONG_PATIENCE
        found = [torch.empty_like(tensor) for _ in range(self.size)]
        self._group.allgather([found], [tensor], options).wait()
        return [part.numpy() for part in found]

    def numbers(self, *mine: int) -> list[list[int]]:
        """Each rank's numbers, of which all give equally many."""
        return [part.tolist() for part in self._gathered(np.array(mine, np.int64))]

    def exchange(self, sent: Array, going: list[int], received: Array, coming: list[int]) -> None:
        """Send each rank its run of bytes from `sent`, and lay theirs end to end in `received`."""
        into, data = torch.from_numpy(received), torch.from_numpy(sent)
        self._group.alltoall_base(into, data, coming, going, dist.AllToAllOptions()).wait()

    def _objects(self, mine: Any) -> list[Any]:
        data = np.frombuffer(pickle.dumps(mine), np.uint8)
        sizes = [size for (size,) in self.numbers(data.size)]
        found = self._gathered(np.pad(data, (0, max(sizes) - data.size)))
        return [pickle.loads(part[:n].data) for part, n in zip(found, sizes, strict=True)]

    def share(self, work: Callable[[], Any]) -> list[Any]:
        result, failure, self._has_failed = None, None, False
        try:
            result = work()
        except ElsewhereError:
            pass
        except BaseException as error:
            if self._has_failed:  # in a `share` within `work`
                raise
            failure = error
        said = None if failure is None else f"{type(failure).__name__}: {failure}"
        outcomes = self._objects((result, said))
        for rank, (_, said) in enumerate(outcomes):
            if said and not failure:
                failure = Error(f"This failed on rank {rank}, with {said}")
        if failure is None:
            return [result for result, _ in outcomes]
        self._has_failed = True
        try:
            raise failure
        finally:
            del failure  # or the traceback would hold itself, and with it the tensors
