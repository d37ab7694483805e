#!/bin/sh
# Run a Spark worker in the foreground. Usage: worker.sh WORK_FOLDER
set -eu
. "$(dirname "$0")/settings.sh"
mkdir -p "$1"
cd "$1"
export SPARK_LOCAL_DIRS="$PWD/local"
exec "$SPARK_HOME/bin/spark-class" org.apache.spark.deploy.worker.Worker \
    --host "$HOST" --webui-port "${UI_PORT:-8081}" --work-dir "$PWD/work" \
    --cores "${WORKER_CORES:-1}" --memory "${WORKER_MEMORY:-2g}" \
    "spark://$MASTER_HOST:$MASTER_PORT"
