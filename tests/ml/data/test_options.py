"""The three loaders take one set of options."""

import inspect
from dataclasses import fields

import pytest

from ndspark.ml.data import Reader
from ndspark.ml.data.options import LoaderOptions
from ndspark.spark_ext import UserError

DEFAULTS = {field.name: field.default for field in fields(LoaderOptions)}


def defaults_of(function):
    return {name: p.default for name, p in inspect.signature(function).parameters.items()}


def test_reader_spells_out_every_option_and_no_other():
    keywords = defaults_of(Reader)
    assert keywords.keys() - DEFAULTS.keys() == {"uri", "batch_size", "pad"}
    assert {name: keywords[name] for name in DEFAULTS} == DEFAULTS


def test_the_other_loaders_have_the_same_defaults():
    from ndspark.ml.tf import from_table
    from ndspark.ml.torch import Dataset

    for loader in (Dataset, from_table):
        for name, default in defaults_of(loader).items():
            assert default == DEFAULTS.get(name, default)


def test_options_come_from_keywords_then_settings_then_overrides():
    arguments = {"uri": "t", "transform": None, "verify": False, "settings": {"seed": 3, "rank": 9}}
    assert LoaderOptions.from_arguments(arguments, rank=0) == LoaderOptions(verify=False, seed=3)
    with pytest.raises(UserError, match="Did you mean 'transform'"):
        LoaderOptions.from_arguments(arguments | {"settings": {"transfrom": None}})
