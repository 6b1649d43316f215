from tests.pipeline.conftest import command, out, score

__all__ = ["command", "out", "score"]
