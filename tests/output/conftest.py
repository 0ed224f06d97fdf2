from tests.output.simulator import cuda

__all__ = ["cuda"]
