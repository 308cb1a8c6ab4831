# yaml-language-server: $schema=../../schemas/task.schema.json
# A TPU cannot stop by itself, so end with `muster destroy tpu.yaml`. A pod, such as tpu-v2-32, needs no other change.
name: tpu
resources:
  accelerators: tpu-v2-8
  accelerator_args: {runtime_version: tpu-ubuntu2204-base}
workdir: .
setup: pip install 'jax[tpu]'
watch: {setup: []}
run: python count_cores.py
