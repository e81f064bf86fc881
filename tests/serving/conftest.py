from tests.store.conftest import files, new_memory

__all__ = ["files", "new_memory"]
