- id: muster-validate
  name: muster validate
  description: Checks cluster specs. Set `files` if yours are not in clusters/.
  entry: muster validate
  language: python
  files: ^clusters/[^/]+\.ya?ml$
  require_serial: true  # one process must see all the specs, to find two that claim one name
