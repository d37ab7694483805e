# The two images of docker-compose.yml.

# "worker" runs Spark's master and workers. It has ndspark's dependencies but not its source, which
# each job sends to the executors.
FROM python:3.11.11-slim-bookworm AS worker
RUN apt-get update \
    && apt-get install -y --no-install-recommends openjdk-17-jre-headless procps curl \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml /tmp/project/
RUN pip install --no-cache-dir uv \
    && uv pip install --system --no-cache -r /tmp/project/pyproject.toml --extra delta --extra media
COPY cluster /opt/cluster
# Spark keeps the jars that it downloads in .ivy2.5.2. A volume mounted there takes its owner.
RUN useradd --create-home ndspark && install -d -o ndspark /home/ndspark/.ivy2.5.2
WORKDIR /home/ndspark
USER ndspark

# "lab" is the driver. It adds ndspark itself, torch, JupyterLab and the examples.
FROM worker AS lab
USER root
COPY . /tmp/project
RUN uv pip install --system --no-cache '/tmp/project[torch,delta,media]' onnxscript jupyterlab
COPY --chown=ndspark examples /home/ndspark/examples
USER ndspark
