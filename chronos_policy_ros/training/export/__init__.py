"""Export of a trained model to a bundle with ONNX graphs."""
