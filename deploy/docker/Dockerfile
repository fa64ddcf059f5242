# Three images, built from the top of the checkout: airflow, trainer and slurm.
# The base is Debian 12 with Python 3.11 or later in /usr/local.
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${PYTHON_IMAGE} AS base
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
    && apt-get install --yes --no-install-recommends git openssh-client \
    && rm -rf /var/lib/apt/lists/*


FROM base AS airflow
COPY constraints.txt pyproject.toml deploy/docker/requirements.txt /opt/source/
# Dependencies first, so that a change to trainflow rebuilds in seconds.
RUN cd /opt/source \
    && python -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
        <pyproject.toml >dependencies.txt \
    && pip install --no-cache-dir -c constraints.txt -r dependencies.txt -r requirements.txt
COPY README.md /opt/source/
COPY operators /opt/source/operators
# The mounted checkout belongs to another user, and git has to read its commit.
RUN pip install --no-cache-dir --no-deps /opt/source \
    && git config --system safe.directory /opt/project \
    && useradd --uid 50000 --create-home airflow \
    && install -d -o airflow -g airflow /opt/airflow /opt/airflow/logs /var/lib/trainflow /var/lib/trainflow/store
COPY deploy/docker/healthy.py deploy/docker/init.py deploy/docker/local.yaml deploy/docker/worker.sh /opt/deploy/
ENV AIRFLOW_HOME=/opt/airflow
USER airflow
WORKDIR /opt/airflow


# What training runs in. It holds neither Airflow nor trainflow.
FROM base AS node
ARG DEBIAN_FRONTEND=noninteractive
# The host keys that the package makes would be the same in every copy of the image.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-server \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
    && useradd --uid 50001 --create-home --shell /bin/bash --password '*' trainer \
    && install -d -o trainer -g trainer /srv/trainflow
ARG TRAINING_PACKAGES="torch numpy"
ARG TRAINING_PIP_OPTIONS=""
COPY constraints.txt /opt/source/
RUN pip install --no-cache-dir -c /opt/source/constraints.txt ${TRAINING_PIP_OPTIONS} ${TRAINING_PACKAGES}
ENTRYPOINT ["/opt/deploy/node.sh"]


FROM node AS trainer
COPY deploy/docker/node.sh deploy/docker/sshd_config /opt/deploy/


FROM node AS slurm
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
    && apt-get install --yes --no-install-recommends munge slurm-client slurmctld slurmd \
    && rm -rf /var/lib/apt/lists/* /etc/munge/munge.key
COPY deploy/docker/cgroup.conf deploy/docker/slurm.conf /etc/slurm/
COPY deploy/docker/node.sh deploy/docker/sshd_config /opt/deploy/
