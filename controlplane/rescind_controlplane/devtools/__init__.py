"""Tools that run on one machine: the local stack, the demo and chaos runs. The server uses none."""
