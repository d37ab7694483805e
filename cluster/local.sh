#!/bin/sh
# Run a master and two workers on loopback until interrupted. Usage: local.sh FOLDER
# FOLDER gets a log for each process, and a working folder for each worker.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
ui_port=${UI_PORT:-8080}
mkdir -p "$1"

UI_PORT=$ui_port "$here/master.sh" >"$1/master.log" 2>&1 &
pids=$!
trap 'kill $pids 2>/dev/null; wait' EXIT
trap exit INT TERM
# Wait for the master to be ready. If it has died, `kill -0` fails and ends this script.
until grep -qs 'elected leader' "$1/master.log"; do
    kill -0 $pids
    sleep 0.2
done
for n in 1 2; do
    UI_PORT=$((ui_port + n)) "$here/worker.sh" "$1/worker$n" >"$1/worker$n.log" 2>&1 &
    pids="$pids $!"
done
echo "spark://${HOST:-127.0.0.1}:${MASTER_PORT:-7077}"
wait
