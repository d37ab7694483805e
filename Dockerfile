# "worker" has ndspark's dependencies but not its source, which each job ships. "lab" has both.
FROM python:3.11.11-slim-bookworm AS worker
RUN apt-get update \
    && apt-get install -y --no-install-recommends openjdk-17-jre-headless procps curl \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml /tmp/project/
RUN pip install --no-cache-dir uv \
    && uv pip install --system --no-cache -r /tmp/project/pyproject.toml --extra delta --extra media
COPY cluster /opt/cluster
RUN useradd --create-home ndspark && install -d -o ndspark /home/ndspark/.ivy2.5.2
WORKDIR /home/ndspark
USER ndspark

FROM worker AS lab
USER root
COPY . /tmp/project
RUN uv pip install --system --no-cache '/tmp/project[torch,delta,media]' onnxscript jupyterlab
COPY --chown=ndspark examples /home/ndspark/examples
USER ndspark
