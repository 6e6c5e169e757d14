# PostgreSQL, MLflow, two replicas and the flow. docs/operations.md says how to run it.
x-calibrant: &calibrant
  build: {context: .., dockerfile: deploy/Dockerfile}
  environment:
    CALIBRANT_STORE_URL: postgresql://calibrant:${POSTGRES_PASSWORD:?}@postgres:5432/calibrant
    MLFLOW_TRACKING_URI: http://mlflow:5000
    CALIBRANT_PROJECT: ${CALIBRANT_PROJECT:?}
    CALIBRANT_TOKEN: ${CALIBRANT_TOKEN:?}
    CALIBRANT_WEBHOOK: ${CALIBRANT_WEBHOOK:-}
  depends_on:
    mlflow: {condition: service_healthy}

services:
  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: calibrant
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      test: pg_isready --host 127.0.0.1 --port 5432
      interval: 5s
    restart: unless-stopped

  mlflow:
    <<: *calibrant
    command: >-
      mlflow server --host 0.0.0.0 --port 5000 --allowed-hosts mlflow:5000,127.0.0.1:5000
      --workers 1 --artifacts-destination /artifacts
    environment:
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg://calibrant:${POSTGRES_PASSWORD:?}@postgres:5432/calibrant
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    depends_on:
      postgres: {condition: service_healthy}
    volumes: [artifacts:/artifacts]
    ports: ["127.0.0.1:5000:5000"]
    healthcheck:
      test: python -c "import urllib.request as u; u.urlopen('http://127.0.0.1:5000/health')"
      interval: 5s
      start_period: 2m
    restart: unless-stopped

  service:
    <<: *calibrant
    deploy: {replicas: 2}
    ports: ["127.0.0.1:8000-8001:8000"]
    healthcheck:
      test: python -c "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/ready')"
      interval: 10s
      start_period: 1m
    stop_grace_period: 45s
    restart: unless-stopped

  flow:  # each run starts from a new copy of the project
    <<: *calibrant
    profiles: [flow]
    command: sh -c "cp -r /project run && cd run && python -m flows.recalibrate"
    volumes: ["${PROJECT_FOLDER:?}:/project:ro"]

volumes:
  postgres:
  artifacts:
