"""Orbax checkpoints of the parameters, the optimiser, the key and the place in the data."""

from collections.abc import Iterator
from contextlib import contextmanager

import grain
import jax
import orbax.checkpoint as ocp
from etils import epath

from jaxmem.data.arrays import named_leaves
from jaxmem.errors import InputError
from jaxmem.models.processes import reached_all
from jaxmem.training.update import TrainState


class Checkpoints:
    """A run's checkpoints. Each is saved atomically, and the last two are kept."""

    def __init__(self, folder: epath.Path) -> None:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        self._folder = folder
        self._manager = ocp.CheckpointManager(folder, options=options)

    @property
    def step(self) -> int:
        """Of the newest checkpoint, or 0."""
        return self._manager.latest_step() or 0

    def save(self, step: int, state: TrainState, data: grain.DatasetIterator) -> None:
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(_arrays(state)), data=ocp.args.JsonSave(data.get_state())
        )
        self._manager.save(step, args=items, force=True)

    @contextmanager
    def saving_on_error(
        self, step: int, state: TrainState, data: grain.DatasetIterator
    ) -> Iterator[None]:
        """For work that calls a user's reward, tool or judge: if it fails, no step is lost."""
        place = data.get_state()
        try:
            yield
        except Exception as error:
            if step > self.step and reached_all(error):  # one process cannot save alone
                data.set_state(place)
                self.save(step, state, data)
            raise

    def restore(self, like: TrainState, data: grain.DatasetIterator) -> TrainState:
        """The newest state, placed as `like` is. It also moves `data` to where it was."""
        wanted = _arrays(like)
        items = ocp.args.Composite(
            state=ocp.args.StandardRestore(wanted), data=ocp.args.JsonRestore()
        )
        try:
            restored = self._manager.restore(self.step, args=items)
        except (OSError, KeyError, ValueError) as error:
            path = self._folder / str(self.step)
            raise InputError(f"{path} is damaged. Delete it to use the one before.") from error
        data.set_state(restored.data)
        state = jax.tree.unflatten(jax.tree.structure(like), [restored.state[n] for n in wanted])
        return state._replace(key=jax.random.wrap_key_data(state.key))


def _arrays(state: TrainState) -> dict[str, jax.Array]:
    return named_leaves(state._replace(key=jax.random.key_data(state.key)))
