"""Tells a failure that a new login or a later try may mend from a refusal that will stand."""

import re

from muster.schemas.diagnostics import MusterError
from muster.stacks.pulumi.plugin_errors import GAVE_UP_WAITING, NO_ANSWER

# Pulumi's plugins sign in and call by themselves, and pass on only text.
_NO_LOGIN = (
    "no valid credential sources|failed to (retrieve|refresh|get) (cached )?(credentials|SSO token)|ExpiredToken"
    "|RequestExpired|AuthFailure|InvalidClientTokenId|InvalidAccessKeyId|SignatureDoesNotMatch"
    "|could not find default credentials|cannot fetch token|invalid_grant|invalid authentication credentials"
)
_NO_SERVICE = (
    r"(StatusCode:|Error) (401|408|429|5\d\d)\b|throttl|rate exceeded|deadline exceeded|network is unreachable"
    "|no route to host|exceeded maximum number of attempts|failed to download|could not (download|install)"
)
_PASSING = re.compile("|".join((_NO_LOGIN, _NO_SERVICE, NO_ANSWER, GAVE_UP_WAITING)), re.IGNORECASE)
_CLOUD_REFUSALS = ("AWS refused", "GCP refused", "Pulumi failed")


def may_pass(problem: MusterError) -> bool:
    """For errors that no cloud had a class for, and that therefore count as permanent."""
    return any(said.summary in _CLOUD_REFUSALS and _PASSING.search(said.detail) for said in problem.diagnostics)
