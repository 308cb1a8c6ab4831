"""Reads `envs` and `secrets`, and fills in `$NAME` from them."""

import re
from string import Template

from msgspec import Struct

from muster.schemas.credentials import credential_names
from muster.schemas.diagnostics import Diagnostic, error, failure, listed, warning
from muster.schemas.document import Document, Field
from muster.schemas.spec import ObjectStore, Overrides
from muster.schemas.yaml_reader import MAX_BYTES

VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
PASSPHRASES = ("MUSTER_PASSPHRASE", "MUSTER_TARGET_PASSPHRASE")
REGISTRY_LOGIN = ("SKYPILOT_DOCKER_USERNAME", "SKYPILOT_DOCKER_PASSWORD", "SKYPILOT_DOCKER_SERVER")


class Variables(Struct):
    envs: dict[str, str]
    unfilled: tuple[str, ...]
    secrets: tuple[str, ...]
    credentials: set[str]  # the envs that will be handled as secrets
    stores: dict[str, ObjectStore] = {}  # by the scheme that their buckets' addresses have
    filled: int = 0  # characters, in all texts so far

    def fill(self, text: str) -> str:
        """Fills in the envs. A secret's name stays as written, like any unknown name."""
        names = (found["named"] or found["braced"] for found in Template.pattern.finditer(text))
        added = sum(len(self.envs.get(name, "")) for name in names)
        self.filled += added
        if added and self.filled > MAX_BYTES:
            detail = "Envs may add 1 MiB at most to the places that name them."
            raise failure("Too long with its variables", detail, "Move long values into files.", at=("envs",))
        return Template(text).safe_substitute(self.envs | {name: f"${{{name}}}" for name in self.credentials})

    def is_unfilled(self, text: str) -> bool:
        """Whether the text names a required env that has no value yet. Planning reports that error."""
        return bool({*Template(text).get_identifiers()} & {*self.unfilled})

    def fill_path(self, text: str, field: Field) -> str:
        if named := sorted(set(Template(text).get_identifiers()) & {*self.secrets, *self.credentials}):
            detail = f"${named[0]} is a secret, and paths are shown in the plan."
            raise failure("Secret in a path", detail, "Use an env that is not a credential.", at=field.path)
        return self.fill(text)


def read_variables(root: Field, overrides: Overrides, has_container: bool, problems: list[Diagnostic]) -> Variables:
    """Reads the envs and the secrets' names. A registry's login is secret even if it is written in envs."""
    secrets, written = _secret_names(root, problems), root["envs"].entries()
    if has_container:
        login = {name for name in REGISTRY_LOGIN if name in written or name in overrides.envs}
        _check_login(login - secrets, secrets & {*REGISTRY_LOGIN}, problems)
        written = {name: field for name, field in written.items() if name not in login - secrets}
        secrets |= login
    for name in (*written, *overrides.envs):
        if name in secrets:
            detail = f"{name} is a secret, and envs are shown in the plan."
            is_listed = name in root["secrets"].entries() or name in root["envs"].entries()
            fix = f"Export {name} instead." if is_listed else f"List {name} in secrets, and export it."
            problems.append(error("Secret given as an env", detail, fix, at=("secrets", name)))
    envs = {name: field.text for name, field in written.items() if field} | overrides.envs
    unfilled = tuple(name for name in written if name not in envs)
    return Variables(dict(sorted(envs.items())), unfilled, tuple(sorted(secrets)), credential_names(envs))


def written_secrets(document: Document) -> dict[str, str]:
    """Returns the values that the file itself gives to secrets."""
    root = Field(document, (), document.data)
    fields = {name: root["envs"][name] for name in REGISTRY_LOGIN} | root["secrets"].entries()
    return {name: field.text for name, field in fields.items() if isinstance(field.value, str | int | float)}


def _check_login(in_envs: set[str], in_secrets: set[str], problems: list[Diagnostic]) -> None:
    section, given = ("envs", in_envs) if len(in_envs) > len(in_secrets) else ("secrets", in_secrets)
    if given and (missing := [name for name in REGISTRY_LOGIN if name not in given]):
        detail = f"{section} has {listed(sorted(given))}, but not {listed(missing)}."
        problems.append(error("Incomplete registry login", detail, "Put all three in secrets.", at=(section,)))


def _secret_names(root: Field, problems: list[Diagnostic]) -> set[str]:
    written: list[tuple[str, Field]] = []
    for section in (root["secrets"], root["managed_secrets"]):
        for item in section.items():
            written += item.entries().items() if isinstance(item.value, dict) else [(item.text, item)]
    names = set()
    for typed, field in written:
        name = re.sub(r"^(secrets:)?((personal|workspace|global)\.)?", "", typed)
        if not VARIABLE_NAME.fullmatch(name):
            fix = "Give the name alone, and export the value before you apply."
            problems.append(error("Invalid name", "A secret's name must be that of a variable.", fix, at=field.path))
        elif name in PASSPHRASES:
            detail = f"{name} decrypts the state, and never goes to a node."
            problems.append(error("Forbidden secret", detail, "Remove it.", at=field.path))
        elif field["mount_path"]:
            detail = "muster passes secrets as variables, not as files."
            problems.append(error("Not supported", detail, "Write the file in `setup`.", at=field.path))
        elif name != typed or field.path[0] == "managed_secrets":
            problems.append(warning("No vault", f"{name} is read from the environment at apply.", at=field.path))
        names.add(name)
    return names
