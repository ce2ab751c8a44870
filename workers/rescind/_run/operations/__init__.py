"""Performing an operation through the gate, in this process or by way of a gateway."""
