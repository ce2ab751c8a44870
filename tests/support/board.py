"""A target for any effect: a database with a row for each write that reached it."""

import sqlite3
from contextlib import closing

import rescind


class Board:
    def __init__(self, path):
        self._path = path
        self._run("create table writes (what text)")

    def write(self, what):
        self._run("insert into writes values (?)", what)
        return what

    @property
    def writes(self):
        return [what for (what,) in self._run("select what from writes order by rowid")]

    def effect(self, name, *, undo=None, **options):
        @rescind.effect(name=name, **options)
        def write(op, what):
            return self.write(f"{name} {what}")

        if undo:
            write.compensate(lambda op, what: self.write(f"{undo} {what}"))
        return write

    def _run(self, statement, *values):
        with closing(sqlite3.connect(self._path, timeout=30)) as db, db:
            return db.execute(statement, values).fetchall()
