"""CUDA streams, graphs and profiling, with their CPU equivalents."""
