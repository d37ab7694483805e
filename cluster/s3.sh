#!/bin/sh
# Run SeaweedFS as an S3 server with one bucket, in the foreground.
# Usage: s3.sh DATA_FOLDER. It accepts only the keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
# It listens on HOST, at S3_PORT and the three ports after it, and at each of those plus 10000.
set -eu
data=$1
host=${HOST:-127.0.0.1}
port=${S3_PORT:-8333}
bucket=${S3_BUCKET:-ndspark}
# Stop with a message if either key is missing.
: "${AWS_ACCESS_KEY_ID:?}" "${AWS_SECRET_ACCESS_KEY:?}"
mkdir -p "$data"
cd "$data"
rm -f ready

# In the background, try to create the bucket until the server lists it, and then write the file
# `ready`, which health checks wait for. The `exec` below gives the server this shell's process id.
server=$$
(
    while kill -0 $server 2>/dev/null; do
        sleep 1
        printf 's3.bucket.create -name %s\ns3.bucket.list\n' "$bucket" |
            timeout 5 weed shell -master="$host:$((port + 1))" -filer="$host:$((port + 3))" \
                2>/dev/null | grep -q "$bucket.*size" && touch ready && break
    done
) &

exec weed server -dir=. -ip="$host" -ip.bind="$host" \
    -master.port=$((port + 1)) -master.telemetry=false -master.raftHashicorp \
    -master.electionTimeout=1s -master.volumeSizeLimitMB=1024 \
    -volume.port=$((port + 2)) -volume.max=64 -volume.preStopSeconds=0 \
    -filer -filer.port=$((port + 3)) \
    -s3 -s3.port="$port" -s3.port.iceberg=0
