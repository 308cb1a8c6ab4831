# yaml-language-server: $schema=../../schemas/task.schema.json
# One process for each GPU, or for each node if it has none. For GPUs: muster apply pytorch.yaml --gpus T4:4
name: pytorch
num_nodes: 4
resources: {cpus: 4+, autostop: 10m}
workdir: .
envs: {MASTER_PORT: 29500, STEPS: 100}
setup: python -c 'import torch' 2>/dev/null || pip install torch numpy
watch: {setup: []}
run: |
  torchrun --nnodes "$SKYPILOT_NUM_NODES" --node-rank "$SKYPILOT_NODE_RANK" \
    --nproc-per-node "$((SKYPILOT_NUM_GPUS_PER_NODE ? SKYPILOT_NUM_GPUS_PER_NODE : 1))" \
    --master-addr "$MUSTER_HEAD_IP" --master-port "$MASTER_PORT" train.py
