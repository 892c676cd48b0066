"""The ranks of a torch.distributed group, and the few collectives that a save needs of them."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ..errors import Error
from ..header.dtypes import Array
from ..messages import quoted
from .prepared import Ranks

_PATIENCE = timedelta(minutes=30)  # torch's own default


class ElsewhereError(Exception):
    """Another rank has failed."""


class Group(Ranks):
    def __init__(self, group: Any, is_apart: bool = False) -> None:
        """With `is_apart`, it talks over gloo connections of its own, which end with this object.

        Then its collectives never meet those of training. All ranks must make such groups in the
        same order, and no rank outside `group` takes part.
        """
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "group must be a process group that this rank is in, such as "
                f"torch.distributed.group.WORLD, not {quoted(group)}."
            )
        self._has_failed = False  # in the last `share`, so that every rank knows
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if is_apart:
            # Not dist.new_group: that names a group by how many this rank has made, so ranks that
            # have been in different subgroups would wait for each other for ever.
            store = group.get_group_store()
            number = store.add(f"tensorkeep/made/{self.rank}", 1)
            prefixed = dist.PrefixStore(f"tensorkeep/{number}", store)
            self._group = dist.ProcessGroupGloo(prefixed, self.rank, self.size, _PATIENCE)
            self._device = "cpu"
        else:
            backend = str(dist.get_backend_config(group))
            self._group = group
            self._device = "cpu" if "cpu" in backend else backend.partition(":")[0]

    def numbers(self, *mine: int) -> list[list[int]]:
        """Each rank's numbers, of which all give equally many."""
        tensor = torch.tensor(mine, dtype=torch.int64, device=self._device)
        found = [torch.empty_like(tensor) for _ in range(self.size)]
        self._group.allgather([found], [tensor]).wait()
        result: list[list[int]] = torch.stack(found).tolist()
        return result

    def exchange(self, sent: Array, going: list[int], received: Array, coming: list[int]) -> None:
        """Send each rank its run of bytes from `sent`, and lay theirs end to end in `received`."""
        into = torch.from_numpy(received)
        there = into if self._device == "cpu" else torch.empty_like(into, device=self._device)
        data = torch.from_numpy(sent).to(self._device)
        self._group.alltoall_base(there, data, coming, going, dist.AllToAllOptions()).wait()
        into.copy_(there)

    def _objects(self, mine: Any) -> list[Any]:
        data = np.frombuffer(pickle.dumps(mine), np.uint8)
        sizes = [size for (size,) in self.numbers(data.size)]
        tensor = torch.from_numpy(np.pad(data, (0, max(sizes) - data.size))).to(self._device)
        found = [torch.empty_like(tensor) for _ in sizes]
        self._group.allgather([found], [tensor]).wait()
        return [pickle.loads(part.cpu().numpy()[:n]) for part, n in zip(found, sizes, strict=True)]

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
                failure = Error(f"The save failed on rank {rank}, with {said}")
        if failure is None:
            return [result for result, _ in outcomes]
        self._has_failed = True
        try:
            raise failure
        finally:
            del failure  # or the traceback would hold itself, and with it the tensors
