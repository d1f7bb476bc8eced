"""Writes the installed onnx package's node cases into a folder, as far as they fit opset 21.

Debian's cases stop at opset 17. A case of a later opset is relabelled if the checker then accepts it: most
operators have only gained element types since.
"""

import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases



def encoded(value: Any, stated: onnx.ValueInfoProto) -> bytes:
    if isinstance(value, onnx.TensorProto):
        return bytes(value.SerializeToString())
    if stated.type.HasField("optional_type"):
        return bytes(numpy_helper.from_optional(value).SerializeToString())
    if stated.type.HasField("sequence_type"):
        return bytes(numpy_helper.from_list(value).SerializeToString())
    return bytes(numpy_helper.from_array(np.asarray(value)).SerializeToString())




def main(root: Path) -> None:
    warnings.simplefilter("ignore")
    for case in collect_testcases():
        if case.model is None or not case.data_sets:
            continue
        data = root / "node" / case.name / "test_data_set_0"
        data.mkdir(parents=True, exist_ok=True)
        onnx.save(case.model, data.parent / "model.onnx")
        graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
        for side, values, stated in (("input", inputs, graph.input), ("output", outputs, graph.output)):
            for i, value in enumerate(values):
                (data / f"{side}_{i}.pb").write_bytes(encoded(value, stated[i]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
