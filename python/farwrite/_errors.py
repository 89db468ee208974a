"""The exceptions."""


class Error(Exception):
    """The base of every exception that farwrite raises."""


class Timeout(Error, TimeoutError):
    """A wait reached its deadline."""


class PeerLost(Error, ConnectionError):
    """A peer died, left, fell silent or cannot be reached."""


class Closed(Error, EOFError):
    """A channel, queue or node is closed, or belongs to the process that this one was forked from."""


class InvalidArgument(Error, ValueError):
    """Bad input. No byte moved."""


class AccessDenied(Error, PermissionError):
    """The other side holds another secret."""


class Exhausted(Error):
    """Memory, descriptors or a stated limit ran out."""


class Unavailable(Error):
    """A transport, device or feature cannot be used here."""


class Corrupt(Error, ValueError):
    """A file is damaged, cut off, or of another kind or version."""


class HandlerError(Error):
    """A worker's handler raised an exception, returned an error or panicked. The worker carries on."""


class ProtocolError(Error):
    """The other side speaks another version, broke the protocol, or disagrees about the job."""
