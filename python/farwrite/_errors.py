"""The exceptions."""


class Error(Exception):
    """The base of every exception that farwrite raises."""


class Timeout(Error, TimeoutError):
    """A wait reached its deadline."""


class PeerLost(Error, ConnectionError):
    """A peer died, left, fell silent or cannot be reached.

    This is no fence: a peer on this host that was only stopped may write when it resumes. `Release.wait` and
    `Peer.close` are.
    """

    peer_id: int | None = None
    """The `id` of the peer that was lost, unless that was never learnt."""
    rank: int | None = None
    """Its rank, or None outside a job."""


class Closed(Error, EOFError):
    """A channel, queue or node is closed, or belongs to the process that this one was forked from."""


class InvalidArgument(Error, ValueError):
    """Bad input. No byte moved."""


class Released(InvalidArgument):
    """The segment's name has been released. The queue stays usable."""


class AccessDenied(Error, PermissionError):
    """The other side holds another secret."""


class Exhausted(Error):
    """Memory, descriptors or a stated limit ran out."""


class OutOfMemory(Exhausted, MemoryError):
    """Python could not allocate a result."""


class Unavailable(Error):
    """A transport, device or feature cannot be used here."""


class Corrupt(Error, ValueError):
    """A file is damaged, cut off, or of another kind or version."""


class HandlerError(Error):
    """A worker's handler raised an exception, returned an error or panicked. The worker carries on."""


class ProtocolError(Error):
    """The other side speaks another version, broke the protocol, or disagrees about the job."""
