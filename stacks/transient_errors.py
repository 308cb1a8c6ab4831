"""Tells a failure that a new login or a later try may fix from a refusal that will stand."""

import re

from muster.schemas.diagnostics import MusterError

# Go's words for a request that got no answer.
NO_ANSWER = (
    "connection reset by peer|connection refused|broken pipe|i/o timeout|TLS handshake timeout|unexpected EOF"
    "|no such host|server misbehaving|client connection lost|Client.Timeout exceeded"
    '|use of closed network connection|": EOF'
)
GAVE_UP_WAITING = "timeout while waiting for state to become"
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
_TRANSIENT = re.compile("|".join((_NO_LOGIN, _NO_SERVICE, NO_ANSWER, GAVE_UP_WAITING)), re.IGNORECASE)
_CLOUD_REFUSALS = ("AWS refused", "GCP refused", "Pulumi failed")


def may_be_transient(problem: MusterError) -> bool:
    """Whether an error that counts as permanent, because no cloud had a class for it, may go away."""
    return any(said.summary in _CLOUD_REFUSALS and _TRANSIENT.search(said.detail) for said in problem.diagnostics)
