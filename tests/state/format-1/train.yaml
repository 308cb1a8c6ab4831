num_nodes: 2
resources: {cloud: aws, region: us-east-1, accelerators: "A10G:1", ports: 6006, labels: {team: vision}}
workdir: .
file_mounts:
  /ckpt: {name: checkpoints, mode: MOUNT_CACHED}
envs: {PY: 3.10}
secrets: {TOKEN: null}
ready: [{command: nvidia-smi}]
watch: {setup: [requirements.txt]}
setup: pip install -r requirements.txt
run: python train.py
