"""`ndspark nearest` writes a table's rows, with their nearest neighbours, as a new table."""

from typing import Annotated

import typer
from pyspark.sql import functions as F

from ndspark.jobs import options, out_table, output, scoring
from ndspark.ml.scoring.provenance import check_related
from ndspark.ml.search.joining import add_neighbours
from ndspark.ml.search.nearest import NEIGHBOURS_COLUMN
from ndspark.ml.search.options import NeighbourOptions
from ndspark.ml.search.sides import column_field
from ndspark.spark_ext import convert, write_table
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.numeric.similarity import MEASURES
from ndspark.spark_ext.spark import tables


def command(
    queries: Annotated[str, typer.Argument(help="A table's folder, or table:NAME.")],
    corpus_key: Annotated[
        str, typer.Option(metavar="COLUMN", help="The column that names each row of the corpus.")
    ],
    out: out_table.Out,
    corpus: Annotated[
        str | None, typer.Argument(help="The table to search. By default the queries' other rows.")
    ] = None,
    column: Annotated[
        str, typer.Option("--column", metavar="COLUMN", help="The vectors, in both tables.")
    ] = "embedding",
    k: Annotated[
        int, typer.Option(metavar="N", help="The most neighbours of a row.")
    ] = NeighbourOptions.k,
    min_score: Annotated[
        float | None, typer.Option(metavar="S", help="Leave out the rows that score less.")
    ] = None,
    measure: Annotated[
        str, typer.Option(metavar="|".join(MEASURES), help="The score of l2 is minus the distance.")
    ] = NeighbourOptions.measure,
    columns: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="The queries' columns to copy. By default all."),
    ] = None,
    where: Annotated[
        str | None, typer.Option(metavar="SQL", help="Take only the rows of QUERIES that match.")
    ] = None,
    version: Annotated[
        int | None, typer.Option(help="A past version of QUERIES, if it is a Delta table.")
    ] = None,
    mix_models: Annotated[
        bool,
        typer.Option("--mix-models", help="Accept two models that were trained to share a space."),
    ] = False,
    format: out_table.Format = None,
    master: options.Master = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Find each row's nearest neighbours in another table, or in its own."""
    search_options = NeighbourOptions(k, measure, min_score)
    if mix_models and corpus is None:
        raise UserError("--mix-models needs two tables, and only one was given.")
    uris = [queries, out] if corpus is None else [queries, corpus, out]
    # Spark starts here only for a table in its catalog. Otherwise mistakes are found without it.
    spark = options.start_for_catalog(master, *uris, delta=format == "delta", progress=True)
    query_table = tables.opened(spark, queries, version)
    corpus_table = query_table if corpus is None else tables.opened(spark, corpus)
    out_table.check_apart(spark, query_table, "QUERIES", out, overwrite)
    out_table.check_apart(spark, corpus_table, "CORPUS", out, overwrite)
    query_vectors = column_field(query_table.schema, column, query_table.uri)
    corpus_vectors = column_field(corpus_table.schema, column, corpus_table.uri)
    column_field(corpus_table.schema, corpus_key, corpus_table.uri)  # It refuses an unknown one.
    copied = scoring.chosen_columns(query_table, columns)
    if not overwrite and out_table.exists(spark, out):
        raise UserError(f"{out} already exists. Pass --overwrite to replace it.")
    target = tables.planned(spark, out, format, "overwrite" if overwrite else "error")

    with scoring.warnings_shown() as warned:
        if not mix_models:
            check_related(query_vectors, corpus_vectors, way_out="pass --mix-models")
        spark = options.start_spark(master, *uris, delta=target.format == "delta", progress=True)
        with scoring.chosen_rows(spark, query_table, where) as df:
            needed = dict.fromkeys([*copied, column, *([corpus_key] if corpus is None else [])])
            found = add_neighbours(
                df.select(*map(convert.column, needed)),
                None if corpus is None else tables.scan(spark, corpus_table),
                search_options,
                query_column=column,
                corpus_column=column,
                corpus_key=corpus_key,
                name=NEIGHBOURS_COLUMN,
            )
        rows = found.select(*map(convert.column, copied), NEIGHBOURS_COLUMN)
        # An existing table keeps its format, which may be one that cannot be asked for.
        write_table(rows, out, format=None if target.table else target.format, mode=target.mode)

    written = tables.opened(spark, out)
    matched = tables.scan(spark, written).where(F.size(NEIGHBOURS_COLUMN) > 0).count()
    facts = {
        "table": written.uri,
        "format": written.format,
        "rows": written.rows,
        "with_neighbours": matched,
        "columns": written.schema.names,
        "warnings": warned,
    }
    output.show(
        facts,
        as_json,
        f"Wrote {written.rows:,} rows to {written.uri}: {', '.join(written.schema.names)}",
        f"Rows that have a neighbour: {matched:,}.",
    )
