"""Run the code blocks of docs/batch.md, and compare their results with a local `explain`."""

import contextlib
import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

PAGE = Path(__file__).resolve().parents[1] / "docs" / "batch.md"
INPUT_PATH = Path("patients.parquet")
# Sums are rounded differently in batches of other sizes.
FLOAT_TOLERANCE = 1e-9
PREDICTION_SCRIPT = """
import sys

import mlflow
import pandas as pd

model = mlflow.pyfunc.load_model(sys.argv[1])
pd.to_pickle([model.predict(rows) for rows in pd.read_pickle("inputs.pickle")], "outputs.pickle")
"""


def run_section(heading, namespace):
    """Execute the Python blocks between `heading` and the page's next heading."""
    section = PAGE.read_text("utf-8").partition(f"{heading}\n")[2].partition("\n## ")[0]
    code_blocks = re.findall(r"^```python\n(.*?)^```", section, re.DOTALL | re.MULTILINE)
    assert code_blocks, f"{PAGE} has no Python block under heading={heading!r}."
    exec("\n".join(code_blocks), namespace)


def make_partitions(X):
    """Split `X` into partitions: ordinary, empty, null in two columns, with an unseen category."""
    null_rows = X[200:250].assign(sex=pd.Categorical([None] * 50, dtype=X["sex"].dtype), bp=np.nan)
    categories = np.resize(["unseen", "group 2", None], len(X) - 250)
    return [X[:200], X[:0], null_rows, X[250:].assign(sex=pd.Categorical(categories))]


def assert_tables_equal(actual, expected):
    """Assert equal indices, dtypes and values, with floats within `FLOAT_TOLERANCE`."""
    pd.testing.assert_frame_equal(actual, expected, rtol=0, atol=FLOAT_TOLERANCE)


def check_dask(namespace, partitions, expected):
    """Run the Dask recipe in this process, and compare its output files with `expected`."""
    import dask  # noqa: PLC0415

    with dask.config.set(scheduler="synchronous"):
        run_section("## Dask", namespace)
    assert namespace["partitions"].npartitions == len(partitions)
    assert_tables_equal(pd.read_parquet("dask_reasons"), expected)


def check_spark(namespace, partitions, expected):
    """Run the Spark recipe in local mode, and compare its output files with `expected`."""
    from pyspark.sql import SparkSession  # noqa: PLC0415

    options = {
        "spark.master": "local[1]",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        # A file costs as much as a whole partition, so the empty file is a partition of its own.
        "spark.sql.files.openCostInBytes": "128m",
        # A partition arrives in several batches.
        "spark.sql.execution.arrow.maxRecordsPerBatch": "64",
    }
    # The recipe's `getOrCreate` returns this session.
    with SparkSession.builder.config(map=options).getOrCreate():
        run_section("## Spark", namespace)
        row_counts = namespace["partitions"].rdd.glom().map(len).collect()
    assert sorted(row_counts) == sorted(map(len, partitions))
    actual = pd.read_parquet("spark_reasons").set_index("patient").sort_index()
    # Spark's files have no pandas metadata, so strings are read as pandas' default dtype.
    string_dtypes = dict.fromkeys(expected.select_dtypes("string"), "string")
    assert_tables_equal(actual.astype(string_dtypes), expected)


def check_mlflow(namespace, partitions, expected):
    """Run the MLflow recipe, and compare a new process's predictions with `expected`."""
    run_section("## MLflow", namespace)
    pd.to_pickle(partitions, "inputs.pickle")
    model_uri = namespace["model_info"].model_uri
    subprocess.run([sys.executable, "-c", PREDICTION_SCRIPT, model_uri], check=True)
    for rows, actual in zip(partitions, pd.read_pickle("outputs.pickle"), strict=True):
        assert_tables_equal(actual, expected.loc[rows.index])


def main():
    """Run every check in the working directory, which must be empty."""
    # Spark and MLflow are imported later, because they read these variables on import.
    os.environ.update(
        PYSPARK_PYTHON=sys.executable,
        SPARK_LOCAL_IP="127.0.0.1",
        MLFLOW_DISABLE_TELEMETRY="true",
        DO_NOT_TRACK="true",
        MLFLOW_TRACKING_URI=f"sqlite:///{Path.cwd() / 'mlflow.db'}",
    )
    namespace = {"__name__": "__main__"}
    run_section("# Batch jobs", namespace)
    partitions = make_partitions(namespace["X"])
    # The recipes read this path, so a directory of the partitions replaces the page's single file.
    INPUT_PATH.unlink()
    INPUT_PATH.mkdir()
    for i, rows in enumerate(partitions):
        rows.to_parquet(INPUT_PATH / f"{i}.parquet", index=True)
    all_rows = pd.concat(partitions).astype({"sex": "category"})
    all_rows.index = pd.Index(all_rows.index.to_numpy(), name="patient")
    expected = namespace["ranker"].explain(all_rows).to_frame(layout="wide")
    assert (expected["feature_1"] == "sex").any()
    assert expected["feature_2"].isna().any()

    checks = {"dask": check_dask, "pyspark": check_spark, "mlflow": check_mlflow}
    for package_name, check in checks.items():
        check(dict(namespace), partitions, expected)
        print(f"{package_name} {version(package_name)}: {len(expected)} rows equal a local explain")


if __name__ == "__main__":
    with TemporaryDirectory() as directory, contextlib.chdir(directory):
        main()
