"""Thin layers that translate a framework's hooks for the engine. They hold no policy."""
