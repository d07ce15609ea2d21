import numpy as np


def column(result, key="loss"):
    return [line[key] for line in result.history]


def assert_same_curve(first, second, tolerance, keys=("loss", "grad_norm")):
    for key in keys:
        curves = column(first, key), column(second, key)
        np.testing.assert_allclose(*curves, atol=tolerance, rtol=0, err_msg=key)
    name = "eval_reward" if "eval_reward" in first.metrics else "eval_loss"
    assert abs(first.metrics[name] - second.metrics[name]) <= tolerance
