"""A mesh of devices and the processes that drive it. Without one, all of this does nothing."""
