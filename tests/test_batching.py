import jax
import jax.numpy as jnp
import numpy as np

from jaxmem.batching import map_batches, run_if, stack_padded
from tests.helpers import assert_close

WEIGHT = jnp.arange(35.0).reshape(5, 7) / 35


def test_members_that_skip_their_work_still_share_one_copy_of_the_weights():
    def member(weight, needed, x):
        return run_if(needed, lambda x: x @ weight + 1, x)

    group = jax.vmap(member, (None, 0, 0))
    needed, xs = jnp.array([True, False, True]), jnp.ones((3, 5))
    assert_close(group(WEIGHT, needed, xs), (xs @ WEIGHT + 1) * needed[:, None])
    program = str(jax.make_jaxpr(group)(WEIGHT, needed, xs))
    assert "cond" in program and "[3,5,7]" not in program


def test_batches_without_a_used_row_give_zeros_and_no_gradient():
    used, xs = jnp.array([True, False, False, False, True]), jnp.arange(25.0).reshape(5, 5) / 25
    ran = np.array([1, 1, 0, 0, 1])[:, None]

    def batched(weight):
        return (map_batches(lambda x: jnp.tanh(x @ weight), xs, used, 2) ** 2).sum()

    def plain(weight):
        return ((jnp.tanh(xs @ weight) * ran) ** 2).sum()

    assert_close(jax.value_and_grad(batched)(WEIGHT), jax.value_and_grad(plain)(WEIGHT))


def test_stacking_fills_every_axis_with_zeros():
    [stacked] = stack_padded([[np.array([[1, 2]])], [np.array([[3], [4]])]])
    assert stacked.tolist() == [[[1, 2], [0, 0]], [[3, 0], [4, 0]]]
