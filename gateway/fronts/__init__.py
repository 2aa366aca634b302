"""The public gRPC and HTTP APIs. Protobuf and HTTP types stop here."""
