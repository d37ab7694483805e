# A Spark master, two workers, an S3 server and JupyterLab. See docs/reference/clusters.md.
#   docker compose run --rm demo
name: ndspark

x-aws: &aws
  AWS_ACCESS_KEY_ID: dummy-key-id
  AWS_SECRET_ACCESS_KEY: dummy-secret-key
  AWS_REGION: us-east-1
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_EC2_METADATA_DISABLED: "true"

x-often: &often
  interval: 3s
  timeout: 5s
  retries: 40

x-worker: &worker
  build: { context: ., target: worker }
  command: [/opt/cluster/worker.sh, /home/ndspark/worker]
  depends_on:
    master: { condition: service_healthy }
  healthcheck:
    <<: *often
    test: [CMD-SHELL, "curl -fs http://$$HOST:8081/json/ | grep -q spark://"]

x-driver: &driver
  build: { context: ., target: lab }
  environment:
    <<: *aws
    PYSPARK_PYTHON: python3
  volumes:
    - ivy:/home/ndspark/.ivy2.5.2
  depends_on:
    worker1: { condition: service_healthy }
    worker2: { condition: service_healthy }
    s3: { condition: service_healthy }

services:
  master:
    build: { context: ., target: worker }
    command: [/opt/cluster/master.sh]
    environment: { HOST: master }
    ports: ["127.0.0.1:8080:8080"]
    healthcheck:
      <<: *often
      test: [CMD-SHELL, "curl -fs http://master:8080/json/ | grep -q ALIVE"]

  worker1:
    <<: *worker
    environment: { HOST: worker1, MASTER_HOST: master }

  worker2:
    <<: *worker
    environment: { HOST: worker2, MASTER_HOST: master }

  s3:
    image: chrislusf/seaweedfs:4.18
    entrypoint: [sh, /opt/cluster/s3.sh, /data]
    command: []
    environment:
      <<: *aws
      HOST: s3
    ports: ["127.0.0.1:8333:8333"]
    volumes:
      - ./cluster:/opt/cluster:ro
      - s3:/data
    healthcheck:
      <<: *often
      test: [CMD-SHELL, "test -e /data/ready && nc -z s3 8333"]

  lab:
    <<: *driver
    command: [jupyter, lab, --ip=0.0.0.0, --no-browser]
    ports: ["127.0.0.1:8888:8888"]
    healthcheck:
      <<: *often
      test: [CMD, curl, -fs, "http://127.0.0.1:8888/api"]

  demo:
    <<: *driver
    profiles: [demo]
    command: [sh, -c, "ndspark demo --master spark://master:7077 --table s3://ndspark/demo-$$(date +%s)"]

volumes:
  ivy:
  s3:
