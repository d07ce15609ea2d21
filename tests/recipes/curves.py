import numpy as np


def column(result, key="loss"):
    return [line[key] for line in result.history]


def assert_same_curve(first, second, tolerance, keys=("loss", "grad_norm")):
    for key in keys:
        curves = column(first, key), column(second, key)
        np.testing.assert_allclose(*curves, atol=tolerance, rtol=0, err_msg=key)
    assert abs(first.metrics["eval_loss"] - second.metrics["eval_loss"]) <= tolerance
