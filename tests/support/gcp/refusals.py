"""Errors, in the shapes that Google's APIs give them."""

_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    409: "ALREADY_EXISTS",
    412: "FAILED_PRECONDITION",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
}
_REASONS = {
    400: "invalid",
    401: "authError",
    403: "forbidden",
    404: "notFound",
    409: "alreadyExists",
    412: "conditionNotMet",
    429: "rateLimitExceeded",
}


class Refusal(Exception):
    """The reason is a googleapi reason such as notFound, or a canonical status such as NOT_FOUND."""

    def __init__(self, status, message, reason=None, details=None):
        super().__init__(message)
        self.status, self.message, self.reason, self.details = status, message, reason or "", details

    def envelope(self, service):
        error = {"code": self.status, "message": self.message}
        canonical, older_api = self.reason.isupper(), service in ("compute", "storage")
        if older_api:
            reason = self.reason if self.reason and not canonical else _REASONS.get(self.status, "backendError")
            error["errors"] = [{"message": self.message, "domain": "global", "reason": reason}]
        if canonical or self.details or not older_api:
            error["status"] = self.reason if canonical else _STATUSES.get(self.status, "INTERNAL")
        return {"error": error | ({"details": self.details} if self.details else {})}


class Mistake(Refusal):
    """What no client should send, whatever the state of the project."""

    def __init__(self, message):
        super().__init__(400, message)


class OperationFailed(Exception):
    """Reported in the finished operation. The code is a word for Compute and a number for TPUs."""

    def __init__(self, code, message, status=400, details=None):
        super().__init__(message)
        self.code, self.message, self.status, self.details = code, message, status, details


def not_found(path):
    return Refusal(404, f"The resource '{path}' was not found")


def invalid(field, value, why):
    return Refusal(400, f"Invalid value for field '{field}': '{value}'. {why}")


def service_disabled(service, project):
    title = {"compute": "Compute Engine", "tpu": "Cloud TPU", "iam": "Identity and Access Management (IAM)"}
    title |= {"cloudresourcemanager": "Cloud Resource Manager", "storage": "Cloud Storage", "logging": "Cloud Logging"}
    name = f"{service}.googleapis.com"
    url = f"https://console.developers.google.com/apis/api/{name}/overview?project={project}"
    message = (
        f"{title[service]} API has not been used in project {project} before or it is disabled. "
        f"Enable it by visiting {url} then retry."
    )
    info = {
        "@type": "type.googleapis.com/google.rpc.ErrorInfo",
        "reason": "SERVICE_DISABLED",
        "domain": "googleapis.com",
        "metadata": {"service": name, "consumer": f"projects/{project}", "activationUrl": url},
    }
    return Refusal(403, message, "accessNotConfigured", [info])
