"""What any of Pulumi's cloud plugins says when the cloud itself has refused nothing."""

# Go's words for a request that got no answer.
NO_ANSWER = (
    "connection reset by peer|connection refused|broken pipe|i/o timeout|TLS handshake timeout|unexpected EOF"
    "|no such host|server misbehaving|client connection lost|Client.Timeout exceeded"
    '|use of closed network connection|": EOF'
)
GAVE_UP_WAITING = "timeout while waiting for state to become"
