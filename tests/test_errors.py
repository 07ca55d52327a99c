"""Messages hold the options that they advise as data."""

import copy
import pickle

import pytest

import kpnn2_pyg as kp
from kpnn2_pyg.errors import Message, Option, advice, options_spelled


def as_flag(option):
    return f"--{option.name} {option.value}".strip()


def test_only_the_template_holds_options():
    name = "'`sep=` <map_ids> {}'"
    message = f"{name}: " + advice("{:,} of {}; pass `drop={}` or <task='a'>.", 1000, name, name)
    assert message == f"{name}: 1,000 of {name}; pass `drop={name}` or task='a'."
    assert message.spelled(as_flag) == f"{name}: 1,000 of {name}; pass --drop {name} or --task a."


def test_options_survive_joining_nesting_and_copying():
    message = Message(" ").join(["Use", advice("{}.", advice("`{}=`", "sep"))]) + " Then retry."
    assert copy.deepcopy(message).spelled(as_flag) == "Use --sep. Then retry."


def test_an_error_keeps_its_options_between_processes():
    error = pickle.loads(pickle.dumps(kp.ReadError(advice("Pass `sep=`."), ["a"])))
    assert Option("sep", "", "`sep=`") in error.message.parts
    with pytest.raises(kp.ReadError, match=r"^Pass --sep\.$") as caught, options_spelled(as_flag):
        raise error
    assert caught.value.offenders == ["a"]


def test_a_pickled_note_is_plain_text():
    assert b"kpnn2" not in pickle.dumps([advice("Pass `keep=`.")])
