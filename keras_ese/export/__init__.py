"""Writers of the SavedModel, OpenVINO and ONNX export formats."""
