# Redis, a trainer and any number of workers. docs/deployment.md has the commands and the variables.
name: saltstream

# A variable with no value is passed on if it is set.
x-downloads: &downloads
  HF_TOKEN:
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_SESSION_TOKEN:
  AWS_DEFAULT_REGION:
  AWS_ENDPOINT_URL:

x-environment: &environment
  <<: *downloads
  SALTSTREAM_REDIS_URL: redis://default:${REDIS_PASSWORD:?Set REDIS_PASSWORD to letters and digits}@redis:6379
  PYTHONUNBUFFERED: "1"

x-trainer-environment: &trainer-environment
  <<: *environment
  WANDB_API_KEY:
  WANDB_BASE_URL:
  WANDB_ENTITY:
  WANDB_MODE:

x-common: &common
  init: true
  restart: on-failure:10  # exit code 0 means that the run is over
  stop_grace_period: 2m  # the trainer saves a checkpoint when it is stopped
  working_dir: /work
  volumes:
    - ${PROJECT:-./project}:/work:ro  # tasks can read it, so it is not this folder, which has .env
    - runs:/runs
    - models:/root/.cache/huggingface
  environment: *environment
  depends_on:
    redis: {condition: service_healthy}

x-cpu: &cpu
  build: {context: ., target: cpu}

x-gpu: &gpu
  build: {context: ., target: gpu}
  profiles: [gpu]

x-health: &health
  interval: 30s
  timeout: 20s
  start_period: 10m  # the first start downloads the model

x-worker-health: &worker-health
  <<: *health
  test: [CMD-SHELL, 'python3 -m buffer.status --run "${RUN:-demo}" --alive "$$(uname -n)"']

x-trainer-health: &trainer-health
  <<: *health
  test: [CMD-SHELL, 'python3 -m buffer.status --run "${RUN:-demo}" --alive trainer']

services:
  redis:
    image: redis:7.4
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction, --requirepass, "${REDIS_PASSWORD}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    ports: ["127.0.0.1:${REDIS_PORT:-6379}:6379"]
    volumes: [redis:/data]
    restart: unless-stopped
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 2s
      retries: 60

  trainer:
    <<: [*common, *cpu]
    command:
      [python3, -m, trainer.main, "${CONFIG:-/src/trainer/demo.toml}",
       "run.name=${RUN:-demo}", "run.dir=/runs/${RUN:-demo}", generator.workers=0]
    environment: *trainer-environment
    healthcheck: *trainer-health

  worker:
    <<: [*common, *cpu]
    command: [python3, -m, rollout.worker, --run, "${RUN:-demo}"]
    healthcheck: *worker-health

  trainer-gpu:
    <<: [*common, *gpu]
    command:
      [python3, -m, trainer.main, "${CONFIG:-/src/trainer/demo.toml}",
       "run.name=${RUN:-demo}", "run.dir=/runs/${RUN:-demo}", generator.workers=0]
    environment: *trainer-environment
    healthcheck: *trainer-health
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${TRAINER_GPU:-0}"], capabilities: [gpu]}]

  worker-gpu:  # it only drives vLLM, and needs no GPU of its own
    <<: [*common, *gpu]
    command: [python3, -m, rollout.worker, --run, "${RUN:-demo}", --engine, "http://vllm:8000"]
    healthcheck: *worker-health
    depends_on:
      redis: {condition: service_healthy}
      vllm: {condition: service_healthy}

  vllm:  # it has no API key, so its port is never published
    <<: [*common, *gpu]
    command: python3 -m rollout.vllm_server "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" --host 0.0.0.0 ${VLLM_ARGS:-}
    environment: *downloads
    depends_on: {}
    restart: unless-stopped
    shm_size: 8gb
    healthcheck:
      <<: *health
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${VLLM_GPU:-1}"], capabilities: [gpu]}]

volumes:
  redis:
  runs:
  models:
