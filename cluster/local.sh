#!/bin/sh
# Run a master and two workers on loopback until interrupted. Usage: local.sh FOLDER
# Each worker has its own working folder in FOLDER, and each process its log.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
ui=${UI_PORT:-8080}
mkdir -p "$1"

UI_PORT=$ui "$here/master.sh" >"$1/master.log" 2>&1 &
started=$!
trap 'kill $started 2>/dev/null; wait' EXIT
trap exit INT TERM
until grep -qs 'elected leader' "$1/master.log"; do
    kill -0 $started
    sleep 0.2
done
for n in 1 2; do
    UI_PORT=$((ui + n)) "$here/worker.sh" "$1/worker$n" >"$1/worker$n.log" 2>&1 &
    started="$started $!"
done
echo "spark://${HOST:-127.0.0.1}:${MASTER_PORT:-7077}"
wait
