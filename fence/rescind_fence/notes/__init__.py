"""The small ledgers beside an intent: constraints, state, decisions, the plan and outside waits."""
