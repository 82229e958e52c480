"""A communicator's settings, from its arguments and from the environment."""

import numpy as np
import pytest
from support import host_group, sum_of_ones

import trt_allreduce as ta


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(rank=1), "rank 1 is outside"),
        (dict(rank=2**32), "`rank` is 4294967296"),
        (dict(world_size=1.0), "`world_size` is a float"),
        (dict(uid=b"short"), "128 bytes"),
        (dict(device="tpu"), "unknown device 'tpu'"),
        (dict(timeout=0), "cannot be zero"),
        (dict(timeout=-1), "positive"),
        (dict(timeout="5"), "`timeout` is a str"),
        (dict(timeout=True), "`timeout` is a bool"),
        (dict(name="a\0b"), "zero byte"),
        (dict(workspace_bytes=0), "cannot be zero"),
        (dict(workspace_bytes=""), "`workspace_bytes` is a str"),
        (dict(allow_inexact="false"), "`allow_inexact` is 'false'"),
        (dict(allow_inexact=2), "`allow_inexact` is 2"),
        (dict(allow_inexact=[]), r"`allow_inexact` is \[\]"),
        (dict(compression="zip"), "use auto, off, lossless or int8"),
        (dict(compression="int8"), "set the option allow_inexact"),
        (dict(max_blocks=0), "cannot be zero"),
        (dict(max_blocks=1), "is 1, but a call needs at least 2"),
        (dict(transport="tcp"), 'unknown transport "tcp": use auto'),
        (dict(transport=3), 'unknown transport "3"'),
        (dict(max_blocks=-1), "`max_blocks` is -1"),
        (dict(max_blocks=8.0), "`max_blocks` is a float"),
        (dict(tuning_table=False), "`tuning_table` is a bool"),
    ],
)
def test_bad_settings_are_named(arguments, message):
    good = dict(world_size=1, uid=ta.unique_id(), rank=0, device="host")
    with pytest.raises(ta.InvalidArgumentError, match=message):
        ta.Communicator(**good | arguments)


def agree(first, second):
    """Whether two ranks with these settings form a group. Ranks compare their settings."""
    try:
        return sum_of_ones(*host_group(2, each=[first, second])) == [2, 2]
    except ta.MismatchError:
        return False


@pytest.mark.parametrize(
    ("word", "meaning"),
    [(word, True) for word in ("1", "true", "yes", "on")]
    + [(word, False) for word in ("0", "false", "no", "off")],
)
def test_allow_inexact_comes_from_its_variable_unless_given(monkeypatch, word, meaning):
    monkeypatch.setenv("TRTAR_ALLOW_INEXACT", word)
    assert agree({}, dict(allow_inexact=meaning))
    assert not agree({}, dict(allow_inexact=not meaning))


@pytest.mark.parametrize("flag", [1, 0, np.True_, np.False_], ids=repr)
def test_allow_inexact_takes_zero_one_and_numpys_bool(flag):
    assert agree(dict(allow_inexact=flag), dict(allow_inexact=bool(flag)))


def test_the_workspace_comes_from_its_variable_unless_given(monkeypatch):
    monkeypatch.setenv("TRTAR_WORKSPACE_MIB", "8")
    assert agree({}, dict(workspace_bytes=8 << 20))
    assert not agree({}, dict(workspace_bytes=64 << 20))


def test_the_cap_on_blocks_comes_from_its_variable_unless_given(monkeypatch):
    monkeypatch.setenv("TRTAR_MAX_BLOCKS", "3")
    assert agree({}, dict(max_blocks=3))
    assert not agree({}, dict(max_blocks=4))


def test_the_compression_comes_from_its_variable_unless_given(monkeypatch):
    monkeypatch.setenv("TRTAR_COMPRESSION", "Lossless\r")
    assert agree({}, dict(compression="lossless"))
    assert not agree({}, dict(compression="auto"))


def test_the_transport_comes_from_its_variable_unless_given(monkeypatch):
    def transport(**options):
        with ta.Communicator(1, ta.unique_id(), 0, "host", **options) as comm:
            return comm.transport

    assert transport() == "p2p"
    monkeypatch.setenv("TRTAR_TRANSPORT", "shm")
    assert (transport(), transport(transport=" Auto")) == ("shm", "p2p")


def test_the_timeout_comes_from_its_variable_unless_given(monkeypatch):
    monkeypatch.setenv("TRTAR_TIMEOUT", "0.25")
    with pytest.raises(ta.PeerTimeoutError, match=r"250 ?ms|0\.25 ?s"):
        ta.Communicator(2, ta.unique_id(), 0, "host")
    with pytest.raises(ta.PeerTimeoutError, match=r"500 ?ms|0\.5 ?s"):
        ta.Communicator(2, ta.unique_id(), 0, "host", 0.5)


@pytest.mark.parametrize(
    "name",
    [
        "TRTAR_TIMEOUT",
        "TRTAR_WORKSPACE_MIB",
        "TRTAR_ALLOW_INEXACT",
        "TRTAR_MAX_BLOCKS",
        "TRTAR_COMPRESSION",
    ],
)
def test_from_env_reads_each_variable_and_names_a_bad_one(monkeypatch, name):
    launched = dict(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="29517")
    for variable, value in (launched | {name: "maybe"}).items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(ta.InvalidArgumentError, match=name):
        ta.Communicator.from_env("host")
