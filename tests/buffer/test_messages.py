import pickle

import msgspec
import numpy as np
import pytest

from buffer.messages import Lease, array_decoder, encode_arrays, new_lineage, pack_groups, unpack_groups
from buffer.text import printable, without_password
from tests.support.rig import group_for, prompt_at


def test_a_group_survives_packing_at_eight_bytes_a_token():
    group = group_for(Lease("id", prompt_at(3), "a", 5, 0), end_version=6, tokens=1000)
    data = pack_groups([group])
    (back,) = unpack_groups(data)
    assert (back.ticket, back.start_version, back.end_version) == (3, 5, 6)
    assert back.sequences[1].tokens.tolist() == list(range(1000))
    assert len(data) < 2000 * 8.3


@pytest.mark.parametrize("shape", [(6,), (0, 3), (2, 3), (4, 2, 3)])
def test_an_array_keeps_its_shape_and_dtype(shape):
    array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape).T
    back = array_decoder(np.ndarray)(encode_arrays(array))
    assert back.dtype == array.dtype and np.array_equal(back, array)


@pytest.mark.parametrize("data", [pickle.dumps(["x"]), msgspec.msgpack.encode((99, []))])
def test_foreign_data_is_refused(data):
    with pytest.raises(msgspec.DecodeError):
        unpack_groups(data)


def test_a_new_lineage_sorts_last_even_if_the_clock_went_back():
    future = "f" + new_lineage()[1:]
    assert new_lineage(after=future) > future


@pytest.mark.parametrize("url", ["redis://u:se@cret@h:1/0", "redis://h:1?password=secret", ":secret@h:1"])
def test_passwords_are_cut_from_urls(url):
    assert "cret" not in without_password(url) and "h:1" in without_password(url)


def test_control_characters_are_escaped_and_other_text_is_kept():
    assert printable("é\x1b]0;x\x07\n\u202e") == "é\\x1b]0;x\\x07\n\\u202e"
