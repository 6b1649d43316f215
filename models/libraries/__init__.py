"""Models that their own library runs: CatBoost, YDF and ONNX.

`tensors` and `common` serve these, and SavedModels too.
"""
