# Copy to .github/workflows/. Brings preempted spot jobs back, as they were last applied.
name: muster recover

on:
  schedule:
    - cron: "7,22,37,52 * * * *"
  workflow_dispatch:

permissions: {}

jobs:
  recover:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    environment: clusters
    permissions:
      contents: read
      id-token: write
    # Not apply's group: GitHub keeps one waiting run in a group, and this one would cancel a merge's apply.
    concurrency:
      group: muster-recover
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: aws-actions/configure-aws-credentials@v5
        with:
          role-to-assume: ${{ vars.MUSTER_APPLY_ROLE }}
          aws-region: ${{ vars.AWS_REGION }}
      - uses: OWNER/muster@COMMIT
        with:
          command: recover
        env:
          MUSTER_PASSPHRASE: ${{ secrets.MUSTER_PASSPHRASE }}
