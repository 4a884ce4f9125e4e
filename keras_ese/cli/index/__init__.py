"""The `keras-ese index` commands."""

import typer

from keras_ese.cli.index.add import add_shapes
from keras_ese.cli.index.manage import export_vectors, print_info, remove_shapes
from keras_ese.cli.index.search import list_outliers, search_shapes

index = typer.Typer(help="Store shapes, and search for similar ones.", no_args_is_help=True)
index.command("add")(add_shapes)
index.command("search")(search_shapes)
index.command("remove")(remove_shapes)
index.command("info")(print_info)
index.command("outliers")(list_outliers)
index.command("export")(export_vectors)
