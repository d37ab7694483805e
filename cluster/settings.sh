# Settings that master.sh and worker.sh both read. The environment may set any of the first four.
HOST=${HOST:-127.0.0.1}
MASTER_HOST=${MASTER_HOST:-$HOST}
MASTER_PORT=${MASTER_PORT:-7077}
PYSPARK_PYTHON=${PYSPARK_PYTHON:-python3}

# Spark's scripts and jars are inside the pyspark package.
SPARK_HOME=$("$PYSPARK_PYTHON" -c 'import importlib.util as u; print(*u.find_spec("pyspark").submodule_search_locations)')
export SPARK_HOME PYSPARK_PYTHON
export SPARK_LOCAL_IP="$HOST"
# The master and the workers only schedule work, so their own JVMs can be small.
export SPARK_DAEMON_MEMORY=512m
export SPARK_DAEMON_JAVA_OPTS="-Dspark.master.rest.enabled=false -XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
