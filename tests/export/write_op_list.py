"""Write the op list of the installed TensorFlow release, for `test_op_compatibility.py`.

Run it in an environment that has the release that `deploy/compose.yaml` names:

    uv run --no-project --python 3.13 --with tensorflow==2.21.0 --with "numpy<2.6" \\
        tests/export/write_op_list.py
"""

import lzma
from pathlib import Path

import tensorflow as tf
from tensorflow.core.framework.op_def_pb2 import OpList
from tensorflow.python.client import pywrap_tf_session

op_list = OpList.FromString(pywrap_tf_session.TF_GetBuffer(pywrap_tf_session.TF_GetAllOpList()))
for op in op_list.op:
    op.summary = op.description = ""
    for field in (*op.attr, *op.input_arg, *op.output_arg):
        field.description = ""
path = Path(__file__).with_name(f"tensorflow_{tf.__version__}_ops.pb.xz")
path.write_bytes(lzma.compress(op_list.SerializeToString(deterministic=True)))
