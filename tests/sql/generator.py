"""Draws queries at random, each in our SQL and in DuckDB's.

A query is a chain of stages. Each reads and gives the columns k, g, x, n and ts, so any can follow any. Numbers that
a later stage may filter on are exact or rounded; averages and the like come only in the last stage.
"""

import re
from dataclasses import dataclass

from tests.running import write_lines

CONDITIONS = (
    *("x > 20", "x BETWEEN 10 AND 90", "n <> 1", "n % 2 = 0", "g < 2", "k IS NOT NULL", "k IN ('a', 'b', 'é')"),
    *("k NOT LIKE 'rare%'", "x IS NULL OR n > 0", "1 = 1", "NOT (n > 6)", "second(ts) < 50", "n IS DISTINCT FROM g"),
)
EXPRESSIONS = {
    "k": ("upper(k)", "coalesce(k, 'none')", "left(k, 1)", "CASE WHEN n > 2 THEN k ELSE 'b' END", "nullif(k, 'a')"),
    "g": ("(g + 1) % 3", "1", "(x > 50)::INT", "length(k) % 3"),
    "x": ("round(x + n, 2)", "abs(x)", "coalesce(x, 0)", "greatest(x, 40)", "x * 2", "n::DOUBLE"),
    "n": ("n + g", "n // g", "-n", "7", "TRY_CAST(k[5:] AS BIGINT)", "floor(x / 10)::BIGINT"),
}
EXACT = {
    "x": ("min(x)@", "max(x)@", "round(sum(x)@, 2)", "quantile_disc(x, 0.5)@"),
    "n": ("count(*)@", "count(x)@", "count(DISTINCT k)@", "(sum(n)@)::BIGINT", "max(n)@", "(sum(DISTINCT n)@)::BIGINT"),
}
ANY_ORDER = (
    *(*EXACT["x"], *EXACT["n"], "sum(x)@", "sum(n)@", "avg(x)@", "avg(n)@", "stddev(x)@", "var_pop(n)@", "median(x)@"),
    *("quantile_cont(n, 0.25)@", "covar_pop(x, n)@", "min(k)@", "max(ts)@", "bool_or(n > 4)@", "bool_and(x > 9)@"),
    *("«approx_count_distinct(|count(DISTINCT »k)@", "list_sort(array_agg(n)@)", "avg(DISTINCT n)@"),
)
# `#` is where DuckDB is told of the stream's order.
IN_ORDER = ("first(x#)@", "last(k#)@", "any_value(n#)@", "array_agg(n#)@", "arg_max(id, n#)@", "arg_min(k, g#)@")
ARRIVAL = "ORDER BY «ts|id»"
TABLE = """«CREATE TABLE t (name TEXT, grade INT, bonus BIGINT, PRIMARY KEY (name)) FROM 't.jsonl'|
CREATE TABLE t AS SELECT name, grade::INT AS grade, bonus FROM 't.jsonl'»"""


@dataclass(frozen=True)
class Rows:
    name: str
    numbered: bool = False
    """Whether there is also a column id that counts in stream order."""

    def columns(self, prefix="", **changed):
        kept = {name: f"{prefix}{name}" for name in ["id"] * self.numbered + ["k", "g", "x", "n", "ts"]}
        return ", ".join(f"{value} AS {name}" for name, value in (kept | changed).items())


def write_table(rng):
    names = ["a", "b", "é", "A", "none", *(f"rare{number}" for number in range(0, 60, 2))]
    write_lines("t.jsonl", ({"name": name, "grade": rng.randrange(3), "bonus": rng.randrange(9)} for name in names))


class Generator:
    """A stage is a method from its input to a SELECT and whether that is numbered. «a|b» is a for us, b for DuckDB."""

    def __init__(self, rng):
        self.rng = rng
        self.pick = rng.choice
        self.statements = []

    def query(self, stage):
        """Our text and DuckDB's, of a query that has this stage."""
        rows = Rows("s", numbered=True)
        for _ in range(self.rng.randint(0, 2)):
            rows = self.add(self.pick(KEEP_NUMBERS if stage in NEED_NUMBERS else STAGES), rows)
        rows = self.add(stage, rows)
        if self.rng.random() < 0.4:
            rows = self.add(self.pick(STAGES), rows)
        last = self.pick([self.some_columns, self.beside_windows, self.report, self.frames, self.totals, self.sorted])
        self.statements.append(last(rows))
        text = ";\n".join(self.statements)
        return tuple(re.sub(r"(?s)«(.*?)\|(.*?)»", side, text) for side in (r"\1", r"\2"))

    def add(self, stage, rows):
        select, numbered = getattr(self, "filter" if stage in NEED_NUMBERS and not rows.numbered else stage)(rows)
        name = f"v{len(self.statements)}"
        self.statements.append(f"CREATE «VIEW|TABLE» {name} AS {select}")
        return Rows(name, numbered)

    def seconds(self, *choices):
        return f"INTERVAL '{self.pick(choices)}' SECOND"

    def where(self, chance=0.3):
        conditions = self.rng.sample(CONDITIONS, self.rng.randint(1, 2))
        return f" WHERE ({') AND ('.join(conditions)})" if self.rng.random() < chance else ""

    def call(self, choices, over=""):
        only = f" FILTER (WHERE {self.pick(CONDITIONS)})" if self.rng.random() < 0.2 else ""
        call = self.pick(choices)
        if over and call.startswith(("first", "last")):
            only = ""  # DuckDB has no FILTER for these in a frame
        return call.replace("@", only + over).replace("#", "" if over else "«| ORDER BY id»")

    def exact(self, over=""):
        return {name: self.call(choices, over) for name, choices in EXACT.items()}

    def measures(self, choices, over=lambda: ""):
        return ", ".join(f"{self.call(choices, over())} AS m{number}" for number in range(self.rng.randint(1, 4)))

    def time_window(self, rows):
        if self.rng.random() < 0.5:
            return f"TUMBLE({rows.name}, ts, {self.seconds(1, 7, 60, 300)})"
        return f"HOP({rows.name}, ts, {self.seconds(20, 30, 70)}, {self.seconds(70, 120)})"

    def over(self, rows, in_order=False):
        keys = self.pick(["", "PARTITION BY k", "PARTITION BY g", "PARTITION BY k, g", "PARTITION BY n % 2"])
        if rows.numbered and (in_order or self.rng.random() < 0.4):
            order, far, near = f"{ARRIVAL} ROWS", self.pick([2, 5, 40]), self.pick([1, 2])
        else:
            order, far, near = "ORDER BY ts RANGE", self.seconds(5, 30, 600), self.seconds(1, 5)
        start = self.pick([far, far, far, "UNBOUNDED"])
        end = self.pick(["CURRENT ROW", "CURRENT ROW", f"{near} PRECEDING", "CURRENT ROW EXCLUDE CURRENT ROW"])
        return f" OVER ({keys} {order} BETWEEN {start} PRECEDING AND {end})"

    def other(self):
        return self.add(self.pick(KEEP_NUMBERS), Rows("r", numbered=True))

    def alike(self, rows):
        """Rows whose time trails the clock as far as that of these does, so that a set operation keeps it."""
        return self.other() if rows.numbered else self.add(self.pick(["filter", "expressions"]), rows)

    def filter(self, rows):
        return f"SELECT * FROM {rows.name}{self.where(1)}", rows.numbered

    def expressions(self, rows):
        changed = {name: self.pick(EXPRESSIONS[name]) for name in self.rng.sample(sorted(EXPRESSIONS), 2)}
        inner = f"SELECT {rows.columns(**changed)} FROM {rows.name}"
        form = self.pick(["{}", "SELECT * FROM ({}) AS q", "WITH q AS ({}) SELECT * FROM q"])
        return form.format(inner) + self.where(), rows.numbered

    def frame(self, rows):
        qualify = f" QUALIFY count(*){self.over(rows)} <> 2" if self.rng.random() < 0.3 else ""
        columns = rows.columns(**self.exact(self.over(rows)))
        return f"SELECT {columns} FROM {rows.name}{self.where()}{qualify}", rows.numbered

    def lag(self, rows):
        x = self.pick(["lag(x)", "lag(x, 3)", "lag(x, 2, -1)", "lag(x IGNORE NULLS)"])
        columns = rows.columns(x=f"{x} OVER w", n=self.pick(["n", "row_number() OVER w"]))
        return f"SELECT {columns} FROM {rows.name} WINDOW w AS (PARTITION BY {self.pick('kg')} {ARRIVAL})", True

    def unnest(self, rows):
        return f"SELECT {Rows('').columns(n='unnest(range(g))')} FROM {rows.name}", False

    def grouped(self, window, time, keys=None):
        keys = keys or self.pick([["k"], ["g"], ["k", "g"], []])
        absent = {name: value for name, value in (("k", "max(k)"), ("g", "min(g)")) if name not in keys}
        columns = Rows("").columns(ts=time, **absent, **self.exact())
        having = self.pick(["", "", " HAVING count(*) > 1"])
        return f"SELECT {columns} FROM {window} GROUP BY {', '.join(['window_start, window_end', *keys])}{having}"

    def window(self, rows):
        return self.grouped(self.time_window(rows) + self.where(), self.pick(["window_start", "window_end"])), False

    def session(self, rows):
        return self.grouped(f"SESSION({rows.name}, ts, {self.seconds(2, 7, 60)})", "window_end", ["k"]), False

    def count_window(self, rows):
        key, slide = self.pick("kg"), self.pick([1, 2, 5])
        size = self.pick([slide, slide + 1, 3 * slide])
        ours = f"TUMBLE_ROWS({rows.name}, {size})" if size == slide else f"HOP_ROWS({rows.name}, {slide}, {size})"
        theirs = f"""(SELECT *, window_start + {size} AS window_end
            FROM (SELECT *, row_number() OVER (PARTITION BY {key} ORDER BY id) - 1 AS i FROM {rows.name})
            JOIN range(0, 1000, {slide}) AS starts(window_start) ON i >= window_start AND i < window_start + {size})"""
        return f"""SELECT {key}, window_start, window_end, {self.measures(ANY_ORDER + IN_ORDER)}
            FROM «{ours}|{theirs}» GROUP BY {key}, window_start, window_end HAVING count(*) = {size}"""

    def top_n(self, rows):
        # Every column is in the order of a row_number, so ties are equal rows.
        function, ties = self.pick([("row_number", ", k, g, x, n"), ("rank", ""), ("dense_rank", "")])
        order = f"{self.pick('xn')} {self.pick(['', 'DESC', 'DESC NULLS FIRST'])}{ties}"
        place = f"{function}() OVER (PARTITION BY window_start, window_end{self.pick(['', ', g'])} ORDER BY {order})"
        source = self.time_window(rows)
        if self.rng.random() < 0.5:
            source = f"""(SELECT window_start, window_end, k, g, max(x) AS x, count(*) AS n
                FROM {source} GROUP BY window_start, window_end, k, g)"""
        ranked, most = f"SELECT k, g, x, n, window_end AS ts, {place} AS place FROM {source}", self.pick([1, 3])
        chosen = self.pick([f"({ranked}) WHERE place <= {most}", f"({ranked} QUALIFY place <= {most})"])
        return f"SELECT {Rows('').columns(n=self.pick(['n', 'place']))} FROM {chosen}", False

    def distinct_on(self, rows):
        # The span is longer than the streams, where DuckDB's DISTINCT ON means the same.
        keys = self.pick(["k", "k, g", "n, g"])
        return f"SELECT DISTINCT ON ({keys}) «WITHIN INTERVAL '9' DAY|» * FROM {rows.name}«| ORDER BY id»", True

    def joined(self, rows, kind, right, condition, value):
        columns = Rows("").columns("a.", n=self.pick([value, f"coalesce({value}, a.n)"]))
        where = self.pick(["", "", " WHERE a.x > 20", f" WHERE {value} > 1", f" WHERE {value} IS NULL OR a.g = 1"])
        kind += self.pick(["", " LEFT"])
        return f"SELECT {columns} FROM {rows.name} AS a {kind} JOIN {right} AS b ON {condition}{where}", False

    def table_join(self, rows):
        if TABLE not in self.statements:
            self.statements.append(TABLE)
        condition = self.pick(["a.k = b.name", "b.name = lower(a.k)", "a.g = b.grade AND b.bonus < 2"])
        extra = self.pick(["", "", " AND a.n < b.bonus", " AND a.x > 40", " AND b.grade > 0"])
        return self.joined(rows, "", "t", condition + extra, "b.bonus")

    def interval_join(self, rows):
        near, far = self.seconds(0, 1, 3), self.seconds(4, 9)
        span = self.pick(
            [
                f"b.ts BETWEEN a.ts - {far} AND a.ts + {near}",
                f"a.ts BETWEEN b.ts + {near} AND b.ts + {far}",
                f"b.ts > a.ts AND b.ts < a.ts + {far}",
                f"b.ts >= a.ts + {near} AND b.ts - {far} <= a.ts",
            ]
        )
        keys = self.pick(["a.k = b.k", "a.g = b.g", "a.k = b.k AND b.g = a.g", "a.n = b.g"])
        extra = self.pick(["", "", " AND a.x < b.x", " AND b.n > 0", " AND a.n > 0"])
        right = self.pick([rows, self.other()])
        return self.joined(rows, "", right.name, f"{keys} AND {span}{extra}", "b.n")

    def asof_join(self, rows):
        # One row for each key and time, as SQL does not say which of equal times is the latest.
        key = self.pick("kg")
        right = f"(SELECT {key}, ts, max(n) AS n FROM {self.other().name} GROUP BY {key}, ts)"
        time = self.pick(["a.ts >= b.ts", "a.ts > b.ts", "b.ts <= a.ts"])
        return self.joined(rows, "ASOF", right, f"a.{key} = b.{key} AND {time}", "b.n")

    def same_windows(self, sides, select):
        size = self.seconds(10, 60)
        return (select.format(f"TUMBLE({side.name}, ts, {size})") for side in sides)

    def window_join(self, rows):
        left, right = self.same_windows(
            (rows, self.other()),
            "(SELECT window_start, window_end, k, min(g) AS g, max(x) AS x, count(*) AS n FROM {} "
            "GROUP BY window_start, window_end, k)",
        )
        bounds = self.pick([["window_end"], ["window_start"], ["window_start", "window_end"]])
        condition = " AND ".join(f"a.{name} = b.{name}" for name in [*bounds, self.pick("kg")])
        columns = Rows("").columns("a.", n="b.n", ts=f"a.{bounds[0]}")
        return f"SELECT {columns} FROM {left} AS a {self.pick(['', 'LEFT'])} JOIN {right} AS b ON {condition}", False

    def union_all(self, rows):
        sides = [rows, *(self.alike(rows) for _ in range(self.rng.randint(1, 2)))]
        return " UNION ALL ".join(f"SELECT {Rows('').columns()} FROM {side.name}" for side in sides), False

    def set_operation(self, rows):
        select = "SELECT k, g, 1.5::DOUBLE AS x, n % 2 AS n, window_end AS ts FROM {}"
        kind = self.pick([" UNION ", " INTERSECT ", " EXCEPT ", " INTERSECT ALL ", " EXCEPT ALL "])
        return kind.join(self.same_windows((rows, self.alike(rows)), select)), False

    def some_columns(self, rows):
        columns = self.rng.sample(["k", "g", "x", "n", "ts"], self.rng.randint(1, 5))
        return f"SELECT {', '.join(columns)} FROM {rows.name}{self.where()}"

    def beside_windows(self, rows):
        sides = (rows, self.add("window", self.pick([rows, self.other()])))
        return " UNION ALL ".join(f"SELECT {Rows('').columns()} FROM {side.name}" for side in sides)

    def report(self, rows):
        if rows.numbered and self.rng.random() < 0.5:
            return self.count_window(rows)
        measures = self.measures(ANY_ORDER + IN_ORDER * rows.numbered)
        return f"SELECT window_end, g, {measures} FROM {self.time_window(rows)} GROUP BY window_end, g"

    def frames(self, rows):
        in_order = rows.numbered and self.rng.random() < 0.3
        measures = self.measures(IN_ORDER[:2] if in_order else ANY_ORDER, lambda: self.over(rows, in_order))
        return f"SELECT {rows.columns()}, {measures} FROM {rows.name}"

    def totals(self, rows):
        key = self.pick(["k", "g", "n > 2"])
        return (
            f"SELECT {key} AS kind, {self.measures(ANY_ORDER + IN_ORDER * rows.numbered)} FROM {rows.name} GROUP BY 1"
        )

    def sorted(self, rows):
        order = f"x {self.pick(['', 'DESC', 'NULLS FIRST'])}, k DESC, n"
        return f"SELECT x, k, n FROM {rows.name} ORDER BY {order} LIMIT {self.pick([1, 20])} OFFSET {self.pick([0, 3])}"


KEEP_NUMBERS = ("filter", "expressions", "frame", "lag")
NEED_NUMBERS = ("lag", "distinct_on")
STAGES = (
    *KEEP_NUMBERS,
    *("unnest", "window", "session", "top_n", "distinct_on"),
    *("table_join", "interval_join", "asof_join", "window_join", "union_all", "set_operation"),
)
