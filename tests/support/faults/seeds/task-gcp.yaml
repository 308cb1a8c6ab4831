resources:
  cloud: gcp
  accelerators: tpu-v2-8
  accelerator_args: {runtime_version: tpu-vm-base}
  ports: 8080
workdir: {url: "https://example.invalid/a.git", ref: main}
file_mounts: {/out: {name: some-results, store: gcs}}
network: {create: true}
detach: true
run: python a.py
