"""One module a family, named in `load.registry`. Each has a `Settings` class and `build(settings, binder)`."""
