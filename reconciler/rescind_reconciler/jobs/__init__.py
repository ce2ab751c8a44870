"""The work that a transaction leaves for later, a module for each kind of job."""
