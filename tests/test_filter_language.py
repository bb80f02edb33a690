"""The columns `language` and `language_score`."""

import pickle
import sys
from dataclasses import replace

import pytest
from resiliparse.parse.lang import detect_fast

from corpus_cli.core.errors import CorpusError, UsageError
from corpus_cli.core.text.utf8 import joined
from corpus_cli.stages.filter.language import describe_language_model, identify
from tests.fasttext_models import WORDS, answer, train

PROSE = {
    "en": "When the rain had stopped, the children went down to the river to see whether the old bridge was still "
    "standing. Their mother had told them that the water would be higher than in any other year of her life. ",
    "de": "Als der Regen aufgehört hatte, gingen die Kinder hinunter zum Fluss, um zu sehen, ob die alte Brücke noch "
    "stand. Ihre Mutter hatte ihnen gesagt, dass das Wasser höher sein würde als in jedem anderen Jahr ihres Lebens. ",
    "ru": "Когда дождь закончился, дети спустились к реке, чтобы посмотреть, стоит ли ещё старый мост. Их мать "
    "говорила, что вода поднимется выше, чем в любой другой год её жизни, и просила их быть очень осторожными. ",
}


def identified(model, texts):
    languages, scores = identify(pickle.loads(pickle.dumps(model)), joined([text.encode() for text in texts]))
    return list(zip(languages, scores.tolist()))


def test_the_bundled_model_names_each_document_by_itself():
    model, texts = describe_language_model(), [text * times for times in (1, 77) for text in PROSE.values()]
    answers = identified(model, texts)
    assert [language for language, _ in answers] == [*PROSE, *PROSE] == [detect_fast(text)[0] for text in texts]
    assert all(0 < score <= 1 for _, score in answers)
    assert answers == [identified(model, [text])[0] for text in texts]
    assert identified(model, ["", "12345 678", "Cart 0"]) == [("unknown", 0)] * 3
    assert identified(model, []) == []


def test_a_long_document_is_judged_by_all_its_parts_and_a_mixed_one_scores_less():
    texts = [PROSE["en"] * 10 + PROSE["de"] * 200, PROSE["en"] + PROSE["de"]]
    (language, score), (_, mixed) = identified(describe_language_model(), texts)
    assert language == "de" and score > mixed


def test_a_fasttext_model_gives_the_librarys_answer(tmp_path):
    library = train(tmp_path / "languages.bin")
    model = describe_language_model(str(tmp_path / "languages.bin"))
    texts = [*WORDS.values(), "das haus\nis near\0a river und"]
    expected = [next(iter(answer(library, text).items())) for text in texts]
    assert identified(model, texts) == [(label, pytest.approx(chance, abs=1e-4)) for label, chance in expected]
    assert [label for label, _ in expected[:4]] == list(WORDS)
    assert model.choose(["ENG", " __label__deu_Latn"]) == ("deu_Latn", "eng_Latn")
    assert model.choose(["srp"]) == ("srp_Cyrl", "srp_Latn") and model.choose(["srp-cyrl"]) == ("srp_Cyrl",)
    with pytest.raises(UsageError, match=r"--language names 'en'.*eng_Latn"):
        model.choose(["en"])


@pytest.mark.parametrize(("typed", "meant"), [("eng", "en"), ("English", "en"), ("en-US", "en"), ("deu", "de")])
def test_a_misspelt_language_is_refused_with_a_suggestion(typed, meant):
    with pytest.raises(UsageError, match=f"{typed!r}, which resiliparse .* does not know; did you mean {meant!r}"):
        describe_language_model().choose(["fr", typed])


def test_a_worker_with_another_release_is_refused():
    with pytest.raises(CorpusError, match="one release on every node"):
        identified(replace(describe_language_model(), source="resiliparse 1.0"), ["text"])


def test_a_missing_extra_says_what_to_install(tmp_path, monkeypatch):
    train(tmp_path / "languages.bin")
    for module in ("resiliparse", "fasttext"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(CorpusError, match=r"pip install .*\[web\]"):
        describe_language_model()
    with pytest.raises(CorpusError, match=r"pip install .*\[fasttext\]"):
        describe_language_model(str(tmp_path / "languages.bin"))
