"""INTERFACE INPUT PREDICTIONS OUTPUT: a rejoin through scorebeam's Python interfaces."""

import sys

from benchmarks.interfaces import _pipeline


def function(source, predictions, output):
    import scorebeam

    scorebeam.rejoin(input=source, predictions=predictions, output=output, key="id")


def transforms(source, predictions, output):
    from scorebeam.transforms import ReadBatches, Rejoin, WriteBatches

    with _pipeline() as pipeline:
        inputs = pipeline | "Inputs" >> ReadBatches(source)
        scores = pipeline | "Predictions" >> ReadBatches(predictions)
        (inputs, scores) | Rejoin("id") | WriteBatches(output)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
