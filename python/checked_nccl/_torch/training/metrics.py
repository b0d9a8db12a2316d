"""Reads a value's name from the frames of Lightning and torchmetrics, and changes neither.

Where a release has renamed what is read here, the value has no name, and only its line is compared.
"""

import sys


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


def value_name() -> tuple[str, str, str]:
    """The name given to `log`, the key in a MetricCollection, and the metric's class."""
    logged = key = metric = ""
    frame = sys._getframe().f_back
    while frame is not None and not logged:
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        if file.endswith("/logger_connector/result.py"):
            meta = getattr(frame.f_locals.get("self"), "meta", None)
            logged = _text(getattr(meta, "name", None))
        elif file.endswith("/torchmetrics/metric.py") and function == "sync" and not metric:
            metric = type(frame.f_locals["self"]).__name__ if "self" in frame.f_locals else ""
        elif file.endswith("/torchmetrics/collections.py") and not key:
            key = _text(frame.f_locals.get("k"))
        frame = frame.f_back
    return logged, key, metric
