# Servers and workers on one machine. In this folder, fill in .env, then:
#   docker compose build && docker compose up -d
name: skerry

x-cpu-image: &cpu-image
  image: skerry:cpu
  pull_policy: never # that name in a public registry is not ours

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?set it in infra/.env}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set it in infra/.env}

x-s3-client: &s3-client
  <<: *s3-keys
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-job-environment: &job-environment
  <<: *s3-client
  PREFECT_API_URL: http://prefect:4200/api
  MLFLOW_TRACKING_URI: http://mlflow:5000
  SKERRY_MLFLOW__UI_URL: http://127.0.0.1:5000 # for links, which a browser on the host follows
  SKERRY_STORE: s3://skerry/runs
  SKERRY_SECRET: ${SKERRY_SECRET:?set it in infra/.env}
  SKERRY_ADDRESS: auto
  HF_TOKEN: ${HF_TOKEN:-}
  WANDB_API_KEY: ${WANDB_API_KEY:-}
  WANDB_BASE_URL: ${WANDB_BASE_URL:-}
  PRIME_API_KEY: ${PRIME_API_KEY:-}
  PRIME_TEAM_ID: ${PRIME_TEAM_ID:-}
  PRIME_API_BASE_URL: ${PRIME_API_BASE_URL:-}
  PRIME_TRACES_URL: ${PRIME_TRACES_URL:-}

x-healthcheck: &healthcheck
  interval: 5s
  timeout: 5s
  retries: 3
  start_period: 3m

x-worker: &worker
  <<: *cpu-image
  environment: *job-environment
  volumes: [cache:/cache]
  shm_size: 16g
  restart: unless-stopped
  stop_grace_period: 45s
  depends_on:
    deploy: { condition: service_completed_successfully }
    mlflow: { condition: service_healthy }

# A process pool assigns no GPUs, so each worker is given its own and runs one job at a time.
x-gpu-worker: &gpu-worker
  <<: *worker
  profiles: [gpu]
  image: skerry:gpu
  command: prefect worker start --pool skerry-gpu --limit 1
  ulimits: { memlock: -1 }

services:
  postgres:
    image: postgres:18
    environment:
      POSTGRES_USER: skerry
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
    configs:
      - { source: databases, target: /docker-entrypoint-initdb.d/databases.sql }
    volumes: [postgres:/var/lib/postgresql]
    networks: [database]
    shm_size: 256m
    restart: unless-stopped
    healthcheck:
      <<: *healthcheck
      # Over TCP, as the server that runs the first start's scripts listens on a socket only.
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=skerry]

  s3:
    image: chrislusf/seaweedfs:4.18
    # Only the S3 port asks for the keys, so master, volume server and filer stay on the container's loopback.
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -volume.max=0 -master.volumeSizeLimitMB=1024
      -master.volumePreallocate=false -master.telemetry=false
      -s3 -s3.ip.bind=0.0.0.0 -s3.port=8333 -s3.port.iceberg=0
    environment: *s3-keys
    volumes: [s3:/data]
    ports: ["127.0.0.1:8333:8333"]
    restart: unless-stopped

  bucket:
    <<: *cpu-image
    build: { context: .., dockerfile: infra/Dockerfile, target: cpu }
    command:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3")
        if "skerry" not in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]:
            s3.create_bucket(Bucket="skerry")
    environment:
      <<: *s3-client
      # The retries are the wait for the server.
      AWS_RETRY_MODE: standard
      AWS_MAX_ATTEMPTS: "15"
    depends_on: [s3]

  prefect:
    <<: *cpu-image
    command: prefect server start --host 0.0.0.0 --port 4200
    environment:
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://skerry@postgres:5432/prefect
      PREFECT_SERVER_ANALYTICS_ENABLED: "false"
      PREFECT_SERVER_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200,http://localhost:4200
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /scratch/ui
    networks: [default, database]
    ports: ["127.0.0.1:4200:4200"]
    restart: unless-stopped
    depends_on:
      postgres: { condition: service_healthy }
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]

  mlflow:
    <<: *cpu-image
    command: >-
      mlflow server --host 0.0.0.0 --port 5000 --workers 2
      --backend-store-uri postgresql+psycopg2://skerry@postgres:5432/mlflow
      --artifacts-destination s3://skerry/mlflow
      --allowed-hosts mlflow:5000,127.0.0.1:5000,localhost:5000
    environment:
      <<: *s3-client
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
      MLFLOW_DISABLE_TELEMETRY: "true"
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    networks: [default, database]
    ports: ["127.0.0.1:5000:5000"]
    restart: unless-stopped
    depends_on:
      bucket: { condition: service_completed_successfully }
      postgres: { condition: service_healthy }
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5000/health')"]

  deploy:
    <<: *cpu-image
    command: skerry deploy --pool-type process
    environment: *job-environment
    depends_on:
      bucket: { condition: service_completed_successfully }
      prefect: { condition: service_healthy }

  drivers:
    <<: *worker
    command: prefect worker start --pool skerry-cpu

  gpu-0:
    <<: *gpu-worker
    build: { context: .., dockerfile: infra/Dockerfile, target: gpu }
    gpus: [{ driver: nvidia, device_ids: ["0"] }]

  gpu-1:
    <<: *gpu-worker
    gpus: [{ driver: nvidia, device_ids: ["1"] }]

  no-gpu:
    <<: *worker
    profiles: [cpu]
    command: prefect worker start --pool skerry-gpu

configs:
  databases:
    content: |
      CREATE DATABASE prefect;
      CREATE DATABASE mlflow;

networks:
  database: { internal: true }

volumes:
  cache:
  postgres:
  s3:
