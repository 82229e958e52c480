"""An exception for each `trtar_status` that a caller can act on."""


class Error(RuntimeError):
    """Any failure. This class itself stands for one of CUDA, the system or the library."""


class InvalidArgumentError(Error, ValueError):
    """An argument or a usage was wrong."""


class UnavailableError(Error):
    """A driver, a GPU, peer access, NCCL or TensorRT is missing."""


class PeerTimeoutError(Error):
    """A rank stayed silent past the deadline."""


class MismatchError(Error):
    """The ranks disagree on a call or a setting."""


class AbortedError(Error):
    """Some rank aborted the group."""


class PeerFailedError(Error):
    """Another rank failed or left during set-up."""


BY_STATUS: dict[int, type[Error]] = {
    1: InvalidArgumentError,
    2: UnavailableError,
    4: PeerTimeoutError,
    5: MismatchError,
    6: AbortedError,
    7: PeerFailedError,
}
