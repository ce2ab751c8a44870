"""The process that workers and people talk to, the command line, and the local stack."""
