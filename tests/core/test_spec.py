import pytest

from fleettune.core.errors import InputError
from fleettune.core.spec import Study
from fleettune.core.specfile import parse_spec
from support.studies import study_document


def test_a_choice_may_be_typed_in_any_case():
    typed = study_document(engine={"kind": "vLLM", "api": "Chat "}, search={"axis": "TIME"})
    study = parse_spec(typed, Study, "s.yaml")
    assert (study.engine.kind, study.engine.api, study.search.axis) == ("vllm", "chat", "time")


@pytest.mark.parametrize("name", ["my study", "../up", "-x", "a\n", ""])
def test_a_name_that_is_refused_is_told_the_rule(name):
    with pytest.raises(InputError, match="name: must start with a letter or digit"):
        parse_spec(study_document(name=name), Study, "s.yaml")
