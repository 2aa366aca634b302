"""Carries calls between processes: gRPC channels and servers, encodings, and trace context."""
