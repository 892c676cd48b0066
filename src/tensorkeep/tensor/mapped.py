"""The tensor behind `Checkpoint.map`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from tensorkeep.errors import quoted
from tensorkeep.format.dtypes import Array, Spec
from tensorkeep.tensor.base import Tensor
from tensorkeep.tensor.values import USER_CODE, as_tensor


class Mapped(Tensor):
    """The result of a caller's function on a whole tensor."""

    calls_user_code = True

    def __init__(
        self, source: Tensor, function: Callable[[Array], Any], spec: Spec, name: str
    ) -> None:
        self.spec = spec
        self.inputs = (source,)
        self._function = function
        self._name = name

    def key(self) -> Hashable:
        return id(self._function), str(self.spec), self.inputs[0].key()

    def _result(self) -> Tensor:
        array = self.inputs[0].array()
        if array.flags.writeable and not array.flags.owndata:
            array = array.copy()  # or a function that works in place would change its own source
        with USER_CODE():
            result = as_tensor(self._function(array), self._name)
        if result.spec.type is not self.spec.type or result.shape != self.shape:
            raise ValueError(
                f"The function given to map returned {result.spec} for tensor "
                f"{quoted(self._name)}, "
                f"where {self.spec} was expected. Declare a change with dtype= and shape=."
            )
        return result

    def blocks(self, limit: int) -> Iterator[Array]:
        yield from self._result().blocks(limit)
        self.release()
