"""Export to ONNX. It needs the `onnx` extra, which is imported on first use."""

lazy from .exporting import export

__all__ = ["export"]
