"""Memory in a language model's weights, as one compiled JAX rollout.

`__init__.pyi` lists the public names. Each is imported when it is first used, which keeps
`import jaxmem` and `jaxmem --help` free of JAX's start-up time.
"""

import lazy_loader

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
