#!/bin/sh
# Run a Spark standalone master in the foreground, at spark://HOST:MASTER_PORT.
set -eu
. "$(dirname "$0")/settings.sh"
exec "$SPARK_HOME/bin/spark-class" org.apache.spark.deploy.master.Master \
    --host "$HOST" --port "$MASTER_PORT" --webui-port "${UI_PORT:-8080}"
