"""A delta never costs its base, and never leaves a target half way between two steps."""

from types import MappingProxyType

import numpy as np
import pytest
from support import W

import tensorkeep as tk

OLD, NEW = {"w": W + 0}, {"w": W + 1}


@pytest.mark.parametrize(
    "base", [str, tk.load, lambda own: tk.load(own, mode="copy"), lambda _: OLD]
)
@pytest.mark.parametrize("size", [None, "1GB"])
def test_a_delta_never_replaces_what_may_be_its_base(dest, base, size):
    tk.save(OLD, dest, max_shard_size=size)
    with pytest.raises(ValueError, match="The delta would replace"):
        tk.save_delta(NEW, dest, base=base(dest), max_shard_size=size)
    assert tk.diff(dest, OLD).equal


def test_a_delta_may_replace_its_new_side_or_another_delta_but_no_link_of_its_chain(dest):
    tk.save(NEW, dest)
    tk.save_delta(dest, dest, base=OLD)
    tk.save_delta(NEW, dest, base=OLD)
    step = tk.open(OLD).adapt(tk.adapters.delta(dest))
    with pytest.raises(ValueError, match="its base is read from"):
        tk.save_delta({"w": W}, dest, base=step)
    assert tk.diff(step, NEW).equal


def test_a_cache_does_not_hide_that_a_delta_is_in_the_chain(fsspec, tmp_path):
    tk.save_delta(NEW, url := f"memory://{tmp_path.name}/delta", base=OLD)
    options = {"simplecache": {"cache_storage": str(tmp_path)}}
    step = tk.open(OLD).adapt(tk.adapters.delta(f"simplecache::{url}", storage_options=options))
    with pytest.raises(ValueError, match="its base is read from"):
        tk.save_delta({"w": W}, url, base=step)


def test_a_base_that_is_the_new_states_own_memory_is_refused(dest):
    state = {"w": np.zeros(4), "frozen": np.ones(4)}
    with pytest.raises(ValueError, match="very memory"):
        tk.save_delta(state, dest, base=dict(state))
    tk.save_delta(state | {"w": np.arange(4.0)}, dest, base=state)
    tk.apply_delta(state, dest)
    assert state["w"][3] == 3


def test_a_targets_plain_values_follow_its_tensors_or_nothing_changes(dest):
    state = {"w": np.zeros(4), "scale": 1.0, "args": {"lr": 1}, "own": "mine"}
    tk.save_delta({"w": np.ones(4), "scale": 2.0, "args": {"lr": 2}, "step": 9}, dest, base=state)
    with pytest.raises(TypeError, match="changes the plain value 'scale'"):
        tk.apply_delta(MappingProxyType(state), dest)
    assert not state["w"].any()
    tk.apply_delta(state, dest)
    assert state.pop("w").all() and state == {"scale": 2.0, "args": {"lr": 2}, "own": "mine"}
