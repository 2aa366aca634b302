"""Stubs generated from protos/seedspec/v1 by `make protos`."""
