# yaml-language-server: $schema=../../schemas/task.schema.json
# `muster apply service.yaml` returns once the server answers, and prints its address.
name: sentiment
resources: {cpus: 2+, ports: 8080}
workdir: .
envs: {PORT: 8080}
service:
  readiness_probe:
    path: /predict
    post_data: {text: a good day}
    initial_delay_seconds: 120
run: exec python3 server.py
