"""Beam's in-process runner, without the workers that a stage has no work for.

Beam would set up every step on every worker, which takes 40 ms a worker and holds Python's lock.
"""

from typing import Any, NamedTuple

from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.portability.fn_api_runner.fn_runner import ParallelBundleManager


class SparingFnApiRunner(FnApiRunner):
    def _get_bundle_manager(self, stage: Any) -> Any:
        manager = super()._get_bundle_manager(stage)
        if not isinstance(manager, ParallelBundleManager):
            return manager
        return _SparingBundleManager(stage, None, self.get_cache_token_generator(static=False))


class _SparingBundleManager(ParallelBundleManager):
    _num_workers: int

    def process_bundle(self, inputs: Any, *arguments: Any, **options: Any) -> Any:
        dealt = {name: buffer.partition(self._num_workers) for name, buffer in inputs.items()}
        busy = [n for shares in dealt.values() for n, share in enumerate(shares) if any(share)]
        self._num_workers = max(busy, default=0) + 1
        inputs = {name: _Shares(shares) for name, shares in dealt.items()}
        return super().process_bundle(inputs, *arguments, **options)


class _Shares(NamedTuple):
    """Beam's own buffers cannot be dealt again to fewer workers."""

    shares: list[list[bytes]]

    def partition(self, workers: int) -> list[list[bytes]]:
        return self.shares[:workers]
