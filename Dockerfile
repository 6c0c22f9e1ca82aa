# Two images with Saltstream installed: `cpu`, and `gpu` on the official vLLM image.

FROM python:3.12-slim AS cpu
# trainer.evaluate starts a Redis of its own.
RUN apt-get update && apt-get install -y --no-install-recommends redis-server && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
COPY . /src
RUN pip install --no-cache-dir -c /src/constraints.txt "/src[hub,images,s3,tensorboard,wandb,prometheus]"

# This image brings the vLLM release of constraints-vllm.txt. pip keeps its torch and transformers.
FROM vllm/vllm-openai:v0.32.0 AS gpu
RUN apt-get update && apt-get install -y --no-install-recommends redis-server && rm -rf /var/lib/apt/lists/*
COPY . /src
RUN python3 -m pip install --no-cache-dir "/src[hub,images,s3,tensorboard,wandb,prometheus]"
ENTRYPOINT []
