import json
import pickle

import pytest

from gpumuster_core import errors, text
from gpumuster_core.errors import Error, InvalidError, RankError
from gpumuster_core.wire.frames import Frame

KINDS = [kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, Error)]


def through_json(error):
    return Error.from_problem(json.loads(json.dumps(error.to_problem())))


def through_pickle(error):
    return pickle.loads(pickle.dumps(error))


def through_a_frame(error):
    with pytest.raises(Error) as caught:
        Frame.from_bytes(Frame.of_error(error).to_bytes()).json()
    return caught.value


ways = pytest.mark.parametrize("carry", [through_json, through_pickle, through_a_frame])


@ways
def test_every_error_keeps_its_type_and_message(carry):
    for kind in KINDS:
        back = carry(kind(f"Größe of {kind.__name__}"))
        assert (type(back), str(back)) == (kind, f"Größe of {kind.__name__}")


@ways
def test_a_rank_error_keeps_its_ranks_host_and_exit_code(carry):
    back = carry(RankError("died", 3, "node-b", (1, 3), -9))
    assert vars(back) == {"rank": 3, "host": "node-b", "ranks": [1, 3], "exit_code": -9}


@ways
def test_an_error_can_name_a_file_whose_name_is_not_utf8(carry):
    assert str(carry(errors.FileError("Cannot read caf\udce9.npy"))) == "Cannot read caf\udce9.npy"


def test_a_problem_has_the_members_of_rfc_9457():
    assert errors.NotFoundError("No group 'g'.").to_problem() == {
        "type": "urn:gpumuster:error:NotFoundError",
        "title": "There is no such thing.",
        "status": 404,
        "detail": "No group 'g'.",
    }


def test_a_problem_of_an_unknown_type_is_a_plain_error_and_sets_no_attributes():
    error = Error.from_problem({"type": "urn:gpumuster:error:Newer", "detail": "why", "to_problem": 1})
    assert (type(error), str(error), vars(error)) == (Error, "why", {})


@pytest.mark.parametrize("name", ["", "../x", "a/b", "-rf", ".hidden", "<b>", "a b", "x\n", "x" * 129, 7, None])
def test_a_name_that_could_be_a_path_markup_or_an_option_is_refused(name):
    with pytest.raises(InvalidError, match="cannot name a tensor"):
        text.check_name(name, "tensor")


@pytest.mark.parametrize("name", ["wte.weight", "_", "7-up", "x" * 128])
def test_an_ordinary_name_is_accepted(name):
    assert text.check_name(name, "tensor") == name


def test_numbers_in_messages_read_well():
    assert [text.count(number, "CPU") for number in (1, 0.125, 2000)] == ["1 CPU", "0.125 CPUs", "2,000 CPUs"]
    assert [text.size(size) for size in (0, 1000, 1536, 5 << 40)] == ["0 bytes", "1000 bytes", "1.5 KiB", "5.0 TiB"]
    assert [text.some(range(length), 2) for length in (0, 2, 5)] == ["none", "0, 1", "0, 1 and 3 more"]
