"""Any text in a flag is read as it is meant, or refused by name with nothing changed."""

import os
import re
import warnings
from unittest import mock

import pytest

import lowprec
from lowprec.envconfig.settings import forced_backend
from lowprec.interfaces import OPERATIONS
from tests.core.defaults import DEFAULTS
from tests.helpers.strategies import for_all, st, unless_named
from tests.helpers.support import FORMATS

ON, OFF = ["1", "true", "yes", "on"], ["0", "false", "no", "off"]
NAMES = ["auto", *lowprec.backends.BACKENDS]
PADDING = " \t\r\n\xa0'\""
fields, padding = st.sampled_from(list(DEFAULTS)), st.text(PADDING, max_size=2)
# Bytes that are no UTF-8 reach Python as surrogates.
noise = st.text(st.characters(exclude_characters="\0", codec="utf-8"), max_size=3) | st.just("\udcff")
texts = st.lists(
    st.sampled_from([*ON, *OFF, *NAMES, *OPERATIONS, *FORMATS, *PADDING, *",,,===;[]{}", "null"]) | noise,
    max_size=5,
).map("".join)
objects = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.binary(max_size=3) | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)


@pytest.fixture(autouse=True)
def _restored(environment):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*which is no backend")
        yield


def read(field, text):
    with mock.patch.dict(os.environ, {field.upper(): text}):
        lowprec.reload()
    return lowprec.settings()


def words(value):
    return set(re.findall(r"[\w-]+", ",".join(value) if isinstance(value, tuple) else value.lower())) - {
        "auto"
    }


@st.composite
def spelled(draw, word):
    return draw(padding) + draw(st.sampled_from([word, word.upper(), word.title()])) + draw(padding)


@pytest.mark.fault(kind="flag-spelling")
@for_all(300, field=fields, text=texts | st.sampled_from(ON + OFF).flatmap(spelled))
def test_any_text_is_read_whole_or_refused_by_name(field, text):
    before, word, default = lowprec.settings(), text.strip(PADDING).lower(), DEFAULTS[field]
    if (settings := unless_named(field.upper(), read, field, text)) is None:
        assert lowprec.settings() is before
        assert not (isinstance(default, bool) and word in ON + OFF)
        return
    values = settings.model_dump()
    assert values | {field: default} == DEFAULTS
    if isinstance(default, bool) or field == "lowprec_spark_fence":
        meant = [item in ON for item in words(text) if item in ON + OFF]
        assert len(meant) == len(words(text)) <= 1
        assert {"on": True, "off": False}.get(values[field], values[field]) == (meant or [default])[0]
    else:
        assert words(values[field]) == words(text)


@for_all(
    100,
    data=st.data(),
    forced=st.dictionaries(st.sampled_from(["", *OPERATIONS, *FORMATS]), st.sampled_from(NAMES), max_size=4),
    operation=st.sampled_from(OPERATIONS),
    format=st.sampled_from(FORMATS),
)
def test_the_backend_flag_means_the_same_however_it_is_spelled(data, forced, operation, format):
    items = ["=".join(data.draw(spelled(word)) for word in pair if word) for pair in forced.items()]
    settings = read("lowprec_backend", ",".join(data.draw(st.permutations([*items, ""]))))
    meant = forced.get(operation, forced.get(format, forced.get("", "auto")))
    assert (forced_backend(settings, operation, format) or "auto") == meant


@for_all(200, field=fields, value=objects)
def test_any_object_in_an_override_is_refused_by_name_or_can_be_given_again(field, value):
    def overridden(values):
        with lowprec.override(**values) as settings:
            return settings

    settings = unless_named(field.upper(), overridden, {field: value})
    assert settings is None or overridden(settings.model_dump()) == settings
