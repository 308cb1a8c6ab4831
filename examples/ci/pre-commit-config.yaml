# Copy to .pre-commit-config.yaml.
repos:
  - repo: https://github.com/OWNER/muster
    rev: COMMIT
    hooks:
      - id: muster-validate
        files: ^clusters/[^/]+\.ya?ml$
