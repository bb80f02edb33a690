"""Users' SQL expressions. DuckDB gets columns from memory, and no file, network, clock or randomness.

An expression sees one row at a time, so its value cannot depend on how documents are batched.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec
import pyarrow as pa

from corpus_cli.core.errors import CorpusError, Flag, UsageError, some, suggestion

SANDBOX: dict[str, Any] = {
    "threads": 1,  # The executor runs shards side by side.
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
}
_CLOCK_OR_SESSION = r"(get_)?current_\w+|localtime(stamp)?|now|today|ago|age|transaction_timestamp|txid_current"
_CLOCK_OR_SESSION += r"|getvariable|getenv|version|in_search_path|pg_\w+"
_CLOCK_OR_SESSION += r"|json_serialize_plan"  # It runs the SQL that it is given, to fold its constants.
_UNSTABLE = f"""SELECT function_name FROM duckdb_functions() WHERE stability = 'VOLATILE'
    OR regexp_full_match(function_name, '{_CLOCK_OR_SESSION}')
    OR regexp_matches(macro_definition, '(?i)\\b({_CLOCK_OR_SESSION}|random|duckdb_\\w+|pragma_\\w+)\\b')"""
_NOT_OF_ONE_ROW = {"SUBQUERY": "a subquery", "WINDOW": "a window", "STAR": "a *", "PARAMETER": "a parameter"}
_NOT_OF_ONE_ROW["POSITIONAL_REFERENCE"] = "a column's position"
_SPREADING = {"unnest", "unlist", "generate_subscripts", "regexp_split_to_table"}  # A row for each item of a list.
_KEYWORDS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}


@dataclass(frozen=True)
class Expression:
    text: str
    flag: str  # The setting that gave it, for errors.
    names: tuple[str, ...]  # The columns that it mentions, in lower case.

    def refusal(self, problem: str, fix: str = "") -> UsageError:
        return UsageError((Flag(self.flag), f" {self.text[:200]!r} {problem}"), fix)

    def columns(self, schema: pa.Schema) -> pa.Schema:
        """The part of a schema that it needs. A name that is no column is an error that lists those that are."""
        fields = {field.name.lower(): field for field in reversed(schema)}
        for name in self.names:
            if name not in fields:
                close = suggestion(name, schema.names)
                hint = close + " " if close.startswith("did") else "text goes in 'single quotes'. "
                raise self.refusal(f"names no column {name!r}", f"{hint}The columns are {some(schema.names, 100)}")
        return pa.schema([fields[name] for name in self.names])


def _connect() -> Any:
    import duckdb

    connection = duckdb.connect(config=SANDBOX)
    connection.sql("SET TimeZone = 'UTC'")
    connection.sql("SET lock_configuration = true")
    return connection


def _nodes(
    tree: Any, bound: frozenset[str] = frozenset(), is_argument: bool = False
) -> Iterator[tuple[dict[str, Any], frozenset[str]]]:
    """Every node of a parsed expression, with the names that lambdas around it bind."""
    if isinstance(tree, dict):
        if tree.get("class") == "LAMBDA" and not _is_json_arrow(tree, is_argument):
            bound |= {node["column_names"][0].lower() for node, _ in _nodes(tree["lhs"]) if "column_names" in node}
        yield tree, bound
        if "class" in tree:
            is_argument = tree["class"] == "FUNCTION" and not tree.get("is_operator")
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from _nodes(child, bound, is_argument)


def _is_json_arrow(node: dict[str, Any], is_argument: bool) -> bool:
    """`meta -> 'year'` parses as a lambda. A real one is a function's argument."""
    return not is_argument or node["expr"].get("class") == "CONSTANT"


def parse(text: str, flag: str) -> Expression:
    """Check that the text is one expression of one row's columns."""
    bare = Expression(text, flag, ())
    if re.search("[\ud800-\udfff]", text):
        raise bare.refusal("is not UTF-8", "set the terminal to UTF-8, or save the script so")
    with _connect() as connection:
        # Bare and in brackets, so that text which closes a bracket, or goes on past the expression, fails in one.
        answers = [
            connection.execute("SELECT json_serialize_sql(?)", [query]).fetchall()[0][0]
            for query in (f"SELECT {text}\n", f"SELECT ({text}\n)")
        ]
        unstable = {name for (name,) in connection.sql(_UNSTABLE).fetchall()}
    try:
        trees = list(map(msgspec.json.decode, answers))
        nodes = list(_nodes(trees[1]))
    except RecursionError:
        raise bare.refusal("is nested too deeply", "simplify it") from None
    for tree in trees:
        if tree["error"]:
            raise bare.refusal(f"is not one SQL expression ({tree['error_message']})", "text goes in 'single quotes'")
    names: dict[str, None] = {}
    for node, bound in nodes:
        if what := _NOT_OF_ONE_ROW.get(node.get("class", "")):
            raise bare.refusal(f"has {what}", "it may use only the columns of one document, and no files")
        column = node["column_names"][0].lower() if node.get("class") == "COLUMN_REF" else None
        function = node.get("function_name", "").lower()
        if function in unstable or column in _KEYWORDS:
            problem = f"uses {function or column}, whose value may differ from run to run"
            raise bare.refusal(
                problem, "write a date out, and take a sample by a hash, as in md5_number(text) % 10 = 0"
            )
        if function in _SPREADING:
            fix = "ask about the list as a whole, as in list_contains(tags, 'news')"
            raise bare.refusal(f"uses {function}, which gives other than one value for each document", fix)
        if function and (owner := node.get("catalog") or node.get("schema")) not in (None, "", "main", "system"):
            column = owner.lower()  # `url.lower()` parses as a function in the schema `url`.
        if column and column not in bound:
            names[column] = None
    return Expression(text, flag, tuple(names))


def _advice(fields: list[pa.Field]) -> str:
    types = some((f"{field.name} is {field.type}" for field in fields), 10)
    if name := next((field.name for field in fields if field.type == pa.string()), None):
        return f"{types}; TRY_CAST({name} AS DOUBLE) reads text as a number, and ({name}->>'key') as JSON"
    return types and f"{types}; TRY_CAST converts where it can"


class Evaluator:
    def __init__(self, expression: Expression, connection: Any) -> None:
        self._expression, self._connection = expression, connection

    def _query(self, table: pa.Table, query: str) -> pa.Table:
        import duckdb

        self._connection.register("documents", table)
        try:
            return self._connection.sql(query).to_arrow_table()
        except duckdb.Error as error:
            reason = re.sub(r"^[\w ]+ Error: ", "", str(error)).partition("\n")[0][:300]
            if 'column "#" must appear' in reason:
                raise self._expression.refusal("has an aggregate", "it may use only one document's columns") from None
            fix = _advice([field for field in table.schema if field.name != "#"])
            problem = (Flag(self._expression.flag), f" {self._expression.text[:200]!r} fails: {reason}")
            raise (UsageError if isinstance(error, duckdb.BinderException) else CorpusError)(problem, fix) from None

    def values(self, columns: pa.Table, rows: int) -> pa.Array:
        """The expression's value for each row. `columns` may have none, and so no length."""
        table = pa.table({"#": pa.nulls(rows, pa.int8()), **dict(zip(columns.column_names, columns.columns))})
        # The constant column cannot stand beside an aggregate, which DuckDB then refuses.
        query = f'SELECT ({self._expression.text}\n) AS value, "#" FROM documents'
        answer = self._query(table, query)
        if answer.shape != (rows, 2):
            raise self._expression.refusal("gives other than one value for each document")
        return answer.column(0).combine_chunks()

    def accepts(self, columns: pa.Table, rows: int) -> Any:
        """Whether it holds for each row, as a NumPy array. Where it is null, it does not."""
        values = self.values(columns, rows)
        if not pa.types.is_boolean(values.type):
            raise self._expression.refusal(f"gives {values.type}, not true or false", "compare it, as in score >= 3")
        return values.fill_null(False).to_numpy(zero_copy_only=False)


@contextmanager
def evaluator(expression: Expression) -> Iterator[Evaluator]:
    with _connect() as connection:
        yield Evaluator(expression, connection)
