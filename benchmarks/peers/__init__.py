"""Rescind beside a floor, Temporal, DBOS and Celery: the same work, on one machine, in one run."""
