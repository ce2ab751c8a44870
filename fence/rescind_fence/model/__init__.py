"""Requests and the types that they carry. The SDK shares these with the control plane."""
