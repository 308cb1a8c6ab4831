# yaml-language-server: $schema=../../schemas/task.schema.json
name: own-hosts
hosts:        # as you would give them to ssh; the order gives the ranks
  - gpu-1
  - gpu-2
workdir: .
run: ./introduce.sh
