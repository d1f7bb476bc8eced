"""Writes the installed onnx package's node cases into a folder. Debian's cases stop at opset 17.

Usage: newer_cases.py FOLDER [OPERATOR]...
"""

import importlib
import pkgutil
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case import node


def encoded(value: Any, stated: onnx.ValueInfoProto) -> bytes:
    if isinstance(value, onnx.TensorProto):
        return bytes(value.SerializeToString())
    if stated.type.HasField("optional_type"):
        return bytes(numpy_helper.from_optional(value).SerializeToString())
    if stated.type.HasField("sequence_type"):
        return bytes(numpy_helper.from_list(value).SerializeToString())
    return bytes(numpy_helper.from_array(np.asarray(value)).SerializeToString())


def main(root: Path, operators: list[str]) -> None:
    warnings.simplefilter("ignore")
    wanted = {name.lower() for name in operators}
    for module in pkgutil.walk_packages(node.__path__, node.__name__ + "."):
        if not wanted or module.name.split(".")[-1].replace("_", "") in wanted:
            importlib.import_module(module.name)  # which makes its cases
    for case in node._NodeTestCases:
        if case.model is None or not case.data_sets or (wanted and "_expanded" in case.name):
            continue
        data = root / "node" / case.name / "test_data_set_0"
        data.mkdir(parents=True, exist_ok=True)
        onnx.save(case.model, data.parent / "model.onnx")
        graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
        for side, values, stated in (("input", inputs, graph.input), ("output", outputs, graph.output)):
            for i, value in enumerate(values):
                (data / f"{side}_{i}.pb").write_bytes(encoded(value, stated[i]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
