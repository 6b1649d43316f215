"""Models that their own library runs: CatBoost, YDF and ONNX, and what they have in common."""
