# Airflow on PostgreSQL, with this checkout's models in it. See docs/deployment.md.
#   docker compose up                    then http://127.0.0.1:8080
#   docker compose exec api-server cat /secrets/airflow/passwords.json
#   docker compose --profile slurm up    adds the cluster `compose`
#   AIRFLOW_EXECUTOR=CeleryExecutor docker compose --profile celery up
name: trainflow

x-build: &build
  context: .
  dockerfile: deploy/docker/Dockerfile
  args:
    PYTHON_IMAGE: ${PYTHON_IMAGE:-python:3.11-slim-bookworm}
    TRAINING_PACKAGES: ${TRAINING_PACKAGES:-torch numpy}
    TRAINING_PIP_OPTIONS: ${TRAINING_PIP_OPTIONS:-}

x-health: &health
  interval: 10s
  timeout: 20s
  retries: 6
  start_period: 3m

x-airflow: &airflow
  build: {<<: *build, target: airflow}
  init: true
  restart: unless-stopped
  # Settings that hold a secret are in /secrets/airflow/airflow.cfg, which `init` writes.
  environment:
    AIRFLOW_CONFIG: /secrets/airflow/airflow.cfg
    AIRFLOW__API__BASE_URL: http://127.0.0.1:${AIRFLOW_PORT:-8080}
    AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION: "False"
    AIRFLOW__CORE__DAGS_FOLDER: /opt/project/dags
    AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://api-server:8080/execution/
    AIRFLOW__CORE__EXECUTOR: ${AIRFLOW_EXECUTOR:-LocalExecutor}
    AIRFLOW__CORE__LOAD_EXAMPLES: "False"
    AIRFLOW__CORE__PARALLELISM: "8"
    AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS: admin:admin  # name:role
    AIRFLOW_CONN_TRAINER:
      ssh://trainer@trainer?key_file=/secrets/airflow/ssh_key&known_hosts=/secrets/airflow/known_hosts
    AIRFLOW_CONN_COMPOSE:
      ssh://trainer@slurm?key_file=/secrets/airflow/ssh_key&known_hosts=/secrets/airflow/known_hosts
    TRAINFLOW_CONFIGS: /opt/project/configs
    TRAINFLOW_HOME: /var/lib/trainflow
  volumes:
    - .:/opt/project:ro
    - cluster-files:/opt/project/configs/clusters:ro
    - ./configs/clusters:/opt/clusters:ro
    - logs:/opt/airflow/logs
    - secrets:/secrets  # Not read-only: Airflow opens its password file for writing.
    - store:/var/lib/trainflow/store
  depends_on:
    api-server: {condition: service_healthy}

x-node: &node
  init: true
  restart: unless-stopped
  shm_size: 1g
  depends_on:
    init: {condition: service_completed_successfully}

x-slurm: &slurm
  <<: *node
  profiles: [slurm]
  build: {<<: *build, target: slurm}
  volumes:
    - secrets:/secrets:ro
    - slurm-shared:/srv/trainflow

x-slurm-node: &slurm-node
  <<: *slurm
  command: [compute]
  healthcheck:
    <<: *health
    test: [CMD-SHELL, 'sinfo --noheader --nodes="$$(hostname)" --format=%T | grep -qxE "idle|mixed|allocated|completing"']

services:
  init:
    build: {<<: *build, target: airflow}
    user: root
    command: [python, /opt/deploy/init.py]
    network_mode: none
    volumes:
      - ./configs/clusters:/opt/clusters:ro
      - cluster-files:/cluster-files
      - secrets:/secrets

  postgres:
    image: ${POSTGRES_IMAGE:-postgres:15}
    restart: unless-stopped
    environment:
      POSTGRES_USER: airflow
      POSTGRES_PASSWORD_FILE: /secrets/root/postgres
    volumes:
      - database:/var/lib/postgresql/data
      - secrets:/secrets:ro
    healthcheck:
      <<: *health
      # Over TCP, since the server that first fills the database listens on its socket alone.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=airflow]
    depends_on:
      init: {condition: service_completed_successfully}

  migrate:
    <<: *airflow
    command: [airflow, db, migrate]
    restart: "no"
    depends_on:
      postgres: {condition: service_healthy}

  api-server:
    <<: *airflow
    command: [airflow, api-server]
    ports:
      - 127.0.0.1:${AIRFLOW_PORT:-8080}:8080
    healthcheck: {<<: *health, test: [CMD, python, /opt/deploy/healthy.py, metadatabase]}
    depends_on:
      migrate: {condition: service_completed_successfully}

  scheduler:
    <<: *airflow
    command: [airflow, scheduler]
    healthcheck: {<<: *health, test: [CMD, python, /opt/deploy/healthy.py, scheduler]}

  dag-processor:
    <<: *airflow
    command: [airflow, dag-processor]
    healthcheck: {<<: *health, test: [CMD, python, /opt/deploy/healthy.py, dag_processor]}

  triggerer:
    <<: *airflow
    command: [airflow, triggerer]
    healthcheck: {<<: *health, test: [CMD, python, /opt/deploy/healthy.py, triggerer]}

  # The cluster `local`. One container starts a job and another watches it, so the job runs in neither.
  trainer:
    <<: *node
    build: {<<: *build, target: trainer}
    hostname: trainer
    command: [trainer]
    volumes:
      - secrets:/secrets:ro
      - trainer:/srv/trainflow
    healthcheck: {<<: *health, test: [CMD-SHELL, ssh-keyscan -t ed25519 127.0.0.1 | grep -q ed25519]}

  # The cluster `compose`: a login node that is also the controller, and two compute nodes.
  slurm:
    <<: *slurm
    hostname: slurm
    command: [login]
    volumes:
      - secrets:/secrets:ro
      - slurm-shared:/srv/trainflow
      - slurm-state:/var/lib/slurm/slurmctld
    healthcheck:
      <<: *health
      test: [CMD-SHELL, scontrol ping | grep -q UP && ssh-keyscan -t ed25519 127.0.0.1 | grep -q ed25519]

  node1: {<<: *slurm-node, hostname: node1}
  node2: {<<: *slurm-node, hostname: node2}

  redis:
    profiles: [celery]
    image: ${REDIS_IMAGE:-redis:7}
    restart: unless-stopped
    # The settings are opened as root, before the image's entry point becomes the user `redis`.
    command: [sh, -c, exec docker-entrypoint.sh redis-server - </secrets/root/redis.conf]
    volumes:
      - queue:/data
      - secrets:/secrets:ro
    healthcheck:
      <<: *health
      test: [CMD-SHELL, REDISCLI_AUTH=$$(cat /secrets/root/redis) redis-cli ping | grep -q PONG]
    depends_on:
      init: {condition: service_completed_successfully}

  worker:
    <<: *airflow
    profiles: [celery]
    command: [/opt/deploy/worker.sh]
    restart: on-failure:3
    scale: 2
    healthcheck: {<<: *health, interval: 30s, test: [CMD, /opt/deploy/worker.sh, ping]}
    depends_on:
      api-server: {condition: service_healthy}
      redis: {condition: service_healthy}

volumes:
  cluster-files:
  database:
  logs:
  queue:
  secrets:
  slurm-shared:
  slurm-state:
  store:
  trainer:
