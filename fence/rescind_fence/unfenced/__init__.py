"""Abilities that a run has and that never pass the gate. A receipt names them, and is then not certain."""
