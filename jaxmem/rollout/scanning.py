"""Running long episodes a segment at a time, alone or in a group, with progress and resuming."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxmem.data.arrays import load_snapshot, save_snapshot
from jaxmem.data.progress import Report
from jaxmem.envs.spans import Span
from jaxmem.models.mesh import filling, off_the_mesh
from jaxmem.models.sharding import mesh_of, over_mesh
from jaxmem.rollout import episode
from jaxmem.rollout.agents import ReadConfig
from jaxmem.rollout.episode import State, Step
from jaxmem.rollout.params import Params
from jaxmem.settings import describe


class Scan(NamedTuple):
    """An episode's configuration, initial state and input segments."""

    reading: ReadConfig
    start: State
    segments: Sequence[Any]
    spans: Sequence[Span]
    """Of a text. A task's are known only afterwards."""
    source: str
    """What it is made from, so that no other work resumes from its snapshot."""
    snapshot: str | Path | None


class Progress(NamedTuple):
    """The state, steps and running time of a scan so far."""

    state: State
    steps: Step
    seconds: np.ndarray

    def then(self, later: "Progress") -> "Progress":
        steps = jax.tree.map(_appended, self.steps, later.steps)
        return Progress(later.state, steps, np.asarray(self.seconds + later.seconds))


def describe_reading(reading: ReadConfig) -> Any:
    """All that a reading's result depends on, without batch sizes and file paths."""
    described = describe(reading)
    for part, key in (("extraction", "batch"), ("rule", "learned")):
        if isinstance(described[part], dict):
            described[part].pop(key, None)
    return described


def describe_scan(reading: ReadConfig, inputs: object, start: State) -> str:
    """Identifies a scan by a string that is the same in every process."""
    key = jax.random.key_data(start.key).tolist()
    return repr((describe_reading(reading), inputs, start.task.to_lists(), key))


def run_scans(
    params: Params,
    scans: Sequence[Scan],
    size: int,
    report: Report,
    watch: Callable[[Sequence[Progress]], None] = lambda _: None,
) -> list[Progress]:
    """Runs up to `size` episodes of one agent together, and shares the time out among them.

    Episodes with one environment are shown to `watch` after each segment.
    """
    if any(scan.reading != scans[0].reading for scan in scans):  # each task has a tool of its own
        return [run_scans(params, [scan], 1, report)[0] for scan in scans]
    reading, now = scans[0].reading, [_resumed(params, scan) for scan in scans]
    longest = max(len(scan.segments) for scan in scans)

    def done(n: int) -> int:
        return len(now[n].steps.triggered) // reading.segment_steps

    while going := [n for n, scan in enumerate(scans) if done(n) < len(scan.segments)]:
        report("reading", min(map(done, going)), longest)
        began = time.monotonic()
        # An episode that has ended runs its last segment again, and the result is dropped.
        segments = [s.segments[min(done(n), len(s.segments) - 1)] for n, s in enumerate(scans)]
        inputs = [
            (episode.make_room(reading, progress.state, segment), segment)
            for progress, segment in zip(now, segments, strict=True)
        ]
        results = jax.block_until_ready(_advance(reading, params, inputs, size))
        share = (time.monotonic() - began) / len(going)
        for n in going:
            state, steps = results[n]
            now[n] = now[n].then(Progress(state, steps, np.asarray(share)))
            if (snapshot := scans[n].snapshot) is not None:
                save_snapshot(Path(snapshot), now[n], scans[n].source)
        watch(now)
    return now


def not_begun(params: Params, scan: Scan) -> Progress:
    _, shapes = episode.scan.eval_shape(scan.reading, params, scan.start, scan.segments[0])
    no_steps = jax.tree.map(lambda x: np.zeros((0, *x.shape[1:]), x.dtype), shapes)
    return Progress(scan.start, no_steps, np.zeros((), np.float32))


def _resumed(params: Params, scan: Scan) -> Progress:
    blank = not_begun(params, scan)
    if scan.snapshot is not None and Path(scan.snapshot).exists():
        return load_snapshot(Path(scan.snapshot), blank, scan.source)
    return blank


def _advance(
    reading: ReadConfig, params: Params, inputs: list[tuple[State, Any]], size: int
) -> list[tuple[State, Step]]:
    if (mesh := mesh_of(params.model)) is None and size == 1:
        return [episode.scan(reading, params, *inputs[0])]
    full = inputs + inputs[:1] * (filling(mesh, size) - len(inputs))  # one shape to compile
    states, segments = stacked(full)
    states, steps = read_group(reading, mesh, params, states, segments)
    leaves, structure = jax.tree.flatten((off_the_mesh(states), jax.device_get(steps)))
    return [jax.tree.unflatten(structure, each) for each in zip(*leaves, strict=True)][
        : len(inputs)
    ]


@partial(jax.jit, static_argnames=("reading", "mesh"))
def read_group(
    reading: ReadConfig, mesh: Mesh | None, params: Params, states: State, segments: Any
) -> tuple[State, Step]:
    return over_mesh(partial(episode.scan, reading), mesh, params, states, segments)


def stacked(trees: Sequence[Any]) -> Any:
    """Episodes as a group, each padded to the shapes of the largest."""
    return jax.tree.map(lambda *xs: jnp.stack(_widened(xs, 0)), *trees)


def _appended(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    return np.concatenate(_widened([old, new], 1))


def _widened(arrays: Sequence[Any], first: int) -> list[Any]:
    """Pads the axes from `first` on: questions, cues, ready pairs and banks differ in size."""
    largest = np.array([x.shape[first:] for x in arrays]).max(0)

    def padded(x: Any) -> Any:
        missing = [(0, int(n)) for n in largest - x.shape[first:]]
        return np.pad(x, [(0, 0)] * first + missing) if np.any(missing) else x

    return list(map(padded, arrays))
