# yaml-language-server: $schema=../../schemas/task.schema.json
# muster apply spot.yaml --env BUCKET=a-name-of-your-own
# After a preemption, `muster recover` starts the job again with the same SKYPILOT_TASK_ID, so it finds its checkpoint.
name: spot
resources: {accelerators: "T4:1", use_spot: true}
workdir: .
envs: {BUCKET: null, EPOCHS: 600}
file_mounts:
  /checkpoints: {name: $BUCKET, mode: MOUNT}
detach: true
run: python3 train.py "/checkpoints/$SKYPILOT_TASK_ID.json"
