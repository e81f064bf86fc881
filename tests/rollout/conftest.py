from functools import cache

import jax
import pytest

import jaxmem


@pytest.fixture(scope="session")
def reader(model, tokenizer, settings):
    """An agent on the tiny model, by its name and any further `KEY=VALUE` settings."""

    @cache
    def build(name, *changes):
        agent = jaxmem.make_agent(name, jaxmem.override(settings, changes))
        return jaxmem.TextAgent.create(agent, model, tokenizer, jax.random.key(0))

    return build
