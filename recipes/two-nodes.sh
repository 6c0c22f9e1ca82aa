#!/usr/bin/env bash
# One node trains on all its GPUs, and another runs a vLLM server and a worker on each of its own.
# They share no disk. On both, export SALTSTREAM_REDIS_URL and the object store's credentials.
# Each server keeps up to two copies of the model in $TMPDIR, so eight need 240 GB there.
#
#   first node:   recipes/two-nodes.sh train s3://BUCKET/weights
#   second node:  recipes/two-nodes.sh generate
set -euo pipefail
: "${SALTSTREAM_REDIS_URL:?Set it to a Redis that both nodes reach}"
gpus=${GPUS:-8}

case ${1:-} in
train)
  exec torchrun --standalone --nproc-per-node "$gpus" --max-restarts 3 -m trainer.main \
    "$(dirname "$0")/gsm8k-7b.toml" "weights.url=${2:?Give a URL for the weights}"
  ;;
generate)
  trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
  workers=()
  for ((gpu = 0; gpu < gpus; gpu++)); do
    port=$((8000 + gpu))
    CUDA_VISIBLE_DEVICES=$gpu python -m rollout.vllm_server Qwen/Qwen2.5-7B-Instruct \
      --port $port --max-model-len 1280 &
    python -m rollout.worker --run gsm8k-7b --engine "http://127.0.0.1:$port" --wait 1800 &
    workers+=($!)
  done
  failed=0
  for worker in "${workers[@]}"; do wait "$worker" || failed=1; done
  exit $failed
  ;;
*)
  echo "usage: $0 train WEIGHTS_URL | generate" >&2
  exit 2
  ;;
esac
