"""GraphDoc and LineNet as ONNX graphs."""
