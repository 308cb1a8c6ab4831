# yaml-language-server: $schema=../../schemas/task.schema.json
name: hello
num_nodes: 4
resources: {cloud: local}
workdir: .
envs: {GREETING: Hello}
setup: hostname > ~/node-name
run: ./greet.sh
