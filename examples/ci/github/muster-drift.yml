# Copy to .github/workflows/. Fails when the clusters are not as they were applied, or cannot be looked at.
name: muster drift

on:
  schedule:
    - cron: "23 3 * * *"
  workflow_dispatch:

permissions: {}

jobs:
  drift:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    environment: clusters
    permissions:
      contents: read
      id-token: write
    concurrency:
      group: muster-drift
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: aws-actions/configure-aws-credentials@v5
        with:
          role-to-assume: ${{ vars.MUSTER_DRIFT_ROLE }}
          aws-region: ${{ vars.AWS_REGION }}
      - uses: OWNER/muster@COMMIT
        with:
          command: drift
        env:
          MUSTER_PASSPHRASE: ${{ secrets.MUSTER_PASSPHRASE }}
