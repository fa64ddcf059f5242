#!/bin/bash
# worker.sh [ping]: runs a Celery worker, or asks the one in this container whether it is well.
set -euo pipefail

if [ "${1:-}" = ping ]; then
  CELERY_BROKER_URL=$(sed -n 's/^broker_url = //p' "$AIRFLOW_CONFIG") \
    exec celery inspect ping --timeout 10 --destination "celery@$HOSTNAME"
fi

# A profile cannot change the scheduler's settings, and without this one the workers would sit idle.
if [[ $AIRFLOW__CORE__EXECUTOR != *CeleryExecutor* ]]; then
  echo "The scheduler does not use Celery; run: AIRFLOW_EXECUTOR=CeleryExecutor docker compose --profile celery up" >&2
  exit 2
fi
rm -f /tmp/worker.pid # A killed worker leaves it behind, and a restarted container reuses the number in it.
exec airflow celery worker --concurrency 4 --pid /tmp/worker.pid
