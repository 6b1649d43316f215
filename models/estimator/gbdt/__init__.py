"""Boosted trees as an Estimator. Numba grows them; variables hold them; plain ops score them."""

from scorebeam.models.estimator.gbdt.model import GBDTEstimator, model_builder

__all__ = ["GBDTEstimator", "model_builder"]
