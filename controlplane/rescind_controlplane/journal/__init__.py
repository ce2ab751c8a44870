"""The journal: a copy in JetStream of every Redis transaction, and recovery from it.

`writer` makes the copy. After a failover or a data loss, `recovery` and `restoration` compare Redis with it.
`lease`, `register` and `takeover` keep two primaries from admitting work at once. `journal` ties them
together.
"""
